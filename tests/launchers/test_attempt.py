"""How a run ends, and that nothing of it is left."""

import os
import pty
import signal
import subprocess
import sys
import termios
import time

import psutil
import pytest

from tests.support.cli import ROOT, SMALL, finish, is_gone, manyhead, running, wait_until

ENDLESS = [*SMALL, "train.steps=1000000", "cluster.devices=2"]


def family(launcher):
    return psutil.Process(launcher.pid).children(recursive=True)


def worker(run, rank):
    return psutil.Process(run.json("status")["workers"][rank]["pid"])


def assert_all_end(processes):
    wait_until(lambda: all(map(is_gone, processes)), seconds=30)


def test_a_run_listens_on_loopback_is_locked_and_dies_with_its_launcher(tmp_path):
    with running(tmp_path, *ENDLESS, "tracker=wandb") as (launcher, run):
        processes = family(launcher)
        sockets = [found for process in processes for found in process.net_connections("tcp")]
        assert {found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        assert worker(run, 0).cmdline() == worker(run, 0).parent().cmdline()  # forked, not started afresh
        assert "still running" in manyhead(tmp_path, "resume", run.folder, code=2).err

        worker(run, 1).suspend()
        launcher.kill()
        assert_all_end(processes)


def test_a_second_ctrl_c_stops_a_run_that_cannot_save(tmp_path):
    with running(tmp_path, *ENDLESS) as (launcher, run):
        processes = family(launcher)
        worker(run, 1).suspend()
        launcher.send_signal(signal.SIGINT)
        wait_until((run.folder / ".stop").exists)
        time.sleep(0.1)
        assert launcher.poll() is None
        launcher.send_signal(signal.SIGINT)
        finish(launcher, 128 + signal.SIGINT)
    assert run.json("status")["state"] == "stopped"
    assert_all_end(processes)


def test_a_scheduler_that_signals_every_process_gets_a_checkpoint(tmp_path):
    with running(tmp_path, *ENDLESS) as (launcher, run):
        for process in [launcher, *family(launcher)]:
            process.terminate()
        finish(launcher, 128 + signal.SIGTERM)
    assert run.checkpoints()[-1] == len(run.rows())


def test_a_killed_worker_is_named_and_not_the_peer_that_lost_it(tmp_path):
    with running(tmp_path, *ENDLESS) as (launcher, run):
        processes = family(launcher)
        worker(run, 1).kill()
        result = finish(launcher, 1)
    assert "rank 1 failed: It was killed by SIGKILL" in result.err
    (failure,) = run.json("status")["failures"]
    assert (failure["rank"], run.json("status")["state"]) == (1, "failed")
    assert_all_end(processes)


def test_the_first_real_error_is_shown_with_its_rank(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import logging, os\n"
        "def trip(record):\n"
        "    if os.environ.get('RANK') == '1' and \"'step': 2\" in record.getMessage():\n"
        "        raise ValueError('planted, with ' + os.environ['HF_TOKEN'])\n"
        "    return True\n"
        "logging.getLogger('manyhead.trainers.worker').addFilter(trip)\n"
    )
    env = {"PYTHONPATH": str(tmp_path), "HF_TOKEN": "hf_dummydummy"}
    result = manyhead(tmp_path, *ENDLESS, "experiment=at_07:14", code=1, env=env)
    assert "rank 1 failed: ValueError: planted, with <HF_TOKEN>" in result.err
    log = (result.run.folder / "logs/attempt_1/rank_1.log").read_text()
    assert f"{result.run.folder}/code/manyhead/trainers/loop.py" in log and "hf_dummydummy" not in log


@pytest.mark.skipif(sys.platform != "linux", reason="reads a Linux terminal to its end")
def test_a_terminal_gets_a_progress_bar(tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    command = [sys.executable, ROOT / "run.py", *SMALL, "train.steps=5"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=terminal, stderr=terminal) as launcher:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):
            while True:
                shown += os.read(screen, 4096)
    assert launcher.returncode == 0
    (*_, bar) = (line for line in shown.decode().split("\r") if line.startswith("step 5/5 |"))
    assert all(part in bar for part in ("loss", "lr", "tokens/s", "left"))
