"""What this machine has, and the parts of the config that follow from it."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from manyhead.conf.schema import Config
from manyhead.launchers.environment import environment


def fit_to_machine(cfg: Config) -> list[str]:
    """Derives `hardware.device`, `cluster.devices` and `cluster.threads`, in place. Returns the problems."""
    variables = environment(cfg)
    found = 0 if cfg.hardware.device == "cpu" else _cuda_devices(variables.get("CUDA_VISIBLE_DEVICES"))
    if cfg.hardware.device == "auto":
        cfg.hardware.device = "cuda" if found else "cpu"

    cluster = cfg.cluster
    cluster.devices = cluster.devices or found or cfg.parallelism.fewest_devices
    asked = variables.get("OMP_NUM_THREADS", "")
    cluster.threads = int(asked) if asked.isdecimal() and int(asked) else max(1, _cores() // cluster.devices)
    return list(_problems(cfg, found))


def _problems(cfg: Config, found: int) -> Iterator[str]:
    if cfg.hardware.device == "cuda" and not found:
        yield (
            "This hardware needs CUDA devices, and torch finds none here. Add rehearse=true to try the recipe in "
            "miniature on the CPU, or choose hardware=cpu."
        )
    elif cfg.hardware.device == "cuda" and (cfg.cluster.devices or 0) > found:
        yield f"cluster.devices={cfg.cluster.devices}, but torch finds {found} here. Lower it, or choose hardware=cpu."
    if cfg.cluster.nodes > 1:
        yield f"cluster.nodes={cfg.cluster.nodes}: this version launches on one node only. Set cluster.nodes=1."
    if cfg.cluster.kind == "auto" and os.environ.get("SLURM_JOB_NUM_NODES", "1") != "1":
        yield "This Slurm allocation has several nodes, but this version uses one. Add cluster=local to use this one."


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _cuda_devices(visible: str | None) -> int:
    """Asks torch in a process of its own, and only where there is a driver: the import takes seconds."""
    if not (Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi")):
        return 0
    variables = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    if visible is not None:
        variables["CUDA_VISIBLE_DEVICES"] = visible
    command = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    answer = subprocess.run(command, env=variables, capture_output=True, text=True).stdout.split()
    return int(answer[-1]) if answer and answer[-1].isdecimal() else 0
