"""Activations that are computed again in the backward pass instead of being kept."""

from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from manyhead.conf.schema import Config
from manyhead.trainers.models.build import decoder_layers


def apply_recomputation(model: nn.Module, cfg: Config) -> None:
    if cfg.train.recompute == "layer":
        for layer in decoder_layers(model):
            # A wrapper module would change the weights' names.
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
