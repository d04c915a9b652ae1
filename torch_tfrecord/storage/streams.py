"""Gives a shard's bytes as a stream, front to back, for a cursor to split into records.

`Opener.open` reads a plain local file directly. Any other shard passes through generators of bytes, which fetch it,
inflate it and recode it to UTF-8 as needed. For remote shards, a `Fetcher` keeps many requests ahead of the reader. A
compressed file may be several *members*, each complete in itself, as `cat a.gz b.gz` makes.
"""

from __future__ import annotations

import codecs
import os
import re
import sys
import threading
import zlib
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

from isal import igzip_lib

from torch_tfrecord.errors import DataError, quote_some
from torch_tfrecord.native import backend, core
from torch_tfrecord.storage.damage import CHANGED, LFS_POINTER, Damage, Garbled, other_compression
from torch_tfrecord.storage.remote import RemoteStore
from torch_tfrecord.storage.stores import LocalStore, Shard
from torch_tfrecord.threads import FETCH_THREAD, may_wait, read_ahead

REQUEST_BYTES = 4 * 2**20
REQUESTS_AHEAD = 32  # under way or waiting to be read: two for each open shard, since open shards advance in step
_MANY_READERS = 16  # in one process. More make smaller requests, since each holds at least two.
_LOCAL_READ_BYTES = 2**19
_FIRST_COPY_BYTES = 2**14  # see `_PieceStream`
_AHEAD_BYTES = 3 * 2**19  # how far threads inflate ahead, for each open shard
_SHRANK = "the file shrank while in use. Restore it."

_BytePieces: TypeAlias = Generator[bytes, None, None]  # a stream, in pieces of any size

COMPRESSIONS = ("none", "gzip", "zlib", "bzip2", "xz", "zstd")
_HEAD_BYTES = 4096  # what `_detect` needs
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
_INPUT_BYTES = 2**19  # the most input that one call is given, since what it leaves over is copied
_GZIP_HEADER_BYTES = 2**17


class Stream(Protocol):
    """A shard's bytes after inflating and recoding."""

    def readinto(self, buffer: memoryview) -> int:
        """Copy the next bytes into `buffer`, and return how many. 0 means the end of the shard."""

    def read_view(self, held: int) -> memoryview | None:
        """Read without copying: return the last `held` bytes again, and more after them.

        Returns None if the stream does not have those bytes in one piece. Then use `readinto`.
        """

    def close(self) -> None: ...


@dataclass
class Opener:
    """Opens the shards of one dataset as streams. Each pass over them uses a copy, from `for_pass`."""

    recognises: Callable[[bytes], bool] | None = None  # says whether bytes start as the format does when uncompressed
    encoding: str | None = None  # the text's encoding, if it is not UTF-8
    executor: Executor | None = None  # the threads that inflate ahead
    fetcher: Fetcher | None = None
    # By shard number: the inode and modification time of each local file when this pass first read it.
    stamps: dict[int, tuple[int, int]] = field(default_factory=dict)

    def for_pass(self) -> Opener:
        """Return a copy that has seen no file yet, and has no threads."""
        return Opener(self.recognises, self.encoding)

    @property
    def has_checksums(self) -> bool:
        """Whether the format's records have checksums. Just those formats can be recognised by their first bytes."""
        return self.recognises is not None

    def detect(self, shard: Shard) -> str:
        """Return the compression that the shard's first bytes show, whatever the user or an index has said."""
        head = shard.head(_HEAD_BYTES)
        # With no checksums, the bytes of a compression that we do not read would pass for records.
        if not self.has_checksums and shard.compression is None and (found := other_compression(head)):
            raise DataError(found, path=shard.path)
        return _detect(head, self.recognises)

    def compression(self, shard: Shard) -> str:
        """Return the shard's compression, detecting it if it is not yet known."""
        if shard.compression is None:
            shard.compression = self.detect(shard)
        return shard.compression

    def can_seek(self, shard: Shard) -> bool:
        """Whether the stream can start at any byte, because the shard is neither compressed nor recoded."""
        return self.encoding is None and self.compression(shard) == "none"

    def open(self, shard: Shard, start: int = 0, likely_stop: int | None = None) -> Stream:
        """Open a stream at byte `start`, which must be 0 unless `can_seek`.

        Nothing past `likely_stop` is fetched ahead from an uncompressed shard, but the stream may be read past it.
        """
        if self.can_seek(shard) and not shard.store.remote:
            return _LocalFile(shard, start, self)
        stop = shard.size if likely_stop is None else min(likely_stop, shard.size)
        extent = Extent(shard, start, stop if self.compression(shard) == "none" else shard.size)
        cleanup = ExitStack()
        try:
            pieces = cleanup.enter_context(closing(self._plain_bytes(extent, cleanup)))
            return _PieceStream(pieces, cleanup.close)
        except BaseException:  # the threads may just have been stopped
            cleanup.close()
            raise

    def local_file(self, shard: Shard) -> tuple[str, int, int] | None:
        """Return the path, inode and modification time of a local shard that is as it was listed, or else None."""
        if not isinstance(shard.store, LocalStore):
            return None
        head = bytearray(len(LFS_POINTER))
        with closing(_LocalFile(shard, 0, self)) as file, suppress(Damage):
            file.readinto(memoryview(head))
            if head != LFS_POINTER and shard.number in self.stamps:
                return shard.store.locate(shard.entry.name), *self.stamps[shard.number]
        return None

    def read_head(self, shard: Shard, size: int) -> tuple[bytes, bool]:
        """Return up to `size` bytes from the start of the stream, and whether they are the whole of it."""
        head, filled = memoryview(bytearray(size)), 0
        with closing(self.for_pass().open(shard, 0, size)) as stream:
            try:
                while filled < size and (count := stream.readinto(head[filled:])):
                    filled += count
            except Damage:
                if not filled:
                    raise
                return bytes(head[:filled]), False
        return bytes(head[:filled]), filled < size

    def _plain_bytes(self, extent: Extent, cleanup: ExitStack) -> _BytePieces:
        shard, pieces = extent.shard, self._stored_bytes(extent, cleanup)

        def reopen() -> _BytePieces:
            return self.for_pass()._stored_bytes(Extent(shard, 0, shard.size), cleanup)

        if (compression := self.compression(shard)) != "none":
            pieces = _inflate(pieces, compression, reopen)
        if self.encoding:
            pieces = _recode(pieces, self.encoding)
        if self.executor and not self.can_seek(shard):
            pieces = read_ahead(pieces, self.executor, _AHEAD_BYTES)
        return pieces

    def _stored_bytes(self, extent: Extent, cleanup: ExitStack) -> _BytePieces:
        """Return the extent's bytes, and then the rest of the shard, which is fetched only if it is asked for."""
        shard = extent.shard
        if not shard.store.remote:
            file = cleanup.enter_context(closing(_LocalFile(shard, extent.start, self)))
            return _local_pieces(file, shard.size)
        likely = self.fetcher.fetch(extent) if self.fetcher else fetch_on_demand(extent)
        cleanup.callback(likely.close)
        rest = fetch_on_demand(Extent(shard, max(extent.start, extent.stop), shard.size))
        return (piece for part in (likely, rest) for piece in part)


class _LocalFile:
    """The stream of a local file as it is stored. After each read it checks that the file has not changed.

    The file is read and not mapped, since a mapped file that is truncated kills the process.
    """

    def __init__(self, shard: Shard, start: int, opener: Opener) -> None:
        assert isinstance(shard.store, LocalStore)
        self._shard, self._stamps, self._has_checksums = shard, opener.stamps, opener.has_checksums
        self._file = shard.store.open(shard.entry.name)
        if start:
            self._file.seek(start)

    def readinto(self, buffer: memoryview) -> int:
        count = self._file.readinto(buffer) or 0
        now, size = os.fstat(self._file.fileno()), self._shard.size
        stamp = now.st_ino, now.st_mtime_ns
        is_as_listed = (now.st_size, now.st_mtime) == (size, self._shard.entry.modified)
        if now.st_size < size:
            # With no checksums, nothing would show that old offsets lead into the middle of other records.
            if not count or not self._has_checksums:
                raise Damage(_SHRANK, fatal=not self._has_checksums)
        elif not is_as_listed or self._stamps.setdefault(self._shard.number, stamp) != stamp:
            raise Damage(CHANGED, fatal=True)
        return count

    def read_view(self, held: int) -> None:
        return None

    def close(self) -> None:
        self._file.close()


class _PieceStream:
    """A stream over pieces of bytes that are already in memory, which it avoids copying.

    `readinto` copies only the start of a piece, and more with each call, until the record that began in the piece
    before is complete. The reader then gets the rest from `read_view`.
    """

    def __init__(self, pieces: _BytePieces, close: Callable[[], None]) -> None:
        self._pieces, self._close = pieces, close
        self._piece, self._at = memoryview(b""), 0

    def readinto(self, buffer: memoryview) -> int:
        if self._at == len(self._piece):
            self._piece, self._at = memoryview(next(filter(None, self._pieces), b"")), 0
        size = min(len(buffer), max(_FIRST_COPY_BYTES, 3 * self._at))
        part = self._piece[self._at : self._at + size]
        buffer[: len(part)] = part
        self._at += len(part)
        return len(part)

    def read_view(self, held: int) -> memoryview | None:
        if not held <= self._at < len(self._piece):
            return None
        start, self._at = self._at - held, len(self._piece)
        return self._piece[start:]

    def close(self) -> None:
        self._close()


def _local_pieces(file: _LocalFile, size: int) -> _BytePieces:
    space = memoryview(bytearray(min(_LOCAL_READ_BYTES, size + 1)))
    while count := file.readinto(space):
        yield bytes(space[:count])


def _recode(pieces: _BytePieces, encoding: str) -> _BytePieces:
    try:
        for text in codecs.iterdecode(pieces, encoding):
            yield text.encode()
    except UnicodeError as error:
        raise Damage(f"the text is not {encoding} ({error}). Check encoding=.", fatal=True) from None


class Extent(NamedTuple):
    """A range of a shard's stored bytes, which will be read from front to back."""

    shard: Shard
    start: int
    stop: int

    @property
    def store(self) -> RemoteStore:
        assert isinstance(self.shard.store, RemoteStore)
        return self.shard.store

    def requests(self, size: int) -> Iterator[Extent]:
        """Cut the extent into ranges of one request each."""
        for start in range(self.start, self.stop, size):
            yield Extent(self.shard, start, min(start + size, self.stop))


class _Download:
    """The requests for one extent: `pending` have been started and not yet read, and `requests` gives the rest."""

    def __init__(self, extent: Extent, request_bytes: int) -> None:
        self.stop, self.requests = extent.stop, extent.requests(request_bytes)
        self.pending: deque[Future[bytes]] = deque()

    def cancel(self) -> None:
        while self.pending:
            self.pending.pop().cancel()


class Fetcher:
    """Keeps `REQUESTS_AHEAD` requests ahead of one reader, or its share of them if it is one of several `readers`.

    The extents that are open share these equally. Any that they leave go to the extents that will be opened next.
    """

    def __init__(self, readers: int = 1) -> None:
        self._ahead = max(REQUESTS_AHEAD // readers, min(REQUESTS_AHEAD, 2))
        self._request_bytes = REQUEST_BYTES if readers <= _MANY_READERS else REQUEST_BYTES // 4
        self._executor = ThreadPoolExecutor(self._ahead, FETCH_THREAD)  # it starts no thread until it has work
        self._process = os.getpid()
        self._lock = threading.RLock()  # the threads that inflate also fetch
        self._open: list[_Download] = []
        self._expected: dict[Extent, _Download] = {}

    def expect(self, extents: Iterable[Extent]) -> None:
        """Say which extents will be opened next, in order. What was fetched for others, not yet open, is dropped."""
        wanted = dict.fromkeys(extent for extent in extents if not extent.store.serial)
        with self._lock:
            before = self._expected
            self._expected = {extent: before.get(extent) or _Download(extent, self._request_bytes) for extent in wanted}
            for extent in before.keys() - wanted:
                before[extent].cancel()

    def fetch(self, extent: Extent) -> _BytePieces:
        """Open an extent. Its requests start at the first read, so that extents opened together get equal shares."""
        if extent.store.serial:
            return fetch_on_demand(extent)
        pieces = self._pieces(extent)
        next(pieces)  # counts the extent as open, and enters the `try` whose `finally` ends that
        return pieces

    def close(self) -> None:
        if os.getpid() == self._process:
            self.expect(())
            self._executor.shutdown(wait=may_wait(FETCH_THREAD))

    def _pieces(self, extent: Extent) -> _BytePieces:
        with self._lock:
            download = self._expected.pop(extent, None) or _Download(extent, self._request_bytes)
            self._open.append(download)
        try:
            yield b""
            while future := self._next_finished(download):
                yield future.result()
        finally:
            if os.getpid() == self._process:  # in a forked child the locks may be held for ever
                with self._lock:
                    self._open = [other for other in self._open if other is not download]
                    download.cancel()

    def _next_finished(self, download: _Download) -> Future[bytes] | None:
        """Wait for the download's next request, and return it. Returns None after the last."""
        with self._lock:
            self.start_requests()
            if not download.pending:
                return None
            future = download.pending[0]
        wait([future])  # it stays in `pending` meanwhile, and so counts against the limit
        with self._lock:
            download.pending.popleft()
            self.start_requests()
        return future

    def start_requests(self) -> None:
        """Start as many requests as there is room for."""
        with self._lock:
            downloads = [*self._open, *self._expected.values()]
            room = self._ahead - sum(len(download.pending) for download in downloads)
            share = max(self._ahead // len(self._open), 1) if self._open else 1
            for place, download in enumerate(downloads):
                least = int(place < len(self._open))  # an open extent gets one request even if there is no room
                while len(download.pending) < (share if room > 0 else least) and self._start_request(download):
                    room -= 1

    def _start_request(self, download: _Download) -> bool:
        if request := next(download.requests, None):
            is_last = request.stop == download.stop
            earlier = [future for future in download.pending if is_last and not future.done()]
            download.pending.append(self._executor.submit(_fetch, request, is_last, earlier))
        return request is not None


def fetch_on_demand(extent: Extent) -> _BytePieces:
    """Fetch an extent in the caller's thread, making each request only when its bytes are asked for."""
    for request in extent.requests(REQUEST_BYTES):
        yield _fetch(request, request.stop == extent.shard.size)


def _fetch(request: Extent, is_last: bool, earlier: Iterable[Future[bytes]] = ()) -> bytes:
    """Make one request.

    If the file is replaced, each request may meet another version of it. So we ask the store whether it has changed
    after a request that fails, and after the last one, once the `earlier` ones have ended too.
    """
    store, entry = request.store, request.shard.entry
    try:
        data = store.read_all(entry.name, request.start, request.stop)
    except DataError:
        if not store.has_changed(entry):
            raise
    else:
        wait(earlier)
        if not (is_last and store.has_changed(entry)):
            return data
    raise Damage(CHANGED, fatal=True)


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


def _detect(head: bytes, recognises: Callable[[bytes], bool] | None) -> str:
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
        if inflater.eof or len(head) >= _HEAD_BYTES or head[:2] == b"\x78\x9c":
            return "zlib"
    return "none"


def _inflate(pieces: _BytePieces, compression: str, reopen: Callable[[], _BytePieces]) -> _BytePieces:
    """Yield the inflated bytes, in pieces of bounded size. `reopen` gives the stored bytes again, after damage."""
    if compression not in _LIBRARIES:
        fix = "Run `pip install backports.zstd`" if compression == "zstd" else "Use another Python"
        raise Damage(f"this Python has no library for {compression}. {fix}, or unpack the file.", fatal=True)
    given = 0
    try:
        for piece in _inflate_members(_steps(pieces, lambda: _INPUT_BYTES), _LIBRARIES[compression], compression):
            given += len(piece)
            yield piece
    except Garbled:
        yield from _salvage(reopen, compression, given)
        raise


def _steps(pieces: _BytePieces, size: Callable[[], int]) -> Iterator[bytes]:
    """Cut the pieces so that none is longer than `size()`."""
    for piece in pieces:
        at = 0
        while step := piece[at : at + size()]:
            at += len(step)
            yield step


def _inflate_members(steps: Iterator[bytes], library: _Library, compression: str) -> _BytePieces:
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


def _salvage(reopen: Callable[[], _BytePieces], compression: str, given: int) -> _BytePieces:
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
