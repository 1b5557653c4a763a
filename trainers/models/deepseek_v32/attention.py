"""Latent attention over the keys that the lightning indexer selects, with the loss that teaches the indexer.

These classes take over the stock modules, whose weights and names stay as they are.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from transformers.models.deepseek_v32.modeling_deepseek_v32 import DeepseekV32Attention, DeepseekV32Indexer

from manyhead.conf.schema import Indexer
from manyhead.trainers.batches import PADDING
from manyhead.trainers.documents import Documents
from manyhead.trainers.kernels.layers import rotary_half, rotary_interleaved
from manyhead.trainers.kernels.sparse import NO_KEY, indexer_loss, select_keys, sparse_attention
from manyhead.trainers.parallel.context.ring import Ring
from manyhead.trainers.parallel.row_share import RowShare

Tensors = tuple[Tensor, ...]


def apply_sparse_attention(model: Any, settings: Indexer, tensor: dist.ProcessGroup) -> None:
    for layer in model.model.layers:
        attention = layer.self_attn
        attention.__class__, attention.indexer.__class__ = SparseAttention, LightningIndexer
        attention.stage, attention.tensor_group = settings.stage, tensor


class LightningIndexer(DeepseekV32Indexer):
    def forward(self, hidden: Tensor, query_latent: Tensor, rotation: Tensors, share: RowShare) -> Tensors:
        """The queries of this rank's own tokens, the keys of the whole row, and the weights of the queries' heads."""
        hidden, query_latent = hidden.detach(), query_latent.detach()  # the indexer's loss must not reach the model
        query = self.wq_b(share.own(query_latent)).unflatten(-1, (self.n_heads, self.head_dim))
        key = self.k_norm(self.wk(hidden))[:, :, None]
        weights = self.weights_proj(share.own(hidden)).float() * (self.n_heads * self.head_dim) ** -0.5
        query, key = self._rotate(query, *map(share.own, rotation)), self._rotate(key, *rotation)
        return query, share.whole_row(key.squeeze(2)), weights

    def _rotate(self, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        size = self.qk_rope_head_dim
        return torch.cat([rotary_half(heads[..., :size], cos, sin), heads[..., size:]], dim=-1)


class SparseAttention(DeepseekV32Attention):
    stage: str | None
    tensor_group: dist.ProcessGroup

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Tensors,
        documents: Documents | None,
        owners: Tensor,
        ring: Ring,
        **_: object,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and, while the indexer learns, its loss summed over this rank's own tokens."""
        is_dense = self.stage == "dense"
        hidden = hidden_states.detach() if is_dense else hidden_states  # nothing before it learns in the warm-up
        share = RowShare(hidden.size(1), documents, ring, self.tensor_group)
        rotation = tuple(angles[:, :, None] for angles in position_embeddings)
        by_head = self.kv_b_proj.weight.unflatten(0, (-1, self.qk_nope_head_dim + self.v_head_dim))
        key_up, value_up = by_head.split([self.qk_nope_head_dim, self.v_head_dim], dim=1)

        query_latent = self.q_a_layernorm(self.q_a_proj(hidden))
        queries, keys = self._queries(query_latent, key_up, rotation), self._keys(hidden, rotation, share)
        index = self.indexer(hidden, query_latent, rotation, share)
        chosen = None if is_dense else self._select(index, share)
        mixed, lse = self._attend(queries, keys, None if chosen is None else share.all_queries(chosen), share)

        loss = None
        if self.stage and self.training:
            loss = self._indexer_loss(queries, keys, lse, index, chosen, owners != PADDING, share)
        return self.o_proj(torch.einsum("rqhc,hvc->rqhv", mixed, value_up).flatten(2)), loss

    def _queries(self, query_latent: Tensor, key_up: Tensor, rotation: Tensors) -> Tensors:
        """With the keys' up-projection absorbed, so that every head reads the latent itself."""
        heads = self.q_b_proj(query_latent).unflatten(-1, (-1, self.qk_head_dim))
        query, rope = heads.split([self.qk_nope_head_dim, self.qk_rope_head_dim], dim=-1)
        return torch.einsum("rqhn,hnc->rqhc", query, key_up), rotary_interleaved(rope, *rotation)

    def _keys(self, hidden: Tensor, rotation: Tensors, share: RowShare) -> Tensors:
        sizes = [self.kv_lora_rank, self.qk_rope_head_dim]
        latent, rope = self.kv_a_proj_with_mqa(hidden).split(sizes, dim=-1)
        parts = self.kv_a_layernorm(latent), rotary_interleaved(rope[:, :, None], *rotation).squeeze(2)
        return share.whole_row(torch.cat(parts, dim=-1)).split(sizes, dim=-1)

    def _select(self, index: Tensors, share: RowShare) -> Tensor:
        query, key, weights = (tensor.detach() for tensor in index)
        count = self.indexer.index_topk
        parts = [
            select_keys(span.queries(query), span.keys(key), span.queries(weights), count, span.starts)
            for span in share.own_spans
        ]
        width = min(count, key.size(1))
        return torch.cat([F.pad(part, (0, width - part.size(-1)), value=NO_KEY) for part in parts], dim=1)

    def _attend(self, queries: Tensors, keys: Tensors, chosen: Tensor | None, share: RowShare) -> Tensors:
        (query, query_rope), (latent, key_rope) = queries, keys
        parts = [
            sparse_attention(
                span.queries(query),
                span.queries(query_rope),
                span.keys(latent),
                span.keys(key_rope),
                span.choices(chosen),
                self.scaling,
                span.starts,
            )
            for span in share.spans
        ]
        return parts[0] if len(parts) == 1 else tuple(torch.cat(each, dim=1) for each in zip(*parts, strict=True))

    def _indexer_loss(
        self,
        queries: Tensors,
        keys: Tensors,
        lse: Tensor,
        index: Tensors,
        chosen: Tensor | None,
        counted: Tensor,
        share: RowShare,
    ) -> Tensor:
        query, query_rope, lse = map(share.all_heads, (*queries, lse))
        latent, key_rope = (key.detach() for key in keys)
        index_query, index_key, weights = index
        parts = [
            indexer_loss(
                span.queries(query),
                span.queries(query_rope),
                span.keys(latent),
                span.keys(key_rope),
                span.queries(lse),
                span.queries(index_query),
                span.keys(index_key),
                span.queries(weights),
                span.choices(chosen),
                self.scaling,
                span.starts,
                span.queries(counted),
            )
            for span in share.own_spans
        ]
        return torch.stack(parts).sum()
