"""Text files, with a record for each line.

`LineFramer` finds the lines, and `TextFormat` decodes them. The functions at the end serve CSV as well.
"""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass
from typing import Any

from torch_tfrecord.columns import Columns
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError, require_int
from torch_tfrecord.features import Fixed
from torch_tfrecord.features.base import decode_text
from torch_tfrecord.formats.base import BaseFormat, Request
from torch_tfrecord.native import codes, core
from torch_tfrecord.reading.cursor import Cursor, Framer, Framing
from torch_tfrecord.records import Records
from torch_tfrecord.storage.damage import Damage, too_large
from torch_tfrecord.storage.stores import Shard
from torch_tfrecord.storage.streams import Opener

MAX_LINE_BYTES = 2**24
ENCODING_FIX = 'Pass the file\'s encoding=, such as "cp1252" or "utf-16".'
_WIDE_LETTERS = re.compile(rb"\0{0,3}([^\0]\0{1,3}){3}")  # three ASCII letters in UTF-16 or UTF-32


@dataclass
class LineFramer(Framer):
    """Finds the lines of a shard. A record is a line without its line end."""

    start: int  # the bytes before the first record: a byte order mark, and header lines
    limit: int  # the most bytes that a line may have

    def split(self, data: Array, table: Array, final: bool, check: bool) -> tuple[int, int]:
        # The C core fills a row of `table` for each line. The package's docstring shows a `split` in Python.
        count, used, status = core.split_lines(data, table, self.limit, final)
        if status and not count:  # the first line is too long. A later one waits until it is the first.
            raise too_large(None, self.limit, None)
        return count, used

    def resync(self, data: Array) -> tuple[int, bool]:
        """After damage, go on at the next line. A framer without this method loses the rest of the shard."""
        return skip_line(data, b"\n")

    @property
    def framing(self) -> Framing:
        """Lets the native reader find the lines of a plain, local file without calling `split`."""
        return Framing(codes.LINES, self.start, 0, self.limit)


class TextFormat(BaseFormat):
    """Gives each line as `{"line": str}`, for `TextLineDataset`."""

    def __init__(self, shards: list[Shard], skip_header_lines: int, encoding: str, limit: int) -> None:
        super().__init__(shards, text_opener(encoding))
        require_int("skip_header_lines", skip_header_lines, 0)
        self.features = {"line": Fixed("str")}
        self._header_lines, self._limit = skip_header_lines, limit
        self._framers: dict[int, LineFramer] = {}  # one for each shard, because their headers differ in size

    def framer(self, shard: Shard) -> Framer:
        if shard.number not in self._framers:
            self._framers[shard.number] = self._framer_after_header(shard)
        return self._framers[shard.number]

    def decode(self, records: Records, request: Request) -> Columns:
        lines = core.slices(records.data, records.spans)
        return {"line": decode_text(lines, ENCODING_FIX)}  # which raises `BadRow` for a line that is not UTF-8

    def text_options(self, shard: Shard) -> dict[str, Any]:
        return {"format": "text", "encoding": source_encoding(self.opener), "start": self.framer(shard).start}

    def _framer_after_header(self, shard: Shard) -> LineFramer:
        try:
            head, _ = self.opener.read_head(shard, 16)
        except Damage:
            head = b""  # reading will report it
        refuse_wide_encodings(head, shard.path)
        framer = LineFramer(len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0, self._limit)
        if self._header_lines:
            with Cursor(shard.uncounted(), framer, self.opener.for_pass(), skip_errors=True) as cursor:
                cursor.seek(self._header_lines)
                framer.start = cursor.offset
        return framer


def text_opener(encoding: str) -> Opener:
    """An opener whose streams are UTF-8. Text in any other `encoding` is converted as it is read."""
    return Opener(encoding=None if codecs.lookup(encoding).name in ("utf-8", "utf-8-sig") else encoding)


def source_encoding(opener: Opener) -> str | None:
    """The canonical name of the encoding that `opener` converts from, or None if the files are UTF-8."""
    return opener.encoding and codecs.lookup(opener.encoding).name


def refuse_wide_encodings(head: bytes, path: str) -> None:
    """Raise if a file starts as UTF-16 or UTF-32 does. It would pass for UTF-8, with NULs after each letter."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or _WIDE_LETTERS.match(head):
        raise DataError(f"line 1 is not UTF-8 text. {ENCODING_FIX}", path=path)


def skip_line(data: Array, line_ends: bytes) -> tuple[int, bool]:
    """For `Framer.resync`: how many bytes reach past the first of `line_ends`, and whether there is one."""
    text = data.tobytes()
    found = [place for end in line_ends if (place := text.find(end)) >= 0]
    return (min(found) + 1, True) if found else (len(text), False)
