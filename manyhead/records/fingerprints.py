"""Digests of contents, so that an input that has only moved is still recognised."""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from manyhead.conf.errors import Refusal
from manyhead.records.files import write_text

LARGE_BYTES = 16 * 2**20  # smaller files are read every time


def digest(value: Any) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def fingerprint(paths: Iterable[Path], cache_dir: Path) -> str:
    """Of the files' contents in the given order. Their names and places do not count."""
    with ThreadPoolExecutor(max_workers=8) as pool:
        return digest(list(pool.map(lambda path: _file_digest(path, cache_dir), paths)))


def _file_digest(path: Path, cache_dir: Path) -> str:
    stat = path.stat()
    if stat.st_size < LARGE_BYTES:
        return _read_digest(path)
    memo = cache_dir / "fingerprints" / digest([str(path.resolve()), stat.st_size, stat.st_mtime_ns])
    if memo.exists():
        return memo.read_text()
    result = _read_digest(path)
    if path.stat().st_mtime_ns != stat.st_mtime_ns:
        raise Refusal(f"{path} changed while it was being read. Wait until it is complete.")
    memo.parent.mkdir(parents=True, exist_ok=True)
    write_text(memo, result)
    return result


def _read_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
