# @package _global_
# Aquila2-34B, trained as `aquila` is.
defaults:
  - aquila
  - _self_

model:
  config:
    hidden_size: 6144
    intermediate_size: 24576
    num_hidden_layers: 60
    num_attention_heads: 48
    num_key_value_heads: 8
    max_position_embeddings: 4096
    initializer_range: 0.0165
  init:
    norm_weight: 0.3

train:
  seq_len: 4096

miniature:
  model:
    config:
      num_key_value_heads: 2
