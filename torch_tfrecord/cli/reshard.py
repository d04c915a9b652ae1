"""Copy the records of TFRecord files into other shards, shuffled if you like."""

from __future__ import annotations

import argparse
import os

from torch_tfrecord.cli.convert import say_summary, summary
from torch_tfrecord.cli.inputs import add_allow_missing, add_json, add_storage_options, at_least, unmeant
from torch_tfrecord.cli.output import say_json
from torch_tfrecord.index.lookup import read_indexes
from torch_tfrecord.index.shards import tfrecord_shards
from torch_tfrecord.storage.patterns import is_tfrecord_metadata, suspect_a_shell
from torch_tfrecord.writing.reshard import copy_records
from torch_tfrecord.writing.series import Series
from torch_tfrecord.writing.sink import COMPRESSIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILES", help="paths, globs, folders, name@N or fsspec URLs")
    parser.add_argument("prefix", metavar="PREFIX", help="such as data/train; earlier shards of that name go")
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--num-shards", type=at_least(1), metavar="N")
    size.add_argument("--records-per-shard", type=at_least(1), metavar="N", help="about 256 MiB of them by default")
    parser.add_argument("--shuffle", action="store_true", help="uniformly, through temporary files")
    parser.add_argument("--seed", type=at_least(0), default=0, metavar="N", help="of the shuffle")
    parser.add_argument("--compression", choices=COMPRESSIONS, type=str.lower, help="of the output; none by default")
    add_allow_missing(parser)
    add_storage_options(parser)
    add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    if os.path.isfile(arguments.prefix):
        raise ValueError(
            f"{arguments.prefix} is a file. The last argument is the prefix to write to, such as data/train."
        )
    options = arguments.storage_options
    series = Series(arguments.prefix, arguments.num_shards, arguments.records_per_shard, arguments.compression, options)
    shards = tfrecord_shards(arguments.files, None, options, complete=False)
    suspect_a_shell(shards, is_tfrecord_metadata)
    indexes = read_indexes(shards, None, options)
    for problem in unmeant(shards, indexes, arguments):
        raise problem
    indexes.missing.clear()  # any that remain are allowed
    found = summary(copy_records(shards, indexes, series, arguments.shuffle, arguments.seed), options)
    if arguments.json:
        say_json(found)
    else:
        say_summary(arguments.prefix, found)
    return 0
