"""Count the records of TFRecord, CSV or text files, and write an index so that datasets need not."""

from __future__ import annotations

import argparse
import warnings

from torch_tfrecord.cli.inputs import add_allow_missing, add_files, add_text_formats, indexes_of, open_format, unmeant
from torch_tfrecord.cli.output import counted, say, say_json
from torch_tfrecord.errors import DataError
from torch_tfrecord.formats.base import BaseFormat
from torch_tfrecord.formats.tfrecord import all_hold
from torch_tfrecord.index.building import ELSEWHERE, list_shards, renewed, target_at, targets_in
from torch_tfrecord.index.files import dump_index
from torch_tfrecord.storage.stores import Refused, public
from torch_tfrecord.writing.files import write_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="write one index here, and not beside the shards")
    parser.add_argument("--allow-damage", action="store_true", help="count each damaged place as one record")
    add_allow_missing(parser)
    add_text_formats(parser)
    parser.set_defaults(index=None, record_bytes=None)


def run(arguments: argparse.Namespace) -> int:
    format = open_format(arguments, tolerant=True, whole=True)
    written = []
    if format.counts_itself:
        warnings.warn("ArrayRecord shards hold their own counts, so they need no index.", stacklevel=1)
    else:
        written = _write(format, arguments)
    if arguments.json:
        say_json({"indexes": [dict(zip(("path", "shards", "records"), one, strict=True)) for one in written]})
        return 0
    for path, count, records in written:
        say(f"{path}: {counted(records, 'record')} in {counted(count, 'shard')}")
    return 0


def _write(format: BaseFormat, arguments: argparse.Namespace) -> list[tuple[str, int, int]]:
    """Each index's path, with how many shards and records it was renewed for."""
    indexes, options = indexes_of(format, arguments), arguments.storage_options
    for problem in unmeant(format.shards, indexes, arguments):
        raise problem
    if arguments.output:
        targets = [target_at(arguments.output, format.shards, options)]
    else:
        targets = [target for folder in indexes.folders for target in targets_in(folder)]
    listings = list_shards(format.variants(), arguments.allow_damage)
    for target in targets:
        try:
            write_file(target.path, dump_index(renewed(target, listings, indexes, all_hold)), options)
        except Refused as error:
            raise DataError(f"{error} {ELSEWHERE}") from None
    return [
        (public(path), len(shards), sum(listings[shard.number][0].records for shard in shards))
        for path, _, shards in targets
    ]
