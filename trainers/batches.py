"""Samples to tensors: padded on the right, and packed where that saves rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from manyhead.trainers.data.sample import IGNORED, Sample

PADDING = -1


@dataclass(frozen=True)
class Batch:
    """One micro-batch. Every tensor is [rows, length]."""

    inputs: Tensor
    targets: Tensor  # already shifted, or IGNORED
    positions: Tensor
    owners: Tensor  # which sample of the micro-batch each token belongs to, or PADDING
    packed: bool  # whether some row holds several samples or documents, which must not see each other

    def to(self, device: torch.device) -> "Batch":
        tensors = (self.inputs, self.targets, self.positions, self.owners)
        inputs, targets, positions, owners = (tensor.to(device, non_blocking=True) for tensor in tensors)
        return Batch(inputs, targets, positions, owners, self.packed)

    def padded(self, multiple: int) -> "Batch":
        """With a length that is a multiple of this."""
        extra = -self.inputs.size(1) % multiple
        fillers = ((self.inputs, 0), (self.targets, IGNORED), (self.owners, PADDING))
        inputs, targets, owners = (F.pad(tensor, (0, extra), value=filler) for tensor, filler in fillers)
        positions = torch.cat([self.positions, self.positions[:, -1:] + torch.arange(1, extra + 1)], dim=1)
        return Batch(inputs, targets, positions, owners, self.packed)

    def target_count(self) -> int:
        return int((self.targets != IGNORED).sum())

    def model_arguments(self) -> dict[str, Any]:
        # Causal attention never looks at padding on the right, so there is no need for a mask.
        positions = {"position_ids": self.positions} if self.packed else {}
        return {"input_ids": self.inputs, "use_cache": False, **positions}


def collate(samples: Sequence[Sample], pack: bool) -> Batch:
    """With no samples, the batch is padding alone: a rank that has run out must still take part."""
    lengths = [len(sample.inputs) for sample in samples]
    width = max([2, *lengths])
    rows = _first_fit(lengths, width) if pack else [[index] for index in range(len(samples))]

    shape = (max(len(rows), 1), width)
    inputs, targets, owners = (torch.full(shape, filler) for filler in (0, IGNORED, PADDING))
    positions = torch.arange(width).repeat(shape[0], 1)
    for row, members in enumerate(rows):
        end = 0
        for index in members:
            sample, start, end = samples[index], end, end + lengths[index]
            inputs[row, start:end] = torch.tensor(sample.inputs)
            targets[row, start:end] = torch.tensor(sample.targets)
            positions[row, start:end] = torch.tensor(sample.positions)
            owners[row, start:end] = index
        positions[row, end:] = positions[row, end - 1] + torch.arange(1, width - end + 1)
    return Batch(inputs, targets, positions, owners, packed=bool((positions[:, 1:] == 0).any()))


def _first_fit(lengths: list[int], width: int) -> list[list[int]]:
    """Longest first, each into the first row with room. Rows are no wider than padding would make them."""
    rows: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        roomy = (row for row in rows if sum(lengths[member] for member in row) + lengths[index] <= width)
        if row := next(roomy, None):
            row.append(index)
        else:
            rows.append([index])
    return rows
