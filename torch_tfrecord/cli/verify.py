"""Check every checksum and index, and list each damaged place. Exits with 1 if there is one."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from functools import partial

import numpy as np

from torch_tfrecord.cli import indexes
from torch_tfrecord.cli.inputs import add_files, add_formats, open_codec
from torch_tfrecord.cli.output import counted, say, say_json, size_text
from torch_tfrecord.cli.samples import holes
from torch_tfrecord.errors import DataError, MissingShardError, printable
from torch_tfrecord.formats.codec import Codec
from torch_tfrecord.formats.tfrecord import PayloadCodec
from torch_tfrecord.pipeline.decoding import decode_tray
from torch_tfrecord.records import NUMBER, OFFSET, Records
from torch_tfrecord.storage.index import Index
from torch_tfrecord.storage.patterns import find_shards
from torch_tfrecord.storage.scan import read_in_parallel
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.sidecars import read_sidecars

_MAX_BAD_ROWS = 100  # listed for one CSV or text file, which is read again to find each one's line
_RENEW = "Run `torch-tfrecord index` on the shards, or restore them if they should not have changed."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files(parser)
    add_formats(parser)


def run(arguments: argparse.Namespace) -> int:
    codec = open_codec(arguments, tolerant=True)
    shards, problems = codec.shards, []
    if arguments.format == "tfrecord":
        problems += read_sidecars(shards, arguments.index, arguments.storage_options).problems
        problems += _stored_indexes(shards, arguments)
    results = read_in_parallel(shards, codec.framer, codec.opener, partial(_check, codec), "Verifying")
    problems += [problem for _, found in results for problem in found]
    intact, size = sum(count for count, _ in results), sum(shard.size for shard in shards)
    used = sorted({shard.counted_by for shard in shards if shard.counted_by})
    if arguments.json:
        listed = [{"path": p.path, "record": p.record, "offset": p.offset, "message": str(p)} for p in problems]
        totals = {"shards": len(shards), "records": intact, "bytes": size, "indexes": used}
        say_json({"ok": not problems, **totals, "problems": listed})
    else:
        for problem in problems:
            say(str(problem))
        verdict = counted(len(problems), "problem") if problems else "OK"
        held = f"{counted(intact, 'intact record')} in {counted(len(shards), 'shard')} ({size_text(size)})"
        say(f"{verdict}: {held}" + (f", checked against {counted(len(used), 'index file')}" if used else ""))
    return 1 if problems else 0


def _check(codec: Codec, shard: Shard, chunks: Iterator[Records]) -> tuple[int, list[DataError]]:
    """How many records of the shard are intact, and what is wrong with it."""
    intact, bad_rows, misplaced = 0, 0, None
    problems: list[DataError] = []
    payloads_only = isinstance(codec, PayloadCodec)
    try:
        for records in chunks:
            bad = holes(records) if payloads_only else decode_tray(records, codec, True, False).bad
            room = len(bad) if payloads_only else max(_MAX_BAD_ROWS - bad_rows, 0)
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
            problems.append(DataError(f"{misplaced}. {_RENEW}", path=shard.counted_by))
    return intact, problems


def _misplaced(shard: Shard, records: Records) -> str | None:
    """What is wrong with the first of these records' offsets that the shard's index has wrong."""
    if shard.offsets is None or not shard.counted_by:
        return None
    numbers, offsets = records.table[:, NUMBER], records.table[:, OFFSET]
    listed = (numbers % shard.stride == 0) & (numbers // shard.stride < len(shard.offsets))
    numbers, offsets = numbers[listed], offsets[listed]
    claimed = np.asarray(shard.offsets)[numbers // shard.stride]
    for row in np.flatnonzero(claimed != offsets)[:1]:
        return f"it puts record {numbers[row]} of {printable(shard.path)} at byte {claimed[row]}, not {offsets[row]}"
    return None


def _stored_indexes(shards: list[Shard], arguments: argparse.Namespace) -> Iterator[DataError]:
    """What a dataset does not take the time to check: that listed shards exist, and still end as they did."""
    if arguments.index:
        given = find_shards(arguments.index, arguments.storage_options, lambda base: not base.endswith(".json"))
    for members in indexes.by_folder(shards):
        own = {shard.entry.base: shard for shard in members}
        present = None if arguments.index else indexes.names_beside(members[0])
        for file in given if arguments.index else indexes.files_beside(members[0]):
            index = indexes.load(file)
            if not isinstance(index, Index) or not any(listing.name in own for listing in index.listings):
                continue
            tails = {(listing.name, listing.tail) for listing in index.listings}
            for shard in members:
                if shard.counted_by == file.path and (shard.entry.base, shard.tail()) not in tails:
                    cause = f"{printable(shard.path)} has changed since this index was written."
                    yield DataError(f"{cause} {_RENEW}", path=file.path)
            for listing in index.listings:
                if present is not None and listing.name not in present:
                    cause = f"{printable(file.path)} lists this shard, and it is missing. Restore it."
                    yield MissingShardError(cause, path=os.path.join(os.path.dirname(members[0].path), listing.name))
