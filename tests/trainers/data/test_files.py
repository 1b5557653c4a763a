import pytest

from manyhead.conf.errors import Refusal
from manyhead.trainers.data.files import expand, passed_over


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my data [v2]"
    names = "b.jsonl a.jsonl.gz deep/c.TXT set.v1.bin set.v1.idx README.md make.py .hidden.txt .git/x.txt"
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    (folder / "deep" / "up").symlink_to(folder)
    return folder


def names(paths):
    return [path.name for path in paths]


def test_a_folder_gives_its_data_in_order_and_names_the_rest(folder):
    assert names(expand(str(folder))) == ["a.jsonl.gz", "b.jsonl", "c.TXT", "set.v1.bin", "set.v1.idx"]
    assert names(passed_over(str(folder))) == ["README.md", "make.py"]


@pytest.mark.parametrize("entry", ["set.v1", "set.v1.bin", "set.v1.idx"])
def test_a_megatron_pair_is_named_by_its_prefix_or_either_half(folder, entry):
    assert names(expand(str(folder / entry))) == ["set.v1.bin", "set.v1.idx"]


def test_a_glob_takes_what_it_matches(folder):
    assert names(expand(f"{folder.parent}/*/*.jsonl*")) == ["a.jsonl.gz", "b.jsonl"]


def test_builtin_and_hub_data_have_no_local_files():
    assert expand("builtin:text") == expand("hf:some/name") == []


def test_what_is_missing_is_named(folder):
    with pytest.raises(Refusal, match=r"Did you mean b\.jsonl"):
        expand(str(folder / "b.jsnol"))
    (folder / "set.v1.idx").unlink()
    with pytest.raises(Refusal, match=r"set\.v1\.idx is missing"):
        expand(str(folder / "set.v1"))
    (folder / "deep" / "gone.txt").symlink_to("nowhere")
    with pytest.raises(Refusal, match=r"gone\.txt cannot be read"):
        expand(str(folder / "deep"))
