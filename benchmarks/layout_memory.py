"""What the fullest rank keeps under each layout, on CPU in fp32. Run `python -m benchmarks.layout_memory`."""

import weakref
from collections import Counter
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from manyhead.trainers.batches import collate
from manyhead.trainers.data.sample import Sample
from manyhead.trainers.engines.base import MODEL, MOMENTS
from manyhead.trainers.engines.torch_engine import TorchEngine
from manyhead.trainers.models.initial import InitialWeights
from manyhead.trainers.models.weights import local_part
from manyhead.trainers.world import World
from tests.support.ranks import on_ranks
from tests.support.training import config

LENGTH, MICRO_BATCHES = 128, 4
DENSE = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}
MODELS = {
    "dense": DENSE,
    "moe": {
        **DENSE,
        "model_type": "mixtral",
        "intermediate_size": 96,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
}
LAYOUTS = {  # by number of ranks
    1: [
        "dense",
        "dense train.recompute=layer",
        "dense train.recompute=mlp",
        "dense train.offload_attention=true",
        "dense train.recompute=mlp train.offload_attention=true",
        "moe",
    ],
    **{
        ranks: [
            "dense parallelism.zero=1",
            *(f"dense parallelism.{degree}={ranks}" for degree in ("tp", "pp", "cp")),
            f"moe parallelism.ep={ranks}",
        ]
        for ranks in (2, 4)
    },
}


class Activations:
    """The peak of the bytes that autograd holds for the backward pass, weights aside. Views count once."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.holders: Counter[tuple[int, int]] = Counter()
        self.peak = 0

    def pack(self, tensor: Tensor) -> Tensor:
        held, storage = tensor.detach(), tensor.untyped_storage()
        if all(storage is not weight.untyped_storage() for weight in self.model.parameters()):
            key = storage.data_ptr(), storage.nbytes()
            self.holders[key] += 1
            weakref.finalize(held, self.holders.subtract, [key])
            self.peak = max(self.peak, sum(size for _, size in +self.holders))
        return held


def measure(world: World, layouts: list[str]) -> dict[str, list[float]]:
    """Bytes of weights, of Adam's moments and of activations."""
    return {layout: world.max(*_bytes(world, *layout.split())) for layout in layouts}


def _bytes(world: World, model: str, *overrides: str) -> tuple[int, int, int]:
    settings: dict[str, Any] = {"cluster.devices": world.size, "train.seq_len": LENGTH}
    for key, value in (override.split("=") for override in overrides):
        settings[key] = int(value) if value.isdigit() else value == "true" or value
    cfg = config(settings, MODELS[model])
    engine = TorchEngine(cfg, world)
    engine.load_weights(InitialWeights(cfg))

    rows = np.random.default_rng(engine.data_rank).integers(DENSE["vocab_size"], size=(MICRO_BATCHES, LENGTH))
    batches = [collate([Sample(row, row, np.arange(LENGTH))], pack=False) for row in rows]
    activations = Activations(engine.model.modules)
    with saved_tensors_hooks(activations.pack, lambda held: held):
        engine.forward_backward(batches, rows.size, 1.0)

    sizes = {name: local_part(tensor).untyped_storage().nbytes() for name, tensor in engine.state().items()}
    weights, moments = (sum(size for name, size in sizes.items() if name.startswith(kind)) for kind in (MODEL, MOMENTS))
    return weights, moments, activations.peak


def main() -> None:
    print("| Ranks | Model and layout | Weights, KiB | Optimizer, KiB | Activations, KiB |\n|---|---|---|---|---|")
    for ranks, layouts in LAYOUTS.items():
        for layout, figures in on_ranks(ranks, measure, layouts).items():
            print(f"| {ranks} | {layout} | {' | '.join(f'{size / 1024:.0f}' for size in figures)} |")


if __name__ == "__main__":
    main()
