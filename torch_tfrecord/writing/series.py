"""A series of shards with its index, which replaces an earlier series only when it is complete."""

from __future__ import annotations

import itertools
import os
import posixpath
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any, Self

from torch_tfrecord.errors import quote_some, require_int
from torch_tfrecord.features import Features
from torch_tfrecord.index.files import Index, Listing, dump_index
from torch_tfrecord.storage.compression import WINDOW_BITS, compression_name
from torch_tfrecord.storage.patterns import INDEX_SUFFIX, Path
from torch_tfrecord.storage.stores import public
from torch_tfrecord.threads import Workers
from torch_tfrecord.writing.files import PendingFile, hidden_beside, leftovers_beside, open_target, with_slashes
from torch_tfrecord.writing.sink import Sink, Spool

SHARD_BYTES = 256 * 2**20


class Series:
    """Checks its arguments when it is made. As a context manager, it owns the hidden folder where shards grow."""

    def __init__(
        self,
        prefix: Path,
        num_shards: int | None,
        records_per_shard: int | None,
        compression: str | None,
        storage_options: dict[str, Any] | None,
    ) -> None:
        prefix = with_slashes(prefix)
        self._spelled = os.path.expanduser(prefix.removeprefix("file://"))
        self._base = os.path.basename(self._spelled)
        self.target, self._prefix = open_target(prefix, storage_options)
        self.folder, self.index = os.path.dirname(self._prefix), self._prefix + INDEX_SUFFIX
        if not self._base or self._base.startswith(".") or not self.folder:
            shown = public(self._spelled)
            raise ValueError(f'prefix must end with a name for the shards, such as "data/train", not {shown!r}.')
        for name, value in ("num_shards", num_shards), ("records_per_shard", records_per_shard):
            if value is not None:
                require_int(name, value, 1)
        if num_shards and records_per_shard:
            raise ValueError("Give num_shards= or records_per_shard=, not both.")
        self._num_shards, self._records_per_shard = num_shards, records_per_shard
        self._compression = compression_name(compression, WINDOW_BITS) or "none"
        self._staging = hidden_beside(self._prefix)
        self._old = posixpath.join(self._staging, "old")
        self._holds_old = False

    def __enter__(self) -> Self:
        try:
            self.target.make_folder(self._old)
        except BaseException:
            self._tidy()
            raise
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if not self._holds_old:
            self._tidy()
        with suppress(OSError):
            if error_type is None and (leftovers := leftovers_beside(self.target, self._prefix)):
                cause = f"Leftovers from writing these shards still take up space: {quote_some(leftovers, 3)}."
                warnings.warn(f"{cause} Delete them, unless another writer is at work.", stacklevel=3)

    def replaces(self, base: str) -> bool:
        """Whether a file of this name in the folder goes."""
        return bool(re.fullmatch(re.escape(self._base) + r"-\d{5,}-of-\d{5,}", base))

    @property
    def scratch(self) -> str | None:
        """For temporary files. The system's own folder is often small, or held in memory."""
        return None if self.target.store.remote else self._staging

    def write(
        self,
        payloads: Iterator[bytes],
        count: Callable[[], int | None],
        features: Callable[[], Features | None],
        workers: Workers,
        class_names: dict[str, list[str]] | None = None,
    ) -> list[str]:
        """Returns the shards' paths. `count` is asked after the first payload, and `features` after the last."""
        listings = list(self._stage(payloads, count, workers))
        for number, listing in enumerate(listings):
            listing.name = f"{self._base}-{number:05}-of-{len(listings):05}"
        index = Index(listings, features(), class_names=class_names)
        self._replace([listing.name for listing in listings], dump_index(index))
        return [self._spelled.removesuffix(self._base) + listing.name for listing in listings]

    def _stage(self, payloads: Iterator[bytes], count: Callable[[], int | None], workers: Workers) -> Iterator[Listing]:
        first = list(itertools.islice(payloads, 1))
        if not self._num_shards:
            size = sys.maxsize if self._records_per_shard else SHARD_BYTES
            for number in itertools.count():
                records = self._records_per_shard or sys.maxsize
                yield self._shard(number, itertools.chain(first, payloads), records, size, workers)
                if not (first := list(itertools.islice(payloads, 1))):
                    return
        elif (total := count()) is not None or self._num_shards == 1:
            yield from self._divide(itertools.chain(first, payloads), total or 0, self._num_shards, workers)
        else:
            with closing(Spool(self.scratch)) as spool:
                spool.extend(itertools.chain(first, payloads))
                yield from self._divide(iter(spool), spool.count, self._num_shards, workers)

    def _divide(self, payloads: Iterator[bytes], total: int, shards: int, workers: Workers) -> Iterator[Listing]:
        """The last shard takes all that is left, so that a wrong total loses nothing."""
        for number in range(shards - 1):
            yield self._shard(number, payloads, total // shards + (number < total % shards), sys.maxsize, workers)
        yield self._shard(shards - 1, payloads, sys.maxsize, sys.maxsize, workers)

    def _shard(self, number: int, payloads: Iterator[bytes], records: int, size: int, workers: Workers) -> Listing:
        file = PendingFile(self.target, self._prefix, posixpath.join(self._staging, str(number)))
        sink = Sink(file, self._compression, workers)
        try:
            sink.take(payloads, records, size)
            sink.finish()
            file.close()
        except BaseException:
            file.discard()
            raise
        found = sink.offsets
        offsets = found.offsets() if self._compression == "none" else None
        return Listing("", file.size, found.count, self._compression, file.tail.hex(), found.stride, offsets)

    def _replace(self, names: list[str], index: bytes) -> None:
        """Moving many files is not atomic. While it lasts the index says so, and readers refuse the shards.

        The old shards all leave before the first new one comes, so the two are never mixed. An error undoes it all.
        """
        target, join = self.target, posixpath.join
        unfinished = dump_index(Index([], None, {"prefix": self._base, "folder": os.path.basename(self._staging)}))
        present, old_index = target.names(self.folder), join(self._old, os.path.basename(self.index))
        if found := target.store.entry(self.index):
            self._put(old_index, target.store.read_all(self.index, 0, found.size))
        leaving = [(join(self.folder, name), join(self._old, name)) for name in present if self.replaces(name)]
        coming: list[tuple[str, str]] = []
        try:
            self._holds_old = True
            self._put(self.index, unfinished)
            target.move(leaving)
            coming = [(join(self._staging, str(number)), join(self.folder, name)) for number, name in enumerate(names)]
            target.move(coming)
            target.sync_folder(self.folder)
            self._put(self.index, index)
        except BaseException:
            with suppress(OSError):  # the new index may be in place, though its write seemed to fail
                self._put(self.index, unfinished)
            for _, name in coming:
                target.remove(name)
            stayed = {join(self.folder, name) for name in target.names(self.folder)}
            target.move([(hidden, name) for name, hidden in leaving if name not in stayed])
            if found:
                target.move([(old_index, self.index)])
            else:
                target.remove(self.index)
            self._holds_old = False
            raise
        self._holds_old = False

    def _put(self, name: str, data: bytes) -> None:
        PendingFile(self.target, name, posixpath.join(self._staging, "index")).put(data)

    def _tidy(self) -> None:
        with suppress(Exception):  # the next write warns of what stays
            self.target.remove(self._staging)
