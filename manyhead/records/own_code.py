"""A person's script or plug-ins, with the modules of theirs that those import, as they are copied into code/."""

import ast
import glob
import json
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from manyhead.conf.errors import Refusal
from manyhead.conf.secrets import secrets_in

FORMAT_VERSION = 1
FOLDER, NOTE = Path("own"), Path("own.json")
PACKAGE_DATA_BYTES = 2**20  # a package's larger files are left out, unless they are code
MOST_BYTES = 256 * 2**20
CODE_SUFFIXES = (".py", *EXTENSION_SUFFIXES)


@dataclass(frozen=True)
class OwnCode:
    """The copies in one code/ folder, which lie as the originals did."""

    folder: Path
    origin: Path
    roots: list[Path]  # where imports are looked for, relative to those two
    program: Path | None  # the same

    @classmethod
    def read(cls, code: Path) -> "OwnCode | None":
        if not (code / NOTE).exists():
            return None
        note = json.loads((code / NOTE).read_bytes())
        program = note["program"] and Path(note["program"])
        return cls(code / FOLDER, Path(note["origin"]), list(map(Path, note["roots"])), program)

    @property
    def search_path(self) -> list[str]:
        return [str(self.folder / root) for root in self.roots]

    def changed_since(self) -> list[str]:
        """The originals that differ today, or are gone."""
        copies = recorded_in(self.folder.parent)
        originals = {self.origin / name.relative_to(FOLDER): copies[name] for name in sorted(copies.keys() - {NOTE})}
        return [str(file) for file, then in originals.items() if not file.is_file() or file.read_bytes() != then]


def recorded_in(code: Path) -> dict[Path, bytes]:
    """What `collect` gave for the run with this code/."""
    files = (file for file in (code / NOTE, *(code / FOLDER).rglob("*")) if file.is_file())
    return {
        name: (code / name).read_bytes()
        for file in files
        if "__pycache__" not in (name := file.relative_to(code)).parts
    }


def collect(
    roots: Sequence[Path],
    modules: Iterable[str] = (),
    program: Path | None = None,
    include: Iterable[str] = (),
    leave_out: Path | None = None,
) -> dict[Path, bytes]:
    """Files by their place in code/. `roots` are the folders that hold the person's modules, in Python's order.

    A program's parent folders count too, up to a root, since scripts often add those to `sys.path` themselves.
    """
    roots = list(dict.fromkeys(root for root in roots if root.is_dir()))
    above = [folder for folder in program.parents if any(map(folder.is_relative_to, roots))] if program else []
    finder = _Finder([*roots, *above], leave_out)
    try:
        finder.take([program] if program else [])
        for name in modules:
            finder.take(finder.files_of(name, finder.roots))
        for pattern in include:
            matches = [pattern] if Path(pattern).exists() else glob.glob(pattern, recursive=True)  # noqa: PTH207
            if not matches:
                raise Refusal(f"script.include={pattern} matches no file. Mend or remove it.")
            finder.take(file for match in map(Path, matches) for file in finder.walk(match, largest=MOST_BYTES))
    except OSError as error:
        raise Refusal(f"Cannot copy {error.filename} into the record: {error.strerror}.") from error
    if not finder.files:
        return {}
    used = [root for root in roots if any(file.is_relative_to(root) for file in finder.files)]
    origin = Path(os.path.commonpath([*used, *(file.parent for file in finder.files)]))
    note = {
        "format_version": FORMAT_VERSION,
        "origin": str(origin),
        "roots": [str(root.relative_to(origin)) for root in used],
        "program": program and str(program.relative_to(origin)),
    }
    copies = {FOLDER / file.relative_to(origin): contents for file, contents in finder.files.items()}
    return copies | {NOTE: json.dumps(note, indent=2).encode()}


def holds_module(name: str, roots: Sequence[Path]) -> bool:
    return bool(_Finder(roots, None).files_of(name, roots))


class _Finder:
    def __init__(self, roots: Sequence[Path], leave_out: Path | None) -> None:
        self.roots, self.leave_out = roots, leave_out
        self.files: dict[Path, bytes] = {}
        self._seen: set[tuple[str, Path | None]] = set()
        self._packages: dict[Path, list[Path]] = {}
        self._size = 0

    def take(self, files: Iterable[Path]) -> None:
        """With all that they import."""
        waiting = list(files)
        while waiting:
            if (file := waiting.pop()) in self.files:
                continue
            self._size += file.stat().st_size
            if self._size > MOST_BYTES:
                raise Refusal(f"With {file}, your code is over {MOST_BYTES >> 20} MiB. Keep data out of its packages.")
            contents = self.files[file] = file.read_bytes()
            if names := secrets_in(contents.decode(errors="replace")):
                raise Refusal(f"{file} goes on record, and holds the value of {names[0]}. Read that from os.environ.")
            for name, folder in set(_imports(file, contents)) - self._seen:
                self._seen.add((name, folder))
                waiting += self.files_of(name, [folder] if folder else self.roots)

    def files_of(self, module: str, roots: Sequence[Path]) -> list[Path]:
        """A package comes whole. A plain folder, which may as well be called wandb/, gives only the module named."""
        for place in roots if module.partition(".")[0] != "manyhead" else ():
            for part in module.split("."):
                if ((place := place / part) / "__init__.py").is_file():
                    if place not in self._packages:
                        self._packages[place] = list(self.walk(place, PACKAGE_DATA_BYTES))
                    return self._packages[place]
                if files := [file for suffix in CODE_SUFFIXES if (file := Path(f"{place}{suffix}")).is_file()]:
                    return files
                if not place.is_dir():
                    break
        return []

    def walk(self, top: Path, largest: int) -> Iterator[Path]:
        if top.is_file():
            yield top
        for folder, subfolders, names in os.walk(top, followlinks=True):
            subfolders[:] = [name for name in subfolders if self._is_source(Path(folder), name)]
            for file in (Path(folder, name) for name in names if not name.startswith(".")):
                if file.is_file() and (file.name.endswith(CODE_SUFFIXES) or file.stat().st_size <= largest):
                    yield file

    def _is_source(self, parent: Path, name: str) -> bool:
        loops = parent.resolve().is_relative_to((parent / name).resolve())
        return not (name.startswith(".") or name == "__pycache__" or parent / name == self.leave_out or loops)


def _imports(file: Path, contents: bytes) -> Iterator[tuple[str, Path | None]]:
    """Each name that the file may import, with the folder that it is relative to."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(contents if file.suffix in (".py", "") else b"")
    except (SyntaxError, ValueError):  # Python says so itself, if the file is ever run
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from ((alias.name, None) for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level) if level <= len(file.parents):
                folder = file.parents[level - 1] if level else None
                yield from ((".".join(filter(None, (module, alias.name))), folder) for alias in names)
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ) if not name.startswith("."):
                yield name, None
