# @package _global_
# A small batch and frequent evaluation, in an experiment of its own.
defaults:
  - skywork_sft
  - _self_

train:
  global_batch: 8
  eval_every: 5

miniature:
  train:
    eval_every: 5
