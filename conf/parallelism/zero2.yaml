# DeepSpeed shards the optimizer and the gradients.
engine: deepspeed
zero: 2
