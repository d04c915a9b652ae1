"""The sequences that `pack` joins, as ragged columns, whatever form the samples have."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torch_tfrecord.columns import Columns, Ragged
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, quote, quote_some
from torch_tfrecord.padding import ZEROS, Padding, ask_for_pads, doubt_about, require_known_names, with_pads
from torch_tfrecord.stages.chunk import Chunk, Chunks
from torch_tfrecord.stages.job import Job
from torch_tfrecord.tensors.arrays import to_array
from torch_tfrecord.tensors.padded import of_numbers
from torch_tfrecord.tensors.sample import Block, padding_of

ADDED = ("segment_ids", "positions")


def as_tokens(job: Job, keys: tuple[str, ...] | None, padded: tuple[str, ...], chunks: Iterable[Chunk]) -> Chunks:
    """Chunks of just the `keys`, without the samples in which they are empty. `pack(pad=)` names the `padded`."""
    padding: Padding = {}
    fixed = set() if keys else _declared_lengths(job)
    checked: list[tuple[list[str], Padding]] = []  # the keys and rules of earlier chunks, of which there are few
    for chunk in chunks:
        try:
            block = chunk.items if isinstance(chunk.items, Block) else None
            kind = (list(block.columns), block.padding) if block else ([], padding_of(_dicts(chunk)))
            if is_new := kind not in checked:
                checked.append(kind)
            names = tuple(padding) or keys or _variable_keys(chunk, fixed)
            if is_new or not block:
                _require_no_others(_dicts(chunk.cut(0, 1) if block else chunk), None if keys else names, fixed)
            columns: Columns = {name: _column(chunk, name) for name in names}
            _require_equal(columns)
        except BadRow as bad:
            raise job.locate(chunk.origins, bad) from None
        if is_new:
            rules = _rules(with_pads(kind[1], job.pad), names, padded)
            if len(names) > 1:  # a later batch's pad= may be for a key that a function is yet to make
                require_known_names(
                    with_pads(kind[1], job.pad if job.try_joining else None), chunk.cut(0, 1).as_list()[0]
                )
            padding = padding or rules
        yield chunk._replace(items=Block(columns, padding)).kept(lengths_of(columns) > 0)


def _rules(rules: Padding, names: Sequence[str], padded: Sequence[str]) -> Padding:
    """A sole key may be padded with 0, since "segment_ids" shows where. Among several, one is likely the labels."""
    if unknown := [name for name in padded if name not in names]:
        raise ValueError(f"pad= names {quote(unknown[0])}, but pack() joins: {quote_some(names)}. Correct the name.")
    doubts = {name: doubt for name in names if (doubt := doubt_about(name, rules))}
    if doubts and len(names) > 1:
        raise ask_for_pads(doubts, "pack()")
    return {name: rules.get(name) or ZEROS for name in names}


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


def _require_no_others(samples: list[Any], joined: Sequence[str] | None, fixed: set[tuple[str, int]]) -> None:
    """No key may be overwritten. Where the first sample chose the `joined` keys, no later one may have more to join."""
    for row, sample in enumerate(samples):
        for name in sample:
            if name in ADDED:
                cause = f"pack() adds {quote(name)}, which the sample has already."
                raise BadRow(row, f"{cause} Rename it or leave it out, in a map() before pack().")
            if joined is None or name in joined or not _varies(name, value := sample[name], fixed):
                continue
            if not isinstance(value, list | tuple) or value:  # an empty list may be one of words
                declared = any(name == one for one, _ in fixed)
                cause = "is declared with a fixed length, but varies" if declared else "is a list in only some samples"
                raise BadRow(row, f"{quote(name)} {cause}. Tell pack() whether to join it, with keys=.")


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
    value = of_numbers(value) if isinstance(value, list | tuple) else value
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
