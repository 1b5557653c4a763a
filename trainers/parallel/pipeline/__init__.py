"""Pipeline parallelism: stages of consecutive layers, and the order in which micro-batches pass through them."""
