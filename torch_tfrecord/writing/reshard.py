"""`reshard`: copying existing records into a new series, in their order or shuffled.

The converters read their input with this file's `read_columns` too.
"""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from torch_tfrecord.columns import Columns
from torch_tfrecord.errors import printable, require_int
from torch_tfrecord.formats.base import BaseFormat
from torch_tfrecord.formats.inference import StoredSpecs
from torch_tfrecord.formats.tfrecord import TFRecordFormat
from torch_tfrecord.index.lookup import Indexes
from torch_tfrecord.index.scan import progress
from torch_tfrecord.index.shards import class_names, shards_and_indexes
from torch_tfrecord.order.hashing import derive, draws, permutation
from torch_tfrecord.records import Records
from torch_tfrecord.storage.patterns import Files, Path
from torch_tfrecord.storage.stores import Shard
from torch_tfrecord.threads import ThreadPool
from torch_tfrecord.writing.shards import Series, TemporaryRecords

_ANY_LENGTH = 2**60  # as the limit of a record's size

# A change to any of these three changes the order that a seed gives.
SHUFFLE_BYTES = 2**26  # of records are shuffled in memory
SHUFFLE_FILES = 64  # more records than that are divided among so many temporary files, all open at once
_OBJECT_BYTES = 96  # what a record costs in memory beyond its length


def reshard(
    files: Files,
    prefix: Path,
    *,
    num_shards: int | None = None,
    records_per_shard: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    compression: str | None = None,
    storage_options: dict[str, Any] | None = None,
) -> list[str]:
    """Copy the records of TFRecord files, byte for byte, into new shards with an index, and return the shards' paths.

    Both checksums of every record are checked. Specs and class names from the input's indexes, or from TFDS's
    metadata, go into the new index. Earlier shards of the same prefix are replaced once the new ones are whole.

    Args:
        files: The input: a path, a glob, a folder, an fsspec URL, or a list of them.
        prefix: A path or URL. The output is `<prefix>-00000-of-0000N` and `<prefix>.index.json`. A prefix that would
            replace one of the input's shards or indexes is refused.
        num_shards: Write so many shards, whose counts differ by one at most.
        records_per_shard: Put so many records in each shard but the last. With neither this nor `num_shards`, a shard
            holds about 256 MiB of records.
        shuffle: Shuffle all the records, with every order equally likely. More than 64 MiB go through temporary files,
            which take as much room as the uncompressed records.
        seed: Decides the shuffled order.
        compression: `"gzip"`, `"zlib"` or None, for the output. The input's is told by its content.
        storage_options: Passed to fsspec, for both the input and the output.

    Examples:
        >>> paths = tfr.reshard("data/train-*", "shuffled/train", num_shards=2, shuffle=True)
        >>> paths
        ['shuffled/train-00000-of-00002', 'shuffled/train-00001-of-00002']
        >>> sorted(tfr.read_records(paths)) == sorted(tfr.read_records("data/train-*"))
        True
    """
    series = Series(prefix, num_shards, records_per_shard, compression, storage_options)
    require_int("seed", seed, 0)
    shards, indexes = shards_and_indexes(files, None, storage_options)
    return copy_records(shards, indexes, series, shuffle, seed)


def copy_records(shards: list[Shard], indexes: Indexes, series: Series, shuffle: bool, seed: int) -> list[str]:
    """Do the work of `reshard` once the shards have been found. The command finds them by rules of its own."""
    indexes.check(needs_features=True)
    _refuse_replacing_input(shards, series)
    format = TFRecordFormat(shards, _ANY_LENGTH)
    format.count(scan=False)
    stored = StoredSpecs(format, indexes)
    stored.refuse_differences()
    features = stored.features()  # inferred specs are only a guess, and stay out of an index
    total = _total_count(shards)

    def read() -> Iterator[Any]:
        nonlocal total
        seen = 0
        for records, columns in read_columns(format, "Reading"):
            seen += records.size
            yield columns["record"]
        total = seen

    def in_random_order(records: Iterator[bytes]) -> Iterator[bytes]:
        records = shuffled(records, derive(seed), series.temporary_folder)
        first = list(itertools.islice(records, 1))  # this reads all the records, so `total` is known after it
        with progress(total, "Writing", " records") as advance:
            for record in itertools.chain(first, records):
                yield record
                advance(1)

    records: Iterator[bytes] = itertools.chain.from_iterable(read())
    with series:
        records = in_random_order(records) if shuffle else records
        return series.write(records, lambda: total, lambda: features, ThreadPool(), class_names(indexes))


def _refuse_replacing_input(shards: list[Shard], series: Series) -> None:
    def real_path(path: str) -> str:
        path = path.removeprefix("file://")
        return path if "://" in path else os.path.realpath(path)

    names = [series.index, *(f"{series.folder}/{base}" for base in series.old_shards())]
    replaced = {real_path(series.store.path(name)) for name in names}
    inputs = [shard.path for shard in shards] + [shard.counted_by for shard in shards if shard.counted_by]
    for path in inputs:
        if real_path(path) in replaced:
            raise ValueError(f"{printable(path)} is among the input, and would be replaced. Choose another prefix.")


def read_columns(format: BaseFormat, label: str = "Converting") -> Iterator[tuple[Records, Columns]]:
    """Yield all of a format's records in order, some at a time, with their columns. Each is valid until the next.

    `label` is that of the progress bar.
    """
    with progress(_total_count(format.shards), label, " records") as advance:
        for records in format.walk():
            yield records, format.decode_or_raise(records)
            advance(records.size)


def _total_count(shards: list[Shard]) -> int | None:
    counts = [shard.count for shard in shards]
    return None if None in counts else sum(filter(None, counts))


def shuffled(records: Iterable[bytes], key: int, folder: str | None) -> Iterator[bytes]:
    """Yield the records in a uniformly random order that follows from `key`. All are read before the first is yielded.

    Records that fit in memory are permuted there. Otherwise each goes to a random one of `SHUFFLE_FILES` temporary
    files in `folder`, and those are shuffled in the same way, one after another.
    """
    records = iter(records)
    held = _fill_memory(records)
    one_more = list(itertools.islice(records, 1))
    if not one_more:
        yield from map(held.__getitem__, permutation(key, len(held)).tolist())
        return
    with ExitStack() as stack:
        files = [stack.enter_context(closing(TemporaryRecords(folder))) for _ in range(SHUFFLE_FILES)]
        held.append(one_more.pop())
        written = 0
        while held:
            file_numbers = draws(key, written, written + len(held), SHUFFLE_FILES)
            for number, file in enumerate(files):
                file.extend(map(held.__getitem__, np.flatnonzero(file_numbers == number).tolist()))
            written += len(held)
            held.clear()  # frees these records before the next are read
            held = _fill_memory(records)
        for number, file in enumerate(files):
            yield from shuffled(file, derive(key, number), folder)


def _fill_memory(records: Iterator[bytes]) -> list[bytes]:
    """Take records until they fill `SHUFFLE_BYTES` of memory, or there are no more."""
    held, size = [], 0
    for record in records:
        held.append(record)
        size += len(record) + _OBJECT_BYTES
        if size >= SHUFFLE_BYTES:
            break
    return held
