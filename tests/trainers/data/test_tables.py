import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from manyhead.conf.errors import Refusal
from manyhead.trainers.data.readers import read
from tests.trainers.data.helpers import Run

HEADER = "instruction\toutput\n"


def cells(path, text):
    path.write_bytes(text.encode())
    with path.open("rb") as file:
        return [list(row.fields.values()) for row in read(path, file, max_row_mib=1)]


@pytest.mark.parametrize(
    "body",
    [
        'Say hi\thi\n"To be or not to be" is by whom?\tShakespeare\n',
        'Put cat in quotes\t"cat"\n',
        'Title?\t"Heroes\nTwo plus two?\tfour\n',
        'Title?\t"Heroes\nSize?\t15"\nAnd yours?\t13"\n',
        'Greet\t"Hi, you"\nSize?\t15"\n',
    ],
)
def test_quotes_that_no_writer_would_produce_are_text(tmp_path, body):
    assert cells(tmp_path / "a.tsv", HEADER + body) == [line.split("\t") for line in body.splitlines()]
    assert "1 with quotes that were kept as text" in Run(tmp_path, tmp_path / "a.tsv").notes


@pytest.mark.parametrize(
    ("text", "expected", "remark"),
    [
        (HEADER + 'Q\t"a, b"\n', ["Q", "a, b"], "1 unquoted as in CSV"),
        (HEADER + 'Q\t"""cat"""\n', ["Q", '"cat"'], "1 unquoted as in CSV"),
        (HEADER + 'Q\t"a\nb"\n', ["Q", "a\nb"], "1 joined from several lines"),
        ('text\n"a\nb"\n', ["a\nb"], "1 joined from several lines"),
    ],
)
def test_quotes_as_a_spreadsheet_writes_them_are_removed_and_counted(tmp_path, text, expected, remark):
    assert cells(tmp_path / "a.tsv", text) == [expected]
    assert remark in Run(tmp_path, tmp_path / "a.tsv", seq_len=32 if len(expected) > 1 else 2).notes


def test_rows_that_may_as_well_be_one_cell_are_refused(tmp_path):
    with pytest.raises(Refusal, match="line 2: a quote opens here and closes in another cell on line 4"):
        cells(tmp_path / "a.tsv", HEADER + 'Title?\t"Heroes\nTwo plus two?\tfour\nSize?\t15"\nSay hi\thi\n')


CELLS = st.text(',\t"\n x', max_size=6)


@given(
    st.lists(st.tuples(CELLS.map("{}.".format), CELLS).map(list), min_size=1, max_size=4),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_writers_tsv_is_never_misread(tmp_path_factory, rows, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter="\t", quoting=quoting).writerows([["a", "b"], *rows])
    try:
        assert cells(tmp_path_factory.getbasetemp() / "a.tsv", text.getvalue()) == rows
    except Refusal:
        assert quoting == csv.QUOTE_MINIMAL
        assert all("\t" in line for line in text.getvalue().splitlines() if line.strip())
        assert any("\t" in cell or "\n" in cell for row in rows for cell in row)
