"""Making indexes for shards that exist: which files to write, and what goes in them.

What a dataset does not take the time to check: every record, and all that the indexes say.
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
from torch_tfrecord.index.files import UNKNOWN_FEATURES, BadIndex, Index, Listing, is_plausible, listing_of
from torch_tfrecord.index.folders import Folder, IndexFile, load_index
from torch_tfrecord.index.lookup import RENEW, Indexes
from torch_tfrecord.index.scan import read_in_parallel
from torch_tfrecord.reading.cursor import Readable
from torch_tfrecord.records import NUMBER, OFFSET, Records
from torch_tfrecord.storage.patterns import INDEX_SUFFIX, open_store
from torch_tfrecord.storage.shard import Shard, SparseOffsets
from torch_tfrecord.storage.stores import is_http, public

_SERIES = re.compile(r"([^.].*?)[-_.]?\d+-of-\d+.*", re.DOTALL)
ELSEWHERE = f"Pass --output FILE{INDEX_SUFFIX}, and give that file to the dataset as index=."


class Target(NamedTuple):
    """An index to write."""

    path: str  # with any secrets that it takes to write there
    kept: Index  # what it says of other shards, and goes on saying
    shards: list[Shard]  # that it is renewed for


def target_at(path: str, shards: list[Shard], storage_options: dict[str, Any] | None) -> Target:
    if not path.endswith(".json"):
        raise ValueError(f"--output must end in .json, as in train{INDEX_SUFFIX}.")
    store, name = open_store(path, storage_options)
    if (entry := store.entry(name)) and not entry.is_folder:
        _replaceable(load_index(Shard(store, entry, store.path(name))), "Choose another name.")
    return Target(path, Index([]), shards)


def targets_in(folder: Folder) -> list[Target]:
    """An index that lists a shard is renewed, so that no stale one is left to contradict the new."""
    first = folder.shards[0]
    store, where = first.store, os.path.dirname(first.path) or "."
    elsewhere = store.origin or is_http(first.path)  # in an archive, or on a host that `url` leaves out or only reads
    if elsewhere or not (store.remote or os.access(where, os.W_OK)):
        raise DataError(f"an index cannot be written there. {ELSEWHERE}", path=where)
    stored = {one.file.entry.base: one for one in folder.indexes}
    others = folder.all_names() - {shard.entry.base for shard in folder.shards}
    targets = []
    for name, own in _assign(folder).items():
        path = store.url(first.entry.name.removesuffix(first.entry.base) + name)
        old = _replaceable(stored.pop(name), ELSEWHERE) if name in stored else Index([])
        if old.unknown_features:
            raise DataError(f"{UNKNOWN_FEATURES}, or delete the index.", path=public(path))
        targets.append(Target(path, old._replace(listings=[one for one in old.listings if one.name in others]), own))
    for file, _, flaw in stored.values():
        if isinstance(flaw, BadIndex):
            cause = f"{printable(file.path)} is damaged, and may be for other shards."
            warnings.warn(f"{cause} Index those too, or delete it.", stacklevel=1)
    return targets


def _replaceable(old: IndexFile, fix: str) -> Index:
    if isinstance(old.flaw, DataError):
        raise old.flaw
    if not (old.content or old.flaw):
        raise DataError(f"this file is in the way, and is not one of our indexes. {fix}", path=old.file.path)
    return old.content or Index([])


def _assign(folder: Folder) -> dict[str, list[Shard]]:
    """The shards, by the name of their index."""
    listed = defaultdict(list)
    for file, index, _ in folder.indexes:
        for listing in index.listings if index else ():
            listed[listing.name].append(file.entry.base)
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
    """Read the shards in each way that a dataset may. Each gets a listing for every count that it then has."""
    passes = [read_in_parallel(one, one.shards, partial(_listing, one, allow_damage), "Indexing") for one in variants]
    listings = []
    for found in zip(*passes, strict=True):
        by_count: dict[int, Listing] = {}
        for listing in found:  # one variant only leaves out rows that another keeps
            if by_count.setdefault(listing.records, listing) is not listing:
                by_count[listing.records].layouts += listing.layouts
        listings.append(list(by_count.values()))
    return listings


def _listing(format: Readable, allow_damage: bool, shard: Shard, chunks: Iterator[Records]) -> Listing:
    offsets, damaged = SparseOffsets(), False
    for records in chunks:
        offsets.add(records.table[:, OFFSET])
        if not damaged and (bad := records.holes()):
            damaged, error = True, format.locate(records, bad[0])
            if not allow_damage:
                raise CorruptRecordError(f"{error} No index was written: --allow-damage writes one all the same.")
            warnings.warn(str(error), stacklevel=1)
    listing = listing_of(shard, offsets, format.layout(shard))
    if not format.opener.can_enter(shard):
        listing.offsets = None
    if not (listing.layouts or is_plausible(listing.records, listing.size, listing.compression)):
        raise CorruptRecordError("it holds no records to index. Restore it, or leave it out.", path=shard.path)
    return listing


def renewed(
    target: Target, listings: list[list[Listing]], indexes: Indexes, all_hold: Callable[[list[Shard], Features], bool]
) -> Index:
    """`all_hold` says whether features that were stored for other files, or earlier versions, read these shards."""
    fresh = [listing for shard in target.shards for listing in listings[shard.number]]
    known = [shard for shard in target.shards if shard.number in indexes.features]
    merged, clashing = indexes.merged_features(known) or ({}, [])
    features = target.kept.features or merged
    vouched = [shard for shard in target.shards if shard.counted_by and shard.number in indexes.features]
    sure = {shard for shard in vouched if indexes.features[shard.number] == features}
    unsure = [shard for shard in target.shards if shard not in sure and not fresh[0].layouts]
    if (features or clashing) and (clashing or not all_hold(unsure, features)):
        path = public(target.path)
        if vouched or any(not listing.layouts for listing in target.kept.listings):
            cause = "the shards differ in their features, so one index would lose the specs that some of them need."
            raise DataError(f"{cause} Keep each kind in a folder of its own, and index them apart.", path=path)
        warnings.warn(f"{printable(path)} now has no features, because no shard still holds them.", stacklevel=1)
        features = {}
    listed = sorted(target.kept.listings + fresh, key=lambda one: one.name)
    return Index(listed, features or None, class_names=target.kept.class_names)


_MAX_BAD_ROWS = 100  # listed for one CSV or text file, which is read again to find each one's line


def check_shards(
    format: Readable, indexes: Indexes, undecodable: Callable[[Records], list[BadRow]] | None
) -> tuple[int, list[DataError]]:
    """How many records are intact, and all that is wrong in them. Without `undecodable`, only frames are checked."""
    problems = [*indexes.shrunk, *indexes.problems]
    problems += [problem for folder in indexes.folders for problem in _check_indexes(folder)]
    results = read_in_parallel(format, format.shards, partial(_check, format, undecodable), "Verifying")
    return sum(count for count, _ in results), problems + [problem for _, found in results for problem in found]


def _check(
    format: Readable, undecodable: Callable[[Records], list[BadRow]] | None, shard: Shard, chunks: Iterator[Records]
) -> tuple[int, list[DataError]]:
    intact, bad_rows, misplaced = 0, 0, None
    problems: list[DataError] = []
    try:
        for records in chunks:
            bad = undecodable(records) if undecodable else records.holes()
            room = max(_MAX_BAD_ROWS - bad_rows, 0) if undecodable else len(bad)
            problems += [format.locate(records, one) for one in bad[:room]]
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
    """What is wrong with the first of these records' offsets that the shard's index has wrong."""
    if not (isinstance(shard.offsets, np.ndarray) and shard.counted_by):
        return None
    numbers, offsets = records.table[:, NUMBER], records.table[:, OFFSET]
    listed = (numbers % shard.stride == 0) & (numbers // shard.stride < len(shard.offsets))
    numbers, offsets = numbers[listed], offsets[listed]
    claimed = shard.offsets[numbers // shard.stride]
    for row in np.flatnonzero(claimed != offsets)[:1]:
        return f"it puts record {numbers[row]} of {printable(shard.path)} at byte {claimed[row]}, not {offsets[row]}"
    return None


def _check_indexes(folder: Folder) -> Iterator[DataError]:
    """That listed shards still end as they did."""
    for file, index, _ in folder.indexes:
        listed: dict[str, list[Listing]] = defaultdict(list)
        for listing in index.listings if index else ():
            listed[listing.name].append(listing)
        own = [shard for shard in folder.shards if shard.entry.base in listed]
        for shard in own:
            if shard.counted_by == file.path and not any(one.is_of(shard) for one in listed[shard.entry.base]):
                cause = f"{printable(shard.path)} has changed since this index was written."
                yield DataError(f"{cause} {RENEW}", path=file.path)
