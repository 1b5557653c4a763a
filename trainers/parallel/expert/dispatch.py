"""The forward pass of a layer's routed experts. There is no capacity limit, so no token is ever dropped."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from manyhead.trainers.kernels.experts import grouped_linear, permute_tokens, unpermute_tokens
from manyhead.trainers.kernels.layers import swiglu
from manyhead.trainers.kernels.modules import is_silu
from manyhead.trainers.parallel.expert.exchange import Exchange
from manyhead.trainers.parallel.tensor import keep_slice
from manyhead.trainers.stopwatch import communicating

WAVES = 2  # the tokens travel in this many parts, so that one is on its way while another is computed


def routed_experts(layer: nn.Module) -> Any:
    """None in a dense layer."""
    return getattr(getattr(layer, "mlp", None), "experts", None)


def apply_expert_parallelism(layers: list[nn.Module], group: dist.ProcessGroup) -> None:
    for experts in filter(None, map(routed_experts, layers)):
        keep_slice(experts, "gate_up_proj", 0, group)
        keep_slice(experts, "down_proj", 0, group)
        experts.forward = partial(_across_ranks, experts, group) if group.size() > 1 else partial(_at_home, experts)


def keep_experts_at_home(layers: list[nn.Module], dtype: torch.dtype) -> None:
    """For a model that is not split. The experts compute in `dtype`, since autocast knows none of their kernels."""

    def forward(experts: Any, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        return _at_home(experts, hidden.to(dtype), choices, weights).to(hidden.dtype)

    for experts in filter(None, map(routed_experts, layers)):
        experts.forward = partial(forward, experts)


def tally(indices: Tensor, size: int) -> Tensor:
    """`torch.bincount`, without its wait for the device."""
    indices = indices.flatten()
    return indices.new_zeros(size).scatter_add_(0, indices, torch.ones_like(indices))


def _at_home(experts: Any, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    rows, places = permute_tokens(hidden, choices)
    return _weighted_sum(_compute(experts, rows, tally(choices, experts.num_experts)), places, weights)


def _across_ranks(experts: Any, group: dist.ProcessGroup, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    waves = choices.tensor_split(WAVES)
    # Both are [rank, wave, expert of the receiving rank].
    leaving = torch.stack([tally(wave, experts.num_experts).view(group.size(), -1) for wave in waves], dim=1)
    with communicating:
        dist.all_to_all_single(arriving := torch.empty_like(leaving), leaving, group=group)
    sent, received = torch.stack([leaving, arriving]).sum(dim=-1).mT.tolist()  # the one wait for the device

    outward, places = [], []
    for wave, tokens in enumerate(hidden.tensor_split(WAVES)):
        rows, its_places = permute_tokens(tokens, waves[wave])
        outward.append(Exchange(rows, sent[wave], received[wave], group))
        places.append(its_places)
    homeward = [
        Exchange(_serve(experts, exchange.wait(), arriving[:, wave]), received[wave], sent[wave], group)
        for wave, exchange in enumerate(outward)
    ]
    sums = [
        _weighted_sum(exchange.wait(), its_places, its_weights)
        for exchange, its_places, its_weights in zip(homeward, places, weights.tensor_split(WAVES), strict=True)
    ]
    return torch.cat(sums)


def _serve(experts: Any, rows: Tensor, counts: Tensor) -> Tensor:
    """The rows arrive by rank, and within a rank by expert: `counts` is [rank, expert]. They leave in that order."""
    labels = torch.arange(counts.size(1), device=rows.device).repeat(counts.size(0))
    rows, places = permute_tokens(rows, labels.repeat_interleave(counts.flatten(), output_size=len(rows))[:, None])
    return unpermute_tokens(_compute(experts, rows, counts.sum(dim=0)), places)


def _compute(experts: Any, rows: Tensor, counts: Tensor) -> Tensor:
    gate_and_up = grouped_linear(rows, experts.gate_up_proj.to(rows.dtype), counts)
    gate, up = gate_and_up.chunk(2, dim=-1)
    gated = swiglu(gate_and_up) if is_silu(experts.act_fn) else experts.act_fn(gate) * up
    return grouped_linear(gated, experts.down_proj.to(rows.dtype), counts)


def _weighted_sum(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    outputs = unpermute_tokens(rows, places).unflatten(0, weights.shape)
    return (outputs * weights[..., None]).sum(dim=1).to(outputs.dtype)
