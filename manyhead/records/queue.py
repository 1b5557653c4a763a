"""Asks Slurm whether a job is still there."""

import subprocess


def queue_state(job_id: str) -> str | None:
    """Such as PENDING or RUNNING. None once the job has ended, and UNKNOWN where Slurm cannot be asked."""
    command = ["squeue", "--noheader", "--format=%T", f"--jobs={job_id}"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return "UNKNOWN"
    if answer.returncode and "Invalid job id" not in answer.stderr:
        return "UNKNOWN"
    state = answer.stdout.strip()
    return None if state in ("", "COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "OUT_OF_MEMORY") else state
