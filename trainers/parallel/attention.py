"""The function that the stock attention modules call with their queries, keys and values."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from manyhead.trainers.parallel.context.ring import Ring, ring_attention
from manyhead.trainers.parallel.visibility import Visibility


def apply_attention(model: Any) -> None:
    """The layers then take `documents` and `ring` as arguments, and no mask."""
    AttentionInterface.register("manyhead", _attend)
    model.set_attn_implementation("manyhead")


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
    places = torch.arange(visibility.length, device=query.device)
    mask = None if visibility.is_only_causal else visibility.mask(places, places)
    return AttentionInterface()["sdpa"](module, query, key, value, mask, dropout=dropout, scaling=scaling)
