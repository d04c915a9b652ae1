"""Turns the samples that reach `pack`, whatever their form, into ragged columns of just the keys to join.

The values of those keys are called tokens. This is also where keys and pads are checked, before the first row.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from torch_tfrecord.columns import RaggedColumn
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, quote, quote_some
from torch_tfrecord.padding import PAD_WITH_ZEROS, Padding, ask_for_pads, doubt_about, require_known_names, with_pads
from torch_tfrecord.stages.base import Context
from torch_tfrecord.stages.chunk import Chunk, Chunks
from torch_tfrecord.tensors.conversion import numbers_as_tensor, to_array
from torch_tfrecord.tensors.sample import SampleColumns, padding_of

ADDED_KEYS = ("segment_ids", "positions")

# The features that are declared as lists of a fixed length, as pairs of a name and that length.
_FixedLengths: TypeAlias = set[tuple[str, int]]


def token_counts(chunk: Chunk) -> dict[str, Array]:
    """Return for each key how many tokens each sample has, in a chunk from `as_tokens`."""
    assert isinstance(chunk.items, SampleColumns)
    return {name: column.lengths for name, column in chunk.items.columns.items() if isinstance(column, RaggedColumn)}


def as_tokens(
    context: Context, keys: tuple[str, ...] | None, padded: tuple[str, ...], by_key: bool, chunks: Iterable[Chunk]
) -> Chunks:
    """Yield chunks with a ragged column for each of `keys`, and without the samples in which all those are empty.

    Without `keys`, the first sample chooses them. `padded` are the keys that `pack(pad=)` names. With `by_key`,
    each key has rows of its own length, so the keys of a sample need not be equally long.
    """
    padding: Padding = {}  # of the keys to join, once they are known
    fixed = set() if keys else _declared_lengths(context)
    checked: list[tuple[list[str], Padding]] = []  # the column names and pads of earlier chunks, which seldom differ
    for chunk in chunks:
        try:
            columnar = chunk.items if isinstance(chunk.items, SampleColumns) else None
            found = columnar.padding if columnar else padding_of(_dicts(chunk))
            kind = (list(columnar.columns) if columnar else [], found)
            if is_new := kind not in checked:
                checked.append(kind)
            names = tuple(padding) or keys or _variable_keys(chunk, fixed)
            if (is_new or not columnar) and not by_key:
                _require_no_others(_dicts(chunk.cut(0, 1) if columnar else chunk), None if keys else names, fixed)
            columns = {name: _column(chunk, name) for name in names}
            if not by_key:
                _require_equal_lengths(columns)
        except BadRow as bad:
            raise context.locate(chunk.origins, bad) from None
        if is_new:
            rules = _pad_rules(with_pads(found, context.hints.pad), names, padded)
            if len(names) > 1:
                # If a function stands before the next batch, that batch's pad= may name a key that is yet to be made.
                pad = context.hints.pad if context.hints.try_joining else None
                require_known_names(with_pads(found, pad), chunk.cut(0, 1).as_list()[0])
            padding = padding or rules
        tokens = chunk._replace(items=SampleColumns(dict(columns), padding))
        yield tokens.kept(np.any([column.lengths for column in columns.values()], axis=0))


def _pad_rules(rules: Padding, names: Sequence[str], padded: Sequence[str]) -> Padding:
    """Return the rule for each key to join.

    A sole key may be padded with 0 unasked, since "segment_ids" shows where. Among several keys one is likely the
    labels, for which 0 is a real value, so a doubtful pad is refused.
    """
    if unknown := [name for name in padded if name not in names]:
        raise ValueError(f"pad= names {quote(unknown[0])}, but pack() joins: {quote_some(names)}. Correct the name.")
    doubts = {name: doubt for name in names if (doubt := doubt_about(name, rules))}
    if doubts and len(names) > 1:
        raise ask_for_pads(doubts, "pack()")
    return {name: rules.get(name) or PAD_WITH_ZEROS for name in names}


def _dicts(chunk: Chunk) -> list[Any]:
    """Return the chunk's samples. Raises `BadRow` for one that is no dict."""
    samples = chunk.as_list()
    for row, sample in enumerate(samples):
        if not isinstance(sample, Mapping):
            raise BadRow(row, f"pack() joins the keys of dicts, but the item is a {type(sample).__name__}.")
    return samples


def _declared_lengths(context: Context) -> _FixedLengths:
    """Return the features of this pipeline's datasets that are lists of a fixed length, and so not sequences."""
    features = [source.format.features for source in context.pipeline_sources]
    storages = [(name, spec.storage) for specs in features for name, spec in specs.items()]
    shapes = [(name, storage.decoded[1]) for name, storage in storages if not (storage.many or storage.steps)]
    return {(name, shape[0]) for name, shape in shapes if shape and len(shape) == 1}


def _variable_keys(chunk: Chunk, fixed: _FixedLengths) -> list[str]:
    """Return the keys to join where the user gave none: those that are sequences in the first sample."""
    (sample,) = _dicts(chunk.cut(0, 1))
    names = [name for name, value in sample.items() if _varies(name, value, fixed)]
    if isinstance(chunk.items, SampleColumns):  # an empty list of words looks like one of numbers
        names = [name for name in names if not isinstance(sample[name], list)]
    if not names:
        cause = f"pack() found no list of numbers whose length varies, among: {quote_some(map(str, sample))}."
        raise BadRow(0, f"{cause} Declare one as VarLen, or pass keys=.")
    return names


def _varies(name: str, value: Any, fixed: _FixedLengths) -> bool:
    return _is_sequence(value) and (name, len(value)) not in fixed


def _require_no_others(samples: list[Any], chosen: Sequence[str] | None, fixed: _FixedLengths) -> None:
    """Refuse a key that `pack` would overwrite. If the first sample chose the keys, also refuse any other sequence."""
    for row, sample in enumerate(samples):
        for name in sample:
            if name in ADDED_KEYS:
                cause = f"pack() adds {quote(name)}, which the sample has already."
                raise BadRow(row, f"{cause} Rename it or leave it out, in a map() before pack().")
            if chosen is None or name in chosen or not _varies(name, value := sample[name], fixed):
                continue
            if not isinstance(value, list | tuple) or value:  # an empty list may be one of words
                declared = any(name == fixed_name for fixed_name, _ in fixed)
                cause = "is declared with a fixed length, but varies" if declared else "is a list in only some samples"
                raise BadRow(row, f"{quote(name)} {cause}. Tell pack() whether to join it, with keys=.")


def _is_sequence(value: Any) -> bool:
    """Whether the value is a flat list or array of numbers. A list is judged by its first item."""
    if isinstance(value, list | tuple):
        return all(isinstance(item, int | float) or _is_array(item, 0) for item in value[:1])
    return _is_array(value, 1)


def _is_array(value: Any, axes: int) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray | np.number | np.bool_) and value.ndim == axes


def _column(chunk: Chunk, name: str) -> RaggedColumn:
    """Return one key of all samples as a ragged column, without making samples where that can be avoided."""
    column = chunk.items.columns.get(name) if isinstance(chunk.items, SampleColumns) else None
    if isinstance(column, RaggedColumn) and isinstance(column.items, np.ndarray) and column.items.ndim == 1:
        return column
    if isinstance(column, np.ndarray) and column.ndim == 2:
        return RaggedColumn(column.reshape(-1), np.full(len(column), column.shape[1]))
    if isinstance(column, list) and all(isinstance(row, np.ndarray) and row.ndim == 1 for row in column):
        rows = column
    else:
        rows = [_sequence(row, sample, name) for row, sample in enumerate(_dicts(chunk))]
    return RaggedColumn(np.concatenate([row for row in rows if len(row)] or rows), np.array(list(map(len, rows))))


def _sequence(row: int, sample: Mapping[str, Any], name: str) -> Array:
    if name not in sample:
        raise BadRow(row, f"pack() joins {quote(name)}, but the sample has: {quote_some(map(str, sample))}.")
    value = sample[name]
    if not _is_sequence(value):
        raise BadRow(row, f"pack() joins lists of numbers, which {quote(name)} is not. Leave it out of keys=.")
    value = numbers_as_tensor(value) if isinstance(value, list | tuple) else value
    array = to_array(value) if isinstance(value, torch.Tensor) else value
    if array is None:
        cause = f"pack() cannot join {quote(name)}, which is sparse, is on a GPU, has a gradient or has a rare dtype."
        raise BadRow(row, f"{cause} Convert it, or leave it out of keys=.")
    return array


def _require_equal_lengths(columns: Mapping[str, RaggedColumn]) -> None:
    first, *others = columns
    expected = columns[first].lengths
    for name in others:
        lengths = columns[name].lengths
        if (lengths != expected).any():
            row = int((lengths != expected).argmax())
            cause = f"{quote(first)} has {expected[row]} values and {quote(name)} has {lengths[row]}."
            fix = "name them with keys=, or give each a length of its own, in a dict."
            raise BadRow(row, f"{cause} The keys that pack() joins must be equally long: {fix}")
