import signal

import pytest
import yaml

from tests.support.cli import SMALL, Run, finish, manyhead, running

JOB = [*SMALL, "train.steps=10", "cluster.devices=2"]


@pytest.mark.slow
def test_each_job_of_a_sweep_is_the_run_that_it_would_be_alone(tmp_path):
    sweep = manyhead(tmp_path, "-m", "optim.lr=1e-3,3e-4", "optim.warmup=0.02,0.2", *JOB).run
    versions = [Run(folder) for folder in sorted((tmp_path / "outputs/quickstart").glob("v*"))]
    assert [job["folder"] for job in sweep.json("sweep")["jobs"]] == [str(run.folder) for run in versions]

    grid = [(lr, warmup) for lr in (1e-3, 3e-4) for warmup in (0.02, 0.2)]
    for version, (lr, warmup) in zip(versions, grid, strict=True):
        alone = manyhead(tmp_path, f"optim.lr={lr}", f"optim.warmup={warmup}", *JOB).run
        assert len({(run.folder / "config.yaml").read_text() for run in (version, alone)}) == 1
        assert (version.curve(), version.weights()) == (alone.curve(), alone.weights())
    assert len({version.rows()[-1]["loss"] for version in versions}) == 4


def test_a_failed_job_does_not_stop_the_others(tmp_path):
    result = manyhead(tmp_path, "-m", "optim.lr=1e30,1e-3", "experiment=实验", *SMALL, "train.steps=6", code=1)
    jobs = result.run.json("sweep")["jobs"]
    assert [job["state"] for job in jobs] == ["failed", "finished"]
    assert yaml.safe_load((tmp_path / "outputs/实验/v2/config.yaml").read_bytes())["experiment"] == "实验"


@pytest.mark.slow
def test_a_signal_stops_the_whole_sweep(tmp_path):
    with running(tmp_path, "-m", "train.seed=1,2", *SMALL, "train.steps=100000") as (launcher, _):
        launcher.send_signal(signal.SIGINT)
        result = finish(launcher, 128 + signal.SIGINT)
    assert [job["state"] for job in result.run.json("sweep")["jobs"]] == ["stopped", "pending"]
