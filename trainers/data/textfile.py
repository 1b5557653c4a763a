"""A file's text, however it was compressed, encoded and line-ended."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from manyhead.conf.errors import Refusal

BLOCK = 2**17  # characters read at a time

_CONTROL = re.compile(r"[\0-\x08\x0e-\x1f]")
_UNPACKERS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}


class TextFile:
    """Reads with "\\n" for every line end, and knows which line it is on."""

    def __init__(self, path: Path, file: io.BufferedReader, max_row_mib: float) -> None:
        self.path = path
        self.max_row_mib = max_row_mib
        self.max_row_bytes = int(max_row_mib * 2**20)
        magic = file.peek(16)
        stream = next((unpack(file) for start, unpack in _UNPACKERS.items() if re.match(start, magic)), file)
        self.line = 1
        encoding = _encoding_of(self._guarded(stream.read, BLOCK))
        stream.seek(0)
        # Bad bytes come through as lone surrogates, so that their line can be named.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        self._text = io.TextIOWrapper(stream, encoding, errors)
        self.head: str = self._guarded(self._text.read, BLOCK)  # to tell the format by
        self._text.seek(0)

    def close(self) -> None:
        self._text.close()

    def where(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def read(self, size: int) -> str:
        return self._checked(self._guarded(self._text.read, size))

    def lines(self) -> Iterator[str]:
        while line := self._guarded(self._text.readline, self.max_row_bytes + 1):
            self.check_row_size(line, self.line)
            yield self._checked(line)

    def check_row_size(self, row: str, line: int) -> None:
        if len(row) * 4 > self.max_row_bytes and len(row.encode(errors="replace")) > self.max_row_bytes:
            raise row_too_large(self.where(line), self.max_row_mib)

    def _guarded(self, read: Callable[[int], Any], size: int) -> Any:
        try:
            return read(size)
        except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
            raise Refusal(f"{self.where(self.line)}: the file is damaged ({error}). Copy it again.") from None

    def _checked(self, text: str) -> str:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            where = self.where(self.line + text.count("\n", 0, error.start))
            raise Refusal(f"{where}: this is not valid UTF-8 or UTF-16. Save the file as UTF-8.") from None
        self.line += text.count("\n")
        return text


def _encoding_of(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        return json.detect_encoding(head)
    if b"\0" not in head or 20 * len(_CONTROL.findall(text := _decoded(head, "utf-8"))) < len(text):
        return "utf-8"
    # Where the zero bytes lie does not give the byte order: 一 is U+4E00. Spaces and line ends do.
    spaces = {}
    for encoding in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        text = _decoded(head, encoding)
        count = text.count(" ") + text.count("\n")
        if "\0" not in text and (count or 2 * sum(map(str.isascii, text)) > len(text)):
            spaces[encoding] = count
    return max(spaces, key=spaces.__getitem__, default="utf-8")


def _decoded(head: bytes, encoding: str) -> str:
    """Empty if it is not in that encoding. The head may end inside a character."""
    try:
        return codecs.getincrementaldecoder(encoding)().decode(head)
    except UnicodeError:
        return ""


def row_too_large(where: str, max_row_mib: float) -> Refusal:
    return Refusal(
        f"{where}: the row is larger than {max_row_mib:g} MiB. "
        "Look for a missing line end or quote, or raise data.max_row_mib."
    )
