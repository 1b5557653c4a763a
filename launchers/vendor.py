"""A vendor's set-up scripts, such as CANN's set_env.sh, sourced before the agent's Python starts."""

import os
import subprocess
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from manyhead.conf.errors import Refusal

# The scripts are arguments, never part of the command. Some read arguments, so they are given none.
_SOURCE_EACH = 'scripts=("$@"); set --; for script in "${scripts[@]}"; do source "$script" >&2 || exit; done; env -0'


def missing_scripts(scripts: Sequence[str]) -> Iterator[str]:
    for script in scripts:
        if not Path(script).expanduser().is_file():
            yield f"The vendor's script {script} is missing. Install its toolkit, or set hardware.scripts."


def sourced(scripts: Sequence[str]) -> dict[str, str]:
    """The variables that the scripts set. One that is missing is passed over here, and named by the checks."""
    present = tuple(str(path) for script in scripts if (path := Path(script).expanduser().absolute()).is_file())
    if not present:
        return {}
    plain = _environment_after(())
    return {name: value for name, value in _environment_after(present).items() if plain.get(name) != value}


@cache
def _environment_after(scripts: tuple[str, ...]) -> dict[str, str]:
    shell = subprocess.run(
        ["bash", "-c", _SOURCE_EACH, "bash", *scripts], capture_output=True, stdin=subprocess.DEVNULL
    )
    if shell.returncode or not shell.stdout:
        said = " ".join(shell.stderr.decode(errors="replace").splitlines()[-3:]) or f"exit code {shell.returncode}"
        raise Refusal(f"Sourcing {' and '.join(scripts)} failed: {said}. Mend it, or change hardware.scripts.")
    return dict(os.fsdecode(entry).split("=", 1) for entry in shell.stdout.split(b"\0") if b"=" in entry)
