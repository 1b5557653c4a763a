"""Stock transformers models, built without memory for their weights."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from manyhead.conf.schema import Config
from manyhead.trainers.models.config import transformers_config


def skeleton(fields: dict[str, Any]) -> Any:
    """Parameters on the meta device, and buffers on the host, all still without values."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(transformers_config(fields), dtype=torch.float32)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    return model


def build_model(cfg: Config) -> Any:
    """The model to train: parameters on the meta device, and buffers, such as rotary frequencies, with their values."""
    model = skeleton(cfg.model.config)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(cfg.train.seed)
        model.initialize_weights()
    return model


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    """What a checkpoint holds: the parameters, tied ones under their first name, and the persistent buffers."""
    distinct = {id(weight): (name, weight) for name, weight in reversed(model.state_dict(keep_vars=True).items())}
    return dict(reversed(distinct.values()))


def decoder_layers(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks, whatever the family calls them: the list of modules that holds the most weights."""
    stacks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return list(max(stacks, key=lambda stack: len(list(stack.parameters())), default=[]))
