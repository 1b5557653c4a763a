"""`run.py -m`: Hydra's sweeper chooses the jobs, and each becomes an ordinary version of its experiment."""

import logging
import math
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig

from manyhead.commands.checking import check
from manyhead.commands.job import Job
from manyhead.conf.compose import Composer
from manyhead.conf.errors import Refusal, refuse_any
from manyhead.conf.hydra_app import PRIMARY
from manyhead.launchers.console import number, say
from manyhead.launchers.fleet import Fleet
from manyhead.launchers.placement import place
from manyhead.launchers.signals import Stopped
from manyhead.records.files import write_json
from manyhead.records.run_folder import FORMAT_VERSION, claim
from manyhead.records.status import Status

log = logging.getLogger(__name__)


def sweep(composer: Composer, overrides: list[str]) -> int:
    task = Sweep(composer)
    try:
        # Hydra saves the unresolved config in its own sweep folder, so that one is thrown away.
        with tempfile.TemporaryDirectory() as scratch:
            settings = [f"hydra.sweep.dir='{scratch}'", "hydra/job_logging=none", "hydra/hydra_logging=none"]
            composer.loader.app().multirun(PRIMARY, task, overrides + settings, with_log_configuration=False)
    except HydraException as error:
        raise Refusal(f"Cannot sweep: {error}") from error
    finally:
        task.conclude()
    return int(any(record["state"] != "finished" for record in task.records))


class Sweep:
    """Hydra's task function. The launcher plugin has it plan each batch of jobs before it runs any."""

    def __init__(self, composer: Composer) -> None:
        self.composer = composer
        self.folder: Path | None = None
        self.jobs: list[Job] = []
        self.records: list[dict[str, Any]] = []

    def plan(self, batch: Sequence[Sequence[str]]) -> None:
        if not batch:
            raise Refusal("The sweep has no jobs: one of its ranges or globs is empty.")
        compositions = [self.composer.compose(overrides) for overrides in batch]
        problems: list[str] = []
        for composition in compositions:
            try:
                check(composition)
            except Refusal as refusal:
                problems += refusal.problems
        refuse_any(problems)
        self.jobs += [Job.prepare(self.composer, composition) for composition in compositions]
        self.records += [{"overrides": list(overrides), "state": "pending"} for overrides in batch]

        cfg = compositions[0].cfg
        self.folder = self.folder or claim(Path(cfg.output_root, cfg.experiment), "sweep_")
        self._write()

    def __call__(self, _: DictConfig) -> float:
        """Runs one job. Returns its last evaluation loss, or else its last loss."""
        index = HydraConfig.get().job.num
        record = self.records[index]
        log.info("\nJob %d of %d: %s", index + 1, len(self.jobs), self._label(record))
        cfg = self.jobs[index].composition.cfg
        try:
            with Fleet(cfg, place(cfg.cluster)) as fleet:
                outcome = self.jobs[index].launch(fleet, sweep=str(self.folder), overrides=record["overrides"])
        except Refusal as refusal:
            log.error("Refused: %s", refusal)
            record |= {"state": "refused", "cause": str(refusal)}
            self._write()
            return math.inf

        record |= {"state": Status.read(outcome.run).state, "folder": str(outcome.run.path)}
        if outcome.exit_code == 0:
            warms_up = self.jobs[index].composition.cfg.model.indexer.stage == "dense"  # only the indexer learns
            last = outcome.run.metrics.rows()[-1]
            record["objective"] = last["indexer_loss"] if warms_up else last.get("eval_loss", last["loss"])
        self._write()
        if outcome.signal or outcome.exit_code > 128:
            raise Stopped(outcome.signal or outcome.exit_code - 128)
        return math.inf if record.get("objective") is None else record["objective"]

    def conclude(self) -> None:
        if self.folder:
            say("")
            for record in self.records:
                result = number(record["objective"]) if "objective" in record else record["state"]
                say(f"{Path(record.get('folder', '')).name:>5}  {result:>8}  {self._label(record)}")
            say(str(self.folder))

    def _label(self, record: dict[str, Any]) -> str:
        """What sets this job apart."""
        shared = set.intersection(*(set(other["overrides"]) for other in self.records))
        return " ".join(override for override in record["overrides"] if override not in shared)

    def _write(self) -> None:
        assert self.folder
        write_json(
            self.folder / "sweep.json", {"format_version": FORMAT_VERSION, "command": sys.argv, "jobs": self.records}
        )
