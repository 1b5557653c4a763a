"""Attention of some queries to some of their keys, with the log-sum-exp by which such blocks are merged.

Tensors are [rows, heads, length, size]. Keys and values may have fewer heads, and values another size.
`backward` takes the output and log-sum-exp over all keys, and returns this block's share of the gradients.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from manyhead.trainers.accelerator import Accelerator
from manyhead.trainers.parallel.visibility import Visibility


@dataclass(frozen=True)
class Flash:
    """The device's fused kernel, which knows no mask but the causal one."""

    accelerator: Accelerator
    scale: float
    causal: bool

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        output, lse = self.accelerator.flash_attention(_equally_wide(query, key, value), self.causal, self.scale)
        return output[..., : value.size(-1)], lse

    def backward(
        self, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, gradient: Tensor
    ) -> list[Tensor]:
        *qkv, output, gradient = _equally_wide(query, key, value, output, gradient)
        backward = self.accelerator.flash_attention_backward
        gradients = backward(gradient, qkv, output, lse.contiguous(), self.causal, self.scale)
        return [wide[..., : tensor.size(-1)] for wide, tensor in zip(gradients, (query, key, value), strict=True)]


@dataclass(frozen=True)
class Tiled:
    """Plain fp32 operations on a few queries at a time, for any mask on any device."""

    visibility: Visibility
    scale: float
    query_places: Tensor
    key_places: Tensor
    tile: int = 128

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value = _for_every_head(query, key, value)
        outputs, lses = [], []
        for _, scores in self._scores(query, key):
            lses.append(lse := scores.logsumexp(dim=-1))
            outputs.append((scores - lse.nan_to_num()[..., None]).exp() @ value)  # -inf where it sees no key here
        return torch.cat(outputs, dim=2), torch.cat(lses, dim=2)

    def backward(
        self, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, gradient: Tensor
    ) -> list[Tensor]:
        key_heads, gradient = key.size(1), gradient.float()
        query, key, value = _for_every_head(query, key, value)
        of_query, of_key, of_value = (torch.zeros_like(tensor) for tensor in (query, key, value))
        mean = (gradient * output).sum(dim=-1, keepdim=True)
        for tile, scores in self._scores(query, key):
            weights = (scores - lse[:, :, tile, None]).exp()
            of_scores = weights * (gradient[:, :, tile] @ value.mT - mean[:, :, tile]) * self.scale
            of_query[:, :, tile] = of_scores @ key
            of_key += of_scores.mT @ query[:, :, tile]
            of_value += weights.mT @ gradient[:, :, tile]
        return [of_query, *(shared.unflatten(1, (key_heads, -1)).sum(dim=2) for shared in (of_key, of_value))]

    def _scores(self, query: Tensor, key: Tensor) -> Iterator[tuple[slice, Tensor]]:
        for start in range(0, query.size(2), self.tile):
            tile = slice(start, start + self.tile)
            visible = self.visibility.mask(self.query_places[tile], self.key_places)
            yield tile, (query[:, :, tile] @ key.mT * self.scale).masked_fill_(~visible, -math.inf)


def _equally_wide(*tensors: Tensor) -> list[Tensor]:
    """Zeros change no product, and make latent attention's unequal head sizes fit the kernel."""
    size = 8 * math.ceil(max(tensor.size(-1) for tensor in tensors) / 8)
    return [tensor if tensor.size(-1) == size else F.pad(tensor, (0, size - tensor.size(-1))) for tensor in tensors]


def _for_every_head(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    repeats = query.size(1) // key.size(1)
    return [query.float(), *(shared.float().repeat_interleave(repeats, dim=1) for shared in (key, value))]
