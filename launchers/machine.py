"""What this machine has, and the parts of the config that follow from it."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from manyhead.conf.schema import Config, known
from manyhead.launchers.environment import environment
from manyhead.launchers.vendor import missing_scripts


@dataclass(frozen=True)
class DeviceKind:
    name: str
    driver_file: str
    driver_tool: str
    package: str  # that gives torch the device

    def has_driver(self) -> bool:
        return Path(self.driver_file).exists() or bool(shutil.which(self.driver_tool))


KINDS = {
    "cuda": DeviceKind("CUDA", "/dev/nvidiactl", "nvidia-smi", "torch"),
    "npu": DeviceKind("Ascend", "/dev/davinci_manager", "npu-smi", "torch_npu"),
}


def fit_to_machine(cfg: Config) -> list[str]:
    """Derives `hardware.device`, `cluster.devices` and `cluster.threads`, in place. Returns the problems."""
    variables, hardware, cluster = environment(cfg), cfg.hardware, cfg.cluster
    problems = list(missing_scripts(hardware.scripts))
    if hardware.device == "auto":
        hardware.device = "cuda" if _count("cuda", variables) else "cpu"
        if hardware.device == "cpu" and KINDS["npu"].has_driver():
            problems.append("This is an Ascend machine. Choose hardware=ascend, hardware=ascend_a2 or hardware=cpu.")

    found = 0 if hardware.device == "cpu" else _count(hardware.device, variables)
    cluster.devices = cluster.devices or found or hardware.devices or cfg.parallelism.fewest_devices
    asked = variables.get("OMP_NUM_THREADS", "")
    cluster.threads = int(asked) if asked.isdecimal() and int(asked) else max(1, _cores() // cluster.devices)
    return [*_device_problems(cfg, found), *problems, *_cluster_problems(cfg)]


def _device_problems(cfg: Config, found: int) -> Iterator[str]:
    if not (kind := KINDS.get(cfg.hardware.device)):
        return
    if not found:
        lack = (
            "torch finds none" if kind.has_driver() else f"there is no driver ({kind.driver_file}, {kind.driver_tool})"
        )
        yield f"This hardware needs {kind.name} devices, and {lack}. Run it where they are, or choose hardware=cpu."
    elif known(cfg.cluster.devices) > found:
        yield f"cluster.devices={cfg.cluster.devices}, but torch finds {found} here. Lower it, or choose hardware=cpu."
    if not found and kind.package != "torch" and not find_spec(kind.package):
        yield f"{kind.package} is not installed. See docs/ascend.md, which keeps the vendor's torch in place."


def _cluster_problems(cfg: Config) -> Iterator[str]:
    if cfg.cluster.nodes > 1:
        yield f"cluster.nodes={cfg.cluster.nodes}: this version launches on one node only, so the job must fit one."
    if cfg.cluster.kind == "auto" and os.environ.get("SLURM_JOB_NUM_NODES", "1") != "1":
        yield "This Slurm allocation has several nodes, but this version uses one. Add cluster=local to use this one."


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _count(device: str, variables: dict[str, str]) -> int:
    """Asks only where there is a driver: importing torch takes seconds."""
    return _ask_torch(device, frozenset(variables.items())) if KINDS[device].has_driver() else 0


@cache
def _ask_torch(device: str, variables: frozenset[tuple[str, str]]) -> int:
    """In a process of its own, with the workers' environment, which decides what is visible."""
    question = f"import torch, {KINDS[device].package}; print(torch.{device}.device_count())"
    process = subprocess.run(
        [sys.executable, "-P", "-c", question], env=dict(variables), capture_output=True, text=True
    )
    answer = process.stdout.split()
    return int(answer[-1]) if answer and answer[-1].isdecimal() else 0
