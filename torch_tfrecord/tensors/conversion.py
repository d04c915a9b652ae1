"""Columns as batches of tensors, or as samples' values. A tensor that is kept holds only its own memory."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torch_tfrecord.columns import SMALL_BYTES, Column, Columns, Pieces, Ragged, cut, stack_if_alike
from torch_tfrecord.dtypes import BFLOAT16, Array
from torch_tfrecord.errors import BadRow
from torch_tfrecord.padding import Padding, PadRule, require_known_names
from torch_tfrecord.tensors.arrays import to_tensor, to_tensors
from torch_tfrecord.tensors.padded import from_rows, in_batch, items_of


def to_batch(columns: Columns, padding: Padding) -> dict[str, Any]:
    """Raises `BadRow` for a row that is too long to pad."""
    require_known_names(padding, columns)
    batch: dict[str, Any] = {}
    for name, column in columns.items():
        if name in padding or not isinstance(column, np.ndarray):
            batch |= _entries(name, column, padding.get(name), columns)
        elif column.nbytes <= SMALL_BYTES:  # a wide table spends its time here
            batch[name] = to_tensor(column.copy())
        else:
            batch[name] = to_tensors(column)
    return batch


def _entries(name: str, column: Column, rule: PadRule | None, columns: Columns) -> dict[str, Any]:
    column = column.whole if isinstance(column, Pieces) else column
    if not rule:
        return {name: to_tensors(stack_if_alike(column) if isinstance(column, list) else column)}
    if rule.axis or not isinstance(column, Ragged):
        column = from_rows(name, list(map(row_reader(column, rule), range(len(column)))), rule)
    return in_batch(name, column, rule, columns)


def to_batches(columns: Columns, padding: Padding, size: int) -> list[dict[str, Any]]:
    """`to_batch` for each `size` rows, and for any that are left. A `BadRow` counts from the first of them all."""
    return assemble(*prepare(columns, padding, size))


def prepare(columns: Columns, padding: Padding, size: int) -> tuple[dict[str, Any], range]:
    """For each key of the batches, a list of its values or else an array to cut; and the batches' first rows."""
    require_known_names(padding, columns)
    starts = range(0, len(next(iter(columns.values()), ())), size)
    parts: dict[str, Any] = {}
    for name, column in columns.items():
        rule = padding.get(name)
        if not rule and isinstance(column, np.ndarray):
            parts[name] = column
            continue
        for start in starts:
            try:
                entries = _entries(name, cut(column, start, start + size), rule, columns)
            except BadRow as bad:
                bad.row += start
                raise
            for key, value in entries.items():
                parts.setdefault(key, []).append(value)
    return parts, starts


def assemble(parts: dict[str, Any], starts: range) -> list[dict[str, Any]]:
    cuts = [slice(start, start + starts.step) for start in starts]
    lists = [part if type(part) is list else _cut_up(part, cuts) for part in parts.values()]
    return [dict(zip(parts, values, strict=True)) for values in zip(*lists, strict=True)]


def _cut_up(array: Array, cuts: list[slice]) -> list[Any]:
    even = len(cuts) and cuts[-1].stop == len(array)  # then NumPy's own loop does the cutting
    pieces = array.reshape(len(cuts), cuts[0].stop, *array.shape[1:]) if even else map(array.__getitem__, cuts)
    if array.nbytes > SMALL_BYTES * len(cuts) or array.dtype == BFLOAT16:
        return list(map(to_tensors, pieces))
    return list(map(torch.from_numpy, map(np.ndarray.copy, pieces)))  # a wide table spends its time here


def row_reader(column: Column, rule: PadRule | None) -> Callable[[int], Any]:
    """Gives a row as a sample holds it, unpadded."""
    column = column.whole if isinstance(column, Pieces) else column
    if isinstance(column, np.ndarray) and len(column) > 1:
        wrap = to_tensor if column.dtype == BFLOAT16 else torch.from_numpy
        return lambda row: wrap(column[row, ...].copy())
    if isinstance(column, np.ndarray):
        return lambda row: to_tensors(column[row, ...])
    if isinstance(column, list):
        return lambda row: to_tensors(column[row])
    assert rule
    items, bounds = column.items, list(itertools.pairwise(column.bounds()))
    if isinstance(items, Ragged):
        read_step = row_reader(items, rule)
        return lambda row: list(map(read_step, range(*bounds[row])))
    return lambda row: to_tensors(items_of(items[slice(*bounds[row])], rule))
