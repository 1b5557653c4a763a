import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from manyhead.trainers.data.cache import build_once

HANG_WHILE_BUILDING = """
import pathlib, sys
from manyhead.trainers.data.cache import build_once

def build(folder):
    (folder / "file").write_text("half")
    print("building", flush=True)
    input()

build_once(pathlib.Path(sys.argv[1]), build)
"""


def write_whole(folder):
    (folder / "file").write_text("whole")


def test_simultaneous_launches_build_once(tmp_path):
    builds = []

    def build(folder):
        builds.append(folder)
        time.sleep(0.1)
        write_whole(folder)

    with ThreadPoolExecutor(4) as pool:
        seen = list(pool.map(lambda _: (build_once(tmp_path / "key", build) / "file").read_text(), range(4)))
    assert (seen, len(builds)) == (["whole"] * 4, 1)


def test_a_killed_build_leaves_nothing_that_counts_or_stays(tmp_path):
    command = [sys.executable, "-c", HANG_WHILE_BUILDING, tmp_path / "key"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"building\n"
        process.kill()
    build_once(tmp_path / "key", write_whole)
    assert [file.read_text() for file in tmp_path.rglob("file")] == ["whole"]


def test_a_damaged_folder_is_built_again(tmp_path):
    (build_once(tmp_path / "key", write_whole) / "file").write_text("wh")
    assert (build_once(tmp_path / "key", write_whole) / "file").read_text() == "whole"
