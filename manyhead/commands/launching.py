"""What every command that starts workers goes through."""

import logging
import signal
from collections.abc import Callable, Mapping, Sequence

from manyhead.commands.tasks import task_of
from manyhead.conf.errors import Refusal
from manyhead.conf.schema import Config
from manyhead.launchers.fleet import Fleet
from manyhead.launchers.handover import detach, submit
from manyhead.launchers.meeting import Guest
from manyhead.launchers.placement import place
from manyhead.launchers.signals import Stopped, calling_on_signals
from manyhead.launchers.supervisor import Outcome, Supervisor
from manyhead.launchers.work import Work
from manyhead.records.lock import Lock
from manyhead.records.run_folder import RunFolder

log = logging.getLogger(__name__)


def together(cfg: Config, lead: Callable[[Fleet], int]) -> int:
    """Calls `lead` with the cluster's nodes, and returns its exit code. `cfg` has passed `check`.

    Where a scheduler has started the command on every node, only the first calls it. The others work for the first,
    and end as it does.
    """
    placement = place(cfg.cluster)
    with calling_on_signals(lambda _: None, [signal.SIGHUP]):  # a closed terminal leaves the run in the background
        if not placement.leads:
            return Guest(cfg, placement).serve()
        with Fleet(cfg, placement) as fleet:
            try:
                fleet.gather(cfg)
                exit_code = lead(fleet)
            except Refusal as refusal:
                fleet.farewell["problems"] = refusal.problems
                raise
            except Stopped as stopped:
                exit_code = stopped.exit_code
            fleet.farewell["exit_code"] = exit_code
            return exit_code


def check_hosts(cfg: Config, fleet: Fleet, files: Sequence[str]) -> list[str]:
    """The quick part of `doctor`. Returns the hosts, which a Slurm job does not have yet."""
    return [] if fleet.placement.way == "sbatch" else fleet.muster(cfg, files).hosts


def start(run: RunFolder, fleet: Fleet, lock: Lock, recorded: Mapping[str, str] | None = None) -> Outcome:
    """Every launch ends here: a plain run, a job of a sweep, and a resume."""
    fleet.farewell["folder"] = str(run.path)
    if fleet.placement.way == "sbatch":
        return submit(run, lock)
    if run.config().cluster.detach:
        return detach(run, lock)
    return Supervisor(work_of(run), fleet, recorded).supervise()


def work_of(run: RunFolder) -> Work:
    return task_of(run.config()).work(run)
