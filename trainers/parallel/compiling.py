"""`torch.compile` for each layer, which fuses its norms, rotation, SwiGLU and residual sums.

Layers of one kind share their compiled code, so the time that it takes does not grow with the depth.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

from manyhead.conf.families import is_sparse
from manyhead.conf.schema import Config
from manyhead.trainers.kernels.compiler import compiled, compiled_layer
from manyhead.trainers.parallel.expert.dispatch import routed_experts


def compile_layers(layers: list[Any], cfg: Config) -> None:
    """Call this before recomputation and offload wrap a `forward`: neither can be traced."""
    if compiled_layer.fused:
        for part in (part for layer in layers for part in _traceable_parts(layer, cfg)):
            part.forward = compiled(part.forward)


def _traceable_parts(layer: Any, cfg: Config) -> Iterator[nn.Module]:
    """Routers and indexers are watched through hooks that come and go, which compiled code would not notice."""
    has_indexer, has_experts = is_sparse(cfg.model.config), routed_experts(layer) is not None
    if not (has_indexer or has_experts or cfg.train.offload_attention or cfg.train.recompute == "mlp"):
        yield layer
        return
    yield from (layer.input_layernorm, layer.post_attention_layernorm)
    if not (has_indexer or cfg.train.offload_attention):
        yield layer.self_attn
    shared = (module for name, module in layer.mlp.named_children() if name in ("shared_expert", "shared_experts"))
    yield from shared if has_experts else [layer.mlp]
