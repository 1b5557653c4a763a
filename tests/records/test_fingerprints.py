import os

from manyhead.records import fingerprints
from manyhead.records.fingerprints import fingerprint


def test_contents_and_their_order_count_but_names_do_not(tmp_path):
    def of(**contents):
        for name, content in contents.items():
            (tmp_path / name).write_text(content)
        return fingerprint([tmp_path / name for name in contents], tmp_path / "cache")

    assert of(a="1", b="23") == of(y="1", x="23")
    assert len({of(a="1", b="23"), of(a="23", b="1"), of(a="12", b="3"), of(a="123"), of(a="1", b="24")}) == 5


def test_a_large_file_is_read_again_only_when_its_size_or_time_changes(tmp_path, monkeypatch):
    path, cache = tmp_path / "large", tmp_path / "cache"

    def of(content, time):
        path.write_text(content)
        os.utime(path, ns=(time, time))
        return fingerprint([path], cache)

    as_small = {content: of(content, 1) for content in ("aaaa", "bbbb", "ccccc")}
    monkeypatch.setattr(fingerprints, "LARGE_BYTES", 4)
    assert of("aaaa", 1) == of("bbbb", 1) == as_small["aaaa"]
    assert of("bbbb", 2) == as_small["bbbb"] != as_small["aaaa"]
    assert of("ccccc", 2) == as_small["ccccc"]
