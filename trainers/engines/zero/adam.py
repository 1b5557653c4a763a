"""Which AdamW does the update: torch's, or DeepSpeed's compiled one where an accelerator offloads to the host."""

import logging
import os
from pathlib import Path
from typing import Any

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.op_builder import CPUAdamBuilder
from filelock import FileLock
from torch import nn
from torch.utils.cpp_extension import get_default_build_root

from manyhead.conf.schema import Config
from manyhead.trainers.engines.base import adamw_arguments
from manyhead.trainers.world import World

log = logging.getLogger(__name__)


class CpuAdam(DeepSpeedCPUAdam):
    def step(self, *args: Any, **kwargs: Any) -> Any:
        # The kernel keeps βᵗ as a running product, whose last bits a resumed run would not find again.
        # A new kernel takes the power.
        (beta1, beta2), lr, eps = (self.defaults[name] for name in ("betas", "lr", "eps"))
        self.ds_opt_adam.create_adam(self.opt_id, lr, beta1, beta2, eps, 0.0, self.adam_w_mode, False)
        return super().step(*args, **kwargs)


def build_adam(model: nn.Module, cfg: Config, world: World) -> torch.optim.Optimizer:
    arguments = adamw_arguments(cfg.optim, model)
    if cfg.parallelism.offload != "none" and cfg.hardware.device != "cpu" and cpu_adam_builds(world):
        return CpuAdam(arguments.pop("params"), **arguments)
    return torch.optim.AdamW(**arguments, fused=True)


def cpu_adam_builds(world: World) -> bool:
    """Whether it does on every rank, since all must round alike."""
    log.info("Loading DeepSpeed's CPU Adam. The first run on a machine compiles it, which takes minutes.")
    failure = None
    try:
        _load_cpu_adam()
    except Exception as error:  # compilers, ninja and DeepSpeed's own checks fail in many ways
        failure = str(error).strip().partition("\n")[0][:300] or type(error).__name__
    if failed := bool(world.max(failure is not None)[0]):
        log.warning(
            "DeepSpeed's CPU Adam does not build (%s), so the offloaded update uses torch's AdamW, which may be "
            "slower. It needs a C++ compiler and ninja on every node.",
            failure or "on another rank",
        )
    return not failed


def _load_cpu_adam() -> None:
    """A killed build leaves a file named `lock`, on which torch waits for ever. Our lock ends with its process."""
    root = Path(os.environ.get("TORCH_EXTENSIONS_DIR") or get_default_build_root())
    with FileLock(root / "manyhead.lock"):
        for stale in root.glob(f"**/{CPUAdamBuilder.NAME}/lock"):
            stale.unlink()
        CPUAdamBuilder().load()
