"""A series of shards with its index, which replaces an earlier series only when it is complete."""

from __future__ import annotations

import itertools
import os
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from torch_tfrecord.errors import quote_some, require_int
from torch_tfrecord.features import as_features
from torch_tfrecord.formats.tfrecord import FRAME_BYTES
from torch_tfrecord.storage.compression import compression_name
from torch_tfrecord.storage.index import Index, Listing, dump_index, listing_of
from torch_tfrecord.storage.patterns import INDEX_SUFFIX, Path, find_shards
from torch_tfrecord.storage.shard import SparseOffsets
from torch_tfrecord.writing.encoding import Encoder
from torch_tfrecord.writing.files import hidden_beside, leftovers_beside, local_path, sync_folder, write_file
from torch_tfrecord.writing.writer import TFRecordWriter

SHARD_BYTES = 256 * 2**20


def write_shards(
    prefix: Path,
    samples: Iterable[Any],
    *,
    records_per_shard: int | None = None,
    features: Mapping[str, Any] | None = None,
    compression: str | None = None,
) -> list[str]:
    """Write `<prefix>-00000-of-0000N` and `<prefix>.index.json`, and return the shards' paths.

        write_shards("data/train", ({"image": image, "label": label} for image, label in pairs))

    Samples are dicts, protobuf messages or bytes. Dicts come back from `TFRecordDataset` with the same dtypes
    and shapes; `features` chooses how some of their values are stored and read instead. Shards hold about
    256 MiB unless `records_per_shard` is given. Earlier shards of the same prefix go when the new ones are whole.
    """
    prefix, compression = local_path(prefix), compression_name(compression) or "none"
    folder, base = os.path.split(prefix)
    if not base or base.startswith("."):
        raise ValueError(f'prefix must end with a name for the shards, such as "data/train", not {prefix!r}.')
    if records_per_shard is not None:
        require_int("records_per_shard", records_per_shard, 1)
    encoder = Encoder(None if features is None else as_features(features))
    payloads, staging = map(encoder.encode, samples), hidden_beside(prefix)
    try:
        os.makedirs(os.path.join(staging, "old"))
        listings: list[Listing] = []
        while (first := list(itertools.islice(payloads, 1))) or not listings:
            path = os.path.join(staging, str(len(listings)))
            listings.append(_write_shard(path, itertools.chain(first, payloads), records_per_shard, compression))
        for number, listing in enumerate(listings):
            listing.name = f"{base}-{number:05}-of-{len(listings):05}"
            os.rename(os.path.join(staging, str(number)), os.path.join(staging, listing.name))
        write_file(os.path.join(staging, base + INDEX_SUFFIX), dump_index(Index(listings, encoder.features())))
    except BaseException:
        shutil.rmtree(staging, ignore_errors=True)
        raise
    _replace_series(os.path.dirname(staging), base, staging, [listing.name for listing in listings])
    if leftovers := leftovers_beside(prefix):
        cause = f"Leftovers from writing these shards still take up space: {quote_some(leftovers, 3)}."
        warnings.warn(f"{cause} Delete them, unless another writer is at work.", stacklevel=2)
    return [os.path.join(folder, listing.name) for listing in listings]


def _write_shard(path: str, payloads: Iterator[bytes], records: int | None, compression: str) -> Listing:
    offsets, latest, size = SparseOffsets(), [], 0
    with TFRecordWriter(path, compression) as writer:
        for payload in itertools.islice(payloads, records):
            writer.write(payload)
            latest.append(size)
            size += len(payload) + FRAME_BYTES
            if len(latest) == 4096:
                offsets.add(np.array(latest, np.int64))
                latest = []
            if records is None and size >= SHARD_BYTES:
                break
    offsets.add(np.array(latest, np.int64))
    (shard,) = find_shards(path, compression=compression)
    return listing_of(shard, offsets)


def _replace_series(folder: str, base: str, staging: str, names: list[str]) -> None:
    """Renaming many files is not atomic. While it lasts the index says so, and readers refuse the shards.

    The old shards all leave before the first new one comes, so the two are never mixed. An error undoes it all.
    """
    index, series = base + INDEX_SUFFIX, re.compile(re.escape(base) + r"-\d{5,}-of-\d{5,}")
    old_folder, index_path = os.path.join(staging, "old"), os.path.join(folder, index)
    had_index, begun = os.path.exists(index_path), []
    try:
        moves = [(folder, old_folder, name) for name in os.listdir(folder) if series.fullmatch(name)]
        moves += [(staging, folder, name) for name in names]
        if had_index:
            with open(index_path, "rb") as old_index:
                write_file(os.path.join(old_folder, index), old_index.read())
        write_file(index_path, dump_index(Index([], None, {"prefix": base, "folder": os.path.basename(staging)})))
        sync_folder(folder)
        for source, target, name in moves:
            begun.append((os.path.join(source, name), os.path.join(target, name)))
            os.replace(*begun[-1])
        sync_folder(folder)
        os.replace(os.path.join(staging, index), index_path)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.exists(source):
                os.replace(target, source)
        with suppress(FileNotFoundError):
            os.replace(os.path.join(old_folder, index), index_path) if had_index else os.remove(index_path)
        shutil.rmtree(staging, ignore_errors=True)
        raise
    sync_folder(folder)
    shutil.rmtree(staging, ignore_errors=True)  # the write has succeeded, and the caller warns of what stays
