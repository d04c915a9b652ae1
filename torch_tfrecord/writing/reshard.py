"""The same records in other shards."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from typing import Any

from torch_tfrecord.errors import printable, require_int
from torch_tfrecord.formats.inference import stored_features
from torch_tfrecord.formats.tfrecord import TFRecordFormat
from torch_tfrecord.index.lookup import Indexes, read_indexes
from torch_tfrecord.index.scan import progress
from torch_tfrecord.index.shards import class_names, tfrecord_shards
from torch_tfrecord.order.hashing import derive
from torch_tfrecord.storage.patterns import Files, Path
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.threads import Workers
from torch_tfrecord.writing.series import Series
from torch_tfrecord.writing.sink import shuffled
from torch_tfrecord.writing.sources import decoded_with_progress

_ANY_LENGTH = 2**60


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
    """Copy the payloads of TFRecord files, byte for byte, to the shards that `write_shards(prefix)` would make.

        reshard("sorted.tfrecord.gz", "data/train", num_shards=16, shuffle=True)

    Their stored specs and class names go with them. `shuffle` makes every order equally likely, through temporary
    files as large as the data. `compression` is that of the output, and `storage_options` serve both sides.
    """
    series = Series(prefix, num_shards, records_per_shard, compression, storage_options)
    require_int("seed", seed, 0)
    shards = tfrecord_shards(files, None, storage_options)
    return copy_records(shards, read_indexes(shards, None, storage_options), series, shuffle, seed)


def copy_records(shards: list[Shard], indexes: Indexes, series: Series, shuffle: bool, seed: int) -> list[str]:
    indexes.check(needs_features=True)
    _spare(shards, series)
    format = TFRecordFormat(shards, _ANY_LENGTH)
    format.count(scan=False)
    features = stored_features(format, indexes)  # inferred ones are only a guess, and stay out of an index
    counts = [shard.count for shard in shards]
    total = None if None in counts else sum(filter(None, counts))

    def read() -> Iterator[Any]:
        nonlocal total
        seen = 0
        for records, columns in decoded_with_progress(format, "Reading"):
            seen += records.size
            yield columns["record"]
        total = seen

    def in_random_order(payloads: Iterator[bytes]) -> Iterator[bytes]:
        payloads = shuffled(payloads, derive(seed), series.scratch)
        first = list(itertools.islice(payloads, 1))  # by now all have been read, and counted
        with progress(total, "Writing", " records") as advance:
            for payload in itertools.chain(first, payloads):
                yield payload
                advance(1)

    payloads: Iterator[bytes] = itertools.chain.from_iterable(read())
    with series:
        payloads = in_random_order(payloads) if shuffle else payloads
        return series.write(payloads, lambda: total, lambda: features, Workers(), class_names(indexes))


def _spare(shards: list[Shard], series: Series) -> None:
    """Refuse a prefix that would replace an input, or its index."""
    store = series.target.store

    def place(path: str) -> str:
        path = path.removeprefix("file://")
        return path if "://" in path else os.path.realpath(path)

    names = filter(series.replaces, series.target.names(series.folder))
    replaced = {place(store.path(name)) for name in (series.index, *(f"{series.folder}/{n}" for n in names))}
    for path in filter(None, [*(shard.path for shard in shards), *(shard.counted_by for shard in shards)]):
        if place(path) in replaced:
            raise ValueError(f"{printable(path)} is among the input, and would be replaced. Choose another prefix.")
