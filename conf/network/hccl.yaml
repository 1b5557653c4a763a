# HCCL over one host interface, as on the cluster of the DeepSeek-V3.2 recipe.
env:
  HCCL_SOCKET_IFNAME: enp23s0f3
  HCCL_IF_BASE_PORT: 30000
