"""Samples as a dataset with no `features` would give them, in NumPy arrays since torch is slow to load."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch_tfrecord.columns import Column, Ragged, cut, stack_if_alike
from torch_tfrecord.errors import BadRow
from torch_tfrecord.formats.base import Codec, Request
from torch_tfrecord.records import NUMBER, SHARD


def samples(codec: Codec) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each sample with its key. They are decoded one by one, so nothing after the last one taken can fail."""
    for records in codec.walk(ahead=False):
        for row, (shard, number) in enumerate(records.table[:, [SHARD, NUMBER]].tolist()):
            record = records.take([row])
            try:
                columns = codec.decode(record, Request())
            except BadRow as bad:
                raise codec.locate(record, bad) from None
            yield f"{codec.shards[shard].path}:{number}", {name: _rows(column)[0] for name, column in columns.items()}


def _rows(column: Column) -> Any:
    if not isinstance(column, Ragged):
        return column
    bounds = column.bounds()
    rows = [_rows(cut(column.items, bounds[row], bounds[row + 1])) for row in range(len(column))]
    return [
        stack_if_alike(row) if isinstance(row, list) and not isinstance(column.items, Ragged) else row for row in rows
    ]
