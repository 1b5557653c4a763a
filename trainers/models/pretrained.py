"""Weights from a Hugging Face folder. No code in it is run, and no weight is ever left random."""

import re
from functools import lru_cache
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import safe_open
from torch import Tensor

from manyhead.conf.errors import Refusal, refuse_any
from manyhead.trainers.models.build import first_names, named_weights
from manyhead.trainers.models.folder import weight_files
from manyhead.trainers.models.naming import Origin, origins
from manyhead.trainers.models.skeleton import skeleton

# Older checkpoints store what the model now computes.
DERIVED = [r"rotary_emb\.inv_freq$", r"\.(attn|attention)\.(masked_)?bias$"]
PLAIN_DTYPES = {torch.float64, torch.float32, torch.bfloat16, torch.float16}


class PretrainedWeights:
    def __init__(self, folder: Path, fields: dict[str, Any]) -> None:
        self.open = lru_cache(maxsize=4)(_open)
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, list[int]] = {}
        for file in weight_files(folder):
            for key, stored in self.open(file).items():
                self.files[key] = file
                self.shapes[key] = list(stored.shape) if isinstance(stored, Tensor) else stored.get_shape()

        model = skeleton(fields)
        self.origins: dict[str, tuple[Origin, str]] = {}
        found: dict[str, torch.Size] = {}
        for origin in origins(model, self.files):
            for name, blank in self._blanks(origin, folder).items():
                self.origins[name], found[name] = (origin, name), blank.shape
        self._take_tied_names(model, found)
        refuse_any(_mismatches(model, found, folder))
        for name, _ in model.named_parameters():
            self._refuse_quantised(self.origins[name][0].stored_names()[0])

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        origin, made_as = self.origins[name]
        return origin.assemble(self._stored, rows)[made_as]

    def _stored(self, key: str, rows: slice) -> Tensor:
        stored = self.open(self.files[key])[key]
        return stored[rows] if self.shapes[key] else stored[...]

    def _refuse_quantised(self, key: str) -> None:
        if (dtype := self._stored(key, slice(1)).dtype) not in PLAIN_DTYPES:
            raise Refusal(f"{key} in {self.files[key]} is quantised, as {dtype}. Give the unquantised model.")

    def _blanks(self, origin: Origin, folder: Path) -> dict[str, Tensor]:
        try:
            return origin.assemble(lambda key, _: torch.empty(self.shapes[key], device="meta"))
        except (RuntimeError, ValueError) as error:
            raise Refusal(f"The parts of {origin.name} in {folder} do not fit together: {error}") from error

    def _take_tied_names(self, model: Any, found: dict[str, torch.Size]) -> None:
        """A tied weight may be stored under either of its names. Stored under both, it must be one weight."""
        for name, first in first_names(model).items():
            if name == first or name not in found:
                continue
            if first not in found:
                self.origins[first], found[first] = self.origins[name], found[name]
            elif not torch.equal(self.read(name, slice(64)), self.read(first, slice(64))):
                raise Refusal(
                    f"The config ties {name} to {first}, but the checkpoint holds different values for them. "
                    "Set model.overrides.tie_word_embeddings=false."
                )


def _open(file: Path) -> dict[str, Any]:
    """Memory-mapped tensors, or slices that behave like them."""
    try:
        if file.suffix != ".safetensors":
            can_be_mapped = is_zipfile(file)  # as all are since torch 1.6
            return torch.load(file, map_location="cpu", mmap=can_be_mapped, weights_only=True)
        stored = safe_open(file, "pt")
        return {key: stored.get_slice(key) for key in stored.keys()}  # noqa: SIM118 (it is no dict)
    except UnpicklingError as error:
        raise Refusal(
            f"{file} is damaged, or holds objects whose loading would run code. Copy it again, or give safetensors."
        ) from error
    except Exception as error:  # each format's reader has errors of its own
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise Refusal(f"Cannot read {file} as plain weights: {cause}. Copy or download it again.") from error


def _mismatches(model: Any, found: dict[str, torch.Size], folder: Path) -> list[str]:
    wanted = {name: weight.shape for name, weight in named_weights(model).items()}
    ignorable = [*DERIVED, *(model._keys_to_ignore_on_load_unexpected or [])]
    known = model.state_dict()
    kinds = {
        "lacks": [name for name in wanted if name not in found],
        "has weights that the model has no place for:": [
            name for name in found if name not in known and not any(re.search(skip, name) for skip in ignorable)
        ],
        "has other shapes than the model:": [
            f"{name} is {list(found[name])}, not {list(shape)}"
            for name, shape in wanted.items()
            if found.get(name, shape) != shape
        ],
    }
    return [
        f"The checkpoint in {folder} {kind} {'; '.join(names[:3])}"
        + (f"; and {len(names) - 3} more" if len(names) > 3 else "")
        + ". Its config.json and model.overrides must describe these weights, vocab_size included."
        for kind, names in kinds.items()
        if names
    ]
