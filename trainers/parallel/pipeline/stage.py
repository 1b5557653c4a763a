"""The parts of a model that run in one go. Without a pipeline there is one, which is the whole model."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from manyhead.trainers.loss import summed_loss
from manyhead.trainers.models.build import decoder_layers
from manyhead.trainers.parallel.context.ring import Ring
from manyhead.trainers.parallel.piece import Piece

Loss = Callable[[Tensor, Tensor], Tensor]  # of logits and targets


class Stage(nn.Module):
    """Takes hidden states unless it is the first, and returns them unless it is the last: that returns the loss."""

    layers: list[Any]  # a plain list: the modules are registered by the subclass
    is_last: bool


class WholeModel(Stage):
    """A family that has no declaration, run by its own `forward`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.layers, self.is_last = model, decoder_layers(model), True

    def forward(self, piece: Piece, hidden: None) -> Tensor:
        return summed_loss(self.model, piece.batch)


class LayerRange(Stage):
    """Consecutive layers of a declared family. The modules are the stock model's own, shared with it."""

    def __init__(self, model: Any, layers: range, is_first: bool, is_last: bool, ring: Ring, loss: Loss) -> None:
        super().__init__()
        self.layers, self.is_last = [model.model.layers[index] for index in layers], is_last
        self.ring, self.loss = ring, loss
        self.embedding = model.model.embed_tokens if is_first else None
        self.rotary = model.model.rotary_emb
        self.blocks = nn.ModuleList(self.layers)
        self.head = nn.Sequential(model.model.norm, model.lm_head) if is_last else None

    def forward(self, piece: Piece, hidden: Tensor) -> Tensor:
        if self.embedding:
            hidden = self.embedding(piece.batch.inputs)
        rotation = self.rotary(hidden, piece.batch.positions)
        for layer in self.layers:
            hidden = layer(hidden, position_embeddings=rotation, documents=piece.documents, ring=self.ring)
        return self.loss(self.head(hidden), piece.batch.targets) if self.head else hidden
