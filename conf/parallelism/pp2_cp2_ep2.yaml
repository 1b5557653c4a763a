# Two interleaved pipeline ranks, ring attention over two, and experts over two, with a sharded optimizer.
engine: torch
pp: 2
cp: 2
ep: 2
layers_per_stage: 1
zero: 1
