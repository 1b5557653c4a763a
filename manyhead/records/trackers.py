"""Mirrors the metrics to W&B or TensorBoard. It runs in the launcher, so no tracker can slow or end a worker."""

import logging
import queue
import threading
from collections.abc import Callable, Iterator

from manyhead.conf.frozen import to_values
from manyhead.conf.schema import Config
from manyhead.records.metrics import Row
from manyhead.records.run_folder import RunFolder

log = logging.getLogger(__name__)

PATIENCE = 60  # seconds for a tracker to finish, once the run has ended


class Tracking:
    def __init__(self, cfg: Config, run: RunFolder) -> None:
        self.kind = cfg.tracker.kind
        self.rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
        self.failed = False  # the run, not the tracker
        self.thread = threading.Thread(target=self._track, args=(cfg, run), name="tracker", daemon=True)
        self.thread.start()

    def add(self, row: Row) -> None:
        if self.thread.is_alive():
            self.rows.put(row)

    def close(self, failed: bool, hurry: Callable[[], bool]) -> None:
        self.failed = failed
        self.rows.put(None)
        for _ in range(PATIENCE * 10):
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

    def _numbers(self) -> Iterator[tuple[int, dict[str, float]]]:
        for row in iter(self.rows.get, None):
            yield row["step"], {name: value for name, value in row.items() if isinstance(value, int | float)}

    def _wandb(self, cfg: Config, run: RunFolder) -> None:
        import wandb

        mode = cfg.tracker.mode or "offline"
        tracked = wandb.init(
            dir=run.path,
            id=run.manifest()["id"],
            resume="allow" if mode == "online" else None,
            mode=mode,
            entity=cfg.tracker.entity,
            project=cfg.tracker.project,
            name=cfg.tracker.name or cfg.run_name or f"{cfg.experiment}/{run.path.name}",
            config=to_values(cfg),
            settings=wandb.Settings(silent=True, console="off", save_code=False, disable_git=True),
        )
        # W&B drops a row whose own step is below its last, which is what a resume from a checkpoint sends.
        tracked.define_metric("*", step_metric="step")
        for step, numbers in self._numbers():
            tracked.log(numbers, step=max(step, tracked.step), commit=True)
        tracked.finish(exit_code=int(self.failed))

    def _tensorboard(self, run: RunFolder) -> None:
        from tensorboard.summary import Writer

        writer = Writer(str(run.path / "tensorboard"))
        for step, numbers in self._numbers():
            for name in numbers.keys() - {"step"}:
                writer.add_scalar(name, float(numbers[name]), step)
            if self.rows.empty():
                writer.flush()
        writer.close()
