"""Samples into a batch. DataLoader's default collation comes here for our samples."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

from torch_tfrecord import columns
from torch_tfrecord.datasets.sample import Block, Sample
from torch_tfrecord.datasets.tensors import Padding, add_lengths, to_batch
from torch_tfrecord.datasets.transport import for_parent
from torch_tfrecord.dtypes import FLOATS, INTEGERS, DoesNotFit, cast
from torch_tfrecord.errors import quote, quote_some
from torch_tfrecord.features import Pad

_WITH_ZEROS = Pad(0, 1, "", None)  # for what no spec describes


def collate(samples: Sequence[Any]) -> Any:
    """Stack samples as a DataLoader does by default, for use in a `collate_fn` of your own.

    Variable-length features are padded and gain `"<name>_length"`. So are the tensors of plain dicts, where
    they differ in their first axis alone. Others that differ in shape stay a list.
    """
    return for_parent(stack_samples(samples))


def stack_samples(samples: Sequence[Any]) -> Any:
    if not samples:
        raise ValueError("There are no samples to collate.")
    first = samples[0]
    if type(first) not in (Sample, dict):
        return _by_torch(list(samples))
    if runs := _untouched_runs(samples):
        parts = [columns.cut_all(block.columns, start, stop) for block, start, stop in runs]
        return to_batch({name: columns.join([part[name] for part in parts]) for name in parts[0]}, runs[0][0].padding)
    rows = [sample._open() if type(sample) is Sample else sample for sample in samples]
    return _by_key(rows, next((sample._padding for sample in samples if type(sample) is Sample), {}))


def _by_torch(values: list[Any]) -> Any:
    try:
        return default_collate(values)
    except RuntimeError as error:
        if "equal size" not in str(error) and "not resizable" not in str(error):
            raise
        raise RuntimeError(f"{error}. Only the values of a dict are padded: return a dict, not a tuple.") from None


def _untouched_runs(samples: Sequence[Any]) -> list[tuple[Block, int, int]] | None:
    """The samples as a few runs of neighbouring rows, if nobody has looked at any of them."""
    runs: list[tuple[Block, int, int]] = []
    try:
        block, start = samples[0]._block, samples[0]._row
        row = start
        for sample in samples:
            if sample._row != row or sample._block is not block:
                runs.append((block, start, row))
                block, start, row = sample._block, sample._row, sample._row
            row += 1
    except AttributeError:
        return None
    runs.append((block, start, row))
    first = runs[0][0]
    alike = first and all(block and block.padding is first.padding for block, _, _ in runs)
    return runs if alike and len(runs) <= 1 + len(samples) // 4 else None


def _by_key(rows: list[Mapping[str, Any]], padding: Padding) -> dict[str, Any]:
    first, batch = rows[0], dict[str, Any]()
    for row in rows:
        if row.keys() != first.keys():
            names = quote_some(sorted(map(str, row.keys() ^ first.keys())))
            raise ValueError(f"Samples in one batch must have the same keys, but only some have: {names}.")
    for name in first:
        values = [_as_tensor(row[name]) for row in rows]
        pad = padding.get(name)
        if name not in padding and not _stackable(values, 0) and _stackable(values, 1):
            pad = _WITH_ZEROS
        if pad and all(isinstance(value, list) or getattr(value, "ndim", 0) for value in values):
            # A transform may have made one tensor of a list of steps.
            nested = pad.axes == 2 and all(isinstance(value, list) for value in values)
            try:
                batch[name], lengths = (_padded_steps if nested else _padded)(values, pad)
            except DoesNotFit as error:
                fix = "Keep a dtype that holds its pad=, or use a new key, which is padded with 0."
                raise ValueError(f"feature {quote(name)} cannot be padded: {error}. {fix}") from None
            add_lengths(batch, name, lengths, first)
        else:
            batch[name] = _stacked(values)
    return batch


def _as_tensor(value: Any) -> Any:
    return torch.tensor(np.ascontiguousarray(value).reshape(value.shape)) if _is_numeric_array(value) else value


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def _stackable(values: list[Any], axis: int) -> bool:
    """Whether they are tensors that agree in shape from `axis` on."""
    if not all(isinstance(value, torch.Tensor) and value.ndim >= axis for value in values):
        return False
    return len({value.shape[axis:] for value in values}) == 1


def _holds_text(value: Any) -> bool:
    return isinstance(value, bytes | str) or (isinstance(value, list) and all(map(_holds_text, value)))


def _stacked(values: list[Any]) -> Any:
    if isinstance(values[0], torch.Tensor):
        return torch.stack(values) if _stackable(values, 0) else values
    if all(map(_holds_text, values)):
        return values
    return stack_samples(values) if type(values[0]) is dict else _by_torch(values)


def _padded_steps(rows: list[list[Any]], pad: Pad) -> tuple[Any, list[torch.Tensor]]:
    counts = [len(row) for row in rows]
    steps, (widths,) = _padded([_as_tensor(step) for row in rows for step in row], pad)
    padded, lengths = _padded([steps[start:stop] for start, stop in pairwise([0, *accumulate(counts)])], pad)
    return padded, [*lengths, pad_sequence(list(widths.split(counts)), batch_first=True)]


def _padded(rows: list[Any], pad: Pad) -> tuple[Any, list[torch.Tensor]]:
    counts = [len(row) for row in rows]
    lengths = [torch.tensor(counts, dtype=torch.int64)]
    rows = [_numbers_as_tensor(row) for row in rows]
    filled = [row for row in rows if len(row)] or [row for row in rows if torch.is_tensor(row)][:1]
    if not filled and pad.shape is not None:  # only the spec can say what the rows would have held
        filled = [torch.empty((0, *pad.shape), dtype=getattr(torch, pad.dtype))]
    if not _stackable(filled, 1):
        return [list(row) for row in rows], lengths
    dtype = functools.reduce(torch.promote_types, {row.dtype for row in filled})
    if pad.value and (kind := str(dtype).removeprefix("torch.")) != pad.dtype and kind in INTEGERS + FLOATS:
        cast(np.array(pad.value), kind)  # torch would wrap it round
    padded = filled[0].new_full((len(rows), max(counts, default=0), *filled[0].shape[1:]), pad.value, dtype=dtype)
    for place, row in enumerate(rows):
        if len(row):
            padded[place, : len(row)] = row
    return padded, lengths


def _numbers_as_tensor(row: Any) -> Any:
    return torch.tensor(row) if isinstance(row, list) and row and isinstance(row[0], int | float) else row


class Unseen:
    """Stands for each row of some columns in turn, where a DataLoader passes them straight to default collation.

    Nobody can look at such samples or keep them, so they need not be made, and their batch need not be a copy.
    """

    __slots__ = ("columns", "padding", "taken")

    def __init__(self, decoded: columns.Columns, padding: Padding) -> None:
        self.columns, self.padding, self.taken = decoded, padding, 0


def _collate_unseen(samples: Sequence[Unseen], *, collate_fn_map: Any = None) -> Any:
    parts = []
    for rows, run in groupby(samples):
        start, rows.taken = rows.taken, rows.taken + len(list(run))
        parts.append(columns.cut_all(rows.columns, start, rows.taken))
    return for_parent(to_batch(columns.join_all(parts), samples[0].padding))


def _collate_hook(samples: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    return collate(samples)


default_collate_fn_map[Sample] = _collate_hook
default_collate_fn_map[Unseen] = _collate_unseen
