"""The checkpoints/ folder. A `step_<N>` in it is always whole: it gets that name last, and loses it first."""

import re
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from manyhead.conf.errors import Refusal
from manyhead.records.files import read_json, sync, write_json

FORMAT_VERSION = 1


@dataclass
class Progress:
    """All that a run carries from step to step besides its tensors. The data position follows from `step`."""

    step: int = 0
    updates: int = 0  # steps that were not skipped
    skipped_in_a_row: int = 0
    loss_scale: float | None = None
    clean_steps: int = 0  # since the loss scale last changed
    has_optimizer: bool = True  # in a checkpoint: whether it holds more than the weights


@dataclass(frozen=True)
class Checkpoints:
    root: Path

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(\d+)", path.name) for path in self.root.glob("step_*"))
        return sorted(int(name[1]) for name in names if name)

    def latest(self) -> int:
        """0 where there is none."""
        return max(self.steps(), default=0)

    def choose(self, step: int | None) -> int:
        """The step that a person asked for, or else the latest."""
        if step is not None and step not in self.steps():
            kept = ", ".join(map(str, self.steps())) or "none"
            raise Refusal(f"There is no checkpoint of step {step} in {self.root}. Choose --step from {kept}.")
        return step or self.latest()

    def whole(self, step: int) -> Path:
        return self.root / f"step_{step}"

    def partial(self, step: int) -> Path:
        return self.root / f".partial_{step}"

    def progress(self, step: int) -> Progress:
        record = read_json(self.whole(step) / "progress.json")
        if record.pop("format_version") > FORMAT_VERSION:
            raise Refusal(f"{self.whole(step)} was written by a newer manyhead. Upgrade to open it.")
        return Progress(**record)

    def commit(self, progress: Progress) -> None:
        partial = self.partial(progress.step)
        write_json(partial / "progress.json", {"format_version": FORMAT_VERSION, **asdict(progress)})
        sync(partial)
        partial.rename(self.whole(progress.step))
        sync(self.root)

    def prune(self, keep: int, keep_every: int | None) -> None:
        for step in self.steps()[:-keep]:
            if not (keep_every and step % keep_every == 0):
                shutil.rmtree(self.whole(step).rename(self.partial(step)))

    def set_aside_after(self, step: int, name: str) -> None:
        """For going back to an earlier checkpoint. The later ones move into a subfolder, and nothing is deleted."""
        for later in (later for later in self.steps() if later > step):
            (self.root / name).mkdir(exist_ok=True)
            self.whole(later).rename(self.root / name / self.whole(later).name)

    def clear_partial(self) -> None:
        for leftover in self.root.glob(".partial_*"):
            shutil.rmtree(leftover)
