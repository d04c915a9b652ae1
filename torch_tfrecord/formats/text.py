"""Lines of text."""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass
from typing import Any

from torch_tfrecord.columns import Columns
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError, require_int
from torch_tfrecord.features import Fixed
from torch_tfrecord.features.values import decode_text
from torch_tfrecord.formats.base import BaseFormat, Request
from torch_tfrecord.formats.csv.dialect import ENCODING_FIX
from torch_tfrecord.native import codes, core
from torch_tfrecord.reading.cursor import Cursor, Framer, Framing
from torch_tfrecord.records import Records
from torch_tfrecord.storage.damage import Damage, too_large
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.streams import Opener

MAX_LINE_BYTES = 2**24
_WIDE_LETTERS = re.compile(rb"\0{0,3}([^\0]\0{1,3}){3}")


def text_opener(encoding: str) -> Opener:
    """Text in any other encoding is turned into UTF-8 as it is read."""
    return Opener(encoding=None if codecs.lookup(encoding).name in ("utf-8", "utf-8-sig") else encoding)


def recoding(opener: Opener) -> str | None:
    """The one name of the encoding that text is turned from, if it is."""
    return opener.encoding and codecs.lookup(opener.encoding).name


def refuse_wide_encodings(head: bytes, path: str) -> None:
    """Much of a UTF-16 file is valid UTF-8, so its lines would pass with a NUL after each letter."""
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or _WIDE_LETTERS.match(head):
        raise DataError(f"line 1 is not UTF-8 text. {ENCODING_FIX}", path=path)


def line_end(data: Array, ends: bytes) -> tuple[int, bool]:
    """For `Framer.resync`: pass over the rest of a line."""
    text = data.tobytes()
    found = [place for end in ends if (place := text.find(end)) >= 0]
    return (min(found) + 1, True) if found else (len(text), False)


@dataclass
class LineFramer(Framer):
    start: int
    limit: int

    @property
    def framing(self) -> Framing:
        return Framing(codes.LINES, self.start, 0, self.limit)

    def split(self, data: Array, table: Array, final: bool, check: bool) -> tuple[int, int]:
        count, used, status = core.split_lines(data, table, self.limit, final)
        if status and not count:
            raise too_large(None, self.limit, None)
        return count, used

    def resync(self, data: Array) -> tuple[int, bool]:
        return line_end(data, b"\n")


class TextFormat(BaseFormat):
    def __init__(self, shards: list[Shard], skip_header_lines: int, encoding: str, limit: int) -> None:
        super().__init__(shards, text_opener(encoding))
        require_int("skip_header_lines", skip_header_lines, 0)
        self.features = {"line": Fixed("str")}
        self._skip, self._limit = skip_header_lines, limit
        self._framers: dict[int, LineFramer] = {}

    def framer(self, shard: Shard) -> Framer:
        if shard.number not in self._framers:
            self._framers[shard.number] = self._framer_after_header(shard)
        return self._framers[shard.number]

    def layout(self, shard: Shard) -> dict[str, Any]:
        return {"format": "text", "encoding": recoding(self.opener), "start": self.framer(shard).start}

    def _framer_after_header(self, shard: Shard) -> LineFramer:
        try:
            head = self.opener.read_head(shard, 16)[0]
        except Damage:
            head = b""  # reading will report it
        refuse_wide_encodings(head, shard.path)
        framer = LineFramer(3 * head.startswith(codecs.BOM_UTF8), self._limit)
        if self._skip:
            with Cursor(shard.uncounted(), framer, self.opener.for_pass(), tolerant=True) as cursor:
                cursor.seek(self._skip)
                framer.start = cursor.offset
        return framer

    def decode(self, records: Records, request: Request) -> Columns:
        return {"line": decode_text(core.slices(records.data, records.spans), ENCODING_FIX)}
