"""Asks Slurm whether a job is still there."""

import subprocess
import time
from functools import lru_cache

WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED")


def queue_state(job_id: str) -> str | None:
    """Such as PENDING or RUNNING. None once the job has ended, and UNKNOWN where Slurm cannot be asked."""
    jobs = _jobs(int(time.monotonic()))
    return "UNKNOWN" if jobs is None else jobs.get(job_id)


def forget_queue() -> None:
    _jobs.cache_clear()


@lru_cache(1)  # a list of a thousand runs asks once
def _jobs(second: int) -> dict[str, str] | None:
    command = ["squeue", "--all", "--noheader", "--format=%A %T"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if answer.returncode else dict(line.partition(" ")[::2] for line in answer.stdout.splitlines())
