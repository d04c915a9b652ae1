"""The work of two commands that read every record of existing shards.

`torch-tfrecord index` chooses the files to write (`targets_in`), reads the shards (`list_shards`), and makes each
file's content (`updated_index`). `torch-tfrecord verify` checks what a dataset has no time for (`check_shards`).
"""

from __future__ import annotations

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord.errors import BadRow, CorruptRecordError, DataError, printable
from torch_tfrecord.features import Features
from torch_tfrecord.index.files import (
    UNKNOWN_FEATURES,
    BadIndex,
    Index,
    IndexFile,
    Listing,
    is_plausible,
    listing_of,
    load_index,
)
from torch_tfrecord.index.folders import Folder
from torch_tfrecord.index.lookup import RENEW, Indexes
from torch_tfrecord.index.scan import read_in_parallel
from torch_tfrecord.reading.cursor import Readable
from torch_tfrecord.records import NUMBER, OFFSET, Records
from torch_tfrecord.storage.patterns import INDEX_SUFFIX, open_store
from torch_tfrecord.storage.shard import Shard, SparseOffsets
from torch_tfrecord.storage.stores import is_http, public

_SERIES = re.compile(r"([^.].*?)[-_.]?\d+-of-\d+.*", re.DOTALL)
ELSEWHERE = f"Pass --output FILE{INDEX_SUFFIX}, and give that file to the dataset as index=."
_MAX_BAD_ROWS = 100  # listed for one CSV or text file, which is read again to find each one's line


class Target(NamedTuple):
    """An index file that is to be written."""

    path: str  # with any secrets that it takes to write there
    kept: Index  # what the old file says about other shards, which stays in the new one
    shards: list[Shard]  # those whose listings are made anew


def target_at(path: str, shards: list[Shard], storage_options: dict[str, Any] | None) -> Target:
    """Return the one index for all shards that `--output` asks for."""
    if not path.endswith(".json"):
        raise ValueError(f"--output must end in .json, as in train{INDEX_SUFFIX}.")
    store, name = open_store(path, storage_options)
    if (entry := store.entry(name)) and not entry.is_folder:
        _replaceable(load_index(Shard(store, entry, store.path(name))), "Choose another name.")
    return Target(path, Index([]), shards)


def targets_in(folder: Folder) -> list[Target]:
    """Return the indexes to write in a folder. All that list a shard are renewed, so that no stale one is left."""
    first = folder.shards[0]
    store, where = first.store, os.path.dirname(first.path) or "."
    # We cannot write into an archive, over HTTP, or to a host that `store.url` leaves out.
    if store.origin or is_http(first.path) or not (store.remote or os.access(where, os.W_OK)):
        raise DataError(f"an index cannot be written there. {ELSEWHERE}", path=where)
    stored = {index.file.entry.base: index for index in folder.indexes}
    others = {entry.base for entry in store.children(folder.name or "")} - {shard.entry.base for shard in folder.shards}
    targets = []
    for name, shards in _by_index_name(folder).items():
        path = store.url(first.entry.name.removesuffix(first.entry.base) + name)
        old = _replaceable(stored.pop(name), ELSEWHERE) if name in stored else Index([])
        if old.unknown_features:
            raise DataError(f"{UNKNOWN_FEATURES}, or delete the index.", path=public(path))
        kept = old._replace(listings=[listing for listing in old.listings if listing.name in others])
        targets.append(Target(path, kept, shards))
    for file, _, flaw in stored.values():
        if isinstance(flaw, BadIndex):
            cause = f"{printable(file.path)} is damaged, and may be for other shards."
            warnings.warn(f"{cause} Index those too, or delete it.", stacklevel=1)
    return targets


def _replaceable(old: IndexFile, fix: str) -> Index:
    """Return the content of a file that is about to be replaced. Raises if it is of a later version, or not ours."""
    if isinstance(old.flaw, DataError):
        raise old.flaw
    if not (old.content or old.flaw):
        raise DataError(f"this file is in the way, and is not one of our indexes. {fix}", path=old.file.path)
    return old.content or Index([])


def _by_index_name(folder: Folder) -> dict[str, list[Shard]]:
    """Group the shards by the indexes that list them. One that none lists goes to an index named for its prefix."""
    listed = defaultdict(list)
    for index in folder.indexes:
        for listing in index.listings:
            listed[listing.name].append(index.file.entry.base)
    assigned = defaultdict(list)
    for shard in folder.shards:
        base = shard.entry.base
        if series := _SERIES.fullmatch(base):
            stem = series[1]
        else:
            stem = base.lstrip(".") if len(folder.shards) == 1 else "shards"
        for name in dict.fromkeys(listed[base] or [stem + INDEX_SUFFIX]):
            assigned[name].append(shard)
    return assigned


def list_shards(variants: Sequence[Readable], allow_damage: bool) -> list[list[Listing]]:
    """Read the shards, and return each one's listings.

    `variants` are the ways in which a dataset may read them. A shard gets one listing for each count that these give.
    """
    by_variant = [
        read_in_parallel(format, format.shards, partial(_list_shard, format, allow_damage), "Indexing")
        for format in variants
    ]
    listings = []
    for found in zip(*by_variant, strict=True):
        by_count: dict[int, Listing] = {}
        # One variant only leaves out rows that another keeps, so equal counts mean equal records.
        for listing in found:
            if by_count.setdefault(listing.records, listing) is not listing:
                by_count[listing.records].text_options += listing.text_options
        listings.append(list(by_count.values()))
    return listings


def _list_shard(format: Readable, allow_damage: bool, shard: Shard, runs: Iterator[Records]) -> Listing:
    offsets, damaged = SparseOffsets(), False
    for records in runs:
        offsets.add(records.table[:, OFFSET])
        if not damaged and (bad := records.damaged()):
            damaged, error = True, format.locate(records, bad[0])
            if not allow_damage:
                raise CorruptRecordError(f"{error} No index was written: --allow-damage writes one all the same.")
            warnings.warn(str(error), stacklevel=1)
    listing = listing_of(shard, offsets, format.text_options(shard))
    if not format.opener.can_seek(shard):
        listing.offsets = None
    if not (listing.is_text or is_plausible(listing.records, listing.size, listing.compression)):
        raise CorruptRecordError("it holds no records to index. Restore it, or leave it out.", path=shard.path)
    return listing


def updated_index(
    target: Target, listings: list[list[Listing]], indexes: Indexes, all_hold: Callable[[list[Shard], Features], bool]
) -> Index:
    """Return the new content of an index, with the features that were stored before if they still hold.

    `all_hold` tries features on shards that they were not stored for, or that have changed since.
    """
    fresh = [listing for shard in target.shards for listing in listings[shard.number]]
    with_features = [shard for shard in target.shards if shard.number in indexes.features]
    merged, clashing = indexes.merged_features(with_features) or ({}, [])
    features = target.kept.features or merged
    unchanged = [shard for shard in with_features if shard.counted_by]
    sure = {shard for shard in unchanged if indexes.features[shard.number] == features}
    unsure = [shard for shard in target.shards if shard not in sure and not fresh[0].is_text]
    if (features or clashing) and (clashing or not all_hold(unsure, features)):
        path = public(target.path)
        if unchanged or any(not listing.is_text for listing in target.kept.listings):
            cause = "the shards differ in their features, so one index would lose the specs that some of them need."
            raise DataError(f"{cause} Keep each kind in a folder of its own, and index them apart.", path=path)
        warnings.warn(f"{printable(path)} now has no features, because no shard still holds them.", stacklevel=1)
        features = {}
    listed = sorted(target.kept.listings + fresh, key=lambda listing: listing.name)
    return Index(listed, features or None, class_names=target.kept.class_names)


def check_shards(
    format: Readable, indexes: Indexes, undecodable: Callable[[Records], list[BadRow]] | None
) -> tuple[int, list[DataError]]:
    """Return how many records are intact, and every problem in the shards and their indexes.

    `undecodable` finds the bad rows of CSV or text. Without it, only the records' framing is checked.
    """
    problems = [*indexes.shrunk, *indexes.problems]
    problems += [problem for folder in indexes.folders for problem in _changed_shards(folder)]
    results = read_in_parallel(format, format.shards, partial(_check_shard, format, undecodable), "Verifying")
    return sum(count for count, _ in results), problems + [problem for _, found in results for problem in found]


def _check_shard(
    format: Readable, undecodable: Callable[[Records], list[BadRow]] | None, shard: Shard, runs: Iterator[Records]
) -> tuple[int, list[DataError]]:
    intact, bad_rows, misplaced = 0, 0, None
    problems: list[DataError] = []
    try:
        for records in runs:
            bad = undecodable(records) if undecodable else records.damaged()
            room = max(_MAX_BAD_ROWS - bad_rows, 0) if undecodable else len(bad)
            problems += [format.locate(records, row) for row in bad[:room]]
            intact, bad_rows = intact + records.size - len(bad), bad_rows + len(bad)
            misplaced = misplaced or _misplaced(shard, records)
    except DataError as error:
        return intact, [*problems, error]
    except OSError as error:
        return intact, [*problems, DataError(f"it cannot be read: {error.strerror or error}.", path=shard.path)]
    if bad_rows > len(problems):
        problems.append(DataError(f"{bad_rows - len(problems):,} more rows are bad.", path=shard.path))
    if shard.counted_by and not problems:  # damage changes the numbering, through no fault of the index
        if shard.count != intact:
            misplaced = f"it gives {printable(shard.path)} {shard.count} records, and the file holds {intact}"
        if misplaced:
            problems.append(DataError(f"{misplaced}. {RENEW}", path=shard.counted_by))
    return intact, problems


def _misplaced(shard: Shard, records: Records) -> str | None:
    """Return a message about the first of these records to which the shard's index gives a wrong offset, if any."""
    if not (isinstance(shard.offsets, np.ndarray) and shard.counted_by):
        return None
    numbers, offsets = records.table[:, NUMBER], records.table[:, OFFSET]
    listed = (numbers % shard.stride == 0) & (numbers // shard.stride < len(shard.offsets))
    numbers, offsets = numbers[listed], offsets[listed]
    claimed = shard.offsets[numbers // shard.stride]
    for row in np.flatnonzero(claimed != offsets)[:1]:
        return f"it puts record {numbers[row]} of {printable(shard.path)} at byte {claimed[row]}, not {offsets[row]}"
    return None


def _changed_shards(folder: Folder) -> Iterator[DataError]:
    """Compare each shard's fingerprint with that in the index that counted it."""
    for index in folder.indexes:
        file, listed = index.file, defaultdict(list)
        for listing in index.listings:
            listed[listing.name].append(listing)
        for shard in folder.shards:
            listings = listed.get(shard.entry.base)
            if listings and shard.counted_by == file.path and not any(listing.is_of(shard) for listing in listings):
                cause = f"{printable(shard.path)} has changed since this index was written."
                yield DataError(f"{cause} {RENEW}", path=file.path)
