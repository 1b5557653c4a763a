"""Takes a run up again: what may change, what must be the same, and what goes on record."""

import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from manyhead.commands.amending import amend, complete, recorded_environment, with_copies
from manyhead.commands.checking import check, refuse_with
from manyhead.commands.job import launch_record, prepared_record, train
from manyhead.commands.launching import check_hosts
from manyhead.conf.compose import Composer, Composition
from manyhead.conf.errors import Refusal, refuse_any
from manyhead.conf.frozen import Values, is_within, leaves, lookup, to_values
from manyhead.conf.overrides import quoted
from manyhead.conf.schema import Config, known
from manyhead.launchers.console import command_name, logged_to
from manyhead.launchers.environment import environment
from manyhead.launchers.fleet import Fleet
from manyhead.launchers.supervisor import Outcome
from manyhead.launchers.training import files_to_read
from manyhead.records.checksums import checksums
from manyhead.records.lock import Lock
from manyhead.records.run_folder import RunFolder
from manyhead.records.status import Status
from manyhead.trainers.data.prepared import PreparedData

log = logging.getLogger(__name__)

# Steps were taken under these, so they cannot change. data.path may, if the samples stay the same.
FIXED = (
    *("experiment", "output_root", "run_id", "rehearse", "rehearse_on", "checkpoint.dir", "model"),
    *("train.seed", "train.seq_len", "train.global_batch"),
    *("optim.schedule", "optim.schedule_steps", "optim.warmup", "optim.decay_fraction"),
)


def continue_run(
    run: RunFolder, composer: Composer, overrides: list[str], fleet: Fleet, step: int | None = None
) -> Outcome:
    """`overrides` are as typed. `step` is a checkpoint to go back to."""
    with run.locked() as lock:
        if (status := Status.read(run)).is_in_queue():
            raise Refusal(f"{run.path} is in Slurm's queue, as job {status.job_id}. Use `stop` first.")
        run.own_checkpoints()
        before, manifest, composition = run.config(), run.manifest(), amended(run, composer, overrides)
        cfg = composition.cfg
        with logged_to(run.logs / "launcher.log"):
            checksummer = checksums if fleet.placement.way == "sbatch" else fleet.muster(cfg).checksums
            if step is None:
                step = run.checkpoints.pass_over_damaged(checksummer)
            else:
                run.checkpoints.choose(step, checksummer)
        data, weights = _same_inputs(run, composition, needs_weights=not step)
        refuse_any(_checkpoint_problems(run, composition, step))

        recorded = recorded_environment([manifest, *manifest["resumes"]][-1], before, composition)
        return Resume(step, overrides, cfg, data, weights, recorded).launch(run, fleet, lock)


@dataclass
class Resume:
    """One that has passed its checks."""

    step: int
    overrides: list[str]
    cfg: Config
    data: PreparedData
    weights: Path | None
    recorded: dict[str, str]

    def launch(self, run: RunFolder, fleet: Fleet, lock: Lock) -> Outcome:
        before, manifest, cfg, step = run.config(), run.manifest(), self.cfg, self.step
        number = len(manifest["resumes"]) + 1
        manifest["prepared"] = prepared_record(cfg, self.data, self.weights, copy := f"deepspeed_{number}.json")
        hosts = check_hosts(cfg, fleet, files_to_read(manifest["prepared"]))
        resume = {"step": step, "overrides": self.overrides, "changes": _changes(to_values(before), cfg)}
        manifest["resumes"].append(resume | launch_record(cfg, environment(cfg, self.recorded), hosts))
        try:
            if cfg.parallelism.deepspeed_config:
                shutil.copyfile(cfg.parallelism.deepspeed_config, run.inputs / copy)
            run.write_manifest(manifest)
        except OSError as error:
            raise Refusal(f"Cannot write to {run.path}: {error.strerror}. Make room, and resume again.") from error
        run.checkpoints.set_aside_after(step, f"abandoned_{number}")
        if run.model.exists() and step < known(cfg.train.steps):  # it would pass for the final weights
            run.model.rename(run.path / f"model_step_{before.train.steps}_{number}")

        log.info("Resuming after step %d." if step else "There is no checkpoint, so this starts after step %d.", step)
        return train(run, self.data, fleet, lock, self.recorded)


def amended(run: RunFolder, composer: Composer, typed: list[str]) -> Composition:
    before, copy = run.config(), run.manifest()["prepared"]["deepspeed_config"]
    values = with_copies(run.values(), run, run.inputs / copy if copy else None)
    values["checkpoint"]["load_optimizer"] = True  # false holds for one resume
    composition = amend(composer, values, quoted(typed))
    refuse_with(composition, list(_fixed_problems(run, before, composition)))
    check(composition, is_new=False)
    complete(composition, before)
    return composition


def _fixed_problems(run: RunFolder, before: Config, composition: Composition) -> Iterator[str]:
    cfg = composition.cfg
    for key in _changes(to_values(before), cfg):
        if is_within(key, *FIXED) and key not in composition.problems:
            yield f"{key} cannot change at a resume, since steps were taken under it. Start a new run instead."
    if cfg.parallelism.engine != before.parallelism.engine:
        export = f"{command_name()} export {run.path}{' --merge-lora' * bool(cfg.model.lora)}"
        yield (
            f"A resume cannot change the engine from {before.parallelism.engine} to {cfg.parallelism.engine}. Write "
            f"the weights with `{export}`, and give them to a new run as model.pretrained."
        )


def _checkpoint_problems(run: RunFolder, composition: Composition, step: int) -> Iterator[str]:
    cfg = composition.cfg
    if step == cfg.train.steps != run.config().train.steps and (cfg.data.split or cfg.data.eval_path):
        yield f"A run's last step is evaluated, and step {step} is past. Give train.steps={step + 1}, or use `export`."
    has_decayed = cfg.optim.schedule != "constant" and step >= known(cfg.optim.schedule_steps)
    if (
        has_decayed
        and composition.command_line.gives("optim.lr")
        and not composition.command_line.gives("optim.min_lr")
    ):
        yield "optim.lr has no effect past the schedule's end, where the rate is optim.min_lr. Set that."
    if composition.command_line.gives("train.loss_scale") and step and run.checkpoints.progress(step).loss_scale:
        yield "train.loss_scale has no effect: the scale has moved since the start, and the checkpoint holds it."
    if known(cfg.train.steps) < step:
        yield f"train.steps={cfg.train.steps}, but the run has a checkpoint of step {step}. Raise it."
    continues = 0 < step < known(cfg.train.steps)
    if continues and cfg.checkpoint.load_optimizer and not run.checkpoints.progress(step).has_optimizer:
        yield (
            f"The checkpoint of step {step} holds weights only, so the run cannot continue exactly. "
            "Add checkpoint.load_optimizer=false to continue with a fresh optimizer."
        )


def _same_inputs(run: RunFolder, composition: Composition, needs_weights: bool) -> tuple[PreparedData, Path | None]:
    from manyhead.trainers.data.tokenizer import load_tokenizer
    from manyhead.trainers.models.folder import fetch
    from manyhead.trainers.prepare import prepare_samples, weights_fingerprint

    cfg, recorded = composition.cfg, run.manifest()["fingerprints"]
    copies = f" A copy of the data is in {run.inputs / 'data'}." if run.manifest()["data_copies"] else ""
    try:
        tokenizer = load_tokenizer(cfg) if recorded["tokenizer"] else None
    except Refusal:  # the original is gone
        tokenizer = load_tokenizer(replace(cfg, model=replace(cfg.model, tokenizer=str(run.assets))))
    try:
        data = prepare_samples(cfg, tokenizer)
    except Refusal as refusal:
        raise Refusal(f"{refusal} If the data has moved, give data.path.{copies}") from refusal
    if data.fingerprint != recorded["data"]:
        typed = " and ".join(key for key in composition.command_line.changes if is_within(key, "data"))
        cause = f"Remove {typed}" if typed else "The data or the tokenizer changed. Give data.path of the original"
        raise Refusal(f"The samples differ from those that this run started with. {cause}.{copies}")

    weights = None
    if needs_weights and recorded["weights"]:
        weights = fetch(known(cfg.model.pretrained), cfg.model.revision, weights=True)
        if weights_fingerprint(cfg, weights) != recorded["weights"]:
            raise Refusal(f"The weights in {weights} have changed since this run started. Start a new run.")
    return data, weights


def _changes(before: Values, cfg: Config) -> dict[str, Any]:
    after = to_values(cfg)
    variables = ("env", "hardware.env", "network.env")  # whole, so that one that was removed stays removed
    keys = [key for key, _ in (*leaves(before), *leaves(after)) if not is_within(key, *variables)] + list(variables)
    return {key: lookup(after, key) for key in keys if lookup(after, key) != lookup(before, key)}
