"""The samples of prepared data, for the workers."""

import bisect
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from manyhead.conf.schema import Config
from manyhead.trainers.data.order import Blend, shuffled
from manyhead.trainers.data.prepared import PreparedData, Source
from manyhead.trainers.data.sample import IGNORED, Sample
from manyhead.trainers.data.store import Arrays, mapped


class TrainSamples:
    """The sample at any position from 0. Each source repeats without end, reshuffled for each of its epochs."""

    def __init__(self, cfg: Config, prepared: PreparedData) -> None:
        self._seed = cfg.train.seed
        self._sources = [SourceSamples(cfg, source) for source in prepared.train]
        self._blend = Blend([source.weight for source in prepared.train])
        self._has_rows = any(source.has_rows for source in self._sources)
        self._seq_len = cfg.train.seq_len

    def __getitem__(self, position: int) -> Sample:
        source, index = self._locate(position)
        return source[index]

    def length(self, position: int) -> int:
        """Every window counts as a full one. Each rank asks this of all of a step's samples, so it reads no token."""
        if not self._has_rows:
            return self._seq_len
        source, index = self._locate(position)
        return len(source.row_span(index)[1]) if source.has_rows else self._seq_len

    def _locate(self, position: int) -> tuple["SourceSamples", int]:
        if position < 0:
            raise IndexError(position)
        number, drawn = self._blend[position]
        source = self._sources[number]
        epoch, index = divmod(drawn, len(source))
        return source, shuffled(index, len(source), key=f"{self._seed}/{number}/{epoch}")


class EvalSamples(Sequence[Sample]):
    """Each evaluation sample once, in the order of the files."""

    def __init__(self, cfg: Config, prepared: PreparedData) -> None:
        self._sources = [SourceSamples(cfg, source) for source in prepared.eval]
        self._joined = _Joined(map(len, self._sources))

    def __len__(self) -> int:
        return self._joined.length

    def __getitem__(self, index: int) -> Sample:  # type: ignore[override]
        number, within = self._joined.locate(range(len(self))[index])
        return self._sources[number][within]


class SourceSamples:
    """One source's rows or windows, in the order of its files."""

    def __init__(self, cfg: Config, source: Source) -> None:
        self._seq_len, self._mask_documents = cfg.train.seq_len, cfg.data.mask_documents
        self._source = source
        self._joined = _Joined(map(len, source.parts))
        self.has_rows = any(part.store.has_rows for part in source.parts)

    def __len__(self) -> int:
        return self._source.samples

    def __getitem__(self, index: int) -> Sample:
        return self._row(index) if self.has_rows else self._window(index)

    def row_span(self, index: int) -> tuple[Arrays, range]:
        number, within = self._joined.locate(index)
        part = self._source.parts[number]
        store, row = mapped(part.store), part.start + within
        return store, range(*store.starts[row : row + 2])

    def _row(self, index: int) -> Sample:
        store, span = self.row_span(index)
        start, stop = span.start, span.stop
        assert store.labels is not None
        targets = np.append(store.labels[start + 1 : stop], IGNORED).astype(np.int64)
        return Sample(store.tokens[start:stop].astype(np.int64), targets, np.arange(stop - start))

    def _window(self, index: int) -> Sample:
        """Neighbours share one token: the last target of a window is the first input of the next."""
        at = index * self._seq_len
        end = min(at + self._seq_len + 1, self._joined.length)
        stretches, positions = [], []
        while at < end:
            number, within = self._joined.locate(at)
            part = self._source.parts[number]
            store, start = mapped(part.store), part.start + within
            stop = min(start + end - at, part.stop)
            stretches.append(store.tokens[start:stop].astype(np.int64))
            if self._mask_documents:
                inside = store.starts[slice(*np.searchsorted(store.starts, [start + 1, stop]))]
                positions += [np.arange(length) for length in np.diff([start, *inside, stop])]
            at += stop - start
        tokens = np.concatenate(stretches)
        counted = np.concatenate(positions) if self._mask_documents else np.arange(len(tokens))
        return Sample(tokens[:-1], tokens[1:].copy(), counted[:-1])


class _Joined:
    """Ranges of the given lengths, laid end to end."""

    def __init__(self, lengths: Iterable[int]) -> None:
        self._starts = [0, *itertools.accumulate(lengths)]
        self.length = self._starts[-1]

    def locate(self, index: int) -> tuple[int, int]:
        number = bisect.bisect_right(self._starts, index) - 1
        return number, index - self._starts[number]
