import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from manyhead.conf.errors import Refusal
from manyhead.records import lock
from manyhead.records.lock import Lock


@pytest.fixture(params=["flock", "no flock", "flock on each host alone"])
def file_system(request, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.05)
    if request.param == "no flock":
        monkeypatch.setattr(lock.fcntl, "flock", unsupported)
    elif request.param != "flock":
        monkeypatch.setattr(lock.fcntl, "flock", lambda *_: None)
        monkeypatch.setattr(lock.socket, "gethostname", lambda: os.urandom(4).hex())


def test_of_many_that_try_at_once_one_gets_the_folder(tmp_path, file_system):
    def take(_):
        try:
            return Lock(tmp_path).__enter__()
        except Refusal:
            return None

    with ThreadPoolExecutor(6) as pool:
        (holder,) = filter(None, pool.map(take, range(6)))
    assert Lock(tmp_path).is_held()
    holder.release()
    assert not Lock(tmp_path).is_held()


def test_the_lease_of_a_host_that_went_down_expires(tmp_path, file_system):
    (tmp_path / ".lock").touch()
    (lease := tmp_path / ".lease.4").write_text("elsewhere 1")
    assert Lock(tmp_path).is_held()
    os.utime(lease, (time.time() - lock.LEASE_SECONDS + 0.2,) * 2)
    with Lock(tmp_path):
        assert [file.name for file in tmp_path.glob(".lease.*")] == [".lease.5"]
