"""From a checked config to a prepared job, and from there to a running version."""

import logging
import sys
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from manyhead.commands.checking import derive, template_file
from manyhead.commands.launching import check_hosts, start
from manyhead.conf.compose import Composer, Composition
from manyhead.conf.errors import Refusal
from manyhead.conf.frozen import to_yaml
from manyhead.conf.schema import Config, known
from manyhead.launchers.console import logged_to
from manyhead.launchers.environment import environment, in_force, report_conflicts
from manyhead.launchers.fleet import Fleet
from manyhead.launchers.supervisor import Outcome
from manyhead.launchers.training import files_to_read
from manyhead.records import provenance
from manyhead.records.drift import this_machine
from manyhead.records.files import write_files, write_text
from manyhead.records.lock import Lock
from manyhead.records.run_folder import RunFolder, claim
from manyhead.records.status import now
from manyhead.trainers.data.prepared import PreparedData

log = logging.getLogger(__name__)


@dataclass
class Job:
    """Everything that a version needs. Making one writes nothing but the cache."""

    composition: Composition
    files: Any  # trainers.prepare.ModelFiles, whose module takes a second to import
    data: PreparedData
    fingerprints: dict[str, str | None]
    copies: dict[Path, bytes]  # the source and the small inputs as they were at the check, by their place in the run
    home: Path | None = None  # of the version, in place of <output_root>/<experiment>

    @classmethod
    def prepare(cls, composer: Composer, composition: Composition) -> "Job":
        """`composition` has passed `check`."""
        from manyhead.trainers.prepare import fingerprints, prepare_model, prepare_samples

        cfg = composition.cfg
        if not cfg.checkpoint.load_optimizer:
            raise Refusal("checkpoint.load_optimizer belongs to `resume`: a new run starts with a fresh optimizer.")
        files = prepare_model(cfg)
        derive(composition)
        data = prepare_samples(cfg, files.tokenizer)
        cfg.optim.schedule_steps = cfg.optim.schedule_steps or cfg.train.steps
        return cls(composition, files, data, fingerprints(cfg, files, data), copies_of(composer, cfg))

    def launch(self, fleet: Fleet, recorded: Mapping[str, str] | None = None, **notes: Any) -> Outcome:
        """Claims the next version and runs it. `recorded` is an earlier run's environment. `notes` go on record."""
        cfg = self.composition.cfg
        prepared = prepared_record(cfg, self.data, self.files.weights, "deepspeed.json")
        launch = launch_record(cfg, environment(cfg, recorded), check_hosts(cfg, fleet, files_to_read(prepared)))
        run = RunFolder(claim(self.home or Path(cfg.output_root, cfg.experiment), "v"))
        with run.locked() as lock:
            try:
                self._record(run, launch | {"prepared": prepared} | notes)
            except OSError as error:
                run.discard()
                raise Refusal(f"Cannot set up {run.path}: {error}. Check the disk and its permissions.") from error
            try:
                return train(run, self.data, fleet, lock, recorded)
            except Refusal:  # some causes, such as weights that do not fit the model, show only in a worker
                if not run.metrics.rows():
                    run.discard()
                raise

    def _record(self, run: RunFolder, notes: dict[str, Any]) -> None:
        from manyhead.trainers.prepare import save_assets

        cfg, identity = self.composition.cfg, uuid.uuid4().hex[:12]
        write_text(run.path / "config.yaml", to_yaml(cfg))
        write_files(run.path, self.copies)
        if not run.assets.exists():  # a reproduction brings the original's
            save_assets(cfg, self.files, self.data, run.assets)
        disk = cfg.checkpoint.dir
        run.make_checkpoints(Path(disk, cfg.experiment, f"{run.path.name}-{identity}") if disk else None)
        run.write_manifest(
            {
                "id": identity,
                "choices": self.composition.choices,
                "git": provenance.git_state(),
                "fingerprints": self.fingerprints,
                "data_copies": provenance.copy_small_data(self.data.files, run.inputs / "data"),
                "parent": None,
                "resumes": [],
                **notes,
            }
        )


def copies_of(composer: Composer, cfg: Config) -> dict[Path, bytes]:
    provenance.git_state()  # noted together with the source
    inputs = {Path("conf", name): text.encode() for name, text in composer.own_options.items()}
    if composer.site.path:
        inputs[Path("site.yaml")] = composer.site.text.encode()
    if template := template_file(cfg):
        inputs[Path(template.name)] = template.read_bytes()
    if deepspeed := cfg.parallelism.deepspeed_config:
        inputs[Path("deepspeed.json")] = Path(deepspeed).read_bytes()
    if cfg.cluster.lists_hosts and cfg.cluster.hostfile:
        inputs[Path("hostfile")] = Path(cfg.cluster.hostfile).read_bytes()
    folders = {"code": provenance.source(), "inputs": inputs}
    return {folder / name: contents for folder, files in folders.items() for name, contents in files.items()}


def launch_record(cfg: Config, variables: Mapping[str, str], hosts: list[str]) -> dict[str, Any]:
    """What the manifest says about the first launch, and about each resume."""
    return {
        "time": now(),
        "command": sys.argv,
        "working_folder": str(Path.cwd()),
        "hosts": hosts,
        "machine": this_machine(),
        "packages": provenance.packages(),
        "environment": in_force(cfg, variables),
    }


def prepared_record(cfg: Config, data: PreparedData, weights: Path | None, copy: str) -> dict[str, Any]:
    """Where the workers find their inputs. They read the DeepSpeed file from its `copy` under inputs/."""
    return {
        "data": TypeAdapter(PreparedData).dump_python(data, mode="json"),
        "weights": str(weights) if weights else None,
        "deepspeed_config": copy if cfg.parallelism.deepspeed_config else None,
    }


def train(
    run: RunFolder, data: PreparedData, fleet: Fleet, lock: Lock, recorded: Mapping[str, str] | None = None
) -> Outcome:
    cfg = run.config()
    with logged_to(run.logs / "launcher.log"):
        ranks = f"{cfg.world_size} {cfg.hardware.device} rank{'s' * (cfg.world_size > 1)}"
        ranks += f" of {cfg.cluster.nodes} nodes" * cfg.cluster.spans_nodes
        title = f"{cfg.experiment} {run.path.name}" + (f" ({cfg.run_name})" if cfg.run_name else "")
        kind = "Rehearsing" if cfg.rehearse else "Training"
        log.info("%s %s on %s, %s engine, %s.", kind, title, ranks, cfg.parallelism.engine, cfg.train.precision)
        report_conflicts(cfg, recorded)
        describe(cfg, data)
        if cfg.optim.warmup >= known(cfg.optim.schedule_steps):
            log.warning("The warm-up of %g steps outlasts the schedule, so the rate never peaks.", cfg.optim.warmup)
        return start(run, fleet, lock, recorded)


def describe(cfg: Config, data: PreparedData) -> None:
    held_out = f", and {data.eval_samples:,} to evaluate on" if data.eval_samples else ""
    epochs = (cfg.train.steps or 0) * cfg.train.global_batch / data.train_samples
    log.info(
        "Data: %s samples%s. %s steps make %.3g epochs.", f"{data.train_samples:,}", held_out, cfg.train.steps, epochs
    )
    for note in data.notes:
        log.info("  %s", note)
