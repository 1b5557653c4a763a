"""The `cluster` section: where the workers run, and what happens when they fail."""

from dataclasses import dataclass
from typing import Literal

from manyhead.conf.fields import Section, Size


@dataclass
class Cluster(Section):
    kind: Literal["auto", "local"] = "auto"
    nodes: Size = 1
    devices: Size | None = None  # processes per node; derived
    threads: Size | None = None  # per process; derived, and frozen because it changes the last bits of a sum
