"""The subcommands `index` and `verify`. Both read every record of the shards, through index/building.py."""

from __future__ import annotations

import argparse
import warnings
from typing import Any

from torch_tfrecord.cli.inputs import (
    add_allow_missing,
    add_files,
    add_formats,
    add_text_formats,
    indexes_of,
    open_format,
    series_errors,
)
from torch_tfrecord.cli.output import counted, say, say_json, size_text
from torch_tfrecord.errors import BadRow, DataError
from torch_tfrecord.formats.base import BaseFormat, decode_records
from torch_tfrecord.formats.tfrecord import specs_still_fit
from torch_tfrecord.index.building import ELSEWHERE, check_shards, list_shards, target_at, targets_in, updated_index
from torch_tfrecord.index.files import dump_index
from torch_tfrecord.records import Records
from torch_tfrecord.storage.stores import Refused, public
from torch_tfrecord.writing.files import write_file


def add_index_arguments(parser: argparse.ArgumentParser) -> None:
    add_files(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="write one index here, and not beside the shards")
    parser.add_argument("--allow-damage", action="store_true", help="count each damaged place as one record")
    add_allow_missing(parser)
    add_text_formats(parser)
    parser.set_defaults(index=None, record_bytes=None)  # inputs.py looks at these flags, which `index` does not have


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
        targets = [target_at(arguments.output, format.shards, options)]
    else:
        targets = [target for folder in indexes.folders for target in targets_in(folder)]
    listings = list_shards(format.variants(), arguments.allow_damage)
    written = []
    for target in targets:
        try:
            write_file(target.path, dump_index(updated_index(target, listings, indexes, specs_still_fit)), options)
        except Refused as error:
            raise DataError(f"{error} {ELSEWHERE}") from None
        records = sum(listings[shard.number][0].records for shard in target.shards)
        written.append({"path": public(target.path), "shards": len(target.shards), "records": records})
    return written


def add_verify_arguments(parser: argparse.ArgumentParser) -> None:
    add_files(parser)
    add_allow_missing(parser)
    add_formats(parser)


def run_verify(arguments: argparse.Namespace) -> int:
    format = open_format(arguments, skip_errors=True, whole=True)

    def undecodable(records: Records) -> list[BadRow]:
        return decode_records(records, format, True, False).bad

    indexes = indexes_of(format, arguments)
    # TFRecord's checksums are checked, and its records are not parsed. The other formats' records must decode.
    intact, problems = check_shards(format, indexes, None if arguments.format == "tfrecord" else undecodable)
    problems = series_errors(format.shards, indexes, arguments) + problems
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
