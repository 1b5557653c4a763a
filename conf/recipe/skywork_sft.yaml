# @package _global_
# Supervised fine-tuning of Skywork-13B-Base. Give model.pretrained and data.path.
defaults:
  - override /parallelism: zero3_offload

made_for: 16
run_name: Skywork-13B-Base-sft-peaklr${sci:${optim.lr}}-${length:${train.steps},${train.epochs}}-gbs${train.global_batch}

parallelism:
  offload: all

model:
  from_scratch: false
  config:  # model.pretrained replaces it
    model_type: llama
    vocab_size: 65519
    hidden_size: 4608
    intermediate_size: 12288
    num_hidden_layers: 52
    num_attention_heads: 36
    num_key_value_heads: 36
    max_position_embeddings: 4096
    rms_norm_eps: 1e-6
    bos_token_id: 1
    eos_token_id: 2

data:
  template: none  # the answer follows the prompt directly
  split: [99, 1]
  workers: 12

train:
  steps: 1000
  seq_len: 4096
  global_batch: 32
  micro_batch: 1
  seed: 1234
  precision: bf16
  recompute: layer
  eval_every: 500

optim:
  lr: 1e-4
  schedule: constant
  warmup: 20
  betas: [0.9, 0.95]
  eps: 1e-8
  weight_decay: 0.1
  clip: 1.0

checkpoint:
  every: 500
  keep: 500

tracker:
  project: ${oc.select:env.WANDB_PROJECT,${oc.env:WANDB_PROJECT,skywork}}

miniature:
  cluster:
    devices: 2
  model:
    config:
      hidden_size: 64
      intermediate_size: 176
      num_hidden_layers: 2
      num_attention_heads: 4
      num_key_value_heads: 4
  data:
    path: builtin:sft
    template: none
  train:
    steps: 20
    seq_len: 128
    global_batch: 8
    micro_batch: null
    eval_every: 10
  optim:
    lr: 3e-3
    warmup: 2
  checkpoint:
    every: 10
