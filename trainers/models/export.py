"""Writes a Hugging Face folder, one weight at a time."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from manyhead.conf.schema import Config, known
from manyhead.records.files import sync, write_json
from manyhead.trainers.accelerator import DTYPES, GIB
from manyhead.trainers.models.build import named_weights
from manyhead.trainers.models.naming import released
from manyhead.trainers.models.skeleton import skeleton
from manyhead.trainers.models.weights import Weights

SAFETENSORS_DTYPES = {
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.bool: "BOOL",
}


def export_model(cfg: Config, weights: Weights, assets: Path, folder: Path, share: slice = slice(None)) -> None:
    """`assets` holds the tokenizer's files. Ranks can divide the shards among them, each giving its own `share`."""
    model = skeleton(cfg.model.config)
    dtype = DTYPES[known(cfg.export.dtype)]
    # Buffers, such as a router's bias, keep their precision.
    blanks = {
        name: torch.empty_like(weight, device="meta", dtype=dtype if isinstance(weight, torch.nn.Parameter) else None)
        for name, weight in named_weights(model).items()
    }
    shards = _shards(_modules(blanks), cfg.export.shard_gib * GIB)
    names = [f"model-{index:05}-of-{len(shards):05}.safetensors" for index in range(1, len(shards) + 1)]
    files = dict(zip(names if len(names) > 1 else ["model.safetensors"], shards, strict=True))
    layouts = {file: [released(model, module) for module in modules] for file, modules in files.items()}

    folder.mkdir(parents=True, exist_ok=True)
    for file in list(files)[share]:
        modules = (
            released(model, {name: weights.read(name).to(blank.dtype) for name, blank in module.items()})
            for module in files[file]
        )
        stream_safetensors(folder / file, layouts[file], modules)
    if not share.start:
        _describe(model, dtype, layouts, folder)
        shutil.copytree(assets, folder, dirs_exist_ok=True)


def stream_safetensors(file: Path, layout: list[dict[str, Tensor]], values: Iterable[dict[str, Tensor]]) -> None:
    """The library's writer wants a file's tensors all at once, and a small model is one file."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, blank in (entry for part in layout for entry in part.items()):
        offsets = [end, end := end + blank.nbytes]
        header[name] = {"dtype": SAFETENSORS_DTYPES[blank.dtype], "shape": list(blank.shape), "data_offsets": offsets}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with file.open("wb") as stream:
        stream.write(len(encoded).to_bytes(8, "little") + encoded)
        for blanks, tensors in zip(layout, values, strict=True):
            for name in blanks:
                stream.write(tensors[name].contiguous().flatten().view(torch.uint8).numpy().data)
    sync(file)


def _modules(blanks: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Weights of sibling modules stay together, since a family may store them fused, as one tensor."""
    groups: dict[str, dict[str, Tensor]] = {}
    for name, blank in blanks.items():
        parts = name.split(".")
        groups.setdefault(".".join(parts[:-2]) if len(parts) > 4 and blank.ndim < 3 else name, {})[name] = blank
    return list(groups.values())


def _shards(modules: list[dict[str, Tensor]], limit: float) -> list[list[dict[str, Tensor]]]:
    shards: list[list[dict[str, Tensor]]] = []
    room = 0.0
    for module in modules:
        size = sum(blank.nbytes for blank in module.values())
        if not shards or size > room:
            shards.append([])
            room = limit
        shards[-1].append(module)
        room -= size
    return shards


def _describe(model: Any, dtype: torch.dtype, layouts: dict[str, list[dict[str, Tensor]]], folder: Path) -> None:
    model.config.dtype, model.config.architectures = dtype, [type(model).__name__]
    model.config.save_pretrained(folder)
    if len(layouts) > 1:
        stored = [
            (name, blank, file) for file, parts in layouts.items() for part in parts for name, blank in part.items()
        ]
        index = {
            "metadata": {"total_size": sum(blank.nbytes for _, blank, _ in stored)},
            "weight_map": {name: file for name, _, file in stored},
        }
        write_json(folder / "model.safetensors.index.json", index)
