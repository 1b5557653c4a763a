# @package _global_
# Three rates by four warm-ups. Use it with -m and recipe=aquila.
hydra:
  sweeper:
    params:
      optim.lr: 3e-4,1e-5,6e-5
      optim.warmup: 0.008,0.02,0.1,0.2
