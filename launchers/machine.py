"""What a node has, and the parts of the config that follow from it."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from manyhead.conf.schema import Config, known
from manyhead.launchers.environment import environment
from manyhead.launchers.vendor import missing_scripts

BUSY_SHARE = 0.1  # of a device's memory


@dataclass(frozen=True)
class DeviceKind:
    name: str
    driver_file: str
    driver_tool: str
    package: str  # that gives torch the device
    visibility: str  # the variable that limits a process to some devices

    def has_driver(self) -> bool:
        return Path(self.driver_file).exists() or bool(shutil.which(self.driver_tool))


KINDS = {
    "cuda": DeviceKind("CUDA", "/dev/nvidiactl", "nvidia-smi", "torch", "CUDA_VISIBLE_DEVICES"),
    "npu": DeviceKind("Ascend", "/dev/davinci_manager", "npu-smi", "torch_npu", "ASCEND_RT_VISIBLE_DEVICES"),
}


@dataclass(frozen=True)
class Machine:
    device: str
    devices: int  # that the workers would see; 0 for the CPU
    cores: int
    problems: list[str] = field(default_factory=list)

    def problems_for(self, cfg: Config) -> Iterator[str]:
        if 0 < self.devices < known(cfg.cluster.devices):
            found = f"cluster.devices={cfg.cluster.devices}, but torch finds {self.devices} here."
            yield f"{found} Lower it, or choose hardware=cpu."
        yield from self.problems


def look_at_machine(cfg: Config) -> Machine:
    variables, device = environment(cfg), cfg.hardware.device
    problems = list(missing_scripts(cfg.hardware.scripts))
    if device == "auto":
        device = "cuda" if _count("cuda", variables) else "cpu"
        if device == "cpu" and KINDS["npu"].has_driver():
            problems.append("This is an Ascend machine. Choose hardware=ascend, hardware=ascend_a2 or hardware=cpu.")
    found = 0 if device == "cpu" else _count(device, variables)
    lacks = _why_there_are_none(KINDS[device]) if device != "cpu" and not found else ()
    return Machine(device, found, _cores(), [*lacks, *problems])


def fit_to_machine(cfg: Config, machine: Machine | None = None) -> list[str]:
    """Derives `hardware.device` and the cluster's sizes, in place. Returns the problems."""
    machine, hardware, cluster = machine or look_at_machine(cfg), cfg.hardware, cfg.cluster
    hardware.device = machine.device  # type: ignore[assignment]
    cluster.nodes = cluster.nodes or 1
    fewest = max(1, cfg.parallelism.fewest_devices // cluster.nodes)
    cluster.devices = cluster.devices or machine.devices or hardware.devices or fewest
    asked = environment(cfg).get("OMP_NUM_THREADS", "")
    cluster.threads = int(asked) if asked.isdecimal() and int(asked) else max(1, machine.cores // cluster.devices)
    return list(machine.problems_for(cfg))


def busy_devices(cfg: Config) -> list[str] | None:
    """Those of the run's devices that another program uses. None where only a worker could tell."""
    if cfg.hardware.device != "cuda" or not shutil.which("nvidia-smi"):
        return [] if cfg.hardware.device == "cpu" else None
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.used,memory.total", "--format=csv,noheader,nounits"]
    rows = [line.split(", ") for line in subprocess.run(query, capture_output=True, text=True).stdout.splitlines()]
    rows = [row for row in rows if len(row) == 4 and row[2].isdecimal() and row[3].isdecimal()]
    visible = environment(cfg).get(KINDS["cuda"].visibility)
    ours = (visible.split(",") if visible else [row[0] for row in rows])[: cfg.cluster.devices]
    return [
        f"{index} ({int(used):,} MiB)"
        for index, uuid, used, total in rows
        if {index, uuid} & set(ours) and int(used) > BUSY_SHARE * int(total)
    ]


def forget_devices() -> None:
    _ask_torch.cache_clear()


def _why_there_are_none(kind: DeviceKind) -> Iterator[str]:
    lack = "torch finds none" if kind.has_driver() else f"there is no driver ({kind.driver_file}, {kind.driver_tool})"
    yield f"This hardware needs {kind.name} devices, and {lack}. Run it where they are, or choose hardware=cpu."
    if kind.package != "torch" and not find_spec(kind.package):
        yield f"{kind.package} is not installed. See docs/ascend.md, which keeps the vendor's torch in place."


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _count(device: str, variables: dict[str, str]) -> int:
    """Asks only where there is a driver: importing torch takes seconds."""
    relevant = frozenset(item for item in variables.items() if not item[0].endswith(("_IFNAME", "_NUM_THREADS")))
    return _ask_torch(device, relevant) if KINDS[device].has_driver() else 0


@cache
def _ask_torch(device: str, variables: frozenset[tuple[str, str]]) -> int:
    """In a process of its own, with the workers' environment, which decides what is visible."""
    question = f"import torch, {KINDS[device].package}; print(torch.{device}.device_count())"
    process = subprocess.run(
        [sys.executable, "-P", "-c", question], env=dict(variables), capture_output=True, text=True
    )
    answer = process.stdout.split()
    return int(answer[-1]) if answer and answer[-1].isdecimal() else 0
