# @package _global_
# Aquila2-70B, trained as `aquila` is.
defaults:
  - aquila_34b
  - _self_

model:
  config:
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
    initializer_range: 0.0149
  init:
    norm_weight: 0.25
