"""Sorting tokens by expert, and the experts' matrix products."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from manyhead.trainers.kernels.registry import kernel


@kernel
def permute_tokens(tokens: Tensor, choices: Tensor) -> tuple[Tensor, Tensor]:
    """One row for each of the [tokens, k] choices, in the order of the experts, and the place of each choice's row."""
    order = choices.flatten().argsort(stable=True)
    return tokens.index_select(0, order // choices.size(1)), order.argsort()


@kernel
def unpermute_tokens(rows: Tensor, places: Tensor) -> Tensor:
    """The rows in the order of the choices again."""
    return rows.index_select(0, places)


@kernel
def grouped_linear(rows: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    """Each of the [experts, out, in] matrices takes the next `count` rows.

    One that gets no rows gets a gradient of zeros, and so still takes its step of weight decay and momentum.
    """
    return torch.cat([F.linear(*pair) for pair in zip(rows.split(counts.tolist()), matrices, strict=True)])


@grouped_linear.fused_by_torch
def _grouped_mm(rows: Tensor, matrices: Tensor, counts: Tensor) -> Any:
    if any(size * matrices.itemsize % 16 for size in matrices.shape[1:]):
        return NotImplemented
    return F.grouped_mm(rows, matrices.mT, offs=counts.cumsum(0, dtype=torch.int32))
