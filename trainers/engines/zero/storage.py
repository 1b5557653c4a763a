"""Where each ZeRO stage keeps a weight and Adam's moments of it, read and written one weight at a time.

This is the only module that reaches into DeepSpeed's optimizers and sharded parameters.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from deepspeed import utils as zero
from torch import Tensor

from manyhead.trainers.engines.base import MOMENTS

Rows = Callable[[slice], Tensor]  # gives a range of the first dimension of some values
ALL = slice(None)


class Storage(ABC):
    """A `moment` of None stands for the weight itself, in fp32 if it is trained. Reading is collective."""

    def __init__(self, engine: Any, adam: torch.optim.Optimizer) -> None:
        self.engine, self.adam = engine, adam
        for updated in self._updated():  # Adam would wait for its first step, but a checkpoint needs a place
            adam.state[updated] = {moment: torch.zeros_like(updated) for moment in MOMENTS}
        self.set_updates(0)

    def set_updates(self, count: int) -> None:
        counts_in_tensors = isinstance(self.adam, torch.optim.AdamW)
        for updated, state in self.adam.state.items():
            state["step"] = torch.tensor(float(count), device=updated.device) if counts_in_tensors else count

    @abstractmethod
    def read(self, weight: Tensor, moment: str | None = None) -> Tensor:
        """All of it."""

    @abstractmethod
    def write(self, weight: Tensor, rows: Rows, moment: str | None = None) -> None:
        """Keep this rank's part, in every precision in which it is held."""

    def _updated(self) -> Iterable[Tensor]:
        """The fp32 tensors that Adam works on."""
        return (tensor for group in self.adam.param_groups for tensor in group["params"])


class Replicated(Storage):
    """Stage 0: every rank has everything."""

    def read(self, weight: Tensor, moment: str | None = None) -> Tensor:
        return self.adam.state[weight][moment] if moment else weight.detach()

    def write(self, weight: Tensor, rows: Rows, moment: str | None = None) -> None:
        self.read(weight, moment).copy_(rows(ALL))


class ShardedOptimizer(Storage):
    """Stages 1 and 2: every rank has the weights that it computes with, and a range of all fp32 values."""

    def __init__(self, engine: Any, adam: torch.optim.Optimizer) -> None:
        super().__init__(engine, adam)
        engine.optimizer._lazy_init_hp_params_optimizer_state()  # tells each weight where its moments are

    def read(self, weight: Tensor, moment: str | None = None) -> Tensor:
        return _read_trained(weight, moment) if weight.requires_grad else weight.detach()

    def write(self, weight: Tensor, rows: Rows, moment: str | None = None) -> None:
        values = rows(ALL)
        if moment:
            zero.safe_set_full_optimizer_state(weight, values, moment)
            return
        weight.data.copy_(values)
        if weight.requires_grad:
            zero.safe_set_full_fp32_param(weight, values)


class ShardedWeights(Storage):
    """Stage 3: every rank has an equal range of each flattened weight. The last ranges are padded."""

    def read(self, weight: Any, moment: str | None = None) -> Tensor:
        if weight.requires_grad:
            return _read_trained(weight, moment)
        if _is_buffer(weight):
            return weight
        # DeepSpeed's own gathering would trip over a prefetch that an evaluation has left in flight.
        part = weight.ds_tensor.to(self.engine.device)
        parts = [torch.empty_like(part) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, part)
        return torch.cat(parts)[: weight.ds_numel].view(weight.ds_shape)

    def write(self, weight: Any, rows: Rows, moment: str | None = None) -> None:
        if _is_buffer(weight):
            weight.copy_(rows(ALL))
            return
        size = weight.ds_tensor.numel()
        part = _flat_range(rows, weight.ds_shape, dist.get_rank() * size, size)
        if moment:
            zero.safe_set_local_optimizer_state(weight, part, moment)
            return
        weight.ds_tensor.copy_(part)
        if weight.requires_grad:
            zero.safe_set_local_fp32_param(weight, part)

    def _updated(self) -> Iterable[Tensor]:
        return self.engine.optimizer.fp32_partitioned_groups_flat


STORAGES: dict[int, type[Storage]] = {0: Replicated, 1: ShardedOptimizer, 2: ShardedOptimizer, 3: ShardedWeights}


def _is_buffer(weight: Tensor) -> bool:
    return not isinstance(weight, torch.nn.Parameter)


def _read_trained(weight: Tensor, moment: str | None) -> Tensor:
    return zero.safe_get_full_optimizer_state(weight, moment) if moment else zero.safe_get_full_fp32_param(weight)


def _flat_range(rows: Rows, shape: torch.Size, start: int, size: int) -> Tensor:
    """Reads only the rows that the range touches. What lies past the end is zero."""
    part, width = torch.zeros(size), shape[1:].numel()
    stop = min(start + size, shape.numel())
    if start < stop:
        touched = rows(slice(start // width, -(-stop // width))).flatten()
        part[: stop - start] = touched[start % width :][: stop - start]
    return part
