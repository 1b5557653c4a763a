"""Kills workers at seeded random moments, and times each recovery. The run must end as an unbroken one does.

python benchmarks/kills.py [--kills 50] [--seed 0] [overrides]
"""

import argparse
import contextlib
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from manyhead.records.metrics import is_measured
from manyhead.records.run_folder import RunFolder
from manyhead.records.status import Status

COMMAND = [sys.executable, str(Path(__file__).parents[1] / "run.py")]
SETTINGS = ["cluster.devices=2", "parallelism=fsdp", "tracker=none", "checkpoint.every=5", "cluster.max_restarts=99"]
STEPS_PER_KILL = 12  # the kills end well before the run does


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        steps = STEPS_PER_KILL * arguments.kills + 20
        command = [*COMMAND, *SETTINGS, f"train.steps={steps}", f"output_root={root}", "experiment=kills"]
        command += arguments.overrides
        unbroken, broken = (RunFolder(Path(root, "kills", version)) for version in ("v1", "v2"))
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as launcher:
            try:
                times = kill_repeatedly(launcher, broken, arguments.kills, random.Random(arguments.seed))
                launcher.wait()
            finally:
                launcher.kill()
        same = launcher.returncode == 0 and outcome(broken) == outcome(unbroken)
        figures = {
            "kills": len(times),
            "weights_and_metrics_identical": same,
            "seconds_to_next_step": {"median": statistics.median(times), "least": min(times), "most": max(times)},
            "goodput": Status.read(broken).goodput,
        }
    print(json.dumps(figures, indent=2))
    return int(not same)


def kill_repeatedly(
    launcher: subprocess.Popen[bytes], run: RunFolder, kills: int, chance: random.Random
) -> list[float]:
    def first_step_of(attempt: int) -> Status:
        while launcher.poll() is None:
            status = Status.read(run)
            if len(status.attempts) == attempt and status.workers and len(run.metrics.rows()) > start(status):
                return status
            time.sleep(0.01)
        raise SystemExit("The run ended before the kills did.")

    def start(status: Status) -> int:
        return status.attempts[-1]["from_step"]

    times, status = [], first_step_of(1)
    for attempt in range(2, kills + 2):
        step_time = min(row["step_time"] for row in run.metrics.rows())
        time.sleep(chance.uniform(0, STEPS_PER_KILL * step_time))
        killed = time.monotonic()
        with contextlib.suppress(ProcessLookupError):
            os.kill(chance.choice(Status.read(run).workers or status.workers)["pid"], signal.SIGKILL)
        status = first_step_of(attempt)
        times.append(round(time.monotonic() - killed, 2))
    return times


def outcome(run: RunFolder) -> tuple[bytes, list[dict[str, object]]]:
    rows = [{name: row[name] for name in row if not is_measured(name)} for row in run.metrics.rows()]
    return (run.model / "model.safetensors").read_bytes(), rows


if __name__ == "__main__":
    raise SystemExit(main())
