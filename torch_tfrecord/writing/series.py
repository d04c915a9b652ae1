"""Dividing records among the shards of a series, and putting it in the place of an earlier series.

A series is the shards `<prefix>-00000-of-0000N` with their index, `<prefix>.index.json`. `write_shards`, `reshard`
and the converters all write through `Series`.
"""

from __future__ import annotations

import itertools
import os
import posixpath
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Any, Self

import numpy as np

from torch_tfrecord.errors import quote_some, require_int
from torch_tfrecord.features import Features
from torch_tfrecord.index.files import Index, Listing, dump_index
from torch_tfrecord.native import core
from torch_tfrecord.records import Records, new_table
from torch_tfrecord.storage.compression import WINDOW_BITS, compression_name
from torch_tfrecord.storage.patterns import INDEX_SUFFIX, Path
from torch_tfrecord.storage.stores import public
from torch_tfrecord.threads import ThreadPool
from torch_tfrecord.writing import files
from torch_tfrecord.writing.writer import WRITE_BYTES, FrameWriter

SHARD_BYTES = 256 * 2**20  # of records before compression, unless the user says how to divide them


class Series:
    """Writes a series, which replaces an earlier one of the same prefix only when it is complete.

    The constructor checks the arguments, which are those of `write_shards`, and changes no file. Call `write` inside
    `with series:`, which makes a hidden folder beside the prefix and removes it again. The new shards grow there as
    "0", "1" and so on, and the earlier series waits in its "old" folder while they take their names.
    """

    def __init__(
        self,
        prefix: Path,
        num_shards: int | None,
        records_per_shard: int | None,
        compression: str | None,
        storage_options: dict[str, Any] | None,
    ) -> None:
        prefix = files.with_slashes(prefix)
        self._given_prefix = os.path.expanduser(prefix.removeprefix("file://"))  # the paths that we return start so
        self._base = os.path.basename(self._given_prefix)
        self.store, self._prefix = files.open_output(prefix, storage_options)
        self.folder, self.index = os.path.dirname(self._prefix), self._prefix + INDEX_SUFFIX
        if not self._base or self._base.startswith(".") or not self.folder:
            shown = public(self._given_prefix)
            raise ValueError(f'prefix must end with a name for the shards, such as "data/train", not {shown!r}.')
        for name, value in ("num_shards", num_shards), ("records_per_shard", records_per_shard):
            if value is not None:
                require_int(name, value, 1)
        if num_shards and records_per_shard:
            raise ValueError("Give num_shards= or records_per_shard=, not both.")
        self._num_shards, self._records_per_shard = num_shards, records_per_shard
        self._compression = compression_name(compression, WINDOW_BITS) or "none"
        self._hidden_folder = files.hidden_beside(self._prefix)
        self._old_folder = posixpath.join(self._hidden_folder, "old")
        self._holds_old_series = False  # while it does, the hidden folder must not be removed

    def __enter__(self) -> Self:
        try:
            files.make_folder(self.store, self._old_folder)
        except BaseException:
            self._remove_hidden_folder()
            raise
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if not self._holds_old_series:
            self._remove_hidden_folder()
        with suppress(OSError):
            if error_type is None and (leftovers := files.leftovers_beside(self.store, self._prefix)):
                cause = f"Leftovers from writing these shards still take up space: {quote_some(leftovers, 3)}."
                warnings.warn(f"{cause} Delete them, unless another writer is at work.", stacklevel=3)

    def old_shards(self) -> list[str]:
        """Return the base names of the shards in `folder` that this series will replace, whatever their number."""
        pattern = re.escape(self._base) + r"-\d{5,}-of-\d{5,}"
        return [base for base in files.list_folder(self.store, self.folder) if re.fullmatch(pattern, base)]

    @property
    def temporary_folder(self) -> str | None:
        """Where temporary files go. The system's own folder (None) is often small, or held in memory."""
        return None if self.store.remote else self._hidden_folder

    def write(
        self,
        records: Iterator[bytes],
        count: Callable[[], int | None],
        features: Callable[[], Features | None],
        pool: ThreadPool,
        class_names: dict[str, list[str]] | None = None,
    ) -> list[str]:
        """Write the shards and their index, and return the shards' paths.

        `count` gives the number of records, if that is known, and is called once the first has been read. `features`
        gives the specs for the index, and is called after the last record.
        """
        listings = list(self._write_hidden_shards(records, count, pool))
        for number, listing in enumerate(listings):
            listing.name = f"{self._base}-{number:05}-of-{len(listings):05}"
        index = Index(listings, features(), class_names=class_names)
        self._replace_old_series([listing.name for listing in listings], dump_index(index))
        return [self._given_prefix.removesuffix(self._base) + listing.name for listing in listings]

    def _write_hidden_shards(
        self, records: Iterator[bytes], count: Callable[[], int | None], pool: ThreadPool
    ) -> Iterator[Listing]:
        """Write every shard in the hidden folder, and yield what the index will say of each."""
        first = list(itertools.islice(records, 1))
        if not self._num_shards:
            max_records = self._records_per_shard or sys.maxsize
            max_bytes = sys.maxsize if self._records_per_shard else SHARD_BYTES
            for number in itertools.count():
                yield self._write_shard(number, itertools.chain(first, records), pool, max_records, max_bytes)
                first = list(itertools.islice(records, 1))  # another shard is begun only if there is a record for it
                if not first:
                    return
        elif (total := count()) is not None or self._num_shards == 1:
            yield from self._divide_evenly(itertools.chain(first, records), total or 0, self._num_shards, pool)
        else:
            with closing(TemporaryRecords(self.temporary_folder)) as counted:
                counted.extend(itertools.chain(first, records))
                yield from self._divide_evenly(iter(counted), counted.count, self._num_shards, pool)

    def _divide_evenly(self, records: Iterator[bytes], total: int, shards: int, pool: ThreadPool) -> Iterator[Listing]:
        """Write shards whose counts differ by one at most. The last takes the rest, so a wrong total loses nothing."""
        for number in range(shards - 1):
            yield self._write_shard(number, records, pool, total // shards + (number < total % shards))
        yield self._write_shard(shards - 1, records, pool)

    def _write_shard(
        self,
        number: int,
        records: Iterator[bytes],
        pool: ThreadPool,
        max_records: int = sys.maxsize,
        max_bytes: int = sys.maxsize,
    ) -> Listing:
        """Write one shard in the hidden folder. Its listing has no name yet, since that holds the number of shards."""
        file = files.PendingFile(self.store, self._prefix, posixpath.join(self._hidden_folder, str(number)))
        frames = FrameWriter(file, self._compression, pool)
        try:
            frames.write(records, max_records, max_bytes)
            frames.finish()
            file.close()
        except BaseException:
            file.discard()
            raise
        sparse = frames.offsets
        offsets = sparse.offsets() if self._compression == "none" else None
        return Listing("", file.size, sparse.count, self._compression, file.tail.hex(), sparse.stride, offsets)

    def _replace_old_series(self, names: list[str], index: bytes) -> None:
        """Move the old shards into the hidden folder, and the new ones out of it to `names`.

        An error undoes the moves. If that fails too, the old shards stay in the hidden folder, which is then kept.

        Moving many files is not atomic. While it lasts, the index is marked as unfinished, so that datasets refuse the
        series. The old shards all leave before the first new one comes, so the two are never mixed.
        """
        store, folder, hidden, join = self.store, self.folder, self._hidden_folder, posixpath.join
        unfinished = dump_index(Index([], None, {"prefix": self._base, "folder": os.path.basename(hidden)}))
        leaving = [(join(folder, name), join(self._old_folder, name)) for name in self.old_shards()]
        coming: list[tuple[str, str]] = []
        saved_index = join(self._old_folder, os.path.basename(self.index))
        if old_index := store.entry(self.index):
            self._write_index(saved_index, store.read_all(self.index, 0, old_index.size))
        try:
            self._holds_old_series = True
            self._write_index(self.index, unfinished)
            files.move(store, leaving)
            coming = [(join(hidden, str(number)), join(folder, name)) for number, name in enumerate(names)]
            files.move(store, coming)
            files.sync_folder(store, folder)
            self._write_index(self.index, index)
        except BaseException:
            with suppress(OSError):  # the new index may be in place, though its write seemed to fail
                self._write_index(self.index, unfinished)
            for _, name in coming:
                files.remove(store, name)
            stayed = {join(folder, name) for name in files.list_folder(store, folder)}
            files.move(store, [(saved, name) for name, saved in leaving if name not in stayed])
            if old_index:
                files.move(store, [(saved_index, self.index)])
            else:
                files.remove(store, self.index)
            self._holds_old_series = False
            raise
        self._holds_old_series = False

    def _write_index(self, name: str, data: bytes) -> None:
        files.PendingFile(self.store, name, posixpath.join(self._hidden_folder, "index")).write_whole(data)

    def _remove_hidden_folder(self) -> None:
        with suppress(Exception):  # the next write warns of what stays
            files.remove(self.store, self._hidden_folder)


class TemporaryRecords:
    """Records in a temporary file, which is written and then read once: to count them, or to shuffle them.

    The file has no name, so not even a kill leaves it behind. It holds groups of TFRecord frames, each after two
    int64s: the group's size in bytes and its number of records.
    """

    def __init__(self, folder: str | None) -> None:
        self.count = 0
        self._folder = folder or tempfile.gettempdir()
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115

    def extend(self, records: Iterator[bytes]) -> None:
        while True:
            frames, offsets = core.frame(records, sys.maxsize, WRITE_BYTES)
            if not frames:
                return
            count = len(offsets) // 8  # they are the bytes of int64s
            self.count += count
            try:
                self._file.write(np.array([len(frames), count], np.int64).tobytes() + frames)
                self._file.flush()
            except OSError as error:
                error.filename = self._folder
                raise

    def __iter__(self) -> Iterator[bytes]:
        self._file.seek(0)
        left = self.count
        while left:
            size, count = np.frombuffer(self._file.read(16), np.int64).tolist()
            records = Records(np.frombuffer(self._file.read(size), np.uint8), new_table(count))
            if core.split_tfrecords(records.data, records.table, size, True)[:2] != (count, size):
                raise OSError(f"A temporary file in {self._folder} came back damaged. Check that disk.")
            left -= count
            yield from core.slices(records.data, records.spans)
        self.close()

    def close(self) -> None:
        self._file.close()
