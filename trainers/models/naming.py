"""Between the names of a model in memory and those of its released checkpoints, such as one tensor per expert.

The tables are transformers' own. This is the only module that touches its conversion machinery.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

Reader = Callable[[str, slice], Tensor]  # rows of a stored tensor


@dataclass
class Origin:
    """The stored tensors that one weight is made from, or several weights where a fused tensor is split."""

    model: Any
    name: str
    converter: Any = None
    keys: dict[str | None, list[str]] = field(default_factory=lambda: defaultdict(list))  # by pattern

    def stored_names(self) -> list[str]:
        return [key for keys in self.keys.values() for key in keys]

    def assemble(self, read: Reader, rows: slice = slice(None)) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.name: read(self.stored_names()[0], rows)}
        converter = deepcopy(self.converter)
        first = converter.operations[0]
        stacks = isinstance(first, MergeModulelist) and len(converter.target_patterns) == 1
        for pattern, keys in self.keys.items():
            for key in keys[rows] if stacks else keys:  # a row of a stack is one expert: skip those of other ranks
                converter.add_tensor(self.name, key, pattern, read(key, slice(None)))
        made = converter.convert(self.name, model=self.model, config=self.model.config)
        made = {name: values[0] if isinstance(values, list) else values for name, values in made.items()}
        return made if stacks else {name: values[rows] for name, values in made.items()}


def origins(model: Any, stored_names: Iterable[str]) -> list[Origin]:
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    expected = model.state_dict()

    found: dict[str, Origin] = {}
    for key in sorted(stored_names, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, expected)
        if name not in expected and key in expected:
            name, pattern = key, None
        found.setdefault(name, Origin(model, name, by_pattern.get(pattern))).keys[pattern].append(key)
    return list(found.values())


def released(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """These weights as `save_pretrained` would store them."""
    return revert_weight_conversion(model, weights)
