"""Write CIFAR-10, MNIST, folders of images or CSV as sharded, indexed TFRecords."""

from __future__ import annotations

import argparse
import os
from typing import Any

from torch_tfrecord.cli.inputs import COMPRESSIONS, add_dialect, add_json, add_storage_options, at_least, dialect_of
from torch_tfrecord.cli.output import counted, say, say_json, size_text
from torch_tfrecord.storage.patterns import find_shards
from torch_tfrecord.storage.sidecars import read_sidecars
from torch_tfrecord.writing.converters import convert_cifar10, convert_csv, convert_images, convert_mnist
from torch_tfrecord.writing.files import local_path

_SOURCES: dict[str, tuple[Any, str]] = {
    "cifar10": (convert_cifar10, "a folder with data_batch_*.bin and test_batch.bin"),
    "mnist": (convert_mnist, "a folder of idx files, plain or gzipped"),
    "images": (convert_images, "a folder that holds a folder of images for each class"),
    "csv": (convert_csv, "CSV files: paths, globs, folders or fsspec URLs"),
}
_OPTIONS = ("records_per_shard", "compression", "name", "raw", "storage_options")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = parser.add_subparsers(dest="format", required=True, metavar="KIND")
    for format, (_, source) in _SOURCES.items():
        one = formats.add_parser(format, help=f"from {source}", description=__doc__)
        one.add_argument("source", metavar="SOURCE", nargs="+" if format == "csv" else None, help=source)
        one.add_argument("out", metavar="OUT", help="the folder to write to; earlier shards of the same name go")
        one.add_argument("--records-per-shard", type=at_least(1), metavar="N")
        one.add_argument("--compression", choices=COMPRESSIONS, type=str.lower, help="of the shards; none by default")
        add_json(one)
        if format in ("images", "csv"):
            one.add_argument("--name", help="of the shards, as in NAME-00000-of-00004; data by default")
        if format == "images":
            one.add_argument("--raw", action="store_true", help="store RGB pixels, not the encoded files")
        if format == "csv":
            add_storage_options(one)
            add_dialect(one)


def run(arguments: argparse.Namespace) -> int:
    out = local_path(arguments.out)
    if os.path.exists(out) and not os.path.isdir(out):
        raise ValueError(f"{out} is a file. The last argument is the folder to write to.")
    options = {name: value for name in _OPTIONS if (value := getattr(arguments, name, None)) is not None}
    if arguments.format == "csv":
        options |= dialect_of(arguments) | {"dtypes": dict(arguments.dtype or ())}
    converter, _ = _SOURCES[arguments.format]
    written = {name: _summary(paths) for name, paths in converter(arguments.source, out, **options).items()}
    if arguments.json:
        say_json(written)
        return 0
    for name, found in written.items():
        shards = f"{counted(len(found['shards']), 'shard')}, {size_text(found['bytes'])}"
        say(f"{os.path.join(out, name)}-*: {counted(found['records'], 'record')} in {shards}")
    return 0


def _summary(paths: list[str]) -> dict[str, Any]:
    shards = find_shards(paths)
    read_sidecars(shards, None, None)
    records, size = sum(shard.count or 0 for shard in shards), sum(shard.size for shard in shards)
    return {"shards": paths, "records": records, "bytes": size}
