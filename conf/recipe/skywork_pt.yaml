# @package _global_
# Continued pre-training of Skywork-13B-Base, on text or tokens.
defaults:
  - skywork_sft
  - _self_

run_name: Skywork-13B-Base-pt-peaklr${sci:${optim.lr}}-${length:${train.steps},${train.epochs}}-gbs${train.global_batch}

data:
  template: auto

miniature:
  data:
    path: builtin:text
    template: auto
