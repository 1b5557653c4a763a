"""The `parallelism` section."""

from dataclasses import dataclass
from typing import Literal

from manyhead.conf.fields import Section, Size


@dataclass
class Parallelism(Section):
    engine: Literal["torch", "deepspeed"] = "torch"
    zero: Literal[0, 1, 2, 3] = 0  # what data parallelism shards: nothing, the optimizer, gradients too, weights too
    replicas: Size = 1  # hybrid sharding: this many copies, each sharded over its share of the ranks
    offload: Literal["none", "optimizer", "all"] = "none"  # what lives in host memory
    deepspeed_config: str | None = None

    @property
    def model_parallel_size(self) -> int:
        """How many ranks work on the same samples."""
        return 1

    @property
    def fewest_devices(self) -> int:
        return self.model_parallel_size * self.replicas
