# @package _global_
# As `dsv32`, at 32k tokens, with each row shared by eight context-parallel ranks.
defaults:
  - dsv32
  - override /parallelism: tp4_cp8_ep64
  - _self_

made_for: 128

train:
  seq_len: 32768
  global_batch: 128

miniature:
  parallelism:
    cp: 2
