# @package _global_
# The same widths with 64 layers and 160 experts, for 256 devices.
defaults:
  - deepseek_moe
  - override /parallelism: pp8_cp8_ep32
  - _self_

made_for: 256

model:
  config:
    num_hidden_layers: 64
    num_local_experts: 160

train:
  global_batch: 64

miniature:
  parallelism: pp2_cp2_ep2
  model:
    config:
      num_hidden_layers: 8
