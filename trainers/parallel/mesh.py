"""Three views of the same ranks. The dimensions that talk most come last, where ranks share a node.

tokens           pipeline × data × context × tensor
dense weights    pipeline × replicate × shard × split, where the split is `tp`
experts          pipeline × replicate × shard × split, where the split is `ep`
"""

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from manyhead.conf.schema import Config


class WeightMesh:
    """A weight is split for computing. FSDP then shards each slice for keeping, and replicates the shards."""

    def __init__(self, cfg: Config, device_type: str, split: int) -> None:
        layout = cfg.parallelism
        holders = cfg.world_size // (layout.pp * split)
        replicas = layout.replicas if layout.zero else holders
        shape = (layout.pp, replicas, holders // replicas, split)
        mesh = init_device_mesh(device_type, shape, mesh_dim_names=("pipeline", "replicate", "shard", "split"))

        self.split = mesh.get_group("split")
        self.fsdp = mesh["replicate", "shard"] if replicas > 1 else mesh["shard"]
        # The same ranks in the order of the cuts, so that plain Shard placements describe a shard of a slice.
        cuts = ("replicate", "split", "shard")
        self.stored = DeviceMesh.from_group(
            [mesh.get_group(name) for name in cuts],
            device_type if layout.offload == "none" else "cpu",
            mesh.mesh[mesh.get_local_rank("pipeline")].transpose(1, 2).contiguous(),
            mesh_dim_names=cuts,
        )


class Meshes:
    def __init__(self, cfg: Config, device_type: str) -> None:
        layout = cfg.parallelism
        shape = (layout.pp, cfg.data_parallel_size, layout.cp, layout.tp)
        tokens = init_device_mesh(device_type, shape, mesh_dim_names=("pipeline", "data", "context", "tensor"))

        self.data_rank = tokens.get_local_rank("data")
        self.pipeline, self.context = tokens.get_group("pipeline"), tokens.get_group("context")
        self.dense = WeightMesh(cfg, device_type, layout.tp)
        self.experts = WeightMesh(cfg, device_type, layout.ep) if layout.ep != layout.tp else self.dense
        self.tensor = self.dense.split
        # The ranks that share a row between them, and the first and last ranks of a pipeline.
        self.sequence = _own_group(tokens.mesh.reshape(-1, layout.cp * layout.tp).tolist())
        self.pipeline_ends = _own_group(tokens.mesh[sorted({0, layout.pp - 1})].flatten(1).T.tolist())


def _own_group(groups: list[list[int]]) -> dist.ProcessGroup:
    return dist.new_subgroups_by_enumeration(groups)[0]
