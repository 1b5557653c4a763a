"""CSV and TSV. Some TSV is quoted as CSV is, and in the rest a quote is text, so a file must show which it is."""

import csv
import functools
import itertools
import re
from collections.abc import Iterator
from contextlib import closing

from manyhead.conf.errors import Refusal
from manyhead.trainers.data.textfile import TextFile, row_too_large

_DECLARED = re.compile(r"sep=(.)")  # Excel's way to name the delimiter
_OPENING_QUOTE = re.compile(r'(^|\t) *"')
_NEEDS_NO_QUOTES = re.compile(r'"(?!\s)[^",;]+(?<!\s)"')  # Excel quotes commas and semicolons even between tabs


def table_rows(text: TextFile, delimiters: str) -> Iterator[tuple[int, dict[str, str], str]]:
    """Each row's line, its fields, and a remark if a choice was made about its quotes."""
    first = text.head.lstrip().partition("\n")[0]
    declared = _DECLARED.fullmatch(first)
    delimiter = declared[1] if declared else max(delimiters, key=first.count)
    is_spaced = first.count(delimiter) == first.count(f"{delimiter} ") > 0  # typed as "a, b, c"
    records = itertools.islice(_records(text, delimiter, is_spaced), 1 if declared else 0, None)
    header_line, header, _ = next(records, (1, [], ""))
    if repeated := [name for name in header if name.strip() and header.count(name) > 1]:
        raise Refusal(f"{text.where(header_line)}: two columns are named {repeated[0]}. Rename one.")
    for line, cells, remark in records:
        if not _fits(cells, header):
            raise Refusal(
                f"{text.where(line)}: the row has {len(cells)} cells, but the header on line {header_line} has "
                f"{len(header)}. The header must come first, and a cell with {delimiter!r} or a line end needs quotes."
            )
        if cells != header:  # joined files repeat it
            yield line, dict(zip(header, cells, strict=False)), remark


def _fits(cells: list[str], header: list[str]) -> bool:
    return len(cells) >= len(header) and not any(cells[len(header) :])


def _records(text: TextFile, delimiter: str, is_spaced: bool) -> Iterator[tuple[int, list[str], str]]:
    csv.field_size_limit(max(csv.field_size_limit(), text.max_row_bytes))
    reader = functools.partial(csv.reader, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    quotes_are_text = functools.cache(lambda: _quotes_are_text(text))  # a second pass, which few files need
    lines, line = text.lines(), 1
    try:
        for start in lines:
            is_in_doubt = delimiter == "\t" and '"' in start and _OPENING_QUOTE.search(start)
            if is_in_doubt and quotes_are_text():
                cells, remark = next(reader([start], quoting=csv.QUOTE_NONE)), "with quotes that were kept as text"
            else:
                cells, remark = next(reader(itertools.chain([start], lines))), ""
                if is_in_doubt:
                    remark = "joined from several lines by quotes" if "\n" in "".join(cells) else "unquoted as in CSV"
            text.check_row_size("".join(cells), line)
            if any(cell.strip() for cell in cells):
                yield line, cells, remark
            line = text.line
    except csv.Error as error:
        if "field limit" in str(error):
            raise row_too_large(text.where(line), text.max_row_mib) from None
        raise Refusal(
            f"{text.where(line)}: the quotes do not pair up ({error}). Quote the cell, and double the quotes in it."
        ) from None


def _quotes_are_text(text: TextFile) -> bool:
    """True where every line is a whole row, and no CSV writer would have put the quotes where they are."""
    header: list[str] = []
    quotes = _Quotes()
    with text.path.open("rb") as file, closing(TextFile(text.path, file, text.max_row_mib)) as again:
        for number, line in enumerate(again.lines(), start=1):
            if not line.strip() or (not header and _DECLARED.match(line)):
                continue
            cells = line.removesuffix("\n").split("\t")
            header = header or cells
            if not _fits(cells, header) or (cells is header and _OPENING_QUOTE.search(line)):
                return False
            for cell in cells:
                quotes.follow(cell, number)
    if quotes.has_stray or quotes.open_since:
        return True
    if quotes.first_span and len(header) > 1:  # with one column, any line of a cell looks like a row
        start, stop = quotes.first_span
        raise Refusal(
            f"{text.where(start)}: a quote opens here and closes in another cell on line {stop}. What lies between "
            "may be one cell or several cells and rows. Save the file as CSV or JSONL."
        )
    return False


class _Quotes:
    """Follows the quotes of tab-separated cells as a CSV reader would."""

    def __init__(self) -> None:
        self.has_stray = False
        self.open_since: int | None = None
        self.first_span: tuple[int, int] | None = None  # the lines of a quoted stretch that takes in other cells

    def follow(self, cell: str, line: int) -> None:
        if '"' not in cell:
            return
        start = self.open_since
        if start is None:
            self.has_stray |= not cell.startswith('"') or bool(_NEEDS_NO_QUOTES.fullmatch(cell))
            cell = cell[1:]
        _, closing_quote, rest = cell.replace('""', "").partition('"')
        self.has_stray |= bool(rest)
        self.open_since = None if closing_quote else start or line
        if closing_quote and start:
            self.first_span = self.first_span or (start, line)
