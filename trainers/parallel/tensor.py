"""Tensor parallelism, with sequence parallelism.

Attention, dense MLPs and the head work on the whole sequence with a slice of their weights. Everything between
them, MoE blocks included, works on a slice of the sequence with whole weights. Slices are plain tensors, so the
stock modules run on them unchanged.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from manyhead.conf.families import Family
from manyhead.trainers.head import Vocabulary, fuse_with_loss
from manyhead.trainers.stopwatch import communicating


def apply_tensor_parallelism(model: Any, family: Family, group: dist.ProcessGroup, dtype: torch.dtype) -> None:
    _split_vocabulary(model.model.embed_tokens, model.lm_head, group, dtype)
    for layer in model.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        by_head = [projection for name in family.by_head if (projection := getattr(attention, name, None))]
        _split_block(attention, by_head, attention.o_proj, group)
        if not hasattr(mlp, "experts"):
            _split_block(mlp, [mlp.gate_proj, mlp.up_proj], mlp.down_proj, group)


def own_range(size: int, group: dist.ProcessGroup) -> range:
    """This rank's indices, cut as DTensor cuts them: where the size does not divide, the last ranks get fewer."""
    share = math.ceil(size / group.size())
    return range(size)[group.rank() * share : (group.rank() + 1) * share]


def keep_slice(module: nn.Module, name: str, dim: int, group: dist.ProcessGroup) -> None:
    if (whole := getattr(module, name)) is not None:
        mine = own_range(whole.size(dim), group)
        setattr(module, name, nn.Parameter(whole.narrow(dim, mine.start, len(mine)).contiguous(), whole.requires_grad))


@torch.compiler.disable
def gather_sequence(part: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The ranks' parts, joined in the second dimension. Each part's gradient is summed over the ranks."""
    return _Gather.apply(part, group)


@torch.compiler.disable
def _scatter_sequence(term: Tensor, group: dist.ProcessGroup) -> Tensor:
    return _Scatter.apply(term, group)


def _split_block(block: nn.Module, first: list[nn.Linear], last: nn.Linear, group: dist.ProcessGroup) -> None:
    for projection in first:
        keep_slice(projection, "weight", 0, group)
        keep_slice(projection, "bias", 0, group)
    keep_slice(last, "weight", 1, group)
    _gather_input(block, group)

    def sum_and_scatter(inputs: Tensor) -> Tensor:
        outputs = _scatter_sequence(F.linear(inputs, last.weight), group)
        return outputs if last.bias is None else outputs + last.bias

    last.forward = sum_and_scatter  # type: ignore[assignment]


def _split_vocabulary(embedding: nn.Embedding, head: nn.Linear, group: dist.ProcessGroup, dtype: torch.dtype) -> None:
    mine, padding = own_range(embedding.num_embeddings, group), embedding.padding_idx
    vocabulary = Vocabulary(mine, group)
    padding = padding - mine.start if padding is not None and padding in mine else None
    tied = head.weight is embedding.weight
    keep_slice(embedding, "weight", 0, group)
    keep_slice(head, "weight", 0, group)
    if tied:
        head.weight = embedding.weight
    fuse_with_loss(head, dtype, vocabulary)
    _gather_input(head, group)

    def look_up(tokens: Tensor) -> Tensor:
        indices, elsewhere = vocabulary.locate(tokens)
        vectors = F.embedding(indices, embedding.weight, padding)
        return _scatter_sequence(vectors.masked_fill(elsewhere[..., None], 0), group)

    embedding.forward = look_up  # type: ignore[assignment]


def _gather_input(block: nn.Module, group: dist.ProcessGroup) -> None:
    """Inside `forward` and not in a hook, so that recomputation keeps only a slice of the input."""
    forward = block.forward
    block.forward = lambda hidden_states, *more, **rest: forward(gather_sequence(hidden_states, group), *more, **rest)


@communicating
def _gather(hidden: Tensor, group: dist.ProcessGroup) -> Tensor:
    slices = [torch.empty_like(hidden, memory_format=torch.contiguous_format) for _ in range(group.size())]
    dist.all_gather(slices, hidden.contiguous(), group)
    return torch.cat(slices, dim=1)


@communicating
def _scatter(hidden: Tensor, group: dist.ProcessGroup) -> Tensor:
    slices = [part.contiguous() for part in hidden.chunk(group.size(), dim=1)]
    dist.reduce_scatter(total := torch.empty_like(slices[0]), slices, group=group)
    return total


class _Gather(torch.autograd.Function):
    """From each rank's slice of the sequence to the whole of it."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return _gather(hidden, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _scatter(gradient, ctx.group), None


class _Scatter(torch.autograd.Function):
    """From each rank's term of a sum to its slice of the total."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return _scatter(hidden, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _gather(gradient, ctx.group), None
