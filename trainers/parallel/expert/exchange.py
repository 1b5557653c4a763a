"""An all-to-all that runs beside computation, in the backward pass as well as the forward.

It is two autograd nodes. Whatever is computed between them in the forward pass is also between them in the backward
pass, where they swap roles: the node that waited now starts the exchange, and the one that started it waits.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from manyhead.trainers.stopwatch import communicating


class Exchange:
    """Rank r gets the r-th run of rows. `sent` and `received` are the lengths of the runs, by rank."""

    def __init__(self, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> None:
        self.route = _Route(sent, received, group)
        self.ticket = _Start.apply(rows, self.route)

    def wait(self) -> Tensor:
        return _Finish.apply(self.ticket, self.route)


class _Route:
    def __init__(self, sent: list[int], received: list[int], group: dist.ProcessGroup) -> None:
        self.sent, self.received, self.group = sent, received, group
        self.under_way: list[tuple[Any, Tensor]] = []

    def start(self, rows: Tensor, backward: bool) -> None:
        sent, received = (self.received, self.sent) if backward else (self.sent, self.received)
        arriving = rows.new_empty(sum(received), *rows.shape[1:])
        work = dist.all_to_all_single(arriving, rows.contiguous(), received, sent, self.group, async_op=True)
        self.under_way.append((work, arriving))

    @communicating
    def finish(self) -> Tensor:
        work, arrived = self.under_way.pop()
        work.wait()
        return arrived


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, route: _Route) -> Tensor:
        ctx.route = route
        route.start(rows, backward=False)
        return rows.new_empty(0)  # only links the two nodes

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.route.finish(), None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, route: _Route) -> Tensor:
        ctx.route = route
        return route.finish()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ctx.route.start(gradient, backward=True)
        return gradient.new_empty(0), None
