"""One attempt at a run: start the agent, follow it, and record how it ended."""

import contextlib
import logging
import os
import select
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from manyhead.conf.errors import Refusal
from manyhead.conf.schema import known
from manyhead.launchers.console import Progress, losses, number
from manyhead.launchers.events import Event, parse
from manyhead.launchers.signals import StopRequests
from manyhead.records.run_folder import RunFolder
from manyhead.records.status import Status
from manyhead.records.trackers import Tracking

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
STATUS_SECONDS = 0.5


@dataclass(frozen=True)
class Outcome:
    run: RunFolder
    exit_code: int
    signal: int | None = None  # that the launcher got, even if the run finished all the same


class Attempt:
    """The caller holds the run's lock."""

    def __init__(self, run: RunFolder, entry_point: str, environment: Mapping[str, str], lock: int) -> None:
        self.run, self.entry_point, self.environment, self.lock = run, entry_point, environment, lock
        self.cfg = run.config()
        self.steps, self.start = known(self.cfg.train.steps), run.checkpoints.latest()
        self.status = Status.read(run)
        self.number = self.status.begin_attempt(self.start)
        self.metrics, self.progress = run.metrics, Progress(self.start, self.steps)
        self.errors: list[Event] = []
        self.death: Event | None = None
        self.refusal: Refusal | None = None

    def launch(self) -> Outcome:
        """Raises a worker's `Refusal` as its own."""
        started = time.monotonic()
        with StopRequests() as requests:
            self._clear_the_way()
            with self._agent() as agent:
                tracking = Tracking(self.cfg, self.run)
                self._follow(agent, requests, tracking)
            self._take_metrics(tracking)
            self.progress.close()
            exit_code = self._conclude(agent.returncode, requests, time.monotonic() - started)
            self._write_status()
            self.run.stop_request.unlink(missing_ok=True)
            tracking.close(failed=self.status.state == "failed", hurry=lambda: requests.insistent)
        if self.refusal:
            raise self.refusal
        return Outcome(self.run, exit_code, requests.first)

    def _clear_the_way(self) -> None:
        logs = self.run.attempt_logs(self.number)
        logs.mkdir(parents=True, exist_ok=True)
        self.run.stop_request.unlink(missing_ok=True)
        self.run.checkpoints.clear_partial()
        self.metrics.rewind(self.start, discarded=logs / "discarded_metrics.jsonl")
        self.status.write(self.run)

    @contextlib.contextmanager
    def _agent(self) -> Iterator[subprocess.Popen[bytes]]:
        with (
            (self.run.attempt_logs(self.number) / "agent.log").open("ab") as agent_log,
            subprocess.Popen(
                agent_command(self.run.path, self.number, self.entry_point),
                env=self.environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=agent_log,
                pass_fds=[self.lock],
                start_new_session=True,  # Ctrl-C reaches only the launcher, and the group is ours to end
            ) as agent,
        ):
            try:
                yield agent
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(agent.pid, signal.SIGKILL)

    def _follow(self, agent: subprocess.Popen[bytes], requests: StopRequests, tracking: Tracking) -> None:
        assert agent.stdout
        pipe, unread, last_status, asked = agent.stdout.fileno(), b"", 0.0, False
        while not requests.insistent:
            running = agent.poll() is None
            news = os.read(pipe, 2**16) if select.select([pipe], [], [], POLL_SECONDS)[0] else b""
            *lines, unread = (unread + news).split(b"\n")
            self._take_metrics(tracking)
            for line in lines:
                self._handle(parse(line))
            if not (running or news):
                return
            if requests.first and not asked:
                asked = True
                with contextlib.suppress(OSError):  # on a full disk, the second signal still works
                    self.run.stop_request.touch()
                log.warning("Saving a checkpoint at the end of this step. Press Ctrl-C again to stop at once.")
            if lines or time.monotonic() - last_status > STATUS_SECONDS:
                last_status = time.monotonic()
                self._write_status()

    def _handle(self, event: Event) -> None:
        match event.pop("kind"):
            case "started":
                self.status.workers = sorted([*self.status.workers, event], key=lambda worker: worker["rank"])
            case "message":
                log.log(event["level"], "%s", event["text"])
            case "error":
                self.errors.append(event)
            case "died":
                self.death = event

    def _take_metrics(self, tracking: Tracking) -> None:
        for row in self.metrics.new_rows():
            self.status.step = row["step"]
            self.progress.show(row)
            tracking.add(row)

    def _write_status(self) -> None:
        with contextlib.suppress(OSError):  # a disk that is full for a moment is no reason to end the workers
            self.status.write(self.run)

    def _conclude(self, agent_code: int, requests: StopRequests, seconds: float) -> int:
        saved = self.run.checkpoints.latest()
        resume = f"Continue with: {command_name()} resume {shlex.quote(str(self.run.path))}"
        if agent_code == 0 and saved == self.steps:
            self.status.end_attempt("finished")
            log.info("%s", self._summary(seconds))
            return 0
        if agent_code == 0 or requests.insistent or (requests.first and not (self.errors or self.death)):
            self.status.end_attempt("stopped")
            kept = f"The last checkpoint is of step {saved}" if saved else "There is no checkpoint yet"
            log.warning("Stopped after step %d of %d. %s.\n%s", self.status.step, self.steps, kept, resume)
            return 128 + (requests.first or signal.SIGTERM)

        error = self._first_error(agent_code)
        rank = error["rank"]
        self.status.fail(error["cause"], rank)
        if error.get("refused"):
            self.refusal = Refusal(error["cause"])
            return 2
        file = (
            self.run.attempt_logs(self.number) / "agent.log" if rank is None else self.run.rank_log(self.number, rank)
        )
        who = "The agent" if rank is None else f"Worker rank {rank}"
        log.error("%s failed: %s\nIts log is %s%s", who, error["cause"], file, f"\n{resume}" if saved else "")
        return 1

    def _first_error(self, agent_code: int) -> Event:
        """A worker that died without a word is the cause. The others' errors only say that they lost it."""
        if self.death and all(error["rank"] != self.death["rank"] for error in self.errors):
            return {"rank": self.death["rank"], "cause": _describe_exit(self.death["code"])}
        return self.errors[0] if self.errors else {"rank": None, "cause": _describe_exit(agent_code)}

    def _summary(self, seconds: float) -> str:
        rows = self.metrics.rows()
        tokens, training = (sum(row[field] for row in rows) for field in ("tokens", "step_time"))
        lines = [
            f"Finished step {self.steps} after {seconds:,.0f} s.",
            *(f"  {name:<13} {number(rows[0][name])} -> {number(rows[-1][name])}" for name in losses(rows[-1])),
            *([f"  eval_loss     {number(rows[-1]['eval_loss'])}"] if "eval_loss" in rows[-1] else []),
            f"  tokens        {tokens:,}, at {tokens / training:,.0f} a second",
            *([f"  model         {self.run.model}"] if self.cfg.export.enabled else []),
        ]
        return "\n".join(lines)


def agent_command(run_path: Path, attempt: int, entry_point: str) -> list[str]:
    """Running code/ puts it first on Python's path. PYTHONPATH would split a folder's name at a colon."""
    return [sys.executable, str(RunFolder(run_path).code), str(attempt), entry_point]


def command_name() -> str:
    return f"python {sys.argv[0]}" if sys.argv[0].endswith("run.py") else "manyhead"


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"It exited with code {code}."
    hint = " The kernel does that when memory runs out." if -code == signal.SIGKILL else ""
    return f"It was killed by {signal.Signals(-code).name}.{hint}"
