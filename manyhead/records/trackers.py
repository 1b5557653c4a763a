"""Mirrors the metrics to W&B or TensorBoard. It runs in the launcher, so no tracker can slow or end a worker."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from itertools import chain, takewhile
from pathlib import Path

from manyhead.conf.frozen import to_values
from manyhead.conf.schema import Config
from manyhead.records.metrics import Row, is_measured
from manyhead.records.run_folder import RunFolder, claim

log = logging.getLogger(__name__)

PATIENCE = 60  # seconds for a tracker to take its next row or to finish, once the run has ended


class Tracking:
    def __init__(self, cfg: Config, run: RunFolder) -> None:
        self.kind = cfg.tracker.kind
        self.rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
        self.failed = False  # the run, not the tracker
        self.last_sign = 0.0  # of life, from the tracker
        self.thread = threading.Thread(target=self._track, args=(cfg, run), name="tracker", daemon=True)
        self.thread.start()

    def add(self, row: Row) -> None:
        if self.thread.is_alive():
            self.rows.put(row)

    def close(self, failed: bool, hurry: Callable[[], bool]) -> None:
        self.failed = failed
        self.rows.put(None)
        self.last_sign = time.monotonic()
        while time.monotonic() - self.last_sign < PATIENCE:
            self.thread.join(0.1)
            if not self.thread.is_alive() or hurry():
                return
        log.warning("The %s tracker does not answer. metrics.jsonl is complete.", self.kind)

    def _track(self, cfg: Config, run: RunFolder) -> None:
        try:
            if self.kind == "wandb":
                self._wandb(cfg, run)
            elif self.kind == "tensorboard":
                self._tensorboard(run)
        except Exception as error:
            log.warning("The %s tracker failed, and the run goes on without it: %s", self.kind, error)

    def _new_rows(self) -> Iterator[Row]:
        return iter(self.rows.get, None)

    def _all_rows(self, run: RunFolder, after: int | None) -> Iterator[Row]:
        """Those of earlier launches come first, since a launcher that was killed may not have passed them on."""
        new = self._new_rows()
        first = next(new, None)  # by now the file has been cut back to the checkpoint
        earlier = takewhile(lambda row: not first or row["step"] < first["step"], run.metrics.new_rows())
        return chain((row for row in earlier if after is None or row["step"] > after), [first] if first else [], new)

    def _numbers(self, rows: Iterator[Row]) -> Iterator[tuple[int, dict[str, float]]]:
        """A step that a restart repeats is passed on again only if it came out differently."""
        outcomes: dict[int, int] = {}
        for row in rows:
            self.last_sign = time.monotonic()
            numbers = {name: value for name, value in row.items() if isinstance(value, int | float)}
            outcome = hash(repr([item for item in numbers.items() if not is_measured(item[0])]))
            if outcomes.get(row["step"]) != outcome:
                outcomes[row["step"]] = outcome
                yield row["step"], numbers

    def _wandb(self, cfg: Config, run: RunFolder) -> None:
        import wandb

        mode, manifest = cfg.tracker.mode or "offline", run.manifest()
        if mode != "disabled":
            _set_aside(run.path / "wandb", manifest["id"])
        tracked = wandb.init(
            dir=run.path,
            id=manifest["id"],
            resume="allow" if mode == "online" else None,
            reinit="create_new",  # the jobs of a sweep may share this process
            mode=mode,
            entity=cfg.tracker.entity,
            project=cfg.tracker.project,
            group="/".join(Path(manifest["sweep"]).parts[-2:]) if manifest.get("sweep") else None,
            name=cfg.tracker.name or cfg.run_name or f"{cfg.experiment}/{run.path.name}",
            config=to_values(cfg),
            settings=wandb.Settings(silent=True, console="off", save_code=False, disable_git=True),
        )
        # W&B drops a row whose own step is below its last, which is what a resume from a checkpoint sends.
        tracked.define_metric("*", step_metric="step")
        on_the_server = tracked.summary.get("step") if tracked.resumed else None
        for step, numbers in self._numbers(self._all_rows(run, after=on_the_server)):
            tracked.log(numbers, step=max(step, tracked.step), commit=True)
        tracked.finish(exit_code=int(self.failed))

    def _tensorboard(self, run: RunFolder) -> None:
        from tensorboard.summary import Writer

        writer = Writer(str(run.path / "tensorboard"))
        for step, numbers in self._numbers(self._new_rows()):
            for name in numbers.keys() - {"step"}:
                writer.add_scalar(name, float(numbers[name]), step)
            if self.rows.empty():
                writer.flush()
        writer.close()


def _set_aside(folder: Path, identity: str) -> None:
    """W&B cannot join offline folders of one id. So the newest holds every row, and is the one that gets synced."""
    for earlier in folder.glob(f"offline-run-*-{identity}"):
        earlier.rename(claim(folder / "superseded", "launch_") / earlier.name)
