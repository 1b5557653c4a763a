"""status.json. The launcher is its only writer."""

from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from manyhead.records.files import read_json, write_json
from manyhead.records.run_folder import RunFolder

State = Literal["running", "finished", "failed", "stopped"]


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass
class Status:
    state: State = "running"
    step: int = 0
    attempts: list[dict[str, Any]] = field(default_factory=list)
    workers: list[dict[str, Any]] = field(default_factory=list)  # of the latest attempt
    failures: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def read(cls, run: RunFolder) -> "Status":
        file = run.path / "status.json"
        return cls(**read_json(file)) if file.exists() else cls()

    @classmethod
    def current(cls, run: RunFolder) -> "Status":
        """As a person should see it: a run whose launcher is gone has failed, whatever the file says."""
        if (status := cls.read(run)).state == "running" and not run.is_running():
            status = cls.read(run)  # it may just have ended
            if status.state == "running":
                status.lose_launcher()
        return status

    def write(self, run: RunFolder) -> None:
        write_json(run.path / "status.json", asdict(self))

    def begin_attempt(self, step: int) -> int:
        """Returns its number, from 1."""
        if self.attempts and self.state == "running":
            self.lose_launcher()
        self.state, self.step, self.workers = "running", step, []
        self.attempts.append({"attempt": len(self.attempts) + 1, "state": "running", "from_step": step, "start": now()})
        return len(self.attempts)

    def end_attempt(self, state: State) -> None:
        self.state = state
        self.attempts[-1] |= {"state": state, "to_step": self.step, "end": now()}

    def lose_launcher(self) -> None:
        self.state = "failed"
        if self.attempts:
            self.fail("The launcher was killed, or its machine went down.")

    def fail(self, cause: str, rank: int | None = None) -> None:
        host = next((worker["host"] for worker in self.workers if worker["rank"] == rank), None)
        failure = {"attempt": len(self.attempts), "step": self.step, "rank": rank, "host": host, "cause": cause}
        self.failures.append(failure)
        self.end_attempt("failed")
