"""The tokens of a micro-batch that one rank works on."""

from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor

from manyhead.trainers.batches import Batch
from manyhead.trainers.parallel.context.ring import Ring


@dataclass(frozen=True)
class Piece:
    batch: Batch  # this context-parallel rank's chunks of each row
    owners: Tensor  # [rows, length] of the hidden states between layers, which tensor parallelism slices further
    documents: Tensor | None  # [rows, whole length], numbered along each row; None where a row is one document
    samples: int


def cut_piece(whole: Batch, ring: Ring, tensor: dist.ProcessGroup) -> Piece:
    """`whole` is on the host, with a length that the ranks divide. The piece is on the device."""
    device = ring.accelerator.device
    mine = ring.places(ring.rank, whole.inputs.size(1), whole.inputs.device)
    inputs, targets, positions, owners = (
        values[:, mine] for values in (whole.inputs, whole.targets, whole.positions, whole.owners)
    )
    batch = Batch(inputs, targets, positions, owners, whole.packed).to(device)
    return Piece(
        batch,
        owners=batch.owners.chunk(tensor.size(), dim=1)[tensor.rank()],
        documents=(whole.positions == 0).cumsum(dim=1).to(device, non_blocking=True) if whole.packed else None,
        samples=int(whole.owners.max()) + 1,
    )
