"""The parts of the `deepspeed` engine that import DeepSpeed, which only a worker may do."""
