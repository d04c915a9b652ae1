"""Samples into a batch. DataLoader's default collation comes here for our samples."""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby, repeat
from typing import Any

import torch
from torch.utils.data import default_collate

from torch_tfrecord import columns
from torch_tfrecord.errors import BadRow, quote, quote_some
from torch_tfrecord.padding import Padding, PadRule, ask_for_pads, doubt_about, require_known_names, with_pads
from torch_tfrecord.tensors import internals
from torch_tfrecord.tensors.conversion import (
    Number,
    as_tensor,
    from_rows,
    in_batch,
    list_as_tensor,
    other_axis,
    require_exact,
    to_batch,
)
from torch_tfrecord.tensors.sample import Sample, SampleColumns, is_dict, opened, padding_of
from torch_tfrecord.tensors.transport import for_parent

# For each key that has gained an axis, its rule and the shape of the last batch's samples whose first axis was 1.
_single_rows: dict[str, tuple[PadRule, torch.Size]] = {}


def collate(samples: Sequence[Any], pad: Mapping[str, Any] | None = None) -> Any:
    """Stack samples or plain dicts as a DataLoader does by default, for use in a `collate_fn` of your own.

    Variable-length features are padded and gain `"<name>_length"`. So are the keys that `pad` names:
    `collate(samples, pad={"labels": -100})`.
    """
    return for_parent(stack_samples(samples, pad))


def stack_samples(samples: Sequence[Any], pad: Mapping[str, Any] | None = None) -> Any:
    if not samples:
        raise ValueError("There are no samples to collate.")
    if not is_dict(samples[0]) and not pad:
        return _without_keys(samples)
    if not isinstance(samples[0], Mapping):
        raise TypeError(f"pad= names the keys of a dict, but a sample is a {type(samples[0]).__name__}.")
    padding = with_pads(padding_of(samples), pad)
    with _naming_the_sample():
        if runs := _untouched_runs(samples):
            parts = [columns.cut_all(block.columns, start, stop) for block, start, stop in runs]
            joined = {name: columns.join([part[name] for part in parts]) for name in parts[0]}
            return to_batch(joined, padding)
        batch = _by_key([opened(sample) if isinstance(sample, dict) else dict(sample) for sample in samples], padding)
    if not isinstance(samples[0], UserDict):
        return batch
    of_its_class = copy.copy(samples[0])  # as torch does, so that a tokenizer's batch has its `to`
    of_its_class.data = batch
    vars(of_its_class).pop("_padding", None)
    return of_its_class


@contextmanager
def _naming_the_sample() -> Iterator[None]:
    """Samples no longer know their records."""
    try:
        yield
    except BadRow as bad:
        raise bad.kind(f"sample {bad.row} of a batch: {bad.cause}") from None


def _without_keys(values: Sequence[Any]) -> Any:
    """As torch collates them, but that it takes a list of numbers for so many features, and so transposes it."""
    first = values[0]
    is_pair = type(first) is list and {type(item) for item in first} == {int, float}  # such as [value, label]
    if not is_pair:
        values = list(map(list_as_tensor, values)) if type(first) is list else values
        first = values[0]
    is_plain, is_named = type(first) in (list, tuple), isinstance(first, tuple) and hasattr(first, "_fields")
    if (is_plain or is_named) and all(len(value) == len(first) for value in values):
        parts = list(map(stack_samples, zip(*values, strict=True)))
        return parts if is_plain else type(first)(*parts)
    try:
        return default_collate(values)  # type: ignore[arg-type]
    except RuntimeError as error:
        if "equal size" not in str(error) and "not resizable" not in str(error):
            raise
        raise RuntimeError(f"{error}. Only the values of a dict are padded: return a dict, not a tuple.") from None


def _untouched_runs(samples: Sequence[Any]) -> list[tuple[SampleColumns, int, int]] | None:
    """The samples as a few runs of neighbouring rows, if nobody has looked at any of them."""
    runs: list[tuple[SampleColumns, int, int]] = []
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
    alike = all(block and block.padding is runs[0][0].padding for block, _, _ in runs)
    return runs if alike and len(runs) <= 1 + len(samples) // 4 else None


def require_keys_alike(rows: Sequence[Mapping[str, Any]]) -> None:
    for row in rows:
        if row.keys() != rows[0].keys():
            names = quote_some(sorted(map(str, row.keys() ^ rows[0].keys())))
            raise ValueError(f"Samples in one batch must have the same keys, but only some have: {names}.")


def _by_key(rows: list[dict[str, Any]], padding: Padding) -> dict[str, Any]:
    first, batch = rows[0], dict[str, Any]()
    require_keys_alike(rows)
    require_known_names(padding, first)
    doubts = {}
    for name in first:
        values = _as_tensors(list(map(dict.__getitem__, rows, repeat(name))), padding.get(name))
        shapes = {value.shape if isinstance(value, torch.Tensor) else None for value in values}
        if doubt := _doubt(name, values, shapes, padding):
            doubts[name] = doubt
        elif rule := _rule_for(name, values, shapes, padding):
            batch |= in_batch(name, from_rows(name, values, rule), rule, first)
        elif None not in shapes and len(shapes) == 1:
            require_exact(name, values)
            batch[name] = torch.stack(values)
        else:
            batch[name] = _others(name, values)
    if doubts:
        raise ask_for_pads(doubts, "the dataset, batch(), bucket() or tfr.collate()")
    return batch


def _as_tensors(values: list[Any], rule: PadRule | None) -> list[Any]:
    """Arrays and lists of numbers become tensors. Padding converts lists itself, since it may pad two axes."""
    kinds = set(map(type, values))
    if kinds == {torch.Tensor}:
        return values
    values = list(map(as_tensor, values))
    if any(isinstance(value, torch.Tensor) for value in values):
        values = [list_as_tensor([value])[0] if isinstance(value, Number) else value for value in values]
    if rule or list not in kinds:
        return values
    tensors = list(map(list_as_tensor, values))
    filled = [tensor for tensor in tensors if type(tensor) is not list or tensor]
    if not filled or not all(isinstance(tensor, torch.Tensor) for tensor in filled):
        return values
    return [filled[0][:0] if type(tensor) is list else tensor for tensor in tensors]


def _doubt(name: str, values: list[Any], shapes: set[torch.Size | None], padding: Padding) -> str:
    """Empty unless these values need a pad that nobody has chosen."""
    if name not in padding:
        in_first_axis = len(shapes) > 1 and all(shapes) and len({shape and shape[1:] for shape in shapes}) == 1
        return doubt_about(name, padding) if in_first_axis else ""
    rule = padding[name]
    if not rule or not (doubt := doubt_about(name, padding)):
        return ""
    if not all(map(_has_length, values)) or all(map(_holds_text, values)):
        return ""
    return doubt if rule.named or rule.offsets or len(set(map(len, values))) > 1 else ""


def _rule_for(name: str, values: list[Any], shapes: set[torch.Size | None], padding: Padding) -> PadRule | None:
    rule = padding.get(name)
    if not rule or rule.named:
        return rule
    if not all(map(_has_length, values)):
        return None  # a transform has reduced it
    if len(shapes) == 1 and (shape := next(iter(shapes))):
        _require_length_first(name, shape, rule)
    return rule


def _has_length(value: Any) -> bool:
    return isinstance(value, list) or bool(getattr(value, "ndim", 0))


def _require_length_first(name: str, shape: torch.Size, rule: PadRule) -> None:
    """In a batch of one shape, `audio[None]` looks like `boxes.view(-1, 4)` with one box. The next batch tells."""
    if shape[0] != 1 or rule.shape is None or rule.shape_varies or len(shape) <= rule.axes + len(rule.shape):
        return
    (earlier_rule, earlier), _single_rows[name] = _single_rows.get(name, (rule, shape)), (rule, shape)
    if earlier_rule is rule and earlier != shape:
        del _single_rows[name]
        raise other_axis(name, rule, earlier[1:], shape[1:])


def _others(name: str, values: list[Any]) -> Any:
    """What is neither padded nor stacked as tensors."""
    if isinstance(values[0], torch.Tensor) or all(map(_holds_text, values)) or any(map(_holds_numbers, values)):
        return values
    if {type(value) for value in values} == {int, float}:  # torch would make float32 of them if an int came first
        return torch.tensor(values, dtype=torch.float64)
    try:
        return stack_samples(values)
    except ValueError as error:
        error.add_note(f"That is inside {quote(str(name))}, and pad= reaches only a sample's own keys: move it up.")
        raise


def _holds_numbers(value: Any) -> bool:
    return type(value) is list and any(isinstance(item, int | float) or _holds_numbers(item) for item in value[:1])


def _holds_text(value: Any) -> bool:
    return isinstance(value, bytes | str) or (isinstance(value, list) and all(map(_holds_text, value)))


class Wrapped:
    """Brings an item that is no `Sample` here, where a DataLoader passes it straight to default collation."""

    __slots__ = ("item",)

    def __init__(self, item: Any) -> None:
        self.item = item


def _collate_wrapped(samples: Sequence[Wrapped]) -> Any:
    return collate([sample.item for sample in samples])


class Unseen:
    """Stands for each row of some columns in turn, where a DataLoader passes them straight to default collation.

    Nobody can look at such samples or keep them, so they need not be made.
    """

    __slots__ = ("columns", "padding", "size", "taken")

    def __init__(self, decoded: columns.Columns, padding: Padding, size: int) -> None:
        self.columns, self.padding, self.size, self.taken = decoded, padding, size, 0


def _collate_unseen(samples: Sequence[Unseen]) -> Any:
    parts = []
    for rows, run in groupby(samples):
        start, rows.taken = rows.taken, rows.taken + len(list(run))
        whole = rows.taken - start == rows.size
        parts.append(rows.columns if whole else columns.cut_all(rows.columns, start, rows.taken))
    with _naming_the_sample():
        return for_parent(to_batch(columns.join_all(parts), samples[0].padding))


internals.register_collation({Sample: collate, Unseen: _collate_unseen, Wrapped: _collate_wrapped})
