"""What a dataset does not take the time to check: every record, and all that the indexes say."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from torch_tfrecord.catalog.folders import Folder
from torch_tfrecord.catalog.index import Listing
from torch_tfrecord.catalog.scan import Readable, read_in_parallel
from torch_tfrecord.catalog.sidecars import RENEW, Sidecars
from torch_tfrecord.errors import BadRow, DataError, printable
from torch_tfrecord.records import NUMBER, OFFSET, Records
from torch_tfrecord.storage.shard import Shard

_MAX_BAD_ROWS = 100  # listed for one CSV or text file, which is read again to find each one's line


def check_shards(
    codec: Readable, sidecars: Sidecars, undecodable: Callable[[Records], list[BadRow]] | None
) -> tuple[int, list[DataError]]:
    """How many records are intact, and all that is wrong in them. Without `undecodable`, only frames are checked."""
    problems = [*sidecars.shrunk, *sidecars.problems]
    problems += [problem for folder in sidecars.folders for problem in _check_indexes(folder)]
    results = read_in_parallel(codec, codec.shards, partial(_check, codec, undecodable), "Verifying")
    return sum(count for count, _ in results), problems + [problem for _, found in results for problem in found]


def _check(
    codec: Readable, undecodable: Callable[[Records], list[BadRow]] | None, shard: Shard, chunks: Iterator[Records]
) -> tuple[int, list[DataError]]:
    intact, bad_rows, misplaced = 0, 0, None
    problems: list[DataError] = []
    try:
        for records in chunks:
            bad = undecodable(records) if undecodable else records.holes()
            room = max(_MAX_BAD_ROWS - bad_rows, 0) if undecodable else len(bad)
            problems += [codec.locate(records, one) for one in bad[:room]]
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
