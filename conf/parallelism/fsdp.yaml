# Weights, gradients and optimizer are sharded over all ranks.
engine: torch
zero: 3
