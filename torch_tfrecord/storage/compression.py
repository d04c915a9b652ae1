"""Detects a shard's compression by its first bytes, and inflates its stream.

A compressed file may be several *members*, each complete in itself, as `cat a.gz b.gz` makes.
"""

from __future__ import annotations

import os
import re
import sys
import zlib
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from isal import igzip_lib

from torch_tfrecord.errors import quote_some
from torch_tfrecord.native import backend, core
from torch_tfrecord.storage.damage import Damage, Garbled

BytePieces: TypeAlias = Generator[bytes, None, None]  # a stream, in pieces of any size

COMPRESSIONS = ("none", "gzip", "zlib", "bzip2", "xz", "zstd")
HEAD_BYTES = 4096  # what `detect` needs
WINDOW_BITS = {"gzip": 31, "zlib": 15}
# Whether the native reader can call ISA-L by itself, with no GIL.
INFLATES_NATIVELY = backend() == "native" and core.link_isal(os.fsencode(igzip_lib.__file__))
_MAGIC = {
    "gzip": rb"\x1f\x8b\x08(?![\x20-\xff])",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\0",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd starts with a skippable frame
}
_OUTPUT_BYTES = 2**20  # the most that one call of an inflater returns
_STEP = 2**19  # the most input that one call is given, since what it leaves over is copied
_GZIP_HEADER_BYTES = 2**17


class _Library(NamedTuple):
    """How one compression is inflated."""

    inflater: Callable[[], Any]  # makes the object that inflates one member
    error: Any  # the class that it raises for damage
    start: Callable[[bytes, Iterator[bytes]], bytes] = lambda data, _: data  # readies the first bytes of a member
    padded: bool = False  # whether zeros may follow a member, as tapes and tar leave them


def _whole_header(data: bytes, steps: Iterator[bytes]) -> bytes:
    """Gather all of a gzip header that has optional fields. ISA-L misreads such a header if it comes in parts."""
    while data[3:4] != b"\0" and len(data) < _GZIP_HEADER_BYTES and (more := next(steps, b"")):
        data += more
    return data


# None is imported lazily, since a fork hangs while another thread imports. Python can be built without some.
_LIBRARIES = {
    # Unlike isal_zlib, this allocates a call's output at once, and so needs the GIL only once for it.
    "gzip": _Library(
        partial(igzip_lib.IgzipDecompressor, igzip_lib.DECOMP_GZIP), igzip_lib.IsalError, _whole_header, padded=True
    ),
    "zlib": _Library(partial(igzip_lib.IgzipDecompressor, igzip_lib.DECOMP_ZLIB), igzip_lib.IsalError),
}
with suppress(ImportError):
    import bz2

    _LIBRARIES["bzip2"] = _Library(bz2.BZ2Decompressor, OSError, padded=True)
with suppress(ImportError):
    import lzma

    _LIBRARIES["xz"] = _Library(partial(lzma.LZMADecompressor, lzma.FORMAT_XZ), lzma.LZMAError, padded=True)
with suppress(ImportError):
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    _ANY_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long=31` writes
    _LIBRARIES["zstd"] = _Library(partial(zstd.ZstdDecompressor, options=_ANY_WINDOW), zstd.ZstdError)


def compression_name(compression: str | None, known: Collection[str] = COMPRESSIONS[1:]) -> str | None:
    """Check a user's `compression=`, and return it in lower case. TensorFlow spells "none" as the empty string."""
    name = None if compression is None else str(compression).lower() or "none"
    if name not in (None, "none", *known):
        raise ValueError(f'compression must be {quote_some(known)} or "none", not {compression!r}.')
    return name


def detect(head: bytes, recognises: Callable[[bytes], bool] | None) -> str:
    """Return the compression of a file that starts with `head`.

    Plain records can start with a compression's magic bytes. So `recognises`, if the format has it, is asked first
    whether these are plain records.
    """
    if recognises and recognises(head):
        return "none"
    for name, magic in _MAGIC.items():
        if re.match(magic, head):
            return name
    # One start in a thousand passes for a zlib header, so what follows must inflate too.
    with suppress(zlib.error):
        if recognises and recognises(zlib.decompressobj().decompress(head, 12)):
            return "zlib"
        inflater = zlib.decompressobj()
        inflater.decompress(head)
        if inflater.eof or len(head) >= HEAD_BYTES or head[:2] == b"\x78\x9c":
            return "zlib"
    return "none"


def inflate(pieces: BytePieces, compression: str, reopen: Callable[[], BytePieces]) -> BytePieces:
    """Yield the inflated bytes, in pieces of bounded size. `reopen` gives the stored bytes again, after damage."""
    if compression not in _LIBRARIES:
        fix = "Run `pip install backports.zstd`" if compression == "zstd" else "Use another Python"
        raise Damage(f"this Python has no library for {compression}. {fix}, or unpack the file.", fatal=True)
    given = 0
    try:
        for piece in _inflate_members(_steps(pieces, lambda: _STEP), _LIBRARIES[compression], compression):
            given += len(piece)
            yield piece
    except Garbled:
        yield from _salvage(reopen, compression, given)
        raise


def _steps(pieces: BytePieces, size: Callable[[], int]) -> Iterator[bytes]:
    """Cut the pieces so that none is longer than `size()`."""
    for piece in pieces:
        at = 0
        while step := piece[at : at + size()]:
            at += len(step)
            yield step


def _inflate_members(steps: Iterator[bytes], library: _Library, compression: str) -> BytePieces:
    """Inflate one member after another."""
    inflater, may_be_padding = None, False
    for data in steps:
        while data or inflater:
            if not inflater:
                if may_be_padding and not (data := data.lstrip(b"\0")):
                    break
                data = library.start(data, steps)
                inflater, may_be_padding = library.inflater(), library.padded
            try:
                plain = inflater.decompress(data, _OUTPUT_BYTES)
            except library.error as error:
                cause = f"the {compression} stream is damaged ({error}). Restore the file, or check compression=."
                raise Garbled(cause) from None
            if plain:
                yield plain
            data = getattr(inflater, "unconsumed_tail", b"")  # only zlib hands it back
            if inflater.eof:
                data, inflater = inflater.unused_data, None
            elif not plain and not data:
                break
    if inflater:
        raise Damage(f"the {compression} stream is cut short, or has other bytes after it. Restore the file.")


def _salvage(reopen: Callable[[], BytePieces], compression: str, given: int) -> BytePieces:
    """Yield the bytes between the `given` ones and the damage, which were lost with the call that failed.

    The stream is inflated again from its start, in steps that shrink to one byte as they near the damage.
    """
    made, saved, library = 0, bytearray(), _LIBRARIES[compression]
    if compression in WINDOW_BITS:
        library = _Library(partial(zlib.decompressobj, WINDOW_BITS[compression]), zlib.error, padded=library.padded)

    def step() -> int:
        return max((given - made) // 2048, 1)  # deflate expands a byte at most 1,032 times

    with closing(reopen()) as pieces, suppress(Damage):
        for plain in _inflate_members(_steps(pieces, step), library, compression):
            saved += plain[max(given - made, 0) :]
            made += len(plain)
            if len(saved) > _OUTPUT_BYTES:
                break
    if saved:
        yield bytes(saved)
