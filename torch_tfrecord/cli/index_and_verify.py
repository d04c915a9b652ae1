"""The subcommands `index` and `verify`. Both read every record of existing shards.

`index` chooses the files to write, reads the shards, and makes each file's content. `verify` checks what a dataset has
no time for.
"""

from __future__ import annotations

import argparse
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord.cli.common import (
    add_allow_missing,
    add_files,
    add_formats,
    add_text_formats,
    counted,
    indexes_of,
    open_format,
    say,
    say_json,
    series_errors,
    size_text,
)
from torch_tfrecord.errors import BadRow, CorruptRecordError, DataError, printable
from torch_tfrecord.features import Features
from torch_tfrecord.formats.base import BaseFormat, NoRoom, Request, decode_records
from torch_tfrecord.formats.example import ExampleDecoder
from torch_tfrecord.formats.tfrecord import TFRecordFormat
from torch_tfrecord.index.files import (
    UNKNOWN_FEATURES,
    BadIndex,
    Folder,
    Index,
    IndexFile,
    Listing,
    dump_index,
    is_plausible,
    listing_of,
    load_index,
)
from torch_tfrecord.index.lookup import RENEW, Indexes
from torch_tfrecord.index.scan import read_in_parallel
from torch_tfrecord.records import NUMBER, OFFSET, Records
from torch_tfrecord.storage.patterns import INDEX_SUFFIX, open_store
from torch_tfrecord.storage.stores import Refused, Shard, SparseOffsets, is_http, public
from torch_tfrecord.writing.writer import write_file

_SERIES = re.compile(r"([^.].*?)[-_.]?\d+-of-\d+.*", re.DOTALL)
_ELSEWHERE = f"Pass --output FILE{INDEX_SUFFIX}, and give that file to the dataset as index=."
_MAX_BAD_ROWS = 100  # listed for one CSV or text file, which is read again to find each one's line


def add_index_arguments(parser: argparse.ArgumentParser) -> None:
    add_files(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="write one index here, and not beside the shards")
    parser.add_argument("--allow-damage", action="store_true", help="count each damaged place as one record")
    add_allow_missing(parser)
    add_text_formats(parser)
    parser.set_defaults(index=None, record_bytes=None)  # common.py looks at these flags, which `index` does not have


def run_index(arguments: argparse.Namespace) -> int:
    format = open_format(arguments, skip_errors=True, whole=True)
    written = []
    if format.counts_itself:
        warnings.warn("ArrayRecord shards hold their own counts, so they need no index.", stacklevel=1)
    else:
        written = _write_indexes(format, arguments)
    if arguments.json:
        say_json({"indexes": written})
    else:
        for index in written:
            say(f"{index['path']}: {counted(index['records'], 'record')} in {counted(index['shards'], 'shard')}")
    return 0


def _write_indexes(format: BaseFormat, arguments: argparse.Namespace) -> list[dict[str, Any]]:
    """Write or renew the shards' indexes. Returns each one's path, and how many shards and records were counted."""
    indexes, options = indexes_of(format, arguments), arguments.storage_options
    if errors := series_errors(format.shards, indexes, arguments):
        raise errors[0]
    if arguments.output:
        targets = [_target_at(arguments.output, format.shards, options)]
    else:
        targets = [target for folder in indexes.folders for target in _targets_in(folder)]
    listings = _list_shards(format.variants(), arguments.allow_damage)
    written = []
    for target in targets:
        try:
            write_file(target.path, dump_index(_updated_index(target, listings, indexes)), options)
        except Refused as error:
            raise DataError(f"{error} {_ELSEWHERE}") from None
        records = sum(listings[shard.number][0].records for shard in target.shards)
        written.append({"path": public(target.path), "shards": len(target.shards), "records": records})
    return written


class _Target(NamedTuple):
    """An index file that is to be written."""

    path: str  # with any secrets that it takes to write there
    kept: Index  # what the old file says about other shards, which stays in the new one
    shards: list[Shard]  # those whose listings are made anew


def _target_at(path: str, shards: list[Shard], storage_options: dict[str, Any] | None) -> _Target:
    """Return the one index for all shards that `--output` asks for."""
    if not path.endswith(".json"):
        raise ValueError(f"--output must end in .json, as in train{INDEX_SUFFIX}.")
    store, name = open_store(path, storage_options)
    if (entry := store.entry(name)) and not entry.is_folder:
        _replaceable(load_index(Shard(store, entry, store.path(name))), "Choose another name.")
    return _Target(path, Index([]), shards)


def _targets_in(folder: Folder) -> list[_Target]:
    """Return the indexes to write in a folder. All that list a shard are renewed, so that no stale one is left."""
    first = folder.shards[0]
    store, where = first.store, os.path.dirname(first.path) or "."
    # We cannot write into an archive, over HTTP, or to a host that `store.url` leaves out.
    if store.origin or is_http(first.path) or not (store.remote or os.access(where, os.W_OK)):
        raise DataError(f"an index cannot be written there. {_ELSEWHERE}", path=where)
    stored = {index.file.entry.base: index for index in folder.indexes}
    others = {entry.base for entry in store.children(folder.name or "")} - {shard.entry.base for shard in folder.shards}
    targets = []
    for name, shards in _by_index_name(folder).items():
        path = store.url(first.entry.name.removesuffix(first.entry.base) + name)
        old = _replaceable(stored.pop(name), _ELSEWHERE) if name in stored else Index([])
        if old.unknown_features:
            raise DataError(f"{UNKNOWN_FEATURES}, or delete the index.", path=public(path))
        kept = old._replace(listings=[listing for listing in old.listings if listing.name in others])
        targets.append(_Target(path, kept, shards))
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


def _list_shards(variants: Sequence[BaseFormat], allow_damage: bool) -> list[list[Listing]]:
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


def _list_shard(format: BaseFormat, allow_damage: bool, shard: Shard, runs: Iterator[Records]) -> Listing:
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


def _updated_index(target: _Target, listings: list[list[Listing]], indexes: Indexes) -> Index:
    """Return the new content of an index, with the features that were stored before if they still hold."""
    fresh = [listing for shard in target.shards for listing in listings[shard.number]]
    with_features = [shard for shard in target.shards if shard.number in indexes.features]
    merged, clashing = indexes.merged_features(with_features) or ({}, [])
    features = target.kept.features or merged
    unchanged = [shard for shard in with_features if shard.counted_by]
    sure = {shard for shard in unchanged if indexes.features[shard.number] == features}
    unsure = [shard for shard in target.shards if shard not in sure and not fresh[0].is_text]
    if (features or clashing) and (clashing or not _specs_still_fit(unsure, features)):
        path = public(target.path)
        if unchanged or any(not listing.is_text for listing in target.kept.listings):
            cause = "the shards differ in their features, so one index would lose the specs that some of them need."
            raise DataError(f"{cause} Keep each kind in a folder of its own, and index them apart.", path=path)
        warnings.warn(f"{printable(path)} now has no features, because no shard still holds them.", stacklevel=1)
        features = {}
    listed = sorted(target.kept.listings + fresh, key=lambda listing: listing.name)
    return Index(listed, features or None, class_names=target.kept.class_names)


def _specs_still_fit(shards: list[Shard], features: Features) -> bool:
    """Whether `features` read the first records of each shard, and leave none of their features out.

    This is asked before specs are kept that were stored for other files, or for earlier versions.
    """
    decoder = ExampleDecoder(features, strict=True)
    try:
        for shard in shards:
            for records in TFRecordFormat([shard.uncounted()]).records_to_examine():
                with suppress(NoRoom):  # the names and kinds have been checked by then
                    decoder.decode(records.take(slice(16)), Request(room=2**26))
                break
    except BadRow:
        return False
    return True


def add_verify_arguments(parser: argparse.ArgumentParser) -> None:
    add_files(parser)
    add_allow_missing(parser)
    add_formats(parser)


def run_verify(arguments: argparse.Namespace) -> int:
    format = open_format(arguments, skip_errors=True, whole=True)
    indexes = indexes_of(format, arguments)
    problems = [*series_errors(format.shards, indexes, arguments), *indexes.shrunk, *indexes.problems]
    problems += [problem for folder in indexes.folders for problem in _changed_shards(folder)]
    # TFRecord's checksums are checked, and its records are not parsed. The other formats' records must decode.
    check = partial(_check_shard, format, arguments.format != "tfrecord")
    results = read_in_parallel(format, format.shards, check, "Verifying")
    intact = sum(count for count, _ in results)
    problems += [problem for _, found in results for problem in found]
    shards, size = format.shards, sum(shard.size for shard in format.shards)
    index_paths = sorted({shard.counted_by for shard in shards if shard.counted_by})
    if arguments.json:
        listed = [
            {"path": problem.path, "record": problem.record, "offset": problem.offset, "message": str(problem)}
            for problem in problems
        ]
        totals = {"shards": len(shards), "records": intact, "bytes": size, "indexes": index_paths}
        say_json({"ok": not problems, **totals, "problems": listed})
    else:
        for problem in problems:
            say(str(problem))
        verdict = counted(len(problems), "problem") if problems else "OK"
        contents = f"{counted(intact, 'intact record')} in {counted(len(shards), 'shard')} ({size_text(size)})"
        checked = f", checked against {counted(len(index_paths), 'index file')}" if index_paths else ""
        say(f"{verdict}: {contents}{checked}")
    return 1 if problems else 0


def _check_shard(
    format: BaseFormat, decodes: bool, shard: Shard, runs: Iterator[Records]
) -> tuple[int, list[DataError]]:
    """Return how many of a shard's records are intact, and every problem in it."""
    intact, bad_rows, misplaced = 0, 0, None
    problems: list[DataError] = []
    try:
        for records in runs:
            bad = decode_records(records, format, True, False).bad if decodes else records.damaged()
            room = max(_MAX_BAD_ROWS - bad_rows, 0) if decodes else len(bad)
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
