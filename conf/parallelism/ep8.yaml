# Experts over eight ranks, and FSDP over all.
engine: torch
ep: 8
zero: 3
