"""Columns as a batch of tensors, or as one value for each sample."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
import torch

from torch_tfrecord.columns import Column, Columns, Ragged, stack_if_alike
from torch_tfrecord.dtypes import BFLOAT16, Array, cast
from torch_tfrecord.features import Pad
from torch_tfrecord.native import core

Padding: TypeAlias = Mapping[str, Pad | None]  # None for a feature that is never padded
LENGTH_SUFFIXES = ("_length", "_step_length")


def to_tensor(array: Array) -> torch.Tensor:
    if array.dtype.kind == "V" and array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def add_lengths(batch: dict[str, Any], name: str, lengths: list[torch.Tensor], taken: Mapping[str, Any]) -> None:
    """A feature that already has such a name keeps it."""
    for suffix, values in zip(LENGTH_SUFFIXES, lengths, strict=False):
        if name + suffix not in taken:
            batch[name + suffix] = values


def to_batch(columns: Columns, padding: Padding) -> dict[str, Any]:
    batch: dict[str, Any] = {}
    for name, column in columns.items():
        if isinstance(column, np.ndarray):
            batch[name] = to_tensor(column)
        elif isinstance(column, list):
            batch[name] = _tensors(stack_if_alike(column))
        else:
            pad = padding[name]
            assert pad is not None
            values, lengths = _padded(column, pad)
            batch[name] = _tensors(values)
            add_lengths(batch, name, [torch.from_numpy(length) for length in lengths], columns)
    return batch


def to_values(column: Column, pad: Pad | None) -> list[Any]:
    """Each row as a sample holds it: unpadded, and a view of the column."""
    if isinstance(column, np.ndarray):
        return list(to_tensor(column).unbind())
    if isinstance(column, list):
        return [_tensors(item) for item in column]
    items, rows = column.items, itertools.pairwise(column.bounds())
    if isinstance(items, np.ndarray):
        values = to_tensor(items).split_with_sizes(column.lengths.tolist())
        # Where items have no set shape, an empty row must not borrow one from its neighbours.
        return [row if len(row) else [] for row in values] if pad and pad.shape is None else list(values)
    if isinstance(items, list):
        return [_tensors(stack_if_alike(items[start:stop])) for start, stop in rows]
    steps = to_values(items, pad)
    return [steps[start:stop] for start, stop in rows]


def _tensors(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return to_tensor(value)
    if isinstance(value, list) and value and not isinstance(value[0], bytes | str):
        return [_tensors(item) for item in value]
    return value


def _padded(column: Ragged, pad: Pad) -> tuple[Any, list[Array]]:
    """The rows as one array, or as lists where their items do not stack, and the lengths of each padded axis."""
    items, lengths = column.items, [column.lengths]
    if isinstance(items, Ragged):
        items, (widths,) = _padded(items, pad)
        lengths.append(_pad(widths, column.lengths, 0))
    if isinstance(items, list):
        items = stack_if_alike(items)
    elif pad.shape is None and not len(items):
        items = []
    if isinstance(items, np.ndarray):
        return _pad(items, column.lengths, pad.value), lengths
    assert isinstance(items, list)
    return [items[start:stop] for start, stop in itertools.pairwise(column.bounds())], lengths


def _pad(items: Array, lengths: Array, pad: Any) -> Array:
    shape = len(lengths), int(lengths.max(initial=0)), *items.shape[1:]
    out = np.empty(shape, items.dtype)
    if out.size:
        core.pad_rows(np.ascontiguousarray(items), lengths, math.prod(shape[2:]) * items.itemsize, out)
    if pad:
        filler = cast(np.array(pad), "bfloat16") if items.dtype == BFLOAT16 else np.array(pad).astype(items.dtype)
        out[np.arange(shape[1]) >= lengths[:, None]] = filler
    return out
