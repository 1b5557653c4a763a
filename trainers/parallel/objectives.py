"""Everything that a step minimises.

Each objective is a sum over tokens or samples, divided by their number in the whole step. So it does not matter how
the step is cut into ranks, micro-batches and rows.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from manyhead.conf.schema import Config
from manyhead.trainers.parallel.expert.routing import Routing
from manyhead.trainers.parallel.piece import Piece
from manyhead.trainers.parallel.pipeline.stage import Stage
from manyhead.trainers.world import World


class Objectives:
    """Of one step. A depth is 0 for the model itself, and k for its k-th MTP module."""

    def __init__(
        self, cfg: Config, world: World, routing: Routing, pieces: Sequence[Piece], targets: int, loss_scale: float
    ) -> None:
        self.cfg, self.world, self.routing, self.loss_scale = cfg, world, routing, loss_scale
        self.depths = range(1 + cfg.model.mtp.depth)
        self.targets = [targets, *self._in_whole_step(pieces, "targets", self.depths[1:])]
        self.tokens = self._in_whole_step(pieces, "tokens", self.depths) if cfg.model.indexer.stage else []
        # This rank's summed losses, by depth.
        self.cross_entropies: dict[int, list[Tensor]] = defaultdict(list)
        self.divergences: dict[int, list[Tensor]] = defaultdict(list)
        routing.begin_step()

    def forward(self, stage: Stage, piece: Piece, hidden: Tensor | None) -> list[Tensor]:
        """The stage's hidden states or its weighted cross-entropy, and then its other weighted losses."""
        with self.routing.watch() as decisions, self._watch_indexers(stage) as divergences:
            output = stage(piece, hidden)
        others = [*self.routing.account(decisions, piece), *self._weigh_divergences(divergences)]
        if stage.is_last:
            output = self._weigh_cross_entropies(output)
        return [output, *(loss * self.loss_scale for loss in others if loss.requires_grad)]

    def end_step(self) -> dict[str, float]:
        """Each objective without its weight, the same on every rank."""
        # Tensor-parallel ranks all have the same cross-entropies, but each its own tokens' divergences.
        language, *ahead = self._means(self.cross_entropies, self.targets, copies=self.cfg.parallelism.tp)
        metrics = {"loss": language}
        if ahead:
            metrics["mtp_loss"] = sum(ahead) / len(ahead)
        if self.tokens:
            layers = self.cfg.model.config["num_hidden_layers"] + len(ahead)
            metrics["indexer_loss"] = sum(self._means(self.divergences, self.tokens, copies=1)) / layers
        return metrics | self.routing.end_step()

    @contextmanager
    def _watch_indexers(self, stage: Stage) -> Iterator[list[tuple[int, Tensor]]]:
        """Each layer's depth and summed divergence. The hooks are gone by the time a layer is recomputed."""
        divergences: list[tuple[int, Tensor]] = []

        def note(attention: nn.Module, inputs: object, outputs: tuple[Tensor, Tensor]) -> None:
            divergences.append((depths[attention], outputs[1]))

        depths = {layer.self_attn: stage.depth_of(layer) for layer in stage.layers if self.tokens}
        with ExitStack() as hooks:
            for attention in depths:
                hooks.enter_context(attention.register_forward_hook(note))
            yield divergences

    def _weigh_divergences(self, divergences: list[tuple[int, Tensor]]) -> Iterator[Tensor]:
        for depth, loss in divergences:
            self.divergences[depth].append(loss.detach())
            yield loss * (self.cfg.model.indexer.weight / self.tokens[depth])

    def _weigh_cross_entropies(self, losses: Tensor) -> Tensor:
        mtp, terms = self.cfg.model.mtp, []
        for depth, loss in enumerate(losses):
            self.cross_entropies[depth].append(loss.detach())
            weight = mtp.weight / mtp.depth if depth else 1.0
            terms.append(loss * (weight * self.loss_scale / self.targets[depth]))
        return torch.stack(terms).sum()

    def _in_whole_step(self, pieces: Sequence[Piece], count: str, depths: range) -> list[float]:
        mine = [sum(getattr(piece.at_depth(depth), count) for piece in pieces) for depth in depths]
        readers = self.cfg.parallelism.model_parallel_size
        return [max(total / readers, 1) for total in self.world.sum(*mine)] if mine else []

    def _means(self, losses: dict[int, list[Tensor]], counts: Sequence[float], copies: int) -> list[float]:
        totals = self.world.sum(*(exact_sum(losses[depth]) for depth in self.depths))
        return [total / copies / count for total, count in zip(totals, counts, strict=True)]


def exact_sum(losses: list[Tensor]) -> float:
    return math.fsum(torch.stack(losses).tolist()) if losses else 0.0
