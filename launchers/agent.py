"""A node's agent: it imports the entry point once, and has torch's elastic launcher fork the workers.

    python RUN_FOLDER/code ATTEMPT ENTRY_POINT

An entry point is a module with `preload(run)`, for its slow imports, and `main(run)`, which each worker calls.
The agent leads a process group that holds all its workers. Its standard input is a lifeline from the launcher.
"""

import gc
import logging
import multiprocessing.process
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from manyhead.conf.errors import Refusal
from manyhead.conf.schema import known
from manyhead.conf.secrets import redact
from manyhead.launchers.events import ConsoleRelay, EventPipe
from manyhead.records.run_folder import RunFolder

LOOPBACK_ADDRESS = "127.0.0.1"


class Agent:
    def __init__(self, run: RunFolder, attempt: int) -> None:
        self.run, self.attempt = run, attempt
        self.lifeline, self.events = os.dup(0), EventPipe(os.dup(1))
        os.dup2(2, 1)

    def serve(self, entry_point: str) -> NoReturn:
        self._die_with_launcher()
        for number in (signal.SIGINT, signal.SIGTERM):  # a scheduler signals every process; the workers inherit this
            signal.signal(number, lambda *_: self.run.stop_request.touch())
        try:
            gc.disable()  # imports leave no garbage, and looking for it takes time
            module = import_module(entry_point)
            module.preload(self.run)
            gc.freeze()  # so that the workers share these pages, and do not copy them
            gc.enable()
            self._spawn(module.main)
        except Exception as error:
            self._report(error, rank=None)
            os._exit(1)
        os._exit(0)  # unloading torch would take another second

    def _spawn(self, main: Callable[[RunFolder], None]) -> None:
        from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
        from torch.distributed.launcher.api import LaunchConfig, elastic_launch

        # When a worker fails, torch ends the others with SIGTERM, which here only asks them to save and stop.
        process: Any = multiprocessing.process.BaseProcess
        process.terminate = process.kill

        store = loopback_store()
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=known(self.run.config().cluster.devices),
            run_id=f"attempt_{self.attempt}",
            rdzv_backend="static",
            rdzv_endpoint=f"{LOOPBACK_ADDRESS}:{store.port}",
            rdzv_configs={"rank": 0},
            max_restarts=0,
            start_method="fork",
            signals_to_handle="SIGQUIT",
            logs_specs=DefaultLogsSpecs(os.devnull),
        )
        try:
            elastic_launch(config, self._work)(main)
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            self.events.send("died", rank=rank, code=failure.exitcode)
            os._exit(1)

    def _work(self, main: Callable[[RunFolder], None]) -> None:
        rank = int(os.environ["RANK"])
        self._die_with_launcher()  # threads do not survive a fork, and the agent may be killed first
        with self.run.rank_log(self.attempt, rank).open("a") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", force=True)
        logging.getLogger("manyhead").setLevel(logging.DEBUG)
        if rank == 0:
            logging.getLogger("manyhead").addHandler(ConsoleRelay(self.events))
        self.events.send("started", rank=rank, host=socket.gethostname(), pid=os.getpid())
        try:
            main(self.run)
        except Exception as error:
            self._report(error, rank)
            # If this error only echoes a peer's death, the agent must see that peer's exit first.
            time.sleep(0.5)
            os._exit(1)

    def _report(self, error: Exception, rank: int | None) -> None:
        refused = isinstance(error, Refusal)
        cause = str(error) if refused else "".join(traceback.format_exception_only(error)).strip()
        self.events.send("error", rank=rank, cause=cause[:2000], refused=refused)
        print(redact("".join(traceback.format_exception(error))), file=sys.stderr, flush=True)

    def _die_with_launcher(self) -> None:
        def watch() -> None:
            os.read(self.lifeline, 1)  # nothing is ever sent: it returns when the launcher is gone
            os.killpg(0, signal.SIGKILL)

        threading.Thread(target=watch, name="lifeline", daemon=True).start()


def loopback_store() -> Any:
    """The rendezvous shares this server. Left to itself, it would listen on every interface."""
    from torch.distributed import TCPStore

    listener = socket.create_server((LOOPBACK_ADDRESS, 0))
    port = listener.getsockname()[1]
    return TCPStore(
        LOOPBACK_ADDRESS, port, 1, True, wait_for_workers=False, multi_tenant=True, master_listen_fd=listener.detach()
    )


def main() -> None:
    code, attempt, entry_point = sys.argv
    Agent(RunFolder(Path(code).parent), int(attempt)).serve(entry_point)
