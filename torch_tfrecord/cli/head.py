"""`torch-tfrecord head`, which prints the first samples, or the records that some keys name.

The samples hold NumPy arrays where a dataset gives tensors, because torch is slow to import.
"""

from __future__ import annotations

import argparse
import base64
import itertools
import json
import math
import os
import re
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from torch_tfrecord.cli.common import (
    add_files,
    add_formats,
    at_least,
    counted,
    indexes_of,
    open_format,
    say,
    say_json,
    say_table,
)
from torch_tfrecord.columns import Column, RaggedColumn, cut, stack_if_alike
from torch_tfrecord.dtypes import BFLOAT16, widen
from torch_tfrecord.errors import DataError, FeatureError, quote
from torch_tfrecord.features import image_files
from torch_tfrecord.formats.base import BaseFormat
from torch_tfrecord.formats.inference import StoredSpecs
from torch_tfrecord.formats.tfrecord import MAX_RECORD_BYTES, ExampleFormat
from torch_tfrecord.index.lookup import Indexes
from torch_tfrecord.records import NUMBER, SHARD, Records

# Without --full, this much is shown of an array, a list, a str and bytes.
_VALUES, _ITEMS, _CHARACTERS, _BYTES = 8, 4, 80, 32
_KEY = re.compile(r"(?!\w+://[^/]*$)(?P<path>.+):(?P<number>[0-9]{1,18})", re.DOTALL)  # but not a host and its port

_SIGNATURE_BYTES = 16  # a value no longer than this is no image, even if it is a word such as "GIF89a"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files(parser, "; or the keys of records, such as train-00003:412")
    parser.add_argument("-n", "--count", type=at_least(0), metavar="N", help="how many: 3, or 1 from each key on")
    parser.add_argument("--full", action="store_true", help="do not shorten long values")
    add_formats(parser)


def run(arguments: argparse.Namespace) -> int:
    for number, (key, sample) in enumerate(_chosen(arguments)):
        if arguments.json:
            say_json({"_key": key} | {name: _as_json(value) for name, value in sample.items()})
            continue
        if number:
            say()
        say(key)
        say_table([(name, _as_text(value, arguments.full)) for name, value in sample.items()], indent="  ")
    return 0


def _chosen(arguments: argparse.Namespace) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the first samples of the files, or those that the keys name. A file's own name may look like a key."""
    keys = [key for text in arguments.files if not os.path.exists(text) and (key := _KEY.fullmatch(text))]
    count = (1 if keys else 3) if arguments.count is None else arguments.count
    if not keys:
        yield from itertools.islice(samples(_open(arguments)), count)
    elif len(keys) < len(arguments.files):
        cause = f"{quote(keys[0][0])} is a record's key, but not all of FILES are."
        raise ValueError(f"{cause} Give only files, or only keys.")
    for key in keys:
        format = _open(argparse.Namespace(**vars(arguments) | {"files": [key["path"]]}), to_seek=True)
        if len(format.shards) > 1:
            raise ValueError(f"A key names a record of one shard, but {quote(key['path'])} has {len(format.shards)}.")
        yield from itertools.islice(_samples_from(format, int(key["number"])), count)


def _open(arguments: argparse.Namespace, to_seek: bool = False) -> BaseFormat:
    """Return a format that decodes the features. With `to_seek`, text has its index's offsets too."""
    format = open_format(arguments, skip_errors=False)
    if arguments.format != "tfrecord":
        if to_seek:
            indexes_of(format, arguments).check(skip_errors=True)
        return format
    indexes = indexes_of(format, arguments)
    indexes.check(skip_errors=True)
    try:
        stored = StoredSpecs(format, indexes).features()
        return ExampleFormat(format.shards, stored, Indexes(), arguments.max_record_bytes or MAX_RECORD_BYTES, True)
    except FeatureError as error:  # the payloads are then shown as bytes
        warnings.warn(str(error), stacklevel=1)
        return format


def _as_text(value: Any, full: bool) -> str:
    """A sample's value on one line, shortened unless `full`."""
    if isinstance(value, str):
        whole = full or len(value) <= _CHARACTERS
        return quote(value) if whole else f"{quote(value[:_CHARACTERS])}... ({counted(len(value), 'character')})"
    if isinstance(value, bytes):
        if not full and (format := image_format(value)):
            return f"{format}, {counted(len(value), 'byte')}"
        shown = _CHARACTERS if value[:_CHARACTERS].isascii() and b"\0" not in value[:_CHARACTERS] else _BYTES
        return repr(value) if full or len(value) <= shown else f"{value[:shown]!r}... ({counted(len(value), 'byte')})"
    if isinstance(value, list):
        items = [_as_text(item, full) for item in (value if full else value[:_ITEMS])]
        return _listed(items, len(value)) + (f" ({counted(len(value), 'item')})" if len(items) < len(value) else "")
    array = np.asarray(value)
    values = widen(array).reshape(-1)
    numbers = [str(number) for number in (values if full else values[:_VALUES])]
    if not array.shape:
        return numbers[0]
    if array.ndim == 1 and len(numbers) == array.size:
        return _listed(numbers, array.size)
    dtype = "bfloat16" if array.dtype == BFLOAT16 else array.dtype
    return f"{_listed(numbers, array.size)} ({dtype} {list(array.shape)})"


def _listed(items: list[str], count: int) -> str:
    """The `items` in brackets, followed by "..." if they are only the first of `count`."""
    return f"[{', '.join(items if len(items) == count else [*items, '...'])}]"


def _as_json(value: Any) -> Any:
    """A sample's value for JSON. As in protobuf's JSON, bytes are in base64, and NaN and infinities are strings."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    array = widen(np.asarray(value))
    if array.dtype.kind in "biu":
        return array.tolist()
    if array.shape:
        return [_as_json(item) for item in array]
    if array.dtype.kind == "c":
        return [_as_json(array.real), _as_json(array.imag)]
    number = float(str(array[()]))  # the shortest digits that give this float32 back
    return number if math.isfinite(number) else json.dumps(number)


def samples(format: BaseFormat) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each sample with its key, in the order of the files.

    Records are decoded one by one, so a bad record after the last one that the caller takes raises nothing.
    """
    for records in format.walk(ahead=False):
        yield from _decoded_singly(format, records)


def _samples_from(format: BaseFormat, number: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Do what `samples` does, from record `number` of the first shard to that shard's end."""
    shard = format.shards[0]
    with format.cursor(shard, format.opener.for_pass()) as cursor:
        cursor.seek(number if shard.count is None else min(number, shard.count))
        if not (records := cursor.read(1)):
            cause = f"there is no record {number}: the shard has {cursor.number}, which count from 0."
            fix = "Check the key, and pass the flags that match the dataset's options."
            raise DataError(f"{cause} {fix}", path=shard.path)
        while records:
            yield from _decoded_singly(format, records)
            records = cursor.read(1)


def _decoded_singly(format: BaseFormat, records: Records) -> Iterator[tuple[str, dict[str, Any]]]:
    for row, (shard, number) in enumerate(records.table[:, [SHARD, NUMBER]].tolist()):
        columns = format.decode_or_raise(records.take([row]))
        yield f"{format.shards[shard].path}:{number}", {name: _rows(column)[0] for name, column in columns.items()}


def _rows(column: Column) -> Any:
    """The column as an array or a list, with an entry for each row."""
    if not isinstance(column, RaggedColumn):
        return column
    bounds = column.bounds()
    rows = [_rows(cut(column.items, bounds[row], bounds[row + 1])) for row in range(len(column))]
    return [
        stack_if_alike(row) if isinstance(row, list) and not isinstance(column.items, RaggedColumn) else row
        for row in rows
    ]


def image_format(value: bytes) -> str | None:
    """The name of the image file format that `value` is in, if it is in one."""
    return image_files.image_format(value) if len(value) > _SIGNATURE_BYTES else None
