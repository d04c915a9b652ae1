"""`torch-tfrecord head`, which prints the first samples, or the records that some keys name."""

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

from torch_tfrecord.cli.inputs import add_files, add_formats, at_least, indexes_of, open_format
from torch_tfrecord.cli.output import counted, say, say_json, say_table
from torch_tfrecord.cli.preview import image_format, samples, samples_from
from torch_tfrecord.dtypes import BFLOAT16, widen
from torch_tfrecord.errors import FeatureError, quote
from torch_tfrecord.formats.base import BaseFormat
from torch_tfrecord.formats.inference import StoredSpecs
from torch_tfrecord.formats.tfrecord import MAX_RECORD_BYTES, ExampleFormat
from torch_tfrecord.index.lookup import Indexes

# Without --full, this much is shown of an array, a list, a str and bytes.
_VALUES, _ITEMS, _CHARACTERS, _BYTES = 8, 4, 80, 32
_KEY = re.compile(r"(?!\w+://[^/]*$)(?P<path>.+):(?P<number>[0-9]{1,18})", re.DOTALL)  # but not a host and its port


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
        yield from itertools.islice(samples_from(format, int(key["number"])), count)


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
