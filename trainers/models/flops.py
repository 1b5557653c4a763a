"""Floating-point operations of a step, counted as Megatron-LM 0.8 does: see docs/run-folder.md."""

from collections.abc import Iterable
from typing import Any

from manyhead.trainers.models.build import decoder_layers
from manyhead.trainers.models.skeleton import skeleton

ROUTERS = ("gate.weight", "router.weight")


class FlopCounter:
    def __init__(self, fields: dict[str, Any]) -> None:
        model = skeleton(fields)
        config = model.config.get_text_config()
        self.parameters = sum(weight.numel() for weight in model.parameters())

        active = float(model.get_output_embeddings().weight.numel())
        layers = decoder_layers(model)
        for layer in layers:
            for name, weight in layer.named_parameters():
                if weight.ndim == 3 and "experts" in name:
                    active += weight[0].numel() * getattr(config, "num_experts_per_tok", len(weight))
                elif weight.ndim > 1 and not name.endswith(ROUTERS):
                    active += weight.numel()
        self.per_token = 6 * active
        attending = [index for index, layer in enumerate(layers) if _has_attention(layer)]
        configs = config.per_layer_config if config.is_heterogeneous else [config] * len(layers)
        self.per_pair = 6 * sum(_attention_width(configs[index]) for index in attending)

    def count(self, lengths: Iterable[int]) -> float:
        """Forward and backward, for samples of these lengths. Every query is counted against every key."""
        return sum(length * self.per_token + length * length * self.per_pair for length in lengths)


def _has_attention(layer: Any) -> bool:
    """Hybrid models have layers without it, whose cost is linear in the length."""
    return any(type(module).__name__.endswith(("Attention", "MLA")) for module in layer.modules())


def _attention_width(config: Any) -> int:
    """The sizes of a key and of a value, summed over the heads."""
    if not (heads := getattr(config, "num_attention_heads", None)):
        return 0
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads * sum(getattr(config, name, None) or size for name in ("qk_head_dim", "v_head_dim"))
