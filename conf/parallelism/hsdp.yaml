# Hybrid sharding: each replica is sharded over its own ranks, and only gradients pass between replicas.
engine: torch
zero: 3
replicas: 2
