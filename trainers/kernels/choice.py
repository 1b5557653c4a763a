"""Which form of each kernel a run uses. All ranks use the same, and the manifest remembers it for a resume."""

import logging
from dataclasses import asdict, dataclass, field

import torch.distributed as dist

from manyhead.conf.errors import Refusal
from manyhead.conf.schema import Config
from manyhead.records.run_folder import RunFolder
from manyhead.trainers.kernels.check import fault_of
from manyhead.trainers.kernels.registry import KERNELS, Fused
from manyhead.trainers.kernels.trials import Trials
from manyhead.trainers.world import World

log = logging.getLogger(__name__)


@dataclass
class Choice:
    """The manifest's `kernels`."""

    made_for: dict[str, str]  # a resume that changes any of these chooses afresh
    fused: list[str] = field(default_factory=list)
    replaced: dict[str, str] = field(default_factory=dict)  # by the plain form, and why
    earlier: list[dict] = field(default_factory=list)  # the choices that a resume changed, each with its last step


def choose_kernels(cfg: Config, world: World, run: RunFolder) -> None:
    """Collective. Call it before the model is built. From then on, no fused form runs that has not been checked."""
    recorded = run.manifest().get("kernels")
    before = Choice(**recorded) if recorded else None
    choice = Choice({"kernels": cfg.kernels, "device": cfg.hardware.device, "precision": cfg.train.precision})
    for kernel in KERNELS.values():
        kernel.fused = None

    kept = before if before and before.made_for == choice.made_for else Choice({})
    forms, faults = ({}, {}) if cfg.kernels == "plain" else _check(cfg, world, leave_out=set(kept.replaced))
    choice.replaced = kept.replaced | _on_any_rank(faults, world)
    if choice.replaced and cfg.kernels == "fused":
        listed = "".join(f"\n  {name} {why}" for name, why in choice.replaced.items())
        raise Refusal(f"kernels=fused, but not every fused kernel passes its check:{listed}\nSet kernels=auto.")
    choice.fused = [name for name in forms if name not in choice.replaced]
    for name in choice.fused:
        KERNELS[name].fused = forms[name]

    _announce(choice, kept)
    if world.rank == 0:
        _record(choice, before, run)


def _check(cfg: Config, world: World, leave_out: set[str]) -> tuple[dict[str, Fused], dict[str, str]]:
    """The fused forms that the run would use, and the faults that they show on this rank."""
    trials, offered = Trials(cfg, world.accelerator.device), world.accelerator.fused_forms()
    forms, faults = {}, {}
    for kernel, its_trials in trials.by_kernel().items():
        # The code of an undeclared family calls torch's attention and grouped products itself.
        form = kernel.builtin if kernel.builtin and not trials.is_declared else offered.get(kernel.name)
        if form and kernel.name not in leave_out:
            forms[kernel.name] = form
            if fault := fault_of(kernel, form, its_trials):
                faults[kernel.name] = fault
    world.accelerator.forget_memory_use()
    return forms, faults


def _on_any_rank(faults: dict[str, str], world: World) -> dict[str, str]:
    everyones: list[dict[str, str]] = [{}] * world.size
    dist.all_gather_object(everyones, faults, world.hosts)
    merged = {}
    for name in dict.fromkeys(name for theirs in everyones for name in theirs):
        first, *others = (rank for rank, theirs in enumerate(everyones) if name in theirs)
        where = f"rank {first}" + (f" and {len(others)} more" if others else "")
        merged[name] = f"{everyones[first][name]} (on {'every rank' if len(others) + 1 == world.size else where})"
    return merged


def _announce(choice: Choice, kept: Choice) -> None:
    log.debug("Fused kernels: %s.", ", ".join(choice.fused) or "none")
    for name, why in choice.replaced.items():
        if name in kept.replaced:
            log.warning("As before, %s takes its plain form. The fused one %s.", name, why)
        elif name in kept.fused:
            log.warning(
                "The fused %s passed its check earlier in this run, but now %s. All ranks use the plain form, which "
                "rounds differently. Look at that device, and at what changed in its software.",
                *(name, why),
            )
        else:
            log.warning("The fused %s %s. All ranks use the plain form, which is slower.", name, why)


def _record(choice: Choice, before: Choice | None, run: RunFolder) -> None:
    if before:
        choice.earlier = before.earlier
        if choice == before:
            return
        ended = {"made_for": before.made_for, "fused": before.fused, "replaced": before.replaced}
        choice.earlier = [*before.earlier, ended | {"last_step": run.checkpoints.latest() or 0}]
    run.write_manifest(run.manifest() | {"kernels": asdict(choice)})
