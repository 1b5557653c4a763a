"""Where a run came from: its source, its packages and its small inputs."""

import os
import platform
import shutil
import subprocess
from collections.abc import Iterable
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).parents[1]
SMALL_BYTES = 4 * 2**20  # for all of a run's data together


@cache
def source() -> dict[Path, bytes]:
    """The files of code/, which the agent runs. They are read once, so an edit reaches no later job of a sweep."""
    files = {Path("__main__.py"): b"from manyhead.launchers.agent import main\n\nmain()\n"}
    for folder, subfolders, names in os.walk(PACKAGE, followlinks=True):
        subfolders[:] = [name for name in subfolders if name != "__pycache__" and not name.startswith(".")]
        paths = (Path(folder, name) for name in names if name != "site.yaml" and not name.startswith("."))
        files |= {path.relative_to(PACKAGE.parent): path.read_bytes() for path in paths}
    return files


@cache
def git_state() -> dict[str, Any] | None:
    """Of the checkout that manyhead runs from. The edits themselves are in code/."""
    if not (PACKAGE.parent / ".git").exists():
        return None

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(PACKAGE.parent), *arguments]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True).stdout

    try:
        changed = [line[3:] for line in git("status", "--porcelain").splitlines()]
        commit, branch = git("rev-parse", "HEAD", "--abbrev-ref", "HEAD").split()
    except (OSError, subprocess.CalledProcessError):
        return None
    return {"commit": commit, "branch": branch, "dirty": bool(changed), "changed": changed}


def packages() -> dict[str, str]:
    installed = {metadata["Name"]: metadata["Version"] for metadata in (found.metadata for found in distributions())}
    return {"python": platform.python_version(), **dict(sorted(filter(all, installed.items())))}


def copy_small_data(files: Iterable[str], folder: Path) -> dict[str, str]:
    """Returns where each file's copy is, under `folder`'s parent. Large data is only fingerprinted."""
    paths = list(map(Path, files))
    if sum(path.stat().st_size for path in paths) > SMALL_BYTES:
        return {}
    homes = list(dict.fromkeys(path.parent for path in paths))
    copies = {}
    for path in paths:
        copy = folder / (str(homes.index(path.parent)) if len(homes) > 1 else "") / path.name
        copy.parent.mkdir(parents=True, exist_ok=True)
        copies[str(path)] = str(shutil.copyfile(path, copy).relative_to(folder.parent))
    return copies
