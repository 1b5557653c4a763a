"""The functions that the stock attention modules call with their queries, keys and values."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from manyhead.trainers.kernels.attention import attention
from manyhead.trainers.parallel.context.ring import Ring, ring_attention
from manyhead.trainers.parallel.visibility import Visibility

LONGEST_MASK = 2048  # each layer keeps its length × length mask, so longer rows attend one document at a time


def apply_attention(model: Any) -> None:
    """The layers then take `documents` and `ring` as arguments, and no mask."""
    AttentionInterface.register("manyhead", _attend)
    model.set_attn_implementation("manyhead")


def apply_masked_attention(model: Any) -> None:
    """For a model that is run by its own `forward`, which makes the masks."""
    AttentionInterface.register("manyhead_masked", _attend_masked)
    AttentionMaskInterface.register("manyhead_masked", AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation("manyhead_masked")


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    documents: Tensor | None,
    ring: Ring,
    scaling: float,
    dropout: float,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    window = sliding_window or getattr(module, "sliding_window", None)  # Qwen2-MoE does not pass its own
    visibility = Visibility(query.size(2) * ring.size, documents, window)
    if ring.size > 1:
        return ring_attention(query, key, value, scaling, visibility, ring).transpose(1, 2), None
    if documents is not None and visibility.length > LONGEST_MASK and (window or math.inf) >= visibility.length:
        return _by_document(query, key, value, documents, scaling, dropout), None
    places = torch.arange(visibility.length, device=query.device)
    mask = None if visibility.is_only_causal else visibility.mask(places, places)
    return attention(query, key, value, mask, scaling, dropout), None


def _by_document(
    query: Tensor, key: Tensor, value: Tensor, documents: Tensor, scaling: float, dropout: float
) -> Tensor:
    rows = []
    for *row, numbers in zip(query.split(1), key.split(1), value.split(1), documents.cpu(), strict=True):
        lengths = numbers.unique_consecutive(return_counts=True)[1].tolist()
        parts = zip(*(tensor.split(lengths, dim=2) for tensor in row), strict=True)
        rows.append(torch.cat([attention(q, k, v, None, scaling, dropout) for q, k, v in parts], dim=1))
    return torch.cat(rows)


def _attend_masked(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float,
    dropout: float,
    **_: object,
) -> tuple[Tensor, None]:
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotation leaves them in fp32
    return attention(query, key, value, attention_mask, scaling, dropout), None
