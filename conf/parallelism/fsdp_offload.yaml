# As fsdp, with the shards and the optimizer's step on the host.
engine: torch
zero: 3
offload: all
