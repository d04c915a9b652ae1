"""The sequences that `pack` joins, as ragged columns, whatever form the samples have."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from torch_tfrecord.columns import Columns, Ragged
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, quote, quote_some
from torch_tfrecord.padding import Padding, PadRule, with_pads
from torch_tfrecord.stages.chunk import Chunk, Chunks
from torch_tfrecord.stages.job import Job
from torch_tfrecord.tensors.arrays import to_array
from torch_tfrecord.tensors.sample import Block, padding_of

_NO_PAD = PadRule(0, 1, "int64", ())


def as_tokens(job: Job, chunks: Iterable[Chunk], keys: tuple[str, ...] | None) -> Chunks:
    """Chunks of just the `keys`, without the samples in which they are empty."""
    padding: Padding = {}
    fixed = set() if keys else _declared_lengths(job)
    for chunk in chunks:
        try:
            if not padding:
                rules = chunk.items.padding if isinstance(chunk.items, Block) else padding_of(_dicts(chunk))
                rules = with_pads(rules, job.pad)
                names = keys or _variable_keys(chunk, fixed)
                padding = {name: rules.get(name) or _NO_PAD for name in names}
            _require_fixed(chunk, {name for name, _ in fixed} - padding.keys(), fixed)
            columns: Columns = {name: _column(chunk, name) for name in padding}
            _require_equal(columns)
        except BadRow as bad:
            raise job.locate(chunk.origins, bad) from None
        yield chunk._replace(items=Block(columns, padding)).kept(lengths_of(columns) > 0)


def lengths_of(columns: Columns) -> Array:
    column = next(iter(columns.values()))
    assert isinstance(column, Ragged)
    return column.lengths


def _dicts(chunk: Chunk) -> list[Any]:
    samples = chunk.as_list()
    for row, sample in enumerate(samples):
        if not isinstance(sample, Mapping):
            raise BadRow(row, f"pack() joins the keys of dicts, but the item is a {type(sample).__name__}.")
    return samples


def _declared_lengths(job: Job) -> set[tuple[str, int]]:
    """The names of the features that are lists of a fixed length, each with that length."""
    storages = [(name, spec.storage) for source in job.own_sources for name, spec in source.codec.features.items()]
    shapes = [(name, storage.decoded[1]) for name, storage in storages if not (storage.many or storage.steps)]
    return {(name, shape[0]) for name, shape in shapes if shape and len(shape) == 1}


def _variable_keys(chunk: Chunk, fixed: set[tuple[str, int]]) -> list[str]:
    (sample,) = _dicts(chunk.cut(0, 1))
    names = [name for name, value in sample.items() if _varies(name, value, fixed)]
    if isinstance(chunk.items, Block):  # an empty list of words looks like one of numbers
        names = [name for name in names if not isinstance(sample[name], list)]
    if not names:
        cause = f"pack() found no list of numbers whose length varies, among: {quote_some(map(str, sample))}."
        raise BadRow(0, f"{cause} Declare one as VarLen, or pass keys=.")
    return names


def _varies(name: str, value: Any, fixed: set[tuple[str, int]]) -> bool:
    return _is_sequence(value) and (name, len(value)) not in fixed


def _require_fixed(chunk: Chunk, names: set[str], fixed: set[tuple[str, int]]) -> None:
    """A function may have changed a key that was left out, so that only the first sample had the declared length."""
    for row, sample in enumerate(_dicts(chunk) if names and isinstance(chunk.items, list) else ()):
        for name in names:
            if _varies(name, sample.get(name), fixed):
                cause = f"{quote(name)} is declared with a fixed length, but varies."
                raise BadRow(row, f"{cause} Tell pack() whether to join it, with keys=.")


def _is_sequence(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(item, int | float) or _is_array(item, 0) for item in value[:1])
    return _is_array(value, 1)


def _is_array(value: Any, axes: int) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | np.number | np.bool_) and value.ndim == axes


def _column(chunk: Chunk, name: str) -> Ragged:
    column = chunk.items.columns.get(name) if isinstance(chunk.items, Block) else None
    if isinstance(column, Ragged) and isinstance(column.items, np.ndarray) and column.items.ndim == 1:
        return column
    if isinstance(column, np.ndarray) and column.ndim == 2:
        return Ragged(column.reshape(-1), np.full(len(column), column.shape[1]))
    if isinstance(column, list) and all(isinstance(row, np.ndarray) and row.ndim == 1 for row in column):
        rows = column
    else:
        rows = [_sequence(row, sample, name) for row, sample in enumerate(_dicts(chunk))]
    return Ragged(np.concatenate([row for row in rows if len(row)] or rows), np.array(list(map(len, rows))))


def _sequence(row: int, sample: Mapping[str, Any], name: str) -> Array:
    if name not in sample:
        raise BadRow(row, f"pack() joins {quote(name)}, but the sample has: {quote_some(map(str, sample))}.")
    value = sample[name]
    if not _is_sequence(value):
        raise BadRow(row, f"pack() joins lists of numbers, which {quote(name)} is not. Leave it out of keys=.")
    value = torch.tensor(value) if isinstance(value, list | tuple) else value
    array = to_array(value) if isinstance(value, torch.Tensor) else value
    if array is None:
        cause = f"pack() cannot join {quote(name)}, which is sparse, is on a GPU, has a gradient or has a rare dtype."
        raise BadRow(row, f"{cause} Convert it, or leave it out of keys=.")
    return array


def _require_equal(columns: Columns) -> None:
    (first, *others), lengths = columns, lengths_of(columns)
    for name in others:
        own = lengths_of({name: columns[name]})
        if (own != lengths).any():
            row = int((own != lengths).argmax())
            cause = f"{quote(first)} has {lengths[row]} values and {quote(name)} has {own[row]}."
            raise BadRow(row, f"{cause} The keys that pack() joins must be equally long: name them with keys=.")
