"""This worker's place among the others."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from manyhead.conf.schema import Config, known
from manyhead.trainers.accelerator import ACCELERATORS, Accelerator
from manyhead.trainers.stopwatch import communicating

# The supervisor decides what is a hang. With terabytes to move, the quickest rank waits long for the slowest.
TIMEOUT = timedelta(hours=24)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    accelerator: Accelerator
    hosts: dist.ProcessGroup  # gloo, so that agreeing on a few numbers never waits for a device
    background: dist.ProcessGroup  # gloo too, for writing checkpoints, in a thread of its own, and the export

    def sum(self, *numbers: float) -> list[float]:
        return self._reduce(numbers, dist.ReduceOp.SUM)

    def max(self, *numbers: float) -> list[float]:
        return self._reduce(numbers, dist.ReduceOp.MAX)

    def barrier(self) -> None:
        dist.barrier(self.hosts)

    @communicating
    def _reduce(self, numbers: tuple[float, ...], operation: dist.ReduceOp.RedOpType) -> list[float]:
        values = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(values, operation, self.hosts)
        return values.tolist()


@contextmanager
def join_world(cfg: Config) -> Iterator[World]:
    """Join the process group that the elastic launcher's variables describe."""
    torch.set_num_threads(known(cfg.cluster.threads))
    if cfg.train.deterministic:
        torch.use_deterministic_algorithms(True)
    accelerator = ACCELERATORS[cfg.hardware.device](int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(accelerator.backend, timeout=TIMEOUT)
    hosts, background = (dist.new_group(backend="gloo", timeout=TIMEOUT) for _ in range(2))
    yield World(dist.get_rank(), dist.get_world_size(), accelerator, hosts, background)
    # Not in a `finally`: after an error, tearing down would wait for peers that are stuck in a collective.
    dist.destroy_process_group()
