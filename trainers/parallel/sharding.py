"""Data parallelism. Plain replication is FSDP with shards of one rank, so every layout has the same arithmetic."""

from typing import cast

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from manyhead.conf.schema import Config
from manyhead.trainers.accelerator import DTYPES, Accelerator
from manyhead.trainers.models.build import decoder_layers


def apply_sharding(model: nn.Module, cfg: Config, accelerator: Accelerator) -> None:
    layout = cfg.parallelism
    replicas = layout.replicas if layout.zero else cfg.world_size
    shape = (replicas, cfg.world_size // replicas)
    mesh = init_device_mesh(accelerator.device.type, shape, mesh_dim_names=("replicate", "shard"))
    offload = OffloadPolicy() if layout.offload == "none" else CPUOffloadPolicy(accelerator.pins_memory)
    for unit in [*decoder_layers(model), model]:
        fully_shard(
            unit,
            mesh=mesh if replicas > 1 else mesh["shard"],
            reshard_after_forward=layout.zero == 3 and unit is not model,  # the root's backward pass comes first
            mp_policy=MixedPrecisionPolicy(DTYPES[cfg.train.precision], reduce_dtype=torch.float32),
            offload_policy=offload,
        )


def materialize(model: nn.Module, cfg: Config, device: torch.device) -> None:
    """Give the shards memory, and move the buffers, which already have their values, to the device."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    model.to_empty(device=device if cfg.parallelism.offload == "none" else "cpu")
    for name, buffer in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, buffer.to(device))


def begin_micro_batch(model: nn.Module, cfg: Config, last: bool) -> None:
    """Leave to a step's last micro-batch whatever communication the memory that is kept anyway allows."""
    root, zero = cast(FSDPModule, model), cfg.parallelism.zero
    root.set_requires_gradient_sync(last or zero >= 2)
    root.set_requires_all_reduce(last)
    root.set_reshard_after_backward(last or zero == 3)
