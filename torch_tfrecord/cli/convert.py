"""Write CIFAR-10, MNIST, folders of images or CSV as sharded, indexed TFRecords."""

from __future__ import annotations

import argparse
import csv
import os
from typing import Any

from torch_tfrecord.cli.inputs import add_dialect, add_json, add_storage_options, at_least, dialect_of
from torch_tfrecord.cli.output import counted, say, say_json, size_text
from torch_tfrecord.index.lookup import read_indexes
from torch_tfrecord.storage.patterns import find_shards
from torch_tfrecord.storage.stores import public
from torch_tfrecord.writing.converters import convert_cifar10, convert_csv, convert_images, convert_mnist
from torch_tfrecord.writing.sink import COMPRESSIONS

_SOURCES: dict[str, tuple[Any, str]] = {
    "cifar10": (convert_cifar10, "a folder with data_batch_*.bin and test_batch.bin"),
    "mnist": (convert_mnist, "a folder of idx files, plain or gzipped"),
    "images": (convert_images, "a folder that holds a folder of images for each class"),
    "csv": (convert_csv, "CSV files: paths, globs, folders or fsspec URLs"),
}
_OPTIONS = ("records_per_shard", "compression", "name", "classes", "raw", "storage_options")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = parser.add_subparsers(dest="format", required=True, metavar="KIND")
    for format, (_, source) in _SOURCES.items():
        one = formats.add_parser(format, help=f"from {source}", description=__doc__)
        one.add_argument("source", metavar="SOURCE", nargs="+" if format == "csv" else None, help=source)
        one.add_argument(
            "out", metavar="OUT", help="the folder or fsspec URL to write to; earlier shards of the same name go"
        )
        one.add_argument("--records-per-shard", type=at_least(1), metavar="N")
        one.add_argument("--compression", choices=COMPRESSIONS, type=str.lower, help="of the shards; none by default")
        add_storage_options(one)
        add_json(one)
        if format in ("images", "csv"):
            one.add_argument("--name", help="of the shards, as in NAME-00000-of-00004; data by default")
        if format == "images":
            one.add_argument(
                "--classes",
                type=lambda text: next(csv.reader([text])),
                metavar="A,B,...",
                help="in the order of their labels; by default those of the other splits, or the sorted folders",
            )
            one.add_argument("--raw", action="store_true", help="store RGB pixels, not the encoded files")
        if format == "csv":
            add_dialect(one)


def run(arguments: argparse.Namespace) -> int:
    out = os.path.expanduser(arguments.out)
    if os.path.exists(out) and not os.path.isdir(out):
        raise ValueError(f"{out} is a file. The last argument is the folder to write to.")
    options = {name: value for name in _OPTIONS if (value := getattr(arguments, name, None)) is not None}
    if arguments.format == "csv":
        options |= dialect_of(arguments) | {"dtypes": dict(arguments.dtype or ())}
    converter, _ = _SOURCES[arguments.format]
    series = converter(arguments.source, out, **options)
    written = {name: summary(paths, arguments.storage_options) for name, paths in series.items()}
    if arguments.json:
        say_json(written)
    else:
        for name, found in written.items():
            say_summary(os.path.join(out, name), found)
    return 0


def summary(paths: list[str], storage_options: dict[str, Any] | None) -> dict[str, Any]:
    """Of a whole series, which one listing finds."""
    shards = find_shards(f"{paths[0].rsplit('-', 3)[0]}@{len(paths)}", storage_options)
    read_indexes(shards, None, storage_options)
    records, size = sum(shard.count or 0 for shard in shards), sum(shard.size for shard in shards)
    return {"shards": [public(path) for path in paths], "records": records, "bytes": size}


def say_summary(prefix: str, found: dict[str, Any]) -> None:
    shards = f"{counted(len(found['shards']), 'shard')}, {size_text(found['bytes'])}"
    say(f"{public(prefix)}-*: {counted(found['records'], 'record')} in {shards}")
