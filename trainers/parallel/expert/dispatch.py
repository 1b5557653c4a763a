"""The forward pass of a layer's routed experts. There is no capacity limit, so no token is ever dropped."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from manyhead.trainers.parallel.expert.exchange import Exchange
from manyhead.trainers.parallel.tensor import keep_slice

WAVES = 2  # the tokens travel in this many parts, so that one is on its way while another is computed


def routed_experts(layer: nn.Module) -> Any:
    """None in a dense layer."""
    return getattr(getattr(layer, "mlp", None), "experts", None)


def apply_expert_parallelism(layers: list[nn.Module], group: dist.ProcessGroup) -> None:
    for experts in filter(None, map(routed_experts, layers)):
        keep_slice(experts, "gate_up_proj", 0, group)
        keep_slice(experts, "down_proj", 0, group)
        experts.forward = partial(_across_ranks, experts, group) if group.size() > 1 else partial(_at_home, experts)


def tally(indices: Tensor, size: int) -> Tensor:
    """`torch.bincount`, without its wait for the device."""
    indices = indices.flatten()
    return indices.new_zeros(size).scatter_add_(0, indices, torch.ones_like(indices))


class _Sorting:
    """One row for each of a token's choices, in the order of the experts."""

    def __init__(self, choices: Tensor) -> None:
        self.shape, self.order = choices.shape, choices.flatten().argsort(stable=True)

    def spread(self, hidden: Tensor) -> Tensor:
        return hidden.index_select(0, self.order // self.shape[1])

    def restore(self, rows: Tensor) -> Tensor:
        """[tokens, choices, width]"""
        return rows.index_select(0, self.order.argsort()).unflatten(0, self.shape)


def _at_home(experts: Any, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    sorting = _Sorting(choices)
    rows = _compute(experts, sorting.spread(hidden), tally(choices, experts.num_experts))
    return _weighted_sum(sorting.restore(rows), weights)


def _across_ranks(experts: Any, group: dist.ProcessGroup, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    waves = choices.tensor_split(WAVES)
    # Both are [rank, wave, expert of the receiving rank].
    leaving = torch.stack([tally(wave, experts.num_experts).view(group.size(), -1) for wave in waves], dim=1)
    dist.all_to_all_single(arriving := torch.empty_like(leaving), leaving, group=group)
    sent, received = torch.stack([leaving, arriving]).sum(dim=-1).mT.tolist()  # the one wait for the device

    sortings = [_Sorting(wave) for wave in waves]
    outward = [
        Exchange(sortings[wave].spread(tokens), sent[wave], received[wave], group)
        for wave, tokens in enumerate(hidden.tensor_split(WAVES))
    ]
    homeward = [
        Exchange(_serve(experts, exchange.wait(), arriving[:, wave]), received[wave], sent[wave], group)
        for wave, exchange in enumerate(outward)
    ]
    sums = [
        _weighted_sum(sorting.restore(exchange.wait()), its_weights)
        for sorting, exchange, its_weights in zip(sortings, homeward, weights.tensor_split(WAVES), strict=True)
    ]
    return torch.cat(sums)


def _serve(experts: Any, rows: Tensor, counts: Tensor) -> Tensor:
    """The rows arrive by rank, and within a rank by expert: `counts` is [rank, expert]. They leave in that order."""
    labels = torch.arange(counts.size(1), device=rows.device).repeat(counts.size(0))
    sorting = _Sorting(labels.repeat_interleave(counts.flatten(), output_size=len(rows))[:, None])
    return sorting.restore(_compute(experts, sorting.spread(rows), counts.sum(dim=0))).squeeze(1)


def _compute(experts: Any, rows: Tensor, counts: Tensor) -> Tensor:
    gate, up = _grouped_linear(rows, experts.gate_up_proj, counts).chunk(2, dim=-1)
    return _grouped_linear(experts.act_fn(gate) * up, experts.down_proj, counts)


def _grouped_linear(rows: Tensor, matrices: Tensor, counts: Tensor) -> Tensor:
    """Matrices that get no rows get a gradient of zeros, and so still take their step of weight decay and momentum."""
    aligned = all(size * matrices.itemsize % 16 == 0 for size in matrices.shape[1:])
    if aligned and len(rows):
        return F.grouped_mm(rows, matrices.mT, offs=counts.cumsum(0, dtype=torch.int32))
    return torch.cat([F.linear(*pair) for pair in zip(rows.split(counts.tolist()), matrices, strict=True)])


def _weighted_sum(outputs: Tensor, weights: Tensor) -> Tensor:
    return (outputs * weights[..., None]).sum(dim=1).to(outputs.dtype)
