"""Initial weights that depend only on the seed, the parameter's name and a block's index.

The model's own class says how each weight is drawn. Its initialisation runs on the meta device, where
it costs nothing; what it does to each parameter is recorded, and replayed on the blocks that a rank needs.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.initialization import TORCH_INIT_FUNCTIONS

from manyhead.conf.errors import Refusal
from manyhead.conf.schema import Config
from manyhead.trainers.models.seeds import derived_seed
from manyhead.trainers.models.skeleton import skeleton

BLOCK = 2**16  # elements; part of what a seed means, so it can never change
OVERWRITING = {"normal_", "uniform_", "fill_", "zero_", "trunc_normal_"}
ELEMENTWISE = OVERWRITING | {"mul_", "div_", "add_", "sub_", "clamp_"}
OUTPUT_PROJECTIONS = ("o_proj.weight", "down_proj.weight", "experts.down_proj")


@dataclass(frozen=True)
class Operation:
    """Something done in place to a range of a flattened parameter."""

    start: int
    stop: int
    apply: Callable[[Tensor], object]


class InitialWeights:
    def __init__(self, cfg: Config) -> None:
        self.seed, self.init = cfg.train.seed, cfg.model.init
        model = skeleton(cfg.model.config)
        self.shapes = {name: weight.shape for name, weight in model.named_parameters()}
        self.layers = model.config.get_text_config().num_hidden_layers if self.init.scale_by_depth else None
        if self.layers and not any(name.endswith(OUTPUT_PROJECTIONS) for name in self.shapes):
            raise Refusal("model.init.scale_by_depth needs modules named o_proj and down_proj. Set it to false.")

        with _Recorder(model) as recorder, patch.dict(TORCH_INIT_FUNCTIONS, trunc_normal_=recorder.trunc_normal):
            model.initialize_weights()
        self.operations = recorder.operations
        self.whole = self._draw_whole(cfg, {name for name in self.shapes if not recorder.can_replay(name)})

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        if name in self.whole:
            values = self.whole[name][rows] if self.whole[name].ndim else self.whole[name]
        else:
            first, last, _ = rows.indices(self.shapes[name][0])
            row_shape = self.shapes[name][1:]
            values = self._elements(name, first * row_shape.numel(), last * row_shape.numel()).view(-1, *row_shape)

        if self.layers and name.endswith(OUTPUT_PROJECTIONS):
            return values / math.sqrt(2 * self.layers)
        if self.init.norm_weight and name.endswith("norm.weight"):
            return torch.full_like(values, self.init.norm_weight)
        return values

    def _elements(self, name: str, start: int, stop: int) -> Tensor:
        origin = start - start % BLOCK
        blocks = torch.empty(math.ceil((stop - origin) / BLOCK), BLOCK)
        with torch.random.fork_rng(devices=[]):
            for offset, block in zip(range(origin, stop, BLOCK), blocks, strict=True):
                torch.default_generator.manual_seed(derived_seed(self.seed, name, offset // BLOCK))
                for operation in self.operations[name]:
                    part = block[max(operation.start - offset, 0) : max(operation.stop - offset, 0)]
                    if part.numel():
                        operation.apply(part)
        return blocks.flatten()[start - origin : stop - origin]

    def _draw_whole(self, cfg: Config, names: set[str]) -> dict[str, Tensor]:
        """Buffers, and the few small parameters, such as Mamba's time steps, that are computed and not drawn."""
        model = skeleton(cfg.model.config)
        for name in names:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, nn.Parameter(torch.full(self.shapes[name], math.nan)))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derived_seed(self.seed))
            model.initialize_weights()
        whole = {name: model.get_parameter(name).detach() for name in names}
        if unset := sorted(name for name, values in whole.items() if values.isnan().any()):
            raise Refusal(f"transformers has no initial values for {', '.join(unset[:3])}. Give model.pretrained.")
        return whole | dict(model.named_buffers())


class _Recorder(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.parameters = {weight.untyped_storage(): (name, weight) for name, weight in model.named_parameters()}
        self.operations: dict[str, list[Operation]] = defaultdict(list)
        self.covered: set[str] = set()  # every element has a value that the recorded operations give

    def can_replay(self, name: str) -> bool:
        return name in self.covered

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.is_mutable and self._record(func.overloadpacket.__name__, func, *args, **(kwargs or {})):
            return args[0]
        return func(*args, **(kwargs or {}))

    def trunc_normal(self, tensor: Tensor, **options: Any) -> Tensor:
        """torch's own returns at once for a meta tensor, with nothing to record."""
        self._record("trunc_normal_", nn.init.trunc_normal_, tensor, **options)
        return tensor

    def _record(self, kind: str, function: Callable[..., object], target: Any, /, *args: Any, **kwargs: Any) -> bool:
        if not isinstance(target, Tensor) or target.untyped_storage() not in self.parameters:
            return False
        name, weight = self.parameters[target.untyped_storage()]
        scalars_only = not any(isinstance(argument, Tensor) for argument in (*args, *kwargs.values()))
        if not (kind in ELEMENTWISE and scalars_only and target.is_contiguous() and weight.ndim):
            self.covered.discard(name)
            return True
        if kind in OVERWRITING and target.numel() == weight.numel():
            self.operations[name].clear()
            self.covered.add(name)
        start = int(target.storage_offset())
        self.operations[name].append(
            Operation(start, start + target.numel(), lambda part: function(part, *args, **kwargs))
        )
        return True
