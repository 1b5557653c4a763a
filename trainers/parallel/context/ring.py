"""Ring attention. Queries stay where they are, and each rank's keys and values visit every other rank.

A row is cut into 2 × cp chunks, and rank r holds the r-th from the start and the r-th from the end. Under a causal
mask, every meeting of two ranks is then the same amount of work.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from manyhead.trainers.accelerator import Accelerator
from manyhead.trainers.kernels.ring import Block, ring_block, ring_block_backward
from manyhead.trainers.parallel.visibility import Visibility


class Ring:
    def __init__(self, group: dist.ProcessGroup, accelerator: Accelerator) -> None:
        self.group, self.accelerator = group, accelerator
        self.rank, self.size = group.rank(), group.size()

    def places(self, rank: int, length: int, device: torch.device) -> Tensor:
        """Where in a row of this length the tokens of that rank are."""
        chunks = torch.arange(length, device=device).tensor_split(2 * self.size)
        return torch.cat([chunks[rank], chunks[-1 - rank]])

    def pass_on(self, tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
        """Start sending these to the next rank. The function that is returned waits for the previous rank's."""
        outgoing = [tensor.contiguous() for tensor in tensors]
        incoming = [torch.empty_like(tensor) for tensor in outgoing]
        operations = [
            dist.P2POp(operation, tensor, group=self.group, group_peer=(self.rank + step) % self.size)
            for operation, step, buffers in ((dist.isend, 1, outgoing), (dist.irecv, -1, incoming))
            for tensor in buffers
        ]
        works = dist.batch_isend_irecv(operations)

        def wait() -> list[Tensor]:
            for work in works:
                work.wait()
            operations.clear()  # which kept the outgoing tensors alive until now
            return incoming

        return wait

    def circulate(self, tensors: list[Tensor]) -> Iterator[list[Tensor]]:
        """Each rank's tensors in turn, from this rank's own. The next ones travel while the caller works."""
        for _ in range(self.size - 1):
            arrival = self.pass_on(tensors)
            yield tensors
            tensors = arrival()
        yield tensors


class Meeting(NamedTuple):
    """Of this rank's queries with one rank's keys: the parts of both that can see each other."""

    queries: slice
    keys: slice
    block: Block


def ring_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, seen: Visibility, ring: Ring) -> Tensor:
    """All are [rows, heads, this rank's tokens, size]."""
    both, early, late = slice(None), slice(query.size(2) // 2), slice(query.size(2) // 2, None)

    def meeting(source: int) -> Meeting:
        queries, keys = (late if source > ring.rank else both), (early if source < ring.rank else both)
        ours, theirs = (ring.places(rank, seen.length, query.device) for rank in (ring.rank, source))
        return Meeting(queries, keys, Block(seen, ours[queries], theirs[keys], source == ring.rank, scale))

    meetings = [meeting((ring.rank - step) % ring.size) for step in range(ring.size)]
    return _RingAttention.apply(query, key, value, meetings, ring)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, meetings: list[Meeting], ring: Ring) -> Tensor:
        rows, heads, length, _ = query.shape
        # Laid out as the output projection reads it, so that the two keep one copy between them.
        output = query.new_zeros(rows, length, heads, value.size(-1), dtype=torch.float32).transpose(1, 2)
        lse = query.new_full((rows, heads, length), -math.inf, dtype=torch.float32)
        for (queries, keys, block), visitors in zip(meetings, ring.circulate([key, value]), strict=True):
            its_key, its_value = (tensor[:, :, keys] for tensor in visitors)
            part, part_lse = ring_block(query[:, :, queries], its_key, its_value, block)
            lse[:, :, queries] = merged = torch.logaddexp(lse[:, :, queries], part_lse)
            output[:, :, queries].lerp_(part.float(), (part_lse - merged).exp()[..., None])

        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.meetings, ctx.ring = meetings, ring
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """The gradients of keys and values follow them round, one step behind, and end where they began."""
        query, key, value, output, lse = ctx.saved_tensors
        of_query, *of_visitors = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (query, key, value))
        arrival = of_visitors.copy
        for (queries, keys, block), visitors in zip(ctx.meetings, ctx.ring.circulate([key, value]), strict=True):
            its_key, its_value = (tensor[:, :, keys] for tensor in visitors)
            its_query, its_output, its_lse, its_gradient = (
                tensor[:, :, queries] for tensor in (query, output, lse, gradient)
            )
            query_share, *visitor_shares = ring_block_backward(
                its_query, its_key, its_value, its_output, its_lse, its_gradient, block
            )
            of_query[:, :, queries] += query_share
            of_visitors = arrival()
            for total, share in zip(of_visitors, visitor_shares, strict=True):
                total[:, :, keys] += share
            arrival = ctx.ring.pass_on(of_visitors)
        return of_query, *arrival(), None, None
