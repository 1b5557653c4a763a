"""Context parallelism: each rank holds two chunks of every row, and keys and values go round a ring."""
