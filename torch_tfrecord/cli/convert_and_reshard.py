"""The subcommands `convert` and `reshard`. Both write new shards through writing/, and print a summary of them."""

from __future__ import annotations

import argparse
import csv
import os
from typing import Any

from torch_tfrecord.cli.common import (
    add_allow_missing,
    add_dialect,
    add_json,
    add_storage_options,
    at_least,
    counted,
    dialect_of,
    say,
    say_json,
    series_errors,
    size_text,
)
from torch_tfrecord.index.lookup import read_indexes
from torch_tfrecord.index.shards import tfrecord_shards
from torch_tfrecord.storage.patterns import assume_shell_globs, find_shards, is_tfrecord_metadata
from torch_tfrecord.storage.stores import public
from torch_tfrecord.writing.converters import convert_cifar10, convert_csv, convert_images, convert_mnist
from torch_tfrecord.writing.reshard import copy_records
from torch_tfrecord.writing.shards import Series
from torch_tfrecord.writing.writer import WRITABLE_COMPRESSIONS

# For each KIND of `convert`, its function and what its SOURCE is.
_CONVERTERS: dict[str, tuple[Any, str]] = {
    "cifar10": (convert_cifar10, "a folder with data_batch_*.bin and test_batch.bin"),
    "mnist": (convert_mnist, "a folder of idx files, plain or gzipped"),
    "images": (convert_images, "a folder that holds a folder of images for each class"),
    "csv": (convert_csv, "CSV files: paths, globs, folders or fsspec URLs"),
}
# The flags that are passed on to a converter as keyword arguments.
_KEYWORDS = ("records_per_shard", "compression", "name", "classes", "raw", "storage_options")


def add_convert_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="format", required=True, metavar="KIND")
    for kind, (_, source) in _CONVERTERS.items():
        _add_kind_arguments(kinds.add_parser(kind, help=f"from {source}", description=parser.description), kind, source)


def _add_kind_arguments(parser: argparse.ArgumentParser, kind: str, source_help: str) -> None:
    parser.add_argument("source", metavar="SOURCE", nargs="+" if kind == "csv" else None, help=source_help)
    parser.add_argument(
        "out", metavar="OUT", help="the folder or fsspec URL to write to; earlier shards of the same name go"
    )
    parser.add_argument("--records-per-shard", type=at_least(1), metavar="N")
    parser.add_argument(
        "--compression", choices=WRITABLE_COMPRESSIONS, type=str.lower, help="of the shards; none by default"
    )
    add_storage_options(parser)
    add_json(parser)
    if kind in ("images", "csv"):
        parser.add_argument("--name", help="of the shards, as in NAME-00000-of-00004; data by default")
    if kind == "images":
        parser.add_argument(
            "--classes",
            type=lambda text: next(csv.reader([text])),
            metavar="A,B,...",
            help="in the order of their labels; by default those of the other splits, or the sorted folders",
        )
        parser.add_argument("--raw", action="store_true", help="store RGB pixels, not the encoded files")
    if kind == "csv":
        add_dialect(parser)


def run_convert(arguments: argparse.Namespace) -> int:
    out = os.path.expanduser(arguments.out)
    if os.path.exists(out) and not os.path.isdir(out):
        raise ValueError(f"{out} is a file. The last argument is the folder to write to.")
    options = {name: value for name in _KEYWORDS if (value := getattr(arguments, name, None)) is not None}
    if arguments.format == "csv":
        options |= dialect_of(arguments) | {"dtypes": dict(arguments.dtype or ())}
    converter, _ = _CONVERTERS[arguments.format]
    splits = converter(arguments.source, out, **options)
    summaries = {name: _summary(paths, arguments.storage_options) for name, paths in splits.items()}
    if arguments.json:
        say_json(summaries)
    else:
        for name, summary in summaries.items():
            _say_summary(os.path.join(out, name), summary)
    return 0


def add_reshard_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILES", help="paths, globs, folders, name@N or fsspec URLs")
    parser.add_argument("prefix", metavar="PREFIX", help="such as data/train; earlier shards of that name go")
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--num-shards", type=at_least(1), metavar="N")
    size.add_argument("--records-per-shard", type=at_least(1), metavar="N", help="about 256 MiB of them by default")
    parser.add_argument("--shuffle", action="store_true", help="uniformly, through temporary files")
    parser.add_argument("--seed", type=at_least(0), default=0, metavar="N", help="of the shuffle")
    parser.add_argument(
        "--compression", choices=WRITABLE_COMPRESSIONS, type=str.lower, help="of the output; none by default"
    )
    add_allow_missing(parser)
    add_storage_options(parser)
    add_json(parser)


def run_reshard(arguments: argparse.Namespace) -> int:
    prefix, options = arguments.prefix, arguments.storage_options
    if os.path.isfile(prefix):
        raise ValueError(f"{prefix} is a file. The last argument is the prefix to write to, such as data/train.")
    series = Series(prefix, arguments.num_shards, arguments.records_per_shard, arguments.compression, options)
    shards = tfrecord_shards(arguments.files, None, options, complete=False)
    assume_shell_globs(shards, is_tfrecord_metadata)
    indexes = read_indexes(shards, None, options)
    if errors := series_errors(shards, indexes, arguments):
        raise errors[0]
    indexes.missing.clear()  # any shards that are still missing were allowed with --allow-missing
    summary = _summary(copy_records(shards, indexes, series, arguments.shuffle, arguments.seed), options)
    if arguments.json:
        say_json(summary)
    else:
        _say_summary(prefix, summary)
    return 0


def _summary(paths: list[str], storage_options: dict[str, Any] | None) -> dict[str, Any]:
    """Return the shards, records and bytes of a series that has just been written, as --json prints them."""
    prefix = paths[0].rsplit("-", 3)[0]  # without "-00000-of-0000N"
    shards = find_shards(f"{prefix}@{len(paths)}", storage_options)  # one listing of the folder finds them all
    read_indexes(shards, None, storage_options)
    records, size = sum(shard.count or 0 for shard in shards), sum(shard.size for shard in shards)
    return {"shards": [public(path) for path in paths], "records": records, "bytes": size}


def _say_summary(prefix: str, summary: dict[str, Any]) -> None:
    shards = f"{counted(len(summary['shards']), 'shard')}, {size_text(summary['bytes'])}"
    say(f"{public(prefix)}-*: {counted(summary['records'], 'record')} in {shards}")
