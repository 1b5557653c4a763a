"""metrics.jsonl: exactly one row per step."""

import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def is_measured(field: str) -> bool:
    """Times and sizes, which differ when the same step is trained again."""
    return bool(re.search(r"(^|_)(time|times|seconds|per_s|tflops|mfu|memory)(_|$)", field))


@dataclass
class Metrics:
    path: Path
    offset: int = 0  # how far `new_rows` has read

    def append(self, row: Row) -> None:
        # JSON has no NaN, and a strict reader would give up on the whole file.
        finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in row.items()}
        with self.path.open("a") as file:
            file.write(json.dumps(finite) + "\n")
            file.flush()
            os.fsync(file.fileno())  # a checkpoint must never be on the disk before its step's row

    def rows(self) -> list[Row]:
        return list(Metrics(self.path).new_rows())

    def new_rows(self) -> Iterator[Row]:
        """The rows since the last call. A row that is still being written waits for the next."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self.offset)
            while _is_whole(line := file.readline()):
                self.offset += len(line)
                yield json.loads(line)

    def rewind(self, step: int, discarded: Path) -> int:
        """Move the rows after `step`, which will be trained again, and a torn one to another file.

        Returns how many stay.
        """
        with self.path.open("ab+") as file:
            file.seek(0)
            kept = takewhile(lambda line: _is_whole(line) and json.loads(line)["step"] <= step, file)
            self.offset = file.seek(sum(lengths := list(map(len, kept))))
            if later := file.read():
                discarded.write_bytes(later)
                file.truncate(self.offset)
        return len(lengths)


def _is_whole(line: bytes) -> bool:
    """NFS, and a disk after a crash, can show zeros where a write has not arrived."""
    return line.endswith(b"\n") and b"\0" not in line
