# Submits a batch job of cluster.nodes nodes. cluster.slurm holds the partition, the time limit and the like.
kind: slurm
