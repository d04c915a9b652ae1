"""Samples as a dataset with no `features` would give them, in NumPy arrays since torch is slow to load."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from torch_tfrecord.columns import Column, Ragged, cut, stack_if_alike
from torch_tfrecord.errors import BadRow, CorruptRecordError, FeatureError
from torch_tfrecord.formats.codec import Codec
from torch_tfrecord.formats.tfrecord import MAX_RECORD_BYTES, ExampleCodec
from torch_tfrecord.records import DAMAGE, Records
from torch_tfrecord.storage.cursor import Cursor
from torch_tfrecord.storage.sidecars import Sidecars


def example_codec(payloads: Codec, sidecars: Sidecars, limit: int | None) -> ExampleCodec | None:
    """None, with a warning that says why, where the payloads cannot be read as Examples."""
    try:
        return ExampleCodec(payloads.shards, None, sidecars, limit or MAX_RECORD_BYTES, tolerant=True)
    except FeatureError as error:
        warnings.warn(str(error), stacklevel=1)
        return None


def samples(codec: Codec) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each sample with its key. They are decoded one by one, so nothing after the last one taken can fail."""
    for shard in codec.shards:
        with Cursor(shard.uncounted(), codec.framer(shard), codec.opener) as cursor:
            cursor.seek(0)
            while record := cursor.read(1):
                try:
                    columns = codec.decode(record)
                except BadRow as bad:
                    raise codec.locate(record, bad) from None
                yield f"{shard.path}:{cursor.number - 1}", {name: _rows(column)[0] for name, column in columns.items()}


def holes(records: Records) -> list[BadRow]:
    """The damaged places among records that were read tolerantly."""
    rows = np.flatnonzero(records.table[:, DAMAGE]).tolist()
    return [BadRow(row, records.payload(row).decode(), CorruptRecordError) for row in rows]


def _rows(column: Column) -> Any:
    if not isinstance(column, Ragged):
        return column
    bounds = column.bounds()
    rows = [_rows(cut(column.items, bounds[row], bounds[row + 1])) for row in range(len(column))]
    return [
        stack_if_alike(row) if isinstance(row, list) and not isinstance(column.items, Ragged) else row for row in rows
    ]
