# RoCE on every mlx5 adapter, set up over a bonded interface, as on Skywork's cluster.
env:
  NCCL_SOCKET_IFNAME: bond0
  NCCL_IB_HCA: mlx5
  NCCL_IB_GID_INDEX: 3
  NCCL_IB_TC: 136
  NCCL_IB_SL: 5
  NCCL_IB_TIMEOUT: 22
  NCCL_DEBUG: INFO
