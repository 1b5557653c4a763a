# DeepSpeed shards the optimizer, the gradients and the weights.
engine: deepspeed
zero: 3
