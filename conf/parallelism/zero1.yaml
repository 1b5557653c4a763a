# DeepSpeed shards the optimizer.
engine: deepspeed
zero: 1
