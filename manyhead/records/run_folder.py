"""outputs/<experiment>/v<N>/: where each record lives, and how a version is claimed."""

import re
import shutil
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from manyhead.conf.errors import Refusal
from manyhead.conf.frozen import Values, assign, from_values
from manyhead.conf.schema import Config
from manyhead.records.checkpoints import Checkpoints
from manyhead.records.files import read_json, write_json
from manyhead.records.lock import Lock
from manyhead.records.metrics import Metrics

FORMAT_VERSION = 1


def claim(parent: Path, prefix: str) -> Path:
    """Make the next numbered folder. mkdir is atomic, also on shared disks, so no two launches get the same one."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        taken = (re.fullmatch(rf"{prefix}(\d+)", path.name) for path in parent.iterdir())
        numbers = count(max((int(name[1]) for name in taken if name), default=0) + 1)
        while not _made(folder := parent / f"{prefix}{next(numbers)}"):
            pass
    except OSError as error:
        raise Refusal(f"Cannot write to {parent}: {error.strerror}. Choose another output_root.") from error
    return folder


def _made(folder: Path) -> bool:
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def open(cls, path: Path) -> "RunFolder":
        run = cls(path.expanduser().resolve())
        if (run.path / "sweep.json").is_file():
            raise Refusal(f"{path} is a sweep's folder. Name one of the versions that its sweep.json lists.")
        if not (run.path / "manifest.json").is_file():
            nearby, lack = (
                (run.path, "has no manifest.json") if run.path.exists() else (run.path.parent, "does not exist")
            )
            versions = sorted(nearby.glob("v*/manifest.json"), key=lambda file: file.stat().st_mtime)
            example = versions[-1].parent if versions else "outputs/quickstart/v1"
            raise Refusal(f"{path} is no run's folder: it {lack}. Name a version, such as {example}.")
        if run.manifest()["format_version"] > FORMAT_VERSION:
            raise Refusal(f"{path} was written by a newer manyhead. Upgrade to open it.")
        return run

    @property
    def inputs(self) -> Path:
        return self.path / "inputs"

    @property
    def assets(self) -> Path:
        """The tokenizer and generation settings, which every export takes along."""
        return self.inputs / "model"

    @property
    def code(self) -> Path:
        return self.path / "code"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def stop_request(self) -> Path:
        """`stop` makes this file, and the launcher watches for it. If it holds `now`, nothing is saved."""
        return self.path / ".stop"

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.path / "checkpoints")

    @property
    def metrics(self) -> Metrics:
        return Metrics(self.path / "metrics.jsonl")

    def attempt_logs(self, attempt: int) -> Path:
        return self.logs / f"attempt_{attempt}"

    def rank_log(self, attempt: int, rank: int) -> Path:
        return self.attempt_logs(attempt) / f"rank_{rank}.log"

    def agent_log(self, attempt: int, node: int) -> Path:
        return self.attempt_logs(attempt) / f"agent_{node}.log"

    def manifest(self) -> dict[str, Any]:
        return self._read("manifest.json", read_json)

    def write_manifest(self, manifest: dict[str, Any]) -> None:
        write_json(self.path / "manifest.json", {"format_version": FORMAT_VERSION, **manifest})

    def note_change(self, step: int, changes: dict[str, Any], **notes: Any) -> None:
        """Records, as a resume, that the supervisor has gone on from `step` with other settings."""
        manifest = self.manifest()
        latest = [manifest, *manifest["resumes"]][-1]
        launch = {key: latest[key] for key in ("command", "working_folder", "hosts", "packages", "environment")}
        overrides = [f"{key}={value}" for key, value in changes.items()]
        manifest["resumes"].append({"step": step, "overrides": overrides, "changes": changes, **launch, **notes})
        self.write_manifest(manifest)

    def values(self, resumes: int | None = None) -> Values:
        """config.yaml, which never changes, with what each resume changed since, or the first `resumes` of them."""
        values = self._read("config.yaml", lambda file: yaml.safe_load(file.read_bytes()))
        for resume in self.manifest()["resumes"][:resumes]:
            for key, value in resume["changes"].items():
                assign(values, key, value)
        return values

    def config(self) -> Config:
        return from_values(self.values())

    def make_checkpoints(self, elsewhere: Path | None) -> None:
        if elsewhere:
            elsewhere.mkdir(parents=True)
            self.checkpoints.root.symlink_to(elsewhere)
        self.checkpoints.root.mkdir(exist_ok=True)
        self.own_checkpoints()

    def own_checkpoints(self) -> None:
        """A copy of a run may link to the original's checkpoints, and would overwrite them. A moved run takes them."""
        root = self.checkpoints.root
        if not root.is_dir():
            raise Refusal(f"{root} is missing, or links to a disk that is not mounted. Restore it.")
        if not root.is_symlink():
            return
        note = root / "owner.json"
        owner = Path(read_json(note)) if note.exists() else self.path
        if owner.resolve() != self.path.resolve() and (owner / root.name).resolve() == root.resolve():
            raise Refusal(f"{root} links to the checkpoints of {owner}. To branch a run, copy it with `cp -rL`.")
        write_json(note, str(self.path))

    def discard(self) -> None:
        """For a version that never took a step."""
        for folder in (self.checkpoints.root.resolve(), self.path):  # the first may be on another disk
            shutil.rmtree(folder, ignore_errors=True)

    def locked(self) -> Lock:
        return Lock(self.path)

    def is_running(self) -> bool:
        return Lock(self.path).is_held()

    def _read(self, name: str, reader: Any) -> Any:
        try:
            return reader(self.path / name)
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise Refusal(f"Cannot read {self.path / name}: {error}. Restore it from a copy of the run.") from error
