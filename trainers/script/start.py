"""`python start.py SETTINGS ARGUMENTS...` runs a Python program as `python` would, with three additions.

It writes its stacks when records/stacks.py asks. Its own modules come from the run's copy. And a `transformers.Trainer`
reports what it logs, since the lines that it prints have no step, and only four digits. This file imports nothing of
manyhead.
"""

import contextlib
import faulthandler
import json
import os
import runpy
import signal
import site
import sys
import sysconfig
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

# How the lines begin that are for the worker.
FIGURES, NOTICE = "manyhead figures: ", "manyhead notice: "
TRAINER_CALLBACKS = "transformers.trainer_callback"
TIMINGS = ("_runtime", "_per_second", "total_flos")


class Imports:
    """Stands before Python's own finder of files."""

    def __init__(self, origin: str | None, copy: str | None) -> None:
        self.origin, self.copy = origin, copy
        libraries = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
        self.on_record = [Path(folder).resolve() for folder in filter(None, [copy, *libraries])]
        self.noticed = {"manyhead"}

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if name == TRAINER_CALLBACKS and (spec := PathFinder.find_spec(name, path)):
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_listen(module: Any) -> None:
                execute(module)
                _listen_to_trainer(module)

            loader.exec_module = execute_and_listen
            return spec
        if path is not None or not (spec := PathFinder.find_spec(name)) or not spec.origin:
            return None
        home = Path(spec.origin).resolve().parents[bool(spec.submodule_search_locations)]
        if any(map(home.is_relative_to, self.on_record)) or {"site-packages", "dist-packages"} & set(home.parts):
            return None
        if self.origin and self.copy and home.is_relative_to(origin := Path(self.origin).resolve()):
            copied = PathFinder.find_spec(name, [str(self.copy / home.relative_to(origin))])
            if copied and copied.origin:  # the program has put the original's folder on sys.path
                return copied
        if name not in self.noticed:
            self.noticed.add(name)
            _tell(NOTICE, f"The module {name} comes from {home}, and is not on record. Add it to script.include.")
        return None


def _listen_to_trainer(module: Any) -> None:
    on_log, has_logged_loss = module.CallbackHandler.on_log, False

    def report(handler: Any, args: Any, state: Any, control: Any, logs: dict[str, Any], **more: Any) -> Any:
        nonlocal has_logged_loss
        has_logged_loss |= "loss" in logs
        # train_loss is the closing mean, and covers only the steps since the last restart.
        unwanted = (*TIMINGS, "train_loss") if has_logged_loss else TIMINGS
        figures = {"lr" if name == "learning_rate" else name: value for name, value in logs.items()}
        numbers = {n: v for n, v in figures.items() if isinstance(v, int | float) and not n.endswith(unwanted)}
        _tell(FIGURES, json.dumps(numbers | {"step": state.global_step}))
        return on_log(handler, args, state, control, logs, **more)

    module.CallbackHandler.on_log = report


def _tell(kind: str, text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(OUTPUT, f"{kind}{text}\n".encode(errors="backslashreplace"))


def _write_stacks(*_: object) -> None:
    faulthandler.unregister(signal.SIGUSR2)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    faulthandler.dump_traceback(OUTPUT)


def main() -> None:
    settings = json.loads(sys.argv[1])
    faulthandler.enable(OUTPUT)
    faulthandler.register(signal.SIGUSR2, OUTPUT)
    signal.signal(signal.SIGURG, _write_stacks)
    sys.argv[:] = [settings["path"] or "-m", *sys.argv[2:]]
    sys.path[: not sys.flags.safe_path] = settings["search_path"]
    sys.meta_path.insert(sys.meta_path.index(PathFinder), Imports(settings["origin"], settings["copy"]))
    if settings["path"]:
        runpy.run_path(settings["path"], run_name="__main__")
    else:
        runpy.run_module(settings["module"], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    OUTPUT = os.dup(1)  # the program may send its own elsewhere
    main()
