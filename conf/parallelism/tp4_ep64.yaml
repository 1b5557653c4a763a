# Tensor parallelism over four ranks, experts over 64, FSDP over the rest, and Adam's moments on the host.
engine: torch
tp: 4
ep: 64
zero: 3
offload: optimizer
