"""The reference for checksums, and for finding TFRecord frames and lines."""

from __future__ import annotations

import re
import struct
from typing import Any

from crcmod.predefined import mkPredefinedCrcFun

from torch_tfrecord.dtypes import Array
from torch_tfrecord.native import codes

_crc32c = mkPredefinedCrcFun("crc-32c")
# Where a header with a length under 4 GiB may start.
_SHORT_LENGTH = re.compile(rb"(?=.{4}\0{4}.{4})(?!\0{12})", re.DOTALL)
_NEWLINE = re.compile(rb"\n")


def crc32c(data: Any) -> int:
    return int(_crc32c(bytes(data)))


def _checks_out(view: memoryview, start: int, stop: int) -> bool:
    """Return whether the bytes from `start` to `stop` are followed by their checksum."""
    return codes.mask(crc32c(view[start:stop])) == int.from_bytes(view[stop : stop + 4], "little")


def split_tfrecords(data: Any, table: Array, limit: int, check: bool) -> tuple[int, int, int]:
    view, count, used = memoryview(data), 0, 0
    while count < len(table) and used + 12 <= len(view):
        if not _checks_out(view, used, used + 8):
            return count, used, codes.BAD_HEADER
        (length,) = struct.unpack_from("<Q", view, used)
        if length > limit:
            return count, used, codes.TOO_LARGE
        if used + 16 + length > len(view):
            break
        if check and not _checks_out(view, used + 12, used + 12 + length):
            return count, used, codes.BAD_PAYLOAD
        table[count] = used + 12, length, used, 0, 0, 0, 0
        count, used = count + 1, used + 16 + length
    return count, used, codes.FINE


def find_header(data: Any) -> int:
    view = memoryview(data)
    starts = (match.start() for match in _SHORT_LENGTH.finditer(view))
    return next((start for start in starts if _checks_out(view, start, start + 8)), -1)


def split_lines(data: Any, table: Array, limit: int, final: bool) -> tuple[int, int, int]:
    view, count, used = memoryview(data), 0, 0
    while count < len(table) and used < len(view):
        newline = _NEWLINE.search(view, used)
        stop = newline.start() if newline else len(view)
        length = stop - used - (stop > used and view[stop - 1] == ord("\r"))
        if length > limit:
            return count, used, codes.TOO_LARGE
        if not newline and not final:
            break
        table[count] = used, length, used, 0, 0, 0, 0
        count, used = count + 1, stop + bool(newline)
    return count, used, codes.FINE
