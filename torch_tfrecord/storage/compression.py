"""Telling gzip and zlib by content, and inflating them."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Any, TypeAlias

from torch_tfrecord.storage.framer import Damage, Garbled

Chunks: TypeAlias = Generator[bytes, None, None]

HEAD_BYTES = 4096
WINDOW_BITS = {"gzip": 31, "zlib": 15}
_CHUNK = 2**20


def compression_name(compression: str | None) -> str | None:
    """A user's `compression=`, in lower case. TensorFlow spells "none" as the empty string."""
    name = None if compression is None else str(compression).lower() or "none"
    if name not in (None, "none", *WINDOW_BITS):
        raise ValueError(f'compression must be "gzip", "zlib" or "none", not {compression!r}.')
    return name


def detect(head: bytes, recognises: Callable[[bytes], bool] | None) -> str:
    """Magic bytes are not enough: plain records can start with them. `recognises` knows the plain format."""
    if recognises and recognises(head):
        return "none"
    if head[:3] == b"\x1f\x8b\x08" and head[3:4] < b"\x20":
        return "gzip"
    # One start in a thousand passes for a zlib header, so what follows must inflate too.
    with suppress(zlib.error):
        if recognises and recognises(zlib.decompressobj().decompress(head, 12)):
            return "zlib"
        inflater = zlib.decompressobj()
        inflater.decompress(head)
        if inflater.eof or len(head) >= HEAD_BYTES or head[:2] == b"\x78\x9c":
            return "zlib"
    return "none"


def inflate(open_chunks: Callable[[], Chunks], compression: str) -> Chunks:
    """The bytes of every member or stream, in chunks of bounded size."""
    from isal import isal_zlib

    library: Any = isal_zlib
    given = 0
    try:
        with closing(open_chunks()) as chunks:
            for chunk in _members(chunks, library, compression, _CHUNK):
                given += len(chunk)
                yield chunk
    except library.error as error:
        yield from _salvage(open_chunks, compression, given)
        cause = f"the {compression} stream is damaged ({error}). Restore the file, or check compression=."
        raise Garbled(cause) from None


def _members(chunks: Chunks, library: Any, compression: str, size: int) -> Chunks:
    inflater = None
    for data in chunks:
        while data or inflater:
            inflater = inflater or library.decompressobj(WINDOW_BITS[compression])
            plain = inflater.decompress(data, size)
            if plain:
                yield plain
            data = inflater.unconsumed_tail
            if inflater.eof:
                data, inflater = inflater.unused_data, None
            elif not plain and not data:
                break
    if inflater:
        raise Damage(f"the {compression} stream is cut short, or has other bytes after it. Restore the file.")


def _salvage(open_chunks: Callable[[], Chunks], compression: str, given: int) -> Chunks:
    """A failing call takes its output with it. Inflate again, feeding the last stretch in small steps."""
    made, saved = 0, bytearray()

    def pieces(chunks: Chunks) -> Chunks:
        for chunk in chunks:
            at = 0
            while at < len(chunk):
                # Deflate expands a byte at most 1,032 times.
                step = max((given - made) // 2048, 1)
                yield chunk[at : at + step]
                at += step

    with closing(open_chunks()) as chunks, suppress(zlib.error, Damage):
        for plain in _members(pieces(chunks), zlib, compression, _CHUNK):
            saved += plain[max(given - made, 0) :]
            made += len(plain)
            if len(saved) > _CHUNK:
                break
    if saved:
        yield bytes(saved)
