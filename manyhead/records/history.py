"""Under which settings each of a run's steps was taken."""

from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from manyhead.conf.frozen import Values, lookup, remove
from manyhead.records.run_folder import RunFolder


@dataclass(frozen=True)
class Stretch:
    """The steps after `start`, up to and with `end`."""

    start: int
    end: int
    values: Values
    launch: dict[str, Any]  # the manifest's record of the launch or resume that took them
    deepspeed_file: Path | None  # its copy


def stretches(run: RunFolder, steps: int) -> list[Stretch]:
    """Those that make up the first `steps`. What a resume went back on is left out, but its changes carry on."""
    manifest = run.manifest()
    launches = [manifest, *manifest["resumes"]]
    starts = [0, *(resume["step"] for resume in manifest["resumes"])]
    found: list[Stretch] = []
    launch: dict[str, Any] = {}
    copy = run.inputs / "deepspeed.json"
    for number, start in enumerate(starts):
        launch = launch | launches[number]  # a change that the supervisor made has a shorter record, and no copy
        copy = newer if (newer := run.inputs / f"deepspeed_{number}.json").exists() else copy
        if start >= (end := min([steps, *starts[number + 1 :]])):
            continue
        values = run.values(number)
        stretch = Stretch(start, end, values, launch, copy if lookup(values, "parallelism.deepspeed_config") else None)
        if found and lookup(values, "checkpoint.load_optimizer") and _what_counts(found[-1]) == _what_counts(stretch):
            found[-1] = replace(found[-1], end=end)  # a plain resume changes no bit
        else:
            found.append(stretch)
    return found


def _what_counts(stretch: Stretch) -> object:
    values = deepcopy(stretch.values)
    remove(values, "parallelism.deepspeed_config")  # each resume has a copy of its own
    file = stretch.deepspeed_file
    contents = file.read_bytes() if file and file.exists() else file
    return values, contents, [stretch.launch.get(name) for name in ("environment", "packages", "machine")]
