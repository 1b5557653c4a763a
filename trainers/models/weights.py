"""Sources of weights, read a part at a time so that no rank needs the whole model."""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor


class Weights(Protocol):
    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        """A range of the first dimension of the weight that the stock model knows by this name."""


def rows_of(values: Tensor, rows: slice) -> Tensor:
    """A scalar has no rows, and is always read whole."""
    return values[rows] if values.ndim else values


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def fill(tensors: Mapping[str, Tensor], weights: Weights) -> None:
    """Give each tensor, or this rank's shard of it, its values."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, DTensor):
            tensor.copy_(weights.read(name))
        elif tensor.to_local().numel():
            (shard,) = tensor.__create_chunk_list__()
            rows, *others = (slice(start, start + size) for start, size in zip(shard.offsets, shard.sizes, strict=True))
            tensor.to_local().copy_(weights.read(name, rows)[:, *others])
