"""The way back: whatever a user's function has made, samples or batches, as columns of NumPy arrays and text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torch_tfrecord.columns import Column, Columns, RaggedColumn, stack_if_alike, unsplit
from torch_tfrecord.tensors.sample import SampleColumns, is_dict, padding_of


def columns_of(samples: SampleColumns | list[Any], flatten: bool = True) -> Columns:
    """Return the columns of some samples. Where a sample lacks a key, its row is None. See `_fields` for `flatten`."""
    if isinstance(samples, SampleColumns):
        return samples.columns
    rows = [_fields(sample) if flatten else sample for sample in samples]
    padding = padding_of(samples) if isinstance(samples[0], Mapping) else {}
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: _column([_plain(row.get(name)) for row in rows], bool(padding.get(name))) for name in names}


def columns_of_batch(batch: Any, size: int) -> Columns:
    """Return the columns of a batch of `size` samples, without the padding that its lengths or offsets tell of."""
    if type(batch) is list and (all(map(is_dict, batch)) or {*map(type, batch)} in ({tuple}, {str}, {bytes})):
        return columns_of(batch)  # a list of samples. Any other list is what tuples are collated to.
    fields = {name: _plain(value) for name, value in _fields(batch).items()}
    columns: dict[str, Any] = {
        name: value for name, value in fields.items() if isinstance(value, list) or np.ndim(value)
    }
    for name, values in list(columns.items()):
        lengths, offsets = columns.get(f"{name}_length"), columns.get(f"{name}_offsets")
        if isinstance(offsets, np.ndarray) and offsets.ndim == 1 and offsets[-1:].tolist() == [len(values)]:
            columns[name] = RaggedColumn(values, np.diff(columns.pop(f"{name}_offsets")))
        elif isinstance(lengths, np.ndarray) and getattr(values, "ndim", 0) > 1 and lengths.shape == values.shape[:1]:
            is_value = np.arange(values.shape[1]) < lengths[:, None]
            if lengths.max() <= values.shape[1]:
                columns[name] = RaggedColumn(values[is_value], columns.pop(f"{name}_length"))
    sizes = set(map(len, columns.values()))
    if len(sizes) != 1 or (type(batch) is list and sizes != {size}):
        raise ValueError("A function has made batches that have no row for each sample. Look at the chain before it.")
    return columns


def without_packing_pads(columns: Columns) -> Columns:
    """Return the columns of packed rows as lists, without what their segment ids mark as padding."""
    arrays = {name: unsplit(column) for name, column in columns.items()}
    unpadded = dict(columns)
    for name, rows in arrays.items():
        ids = arrays.get(
            f"{name.removesuffix('_segment_ids').removesuffix('_positions')}_segment_ids", arrays.get("segment_ids")
        )
        if isinstance(rows, np.ndarray) and isinstance(ids, np.ndarray) and rows.shape == ids.shape and rows.ndim == 2:
            unpadded[name] = RaggedColumn(rows[ids != 0], np.count_nonzero(ids, axis=1))
    return unpadded


def _fields(item: Any, name: str = "") -> dict[str, Any]:
    """Give each value in an item a name: "a/b" in nested dicts, its place in a tuple, or "value" if it is alone."""
    if type(item) is list and not name and any(isinstance(one, torch.Tensor | np.ndarray | Mapping) for one in item):
        item = tuple(item)
    if not isinstance(item, Mapping | tuple):
        return {name or "value": item}
    keys = item if isinstance(item, Mapping) else getattr(item, "_fields", range(len(item)))
    pairs = zip(keys, item.values() if isinstance(item, Mapping) else item, strict=True)
    inner = (_fields(value, f"{name}/{key}" if name else str(key)) for key, value in pairs)
    return {key: value for fields in inner for key, value in fields.items()}


def _plain(value: Any) -> Any:
    """Return numbers as an array, and other lists item by item. Any other value stays as it is."""
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, int | float | np.number | np.bool_):
        return value if (array := np.asarray(value)).dtype.hasobject else array
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "biufc":
        return _plain(value.tolist())
    if not isinstance(value, list | tuple):
        return value
    if value and all(isinstance(item, int | float) for item in value):
        return np.array(value)
    return stack_if_alike(items) if _are_arrays(items := list(map(_plain, value))) else items


def _column(rows: list[Any], is_padded: bool) -> Column:
    """`is_padded` says that the rows' lengths vary, even if these happen to be equal."""
    if not _are_arrays(rows):
        return rows
    if is_padded and all(row.ndim and row.shape[1:] == rows[0].shape[1:] for row in rows):
        return RaggedColumn(np.concatenate(rows), np.array(list(map(len, rows))))
    return stack_if_alike(rows) if len({row.dtype for row in rows}) == 1 else rows


def _are_arrays(values: Sequence[Any]) -> bool:
    return all(isinstance(value, np.ndarray) for value in values)
