"""Takes a run up again: what may change, what must be the same, and what goes on record."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from manyhead.commands.amending import amend, recorded_environment, with_copies
from manyhead.commands.checking import check, refuse_with
from manyhead.commands.job import announce_and_start, launch_record
from manyhead.commands.launching import check_hosts
from manyhead.commands.tasks import task_of
from manyhead.conf.compose import Composer, Composition
from manyhead.conf.errors import Refusal
from manyhead.conf.frozen import Values, is_within, leaves, lookup, to_values
from manyhead.conf.overrides import quoted
from manyhead.conf.schema import Config
from manyhead.launchers.environment import environment
from manyhead.launchers.fleet import Fleet
from manyhead.launchers.supervisor import Outcome
from manyhead.records.lock import Lock
from manyhead.records.own_code import OwnCode
from manyhead.records.run_folder import RunFolder
from manyhead.records.status import Status

log = logging.getLogger(__name__)

FIXED = ("experiment", "output_root", "run_id", "rehearse", "rehearse_on", "search")  # each task has more


def has_finished(run: RunFolder, overrides: list[str], step: int | None = None) -> str | None:
    """What to say, where a resume would have nothing to do."""
    if Status.read(run).state != "finished" or overrides:
        return None
    return task_of(run.config()).has_finished(run, step)


def continue_run(
    run: RunFolder, composer: Composer, overrides: list[str], fleet: Fleet, step: int | None = None
) -> Outcome:
    """`overrides` are as typed. `step` is a checkpoint to go back to."""
    with run.locked() as lock:
        if nothing_to_do := has_finished(run, overrides, step):
            fleet.farewell["folder"] = str(run.path)
            log.info("%s", nothing_to_do)
            return Outcome(run, 0)
        if (status := Status.read(run)).is_in_queue():
            raise Refusal(f"{run.path} is in Slurm's queue, as job {status.job_id}. Use `stop` first.")
        before, manifest, composition = run.config(), run.manifest(), amended(run, composer, overrides)
        resume = task_of(before).resume(run, composition, fleet, step)
        if (own := OwnCode.read(run.code)) and (changed := own.changed_since()):
            text = "%s changed since the run started, which goes on with its own copy in %s."
            log.warning(text, changed[0] + f" and {len(changed) - 1} more" * (len(changed) > 1), own.folder)
        recorded = recorded_environment([manifest, *manifest["resumes"]][-1], before, composition)
        return resume.launch(run, fleet, lock, overrides, recorded)


@dataclass
class Resume:
    """One that has passed its checks."""

    step: int
    cfg: Config
    prepared: dict[str, Any]  # as in the manifest

    def launch(
        self, run: RunFolder, fleet: Fleet, lock: Lock, overrides: list[str], recorded: dict[str, str]
    ) -> Outcome:
        before, manifest, cfg = run.config(), run.manifest(), self.cfg
        manifest["prepared"] = self.prepared
        hosts = check_hosts(cfg, fleet, task_of(cfg).files_to_read(self.prepared))
        resume = {"step": self.step, "overrides": overrides, "changes": _changes(to_values(before), cfg)}
        manifest["resumes"].append(resume | launch_record(cfg, environment(cfg, recorded), hosts))
        try:
            self.save_inputs(run)
            run.write_manifest(manifest)
        except OSError as error:
            raise Refusal(f"Cannot write to {run.path}: {error.strerror}. Make room, and resume again.") from error
        self.make_room(run, before, len(manifest["resumes"]))
        return announce_and_start(run, fleet, lock, recorded)

    def save_inputs(self, run: RunFolder) -> None:
        """Before the resume is on record."""

    def make_room(self, run: RunFolder, before: Config, number: int) -> None:
        """Once it is on record: sets aside what it will replace."""


def amended(run: RunFolder, composer: Composer, typed: list[str]) -> Composition:
    before, copy = run.config(), run.manifest()["prepared"].get("deepspeed_config")
    values = with_copies(run.values(), run, run.inputs / copy if copy else None)
    values["checkpoint"]["load_optimizer"] = True  # false holds for one resume
    composition = amend(composer, values, quoted(typed))
    refuse_with(composition, list(_fixed_problems(run, before, composition)))
    check(composition, is_new=False)
    task_of(before).amend(run, before, composition)
    return composition


def _fixed_problems(run: RunFolder, before: Config, composition: Composition) -> Iterator[str]:
    cfg, task = composition.cfg, task_of(before)
    for key in _changes(to_values(before), cfg):
        if (key == "task" or is_within(key, *FIXED, *task.fixed)) and key not in composition.problems:
            yield f"{key} cannot change at a resume, since steps were taken under it. Start a new run instead."
    yield from task.fixed_problems(run, before, cfg)


def _changes(before: Values, cfg: Config) -> dict[str, Any]:
    after = to_values(cfg)
    variables = ("env", "hardware.env", "network.env")  # whole, so that one that was removed stays removed
    keys = [key for key, _ in (*leaves(before), *leaves(after)) if not is_within(key, *variables)] + list(variables)
    return {key: lookup(after, key) for key in keys if lookup(after, key) != lookup(before, key)}
