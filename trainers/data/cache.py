"""Folders that are built once, by one launch, and appear only when whole."""

import shutil
import sys
import uuid
from collections.abc import Callable
from pathlib import Path

from filelock import AcquireReturnProxy, BaseFileLock, FileLock, Timeout

from manyhead.records.files import read_json, sync, write_json

_SIZES = "sizes.json"


def build_once(folder: Path, build: Callable[[Path], None]) -> Path:
    """Has `build` fill an empty folder, which then becomes `folder`, unless that is whole already."""
    if _is_whole(folder):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with _acquired(FileLock(folder.with_name(f".{folder.name}.lock"))):
        if _is_whole(folder):
            return folder
        for leftover in [folder, *folder.parent.glob(f".{folder.name}.partial-*")]:  # damaged, or from a kill
            shutil.rmtree(leftover, ignore_errors=True)
        partial = folder.with_name(f".{folder.name}.partial-{uuid.uuid4().hex}")
        partial.mkdir()
        try:
            build(partial)
            for file in partial.iterdir():
                sync(file)
            write_json(partial / _SIZES, {file.name: file.stat().st_size for file in partial.iterdir()})
            partial.rename(folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    return folder


def _is_whole(folder: Path) -> bool:
    try:
        return all((folder / name).stat().st_size == size for name, size in read_json(folder / _SIZES).items())
    except (FileNotFoundError, ValueError):
        return False


def _acquired(lock: BaseFileLock) -> AcquireReturnProxy:
    try:
        return lock.acquire(timeout=2)
    except Timeout:
        print("Waiting for another launch that is preparing the same data.", file=sys.stderr)
        return lock.acquire()
