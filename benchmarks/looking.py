"""Does `runs` list 1,000 versions in under 2 s, and does `report` take under 10 s for 100,000 steps?

python benchmarks/looking.py
"""

import argparse
import json
import os
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMAND = [sys.executable, str(Path(__file__).parents[1] / "run.py")]
RECORDS = ("config.yaml", "manifest.json", "status.json", "metrics.jsonl")


def copy_records(source: Path, folder: Path) -> Path:
    folder.mkdir(parents=True)
    for name in RECORDS:
        shutil.copyfile(source / name, folder / name)
    return folder


def lengthen(folder: Path, steps: int) -> None:
    """Repeats the real rows with noise, so that every number has all its digits."""
    rows = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
    rng = random.Random(0)
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(steps):
            row = rows[step * len(rows) // steps]
            noisy = {name: value * rng.gauss(1, 0.02) for name, value in row.items() if isinstance(value, float)}
            file.write(json.dumps(row | noisy | {"step": step + 1}) + "\n")


def measure(arguments: list[str], cwd: Path) -> tuple[float, float]:
    """Wall and CPU seconds of the whole command."""
    started, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([*COMMAND, *arguments], cwd=cwd, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - started, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, help="the version to make copies of; default: a new quickstart")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    os.environ["MANYHEAD_SITE"] = ""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        if not (real := arguments.run):
            measure(["tracker=none", "output_root=real"], root)
            real = root / "real/quickstart/v1"
        for index in range(1000):
            copy_records(real, root / f"outputs/experiment_{index % 10}/v{index // 10 + 1}")
        lengthen(copy_records(real, root / "long/v1"), 100_000)

        missed = False
        for command, target in {
            "runs": 2,
            "runs --json optim.lr<1": 2,
            "report long/v1": 10,
            "show long/v1": 10,
        }.items():
            times = [measure(command.split(), root) for _ in range(arguments.repeats)]
            wall, cpu = map(statistics.median, zip(*times, strict=True))
            print(f"{command:<24} {wall:5.2f} s ({cpu:.2f} s of CPU), target {target} s")
            missed |= wall >= target
        print(f"The report has {(root / 'long/v1/report.html').stat().st_size / 1e6:.1f} MB.")
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
