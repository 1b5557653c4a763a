import bz2
import csv
import gzip
import io
import json
import lzma
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from manyhead.conf.errors import Refusal
from manyhead.trainers.data import readers
from tests.trainers.data.helpers import BOS, EOS, Run, document, row

ROWS = [
    {"instruction": "翻译：\u2028这句话", "input": 'say "hi", then\ngo', "output": "你好"},
    {"instruction": "Half of 3?", "input": "", "output": "1.50"},
]
EXPECTED = [
    row([BOS, *'翻译：\u2028这句话\nsay "hi", then\ngo'.encode()], [*"你好".encode(), EOS]),
    row([BOS, *b"Half of 3?"], [*b"1.50", EOS]),
]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


LAYOUTS = {
    "clean.jsonl": lines(ROWS),
    "blank lines.jsonl": "\n" + lines(ROWS).replace("}\n", "}\n \n\n"),
    "null input.jsonl": lines(ROWS).replace('""', "null"),
    "nan input.jsonl": lines(ROWS).replace('""', "NaN"),
    "no input.jsonl": lines(ROWS).replace('"input": "", ', ""),
    "number.jsonl": lines(ROWS).replace('"1.50"', "1.50"),
    "extras.jsonl": lines([{**ROWS[0], "id": 1, "text": "x"}, {**ROWS[1], "id": {"a": []}}]),
    "case.jsonl": lines([{key.title(): value for key, value in row.items()} for row in ROWS]),
    "joined.jsonl": lines(ROWS).replace("}\n", "}\ufeff", 1),
    "lines.json": lines(ROWS),
    "lines.txt": lines(ROWS),
    "array.json": json.dumps(ROWS) + "\n",
    "indented.json": json.dumps(ROWS, indent=2) + "\n",
    "indented.jsonl": "".join(json.dumps(row, indent=2) + "\n" for row in ROWS),
    "commas.csv": table(ROWS),
    "semicolons.CSV": table(ROWS, ";") + ";;\n",
    "excel.csv": "sep=;\n" + table(ROWS, ";"),
    "spaced.csv": table(ROWS)
    .replace(",input,", ", input, ")
    .replace("话,", "话, ")
    .replace(",你", ", 你")
    .replace(",,", ", , "),
    "commas.tsv": table(ROWS),
    "tabs.tsv": table(ROWS, "\t"),
}
SAVINGS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "no last newline": lambda text: text.removesuffix("\n").encode(),
    "blank lines at the end": lambda text: (text + "\n \n").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_rows_give_the_same_tokens_however_they_are_saved(tmp_path, name):
    for saving, save in SAVINGS.items():
        (tmp_path / name).write_bytes(save(LAYOUTS[name]))
        assert Run(tmp_path, tmp_path / name, template="none").rows() == EXPECTED, saving


@pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)
def test_text_gives_the_same_tokens_however_it_is_saved(tmp_path, save):
    text = "First line,\n\n第二行\u2028<|eos|> and so on.\n"
    (tmp_path / "book.txt").write_bytes(save(text))
    assert Run(tmp_path, tmp_path / "book.txt", seq_len=4).stream() == document(text)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["天工 hello\n", "一个一个\n", "Привет, мир\n", "hello"])
def test_utf16_needs_no_byte_order_mark(tmp_path, text, encoding):
    (tmp_path / "book.txt").write_bytes(text.encode(encoding))
    assert Run(tmp_path, tmp_path / "book.txt", seq_len=4).stream() == document(text.rstrip() + "\n")


@given(st.text("a \n", max_size=20), st.integers(1, 5))
def test_space_inside_a_text_is_kept_wherever_the_blocks_end(tmp_path_factory, text, block):
    path = tmp_path_factory.getbasetemp() / "book.txt"
    path.write_text(f"{text}. \n\n")
    with mock.patch.object(readers, "BLOCK", block), path.open("rb") as file:
        assert ["".join(document.blocks) for document in readers.read(path, file, 1)] == [f"{text}.\n"]


def test_parquet_and_hub_datasets_give_the_same_tokens(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    folder = tmp_path / "set"
    datasets.Dataset.from_list(ROWS).to_parquet(folder / "train.parquet")
    datasets.Dataset.from_list(ROWS[::-1]).to_parquet(folder / "test.parquet")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    for entry, expected in {
        folder / "train.parquet": EXPECTED,
        tmp_path / "saved": EXPECTED,
        f"hf:{folder}": EXPECTED,
        f"hf:{folder}:test": EXPECTED[::-1],
        f"hf:{folder}:default:train[1:]": EXPECTED[1:],
    }.items():
        assert Run(tmp_path, entry, template="none").rows() == expected, entry
    with pytest.raises(Refusal, match="Unknown split"):
        Run(tmp_path, f"hf:{folder}:dev")


def read(path, text):
    path.write_bytes(text.encode())
    with path.open("rb") as file:
        return list(readers.read(path, file, max_row_mib=1))


VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.text(max_size=30), st.lists, max_leaves=3)


@settings(max_examples=60)
@given(
    st.lists(st.dictionaries(st.text(max_size=3), VALUES, max_size=2), max_size=4), st.integers(1, 40), st.booleans()
)
def test_an_array_is_read_as_json_reads_it_wherever_the_blocks_end(tmp_path_factory, rows, block, ascii_):
    path, text = tmp_path_factory.getbasetemp() / "rows.json", json.dumps(rows, indent=1, ensure_ascii=ascii_)
    with mock.patch.object(readers, "BLOCK", block):
        found = read(path, text)
    starts = [number for number, line in enumerate(text.split("\n"), start=1) if line.startswith(" {")]
    assert found == [readers.Row(f"{path}, line {line}", row) for line, row in zip(starts, rows, strict=True)]


CELLS = st.text(',;\t"\n\u2028 x字', max_size=6)


@settings(max_examples=60)
@given(st.lists(st.fixed_dictionaries({"a": CELLS.map("{}.".format), "b": CELLS}), min_size=1), st.sampled_from(",;"))
def test_a_table_is_read_back_as_it_was_written(tmp_path_factory, rows, delimiter):
    found = read(tmp_path_factory.getbasetemp() / "rows.csv", table(rows, delimiter))
    assert [row.fields for row in found] == rows


GOOD, LONG = b'{"text": "a"}', b"x" * 3000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + b'\n\n{"text": "a\n' + GOOD, "a.jsonl, line 3: this is not valid JSON"),
        ("a.jsonl", b'{"text": "a"\n' + GOOD, "line 1: this is not valid JSON"),
        ("a.jsonl", GOOD + b'\n{"text": "caf\xe9"}', "line 2: this is not valid UTF-8"),
        ("a.jsonl", GOOD + b"\n[1]", "line 2: a row must be an object"),
        ("a.jsonl", GOOD + b'\n{"text": "' + LONG + b'"}', "line 2: the row is larger than 0.002 MiB"),
        ("a.jsonl", b"\n", "is empty"),
        ("a.json", b"[\n" + GOOD + b',\n{"text": "' + LONG + b'"}]', "line 3: the row is larger"),
        ("a.json", b"[\n" + GOOD + b",\n" + GOOD, "cut short"),
        ("a.json", b"[" * 1500, "not valid JSON"),
        ("a.jsonl.gz", gzip.compress(GOOD * 99)[:-9], "damaged"),
        ("a.csv", b'text,id\n"a\nb",1\nc,d,2\n', "line 4: the row has 3 cells"),
        ("a.csv", b'text,id\na,1\n"b,2\nc,3\n', "line 3: the quotes do not pair up"),
        ("a.csv", b"text,text\na,b\n", "two columns are named text"),
        ("a.csv", b"messages\n[{'role': 'user'}]\n", "line 2, field messages: a list in a cell must be JSON"),
        ("a.json", b'{"text": {"0": "a", "1": "b"}}', 'orient="records"'),
        ("a.txt", "天工，你好。\n".encode("gbk"), "line 1: this is not valid UTF-8"),
        ("a.txt", b"A stray zero byte does not make it UTF-16\n\0", "not text"),
        ("a.txt", b"one\ntwo \xff\n", "line 2: this is not valid UTF-8"),
        ("a.zip", b"PK\3\4\0\0", "not text"),
        ("a.parquet", b"PAR1", "cannot be read as parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_with_its_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Refusal, match=message):
        Run(tmp_path, tmp_path / name, max_row_mib=0.002)
