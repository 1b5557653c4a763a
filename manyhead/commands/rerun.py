"""`run_id`: a command that is run again, as after a preemption, resumes its version instead of starting another."""

import contextlib
import hashlib
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from manyhead.commands.continuing import continue_run
from manyhead.conf.allocation import scheduler_job
from manyhead.conf.compose import Composer
from manyhead.conf.errors import Refusal
from manyhead.conf.frozen import Values, differences, is_within, lookup, to_values
from manyhead.conf.schema import Config
from manyhead.launchers.console import command_name
from manyhead.launchers.environment import names_a_place
from manyhead.launchers.fleet import Fleet
from manyhead.launchers.supervisor import Outcome
from manyhead.records.files import read_json
from manyhead.records.lock import Lock
from manyhead.records.run_folder import RunFolder
from manyhead.records.status import Status

log = logging.getLogger(__name__)

# A scheduler may give a rerun other hosts.
OF_THE_HOSTS = ("cluster.hostfile", "cluster.hosts", "cluster.interface", "cluster.port", "cluster.detach")


def derive_run_id(cfg: Config) -> None:
    cfg.run_id = cfg.run_id or (scheduler_job() if cfg.cluster.kind != "slurm" else None)
    if cfg.run_id and cfg.cluster.groups > 1:
        cfg.run_id += f"-group{cfg.cluster.group}"


@contextlib.contextmanager
def earlier_version(cfg: Config, asked: Values) -> Iterator[RunFolder | None]:
    """`asked` is the config as composed. Inside, no other command can claim a version under this id."""
    if not cfg.run_id:
        yield None
        return
    experiment = Path(cfg.output_root, cfg.experiment)
    guard = Path(cfg.output_root, ".cache", "run_ids", _digest(f"{cfg.experiment}/{cfg.run_id}"))
    with contextlib.suppress(OSError):  # taking the lock says what is wrong
        guard.mkdir(parents=True, exist_ok=True)
    with Lock(guard, f"The run with run_id={cfg.run_id}"):
        run = next((RunFolder.open(file.parent) for file in _manifests(experiment, cfg.run_id)), None)
        if run:
            _refuse_changes(run, cfg.run_id, asked)
        yield run


def rerun(run: RunFolder, cfg: Config, composer: Composer, fleet: Fleet) -> Outcome:
    """Resumes the version on the hosts of `cfg`."""
    fleet.farewell["folder"] = str(run.path)
    if Status.read(run).state == "finished":
        log.info("The run with run_id=%s has finished.", cfg.run_id)
        return Outcome(run, 0)
    log.info("run_id=%s belongs to %s.", cfg.run_id, run.path)
    before, today = run.values(), to_values(cfg)
    before["cluster"]["detach"] = False
    keys = [
        key for key in differences(before, today) if is_within(key, *OF_THE_HOSTS, "cluster.nodes") or _is_place(key)
    ]
    return continue_run(run, composer, [f"{key}={_typed(lookup(today, key))}" for key in keys], fleet)


def _is_place(key: str) -> bool:
    return is_within(key, "env", "network.env") and names_a_place(key)


def _typed(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _manifests(experiment: Path, run_id: str) -> Iterator[Path]:
    for file in sorted(experiment.glob("v*/manifest.json"), key=lambda file: (len(file.parent.name), file)):
        with contextlib.suppress(OSError, ValueError):  # another version's trouble
            if read_json(file).get("run_id") == run_id:
                yield file


def _refuse_changes(run: RunFolder, run_id: str, asked: Values) -> None:
    before = run.manifest()["asked"]
    keys = [key for key in differences(before, asked) if not is_within(key, *OF_THE_HOSTS) and not _is_place(key)]
    if keys:
        changes = "; ".join(f"{key} was {lookup(before, key)} and is {lookup(asked, key)}" for key in keys[:8])
        raise Refusal(
            f"run_id={run_id} belongs to {run.path}, whose config differs: {changes}. Give another run_id to start a "
            f"new version, or change that run with `{command_name()} resume`."
        )


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
