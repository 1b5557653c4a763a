"""The engine made of torch's own parts. The fp32 shards that FSDP keeps are the only copy of the weights."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from manyhead.conf.schema import Config
from manyhead.trainers.batches import Batch
from manyhead.trainers.engines.base import MODEL, MOMENTS, Engine, adamw_arguments
from manyhead.trainers.loss import summed_loss
from manyhead.trainers.models.build import build_model, named_weights
from manyhead.trainers.models.weights import Weights, fill, local_part
from manyhead.trainers.parallel.recompute import apply_recomputation
from manyhead.trainers.parallel.sharding import apply_sharding, begin_micro_batch, materialize
from manyhead.trainers.world import World


class TorchEngine(Engine):
    def __init__(self, cfg: Config, world: World) -> None:
        super().__init__(cfg, world)
        self.data_rank = world.rank
        self.device = world.accelerator.device
        self.model = build_model(cfg)
        apply_recomputation(self.model, cfg)
        apply_sharding(self.model, cfg, world.accelerator)
        materialize(self.model, cfg, self.device)

        self.trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        self.optimizer = torch.optim.AdamW(**adamw_arguments(cfg.optim, self.model), fused=True)
        for weight in self.trained.values():  # Adam would wait for its first step, but a checkpoint needs a place
            moments = {moment: torch.zeros_like(weight) for moment in MOMENTS}
            self.optimizer.state[weight] = {"step": torch.zeros((), device=local_part(weight).device), **moments}

    def load_weights(self, weights: Weights) -> None:
        fill(named_weights(self.model), weights)

    def forward_backward(self, batches: Sequence[Batch], tokens: int, loss_scale: float) -> dict[str, Any]:
        self.model.train()
        total = torch.zeros((), dtype=torch.float64, device=self.device)
        for index, batch in enumerate(batches, start=1):
            begin_micro_batch(self.model, self.cfg, last=index == len(batches))
            loss = summed_loss(self.model, batch.to(self.device))
            (loss * (loss_scale * self.world.size / tokens)).backward()  # FSDP averages over the ranks
            total += loss.detach()
        return {"loss": self.world.sum(total.item())[0] / tokens}

    def update(self, lr: float, loss_scale: float) -> float:
        gradients = [weight.grad for weight in self.trained.values() if weight.grad is not None]
        norm = self._global_norm(gradients) / loss_scale
        if math.isfinite(norm):
            clip = self.cfg.optim.clip
            factor = (min(1.0, clip / (norm + 1e-6)) if clip else 1.0) / loss_scale
            if factor != 1:
                torch._foreach_mul_([local_part(gradient) for gradient in gradients], factor)
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()
        self.discard_gradients()
        return norm

    def discard_gradients(self) -> None:
        self.optimizer.zero_grad()

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> float:
        self.model.eval()
        total = sum(summed_loss(self.model, batch.to(self.device)).item() for batch in batches)
        for module in self.model.modules():  # with no backward pass, nothing else frees the gathered weights
            if hasattr(module, "reshard"):
                module.reshard()
        return self.world.sum(total)[0]

    def state(self) -> dict[str, Tensor]:
        state = {MODEL + name: weight.detach() for name, weight in named_weights(self.model).items()}
        for name, weight in self.trained.items():
            state |= {f"{moment}.{name}": self.optimizer.state[weight][moment] for moment in MOMENTS}
        return state

    def load_state(self, state: dict[str, Tensor], updates: int) -> None:
        for adam in self.optimizer.state.values():  # the rest was read in place
            adam["step"].fill_(updates)

    def _global_norm(self, gradients: list[Tensor]) -> float:
        norms = torch.stack(torch._foreach_norm([local_part(gradient) for gradient in gradients])).tolist()
        squares = sum(norm * norm / _copies(gradient) for norm, gradient in zip(norms, gradients, strict=True))
        return math.sqrt(self.world.sum(squares)[0])


def _copies(tensor: Tensor) -> int:
    """How many ranks hold this rank's part of it."""
    assert isinstance(tensor, DTensor)
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if placement.is_replicate())
