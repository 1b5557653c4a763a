"""Deals each step's samples, and the evaluation set, to the data-parallel ranks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from manyhead.conf.schema import Config, known
from manyhead.trainers.batches import Batch, collate
from manyhead.trainers.data.sample import Sample
from manyhead.trainers.world import World


class Stream(Protocol):
    def __getitem__(self, position: int, /) -> Sample: ...


@dataclass(frozen=True)
class Share:
    """One rank's part of a step."""

    batches: list[Batch]
    lengths: list[int]
    targets: int


class Feeder:
    def __init__(self, cfg: Config, world: World, data_rank: int, train: Stream, held_out: Sequence[Sample]) -> None:
        self.cfg, self.world, self.data_rank = cfg, world, data_rank
        self.train, self.held_out = train, held_out
        self.micro_batch = known(cfg.train.micro_batch)

    def step(self, step: int) -> Share:
        """Step n holds the stream's n-th `global_batch` positions, under every layout."""
        size = self.cfg.train.global_batch
        positions = range((step - 1) * size, step * size)[self.data_rank :: self.cfg.data_parallel_size]
        samples = [self.train[position] for position in positions]
        starts = range(0, len(samples), self.micro_batch)
        batches = [self._collate(samples[start : start + self.micro_batch]) for start in starts]
        lengths = [len(sample.inputs) for sample in samples]
        return Share(batches, lengths, sum(batch.target_count() for batch in batches))

    def evaluation(self) -> Iterator[Batch]:
        """Each sample goes to one rank. A rank that runs out early gets empty batches, never repeats."""
        ranks = self.cfg.data_parallel_size
        mine = range(self.data_rank, len(self.held_out), ranks)
        for start in range(0, math.ceil(len(self.held_out) / ranks), self.micro_batch):
            yield self._collate([self.held_out[index] for index in mine[start : start + self.micro_batch]])

    @cached_property
    def evaluation_targets(self) -> int:
        return int(self.over_all_shares(sum(batch.target_count() for batch in self.evaluation()))[0])

    def over_all_shares(self, *numbers: float) -> list[float]:
        """Sums over the data-parallel ranks. Ranks that split a model read the same share, which counts once."""
        readers = self.world.size // self.cfg.data_parallel_size
        return [total / readers for total in self.world.sum(*numbers)]

    def _collate(self, samples: Sequence[Sample]) -> Batch:
        return collate(samples, pack=bool(self.cfg.data.pack))
