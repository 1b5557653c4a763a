"""Which local files an entry of `data.path` stands for."""

import glob
import os
from collections.abc import Iterator
from pathlib import Path

from manyhead.conf.errors import Refusal, did_you_mean
from manyhead.conf.schema import BUILTIN, HUB_DATASET

FORMATS = {
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".bin": "megatron",
    ".idx": "megatron",
}
COMPRESSED = (".gz", ".bz2", ".xz")
_ABOUT_THE_DATA = {"readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict", "state"}


def format_of(path: Path) -> str | None:
    if path.suffix.lower() in COMPRESSED:
        path = path.with_suffix("")
    return FORMATS.get(path.suffix.lower())


def expand(entry: str) -> list[Path]:
    """The files behind a file, folder, glob or .bin/.idx prefix, sorted. Built-in and Hub data have none."""
    if entry.startswith((BUILTIN, HUB_DATASET)):
        return []
    path = Path(entry).expanduser()
    if path.is_file():
        found = [path]
    elif halves := [half for half in (Path(f"{path}.bin"), Path(f"{path}.idx")) if half.is_file()]:
        found = halves
    elif path.is_dir():
        found = _data_in(path)
    else:
        matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207 (Path.glob takes no absolute pattern)
        found = [file for match in matches for file in (_data_in(match) if match.is_dir() else [match])]
    if not found:
        raise Refusal(_nothing_at(path))
    files = sorted({half for file in found for half in _with_other_half(file)})
    for file in files:
        if not file.is_file() or not os.access(file, os.R_OK):
            raise Refusal(f"{file} cannot be read. Check its permissions, and that it is not a broken link.")
    return files


def passed_over(entry: str) -> list[Path]:
    """The files of a folder that `expand` does not take for data."""
    folder = Path(entry).expanduser()
    return sorted(file for file in _visible_files(folder) if not _is_data(file)) if folder.is_dir() else []


def _data_in(folder: Path) -> list[Path]:
    return [file for file in _visible_files(folder) if _is_data(file)]


def _is_data(file: Path) -> bool:
    return format_of(file) is not None and file.stem.lower() not in _ABOUT_THE_DATA


def _visible_files(folder: Path) -> Iterator[Path]:
    try:
        children = [child for child in folder.iterdir() if not child.name.startswith(".")]
    except OSError as error:
        raise Refusal(f"{folder} cannot be listed: {error.strerror}.") from None
    for child in children:
        if not child.is_dir():
            yield child
        elif not folder.resolve().is_relative_to(child.resolve()):  # a link upward would never end
            yield from _visible_files(child)


def _with_other_half(file: Path) -> list[Path]:
    if format_of(file) != "megatron":
        return [file]
    if file.suffix not in (".bin", ".idx"):
        raise Refusal(f"{file} cannot be memory-mapped. Unpack it, and name the pair PREFIX.bin and PREFIX.idx.")
    pair = [file.with_suffix(".bin"), file.with_suffix(".idx")]
    for half in pair:
        if not half.exists():
            raise Refusal(f"{half} is missing. Megatron data is a .bin and an .idx of the same name.")
    return pair


def _nothing_at(path: Path) -> str:
    if path.is_dir():
        return f"{path} holds no file that ends in {', '.join(FORMATS)}. Name other files with a glob: '{path}/*'."
    neighbours = [child.name for child in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = did_you_mean(path.name, neighbours) or f" Give a file, folder, glob, .bin/.idx prefix or {HUB_DATASET}NAME."
    return f"There is no data at {path}.{hint}"
