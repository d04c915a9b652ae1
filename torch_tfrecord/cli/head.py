"""`torch-tfrecord head`, which prints the first samples."""

from __future__ import annotations

import argparse
import base64
import itertools
import json
import math
import warnings
from typing import Any

import numpy as np

from torch_tfrecord.cli.inputs import add_files, add_formats, at_least, indexes_of, open_format
from torch_tfrecord.cli.output import counted, say, say_json, say_table
from torch_tfrecord.cli.preview import image_format, samples
from torch_tfrecord.dtypes import BFLOAT16, widen
from torch_tfrecord.errors import FeatureError, quote
from torch_tfrecord.formats.inference import StoredSpecs
from torch_tfrecord.formats.tfrecord import MAX_RECORD_BYTES, ExampleFormat
from torch_tfrecord.index.lookup import Indexes

# Without --full, this much is shown of an array, a list, a str and bytes.
_VALUES, _ITEMS, _CHARACTERS, _BYTES = 8, 4, 80, 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files(parser)
    parser.add_argument("-n", "--count", type=at_least(0), default=3, metavar="N", help="how many; 3 by default")
    parser.add_argument("--full", action="store_true", help="do not shorten long values")
    add_formats(parser)


def run(arguments: argparse.Namespace) -> int:
    format = open_format(arguments, skip_errors=False)
    if arguments.format == "tfrecord":
        indexes = indexes_of(format, arguments)
        indexes.check(skip_errors=True)
        try:
            stored = StoredSpecs(format, indexes).features()
            limit = arguments.max_record_bytes or MAX_RECORD_BYTES
            format = ExampleFormat(format.shards, stored, Indexes(), limit, skip_errors=True)
        except FeatureError as error:  # the payloads are then shown as bytes
            warnings.warn(str(error), stacklevel=1)
    for number, (key, sample) in enumerate(itertools.islice(samples(format), arguments.count)):
        if arguments.json:
            say_json({"_key": key} | {name: _as_json(value) for name, value in sample.items()})
            continue
        if number:
            say()
        say(key)
        say_table([(name, _as_text(value, arguments.full)) for name, value in sample.items()], indent="  ")
    return 0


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
