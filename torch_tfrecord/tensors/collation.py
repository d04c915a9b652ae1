"""Stacks samples into a batch, for `tfr.collate`, for the stages, and for a DataLoader's default collation.

There are three ways, which give the same batch. From the quickest to the slowest:

1. A DataLoader passes what it takes straight to default collation. Nobody could look at the samples, so none are
   made: it is handed a `RowPlaceholder` for each, and the batch is built already, or is cut from the columns.
2. The samples exist, but are unfilled (see `sample`). The batch is again cut from the columns that they share.
   If they were filled by key, that holds for the arrays that nobody touched.
3. Otherwise the samples' values are stacked or padded key by key, as docs/reference/batches.md says.
"""

from __future__ import annotations

import copy
from collections import UserDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from itertools import repeat
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import default_collate

from torch_tfrecord.columns import Columns, RaggedColumn, cut, cut_all, join, join_all
from torch_tfrecord.errors import BadRow, quote, quote_some
from torch_tfrecord.native import codes
from torch_tfrecord.padding import Padding, PadRule, ask_for_pads, doubt_about, require_known_names, with_pads
from torch_tfrecord.tensors import internals
from torch_tfrecord.tensors.conversion import (
    Number,
    array_as_tensor,
    list_as_tensor,
    other_axis_error,
    ragged_entries,
    ragged_from_rows,
    require_no_rounding,
    to_array,
    to_batch,
    to_tensor,
)
from torch_tfrecord.tensors.sample import Sample, SampleColumns, ensure_filled, is_dict, padding_of
from torch_tfrecord.tensors.transport import for_parent

_Slice: TypeAlias = tuple[SampleColumns, int, int]

# What `_require_length_first` remembers between batches: by key, the rule and the samples' shape that it last saw.
_ambiguous_shapes: dict[str, tuple[PadRule, torch.Size]] = {}

Lists = Mapping[str, tuple[int, Any]]  # for each list, its layout and the key of its lengths or offsets


def collate(samples: Sequence[Any], pad: Mapping[str, Any] | None = None) -> Any:
    """Stack samples into a batch, as a DataLoader does by default. Call it in a `collate_fn` of your own.

    Variable-length features are padded, and gain `"<name>_length"`. Bytes and str become lists.

    Args:
        samples: Samples or plain dicts, all with the same keys. Other items, such as tuples, are not padded.
        pad: For each key to pad, a number or a `Pad`. A key that a transform made needs one if its length varies.

    Examples:
        >>> samples = [{"labels": torch.tensor([7, 8])}, {"labels": torch.tensor([9])}]
        >>> batch = tfr.collate(samples, pad={"labels": -100})
        >>> batch["labels"].tolist(), batch["labels_length"].tolist()
        ([[7, 8], [9, -100]], [2, 1])
    """
    return for_parent(stack_samples(samples, pad))


def stack_samples(samples: Sequence[Any], pad: Mapping[str, Any] | None = None) -> Any:
    """Do what `collate` does, for a batch that is not about to leave a worker."""
    if not samples:
        raise ValueError("There are no samples to collate.")
    if not is_dict(samples[0]) and not pad:
        return _stack_non_dicts(samples)
    if not isinstance(samples[0], Mapping):
        raise TypeError(f"pad= names the keys of a dict, but a sample is a {type(samples[0]).__name__}.")
    padding = with_pads(padding_of(samples), pad)
    with _naming_the_sample():
        slices = _unfilled_slices(samples)
        if slices and all(sample._made is None for sample in samples):
            parts = [cut_all(shared.columns, start, stop) for shared, start, stop in slices]
            # Unlike `join_all`, this copies even a single part, so a change to the batch cannot reach the samples.
            joined = {name: join([part[name] for part in parts]) for name in parts[0]}
            return to_batch(joined, padding)
        if slices and all(sample._made is not None for sample in samples):
            return _stack_by_key(samples, padding, slices)
        dicts = [ensure_filled(sample) if isinstance(sample, dict) else dict(sample) for sample in samples]
        batch = _stack_by_key(dicts, padding)
    if not isinstance(samples[0], UserDict):
        return batch
    user_dict = copy.copy(samples[0])  # it keeps its class, as in torch, so that a tokenizer's batch has `.to()`
    user_dict.data = batch
    vars(user_dict).pop("_padding", None)
    return user_dict


@contextmanager
def _naming_the_sample() -> Iterator[None]:
    """Name a bad row by its place in the batch, since a sample does not know which record it came from."""
    try:
        yield
    except BadRow as bad:
        raise bad.kind(f"sample {bad.row} of a batch: {bad.cause}") from None


def _unfilled_slices(samples: Sequence[Any]) -> list[_Slice] | None:
    """Return the samples as a few `(columns, start, stop)` slices of neighbouring rows.

    Returns None if a sample is filled or is no `Sample`, if their pads differ, or if the rows are too scattered.
    """
    slices: list[_Slice] = []
    try:
        shared, start = samples[0]._shared, samples[0]._row
        row = start
        for sample in samples:
            if sample._row != row or sample._shared is not shared:
                slices.append((shared, start, row))
                shared, start, row = sample._shared, sample._row, sample._row
            row += 1
    except AttributeError:
        return None
    slices.append((shared, start, row))
    first = slices[0][0]
    alike = all(shared and shared.padding is first.padding for shared, _, _ in slices)
    return slices if alike and len(slices) <= 1 + len(samples) // 4 else None


def _stack_non_dicts(items: Sequence[Any]) -> Any:
    """Collate tuples, lists and single values as torch does, except that a list of numbers becomes one tensor.

    Torch takes each number of a list for a field of its own, and so transposes the batch. Here only a list that mixes
    ints and floats, such as [value, label], is taken for fields.
    """
    first = items[0]
    if type(first) is list and {type(field) for field in first} != {int, float}:
        items = list(map(list_as_tensor, items))
        first = items[0]
    is_plain = type(first) in (list, tuple)
    is_named_tuple = isinstance(first, tuple) and hasattr(first, "_fields")
    if (is_plain or is_named_tuple) and all(len(item) == len(first) for item in items):
        fields = list(map(stack_samples, zip(*items, strict=True)))
        return fields if is_plain else type(first)(*fields)
    try:
        return default_collate(items)  # type: ignore[arg-type]
    except RuntimeError as error:
        if "equal size" not in str(error) and "not resizable" not in str(error):
            raise
        raise RuntimeError(f"{error}. Only the values of a dict are padded: return a dict, not a tuple.") from None


# Key by key


def require_keys_alike(samples: Sequence[Mapping[str, Any]]) -> None:
    for sample in samples:
        if sample.keys() != samples[0].keys():
            names = quote_some(sorted(map(str, sample.keys() ^ samples[0].keys())))
            raise ValueError(f"Samples in one batch must have the same keys, but only some have: {names}.")


def _stack_by_key(samples: Sequence[dict[str, Any]], padding: Padding, slices: Sequence[_Slice] = ()) -> dict[str, Any]:
    """Pad or stack each key. One error names all the keys for which the user must choose a pad.

    The samples are filled, or else they are filled by key and are the rows of `slices`.
    """
    first = samples[0]
    require_keys_alike(samples)
    require_known_names(padding, first)
    batch: dict[str, Any] = {}
    doubts = {}
    for name in dict.keys(first):
        values = list(map(dict.__getitem__, samples, repeat(name)))
        if slices and EllipsisType in (kinds := set(map(type, values))):
            if len(kinds) == 1 and name not in padding and (stacked := _cut_array(name, slices)) is not None:
                batch[name] = stacked
                continue
            values = [sample[name] for sample in samples]
        values = _as_tensors(values, padding.get(name))
        shapes = {value.shape if isinstance(value, torch.Tensor) else None for value in values}
        if doubt := _why_pad_is_needed(name, values, shapes, padding):
            doubts[name] = doubt
        elif rule := _rule_to_apply(name, values, shapes, padding):
            batch |= ragged_entries(name, ragged_from_rows(name, values, rule), rule, first)
        elif None not in shapes and len(shapes) == 1:
            require_no_rounding(name, values)
            batch[name] = torch.stack(values)
        else:
            batch[name] = _collate_other_values(name, values)
    if doubts:
        raise ask_for_pads(doubts, "the dataset, batch(), bucket() or tfr.collate()")
    return batch


def _cut_array(name: str, slices: Sequence[_Slice]) -> torch.Tensor | None:
    """Return a key's batch straight from the columns, if they are arrays of one dtype and shape."""
    parts = [cut(shared.columns[name], start, stop) for shared, start, stop in slices]
    arrays = [part for part in parts if isinstance(part, np.ndarray)]
    if len(arrays) < len(parts) or len({(array.dtype, array.shape[1:]) for array in arrays}) > 1:
        return None
    return to_tensor(np.ascontiguousarray(np.concatenate(arrays)))


def _as_tensors(values: list[Any], rule: PadRule | None) -> list[Any]:
    """Turn one key's arrays and lists of numbers into tensors, and also single numbers that stand beside tensors.

    The lists of a key with a `rule` are left for the padding to convert, since it may pad two of their axes.
    """
    kinds = set(map(type, values))
    if kinds == {torch.Tensor}:
        return values
    values = list(map(array_as_tensor, values))
    if any(isinstance(value, torch.Tensor) for value in values):
        values = [list_as_tensor([value])[0] if isinstance(value, Number) else value for value in values]
    if rule or list not in kinds:
        return values
    converted = list(map(list_as_tensor, values))
    non_empty = [value for value in converted if type(value) is not list or value]
    if not non_empty or not all(isinstance(value, torch.Tensor) for value in non_empty):
        return values
    # An empty list takes its dtype and its other axes from a sample that has numbers.
    return [non_empty[0][:0] if type(value) is list else value for value in converted]


def _why_pad_is_needed(name: str, values: list[Any], shapes: set[torch.Size | None], padding: Padding) -> str:
    """Say why the user must choose a pad for these values. Returns "" if they need none, or have a trusted one."""
    if name not in padding:
        only_length_varies = len(shapes) > 1 and all(shapes) and len({shape and shape[1:] for shape in shapes}) == 1
        return doubt_about(name, padding) if only_length_varies else ""
    rule = padding[name]
    if not rule or not (doubt := doubt_about(name, padding)):
        return ""
    if not all(map(_has_length, values)) or all(map(_holds_text, values)):
        return ""
    return doubt if rule.named or rule.offsets or len(set(map(len, values))) > 1 else ""


def _rule_to_apply(name: str, values: list[Any], shapes: set[torch.Size | None], padding: Padding) -> PadRule | None:
    """Return the rule to pad these values by, or None if they are not to be padded."""
    rule = padding.get(name)
    if not rule or rule.named:
        return rule
    if not all(map(_has_length, values)):
        return None  # a transform has reduced the feature to a scalar
    if len(shapes) == 1 and (shape := next(iter(shapes))):
        _require_length_first(name, shape, rule)
    return rule


def _require_length_first(name: str, shape: torch.Size, rule: PadRule) -> None:
    """Raise if a transform has put a new axis before a feature's length, though each batch has only one shape.

    Samples of shape [1, 4] may be `audio[None]`, with a length of 4, or `boxes.view(-1, 4)`, with a length of 1. One
    batch cannot tell which. If the next such batch has [1, 7], the length is not the first axis.
    """
    if shape[0] != 1 or rule.shape is None or rule.shape_varies or len(shape) <= rule.axes + len(rule.shape):
        return
    earlier_rule, earlier_shape = _ambiguous_shapes.get(name, (rule, shape))
    _ambiguous_shapes[name] = rule, shape
    if earlier_rule is rule and earlier_shape != shape:
        del _ambiguous_shapes[name]
        raise other_axis_error(name, rule, earlier_shape[1:], shape[1:])


def _collate_other_values(name: str, values: list[Any]) -> Any:
    """Collate a key that is neither padded nor tensors of one shape. Text and uneven values stay a list."""
    if isinstance(values[0], torch.Tensor) or all(map(_holds_text, values)) or any(map(_holds_numbers, values)):
        return values
    if {type(value) for value in values} == {int, float}:  # torch would make float32 of them if an int came first
        return torch.tensor(values, dtype=torch.float64)
    try:
        return stack_samples(values)
    except ValueError as error:
        error.add_note(f"That is inside {quote(str(name))}, and pad= reaches only a sample's own keys: move it up.")
        raise


def _has_length(value: Any) -> bool:
    return isinstance(value, list) or bool(getattr(value, "ndim", 0))


def _holds_numbers(value: Any) -> bool:
    return type(value) is list and any(isinstance(item, int | float) or _holds_numbers(item) for item in value[:1])


def _holds_text(value: Any) -> bool:
    return isinstance(value, bytes | str) or (isinstance(value, list) and all(map(_holds_text, value)))


# What a dataset's iterator hands to a DataLoader that passes it straight to default collation


class RowPlaceholder:
    """Takes the place of all the samples of one batch. This one object is handed out once for each of them."""

    __slots__ = ("rows",)

    def __init__(self, rows: SampleColumns) -> None:
        self.rows = rows


def _collate_placeholders(placeholders: Sequence[RowPlaceholder]) -> Any:
    rows = placeholders[0].rows
    if isinstance(rows, BuiltBatches) and rows.size == len(placeholders):
        return for_parent(rows.batches[0]())
    with _naming_the_sample():
        return for_parent(to_batch(rows.columns, rows.padding))


class ItemHolder:
    """Holds any item, such as a tuple, so that default collation, which goes by type, passes it to our `collate`."""

    __slots__ = ("item",)

    def __init__(self, item: Any) -> None:
        self.item = item


def _collate_held_items(holders: Sequence[ItemHolder]) -> Any:
    return collate([holder.item for holder in holders])


internals.register_collation({Sample: collate, RowPlaceholder: _collate_placeholders, ItemHolder: _collate_held_items})


# Batches that native threads have built, on their way to the stage or the loader that would have stacked them


class BuiltBatches(SampleColumns):
    """Samples that are already stacked, `size` to a batch, as `batch(size, pad=pad)` would stack them.

    To the stages on the way they are samples like any others. If one cuts inside a batch, as at the end of an epoch
    of a set size, that batch is taken apart into columns again. Each of `batches` is a `core.BuiltBatch`.
    """

    by_key = False

    def __init__(self, batches: list[Any], size: int, pad: Any, lists: Lists, padding: Padding) -> None:
        self.batches, self.size, self.pad, self._lists, self.padding = batches, size, pad, lists, padding

    @cached_property
    def columns(self) -> Columns:  # type: ignore[override]
        return join_all([as_columns(batch(), self._lists) for batch in self.batches])

    def cut(self, start: int, stop: int) -> SampleColumns:
        first, last = start // self.size, -(-stop // self.size)
        cuts_inside = start % self.size or (stop % self.size and last <= len(self.batches))
        if cuts_inside:  # another cut will need the rest of the batch, which can be called only once
            self.batches[last - 1 : last] = map(cache, self.batches[last - 1 : last])
        part = BuiltBatches(self.batches[first:last], self.size, self.pad, self._lists, self.padding)
        if cuts_inside:
            return SampleColumns(part.columns, self.padding).cut(start % self.size, stop - first * self.size)
        return part


def as_columns(batch: dict[Any, Any], lists: Lists) -> Columns:
    """Return the columns of one built batch. They share its memory, unless they were padded."""
    columns: dict[Any, Any] = {
        key: to_array(value) if isinstance(value, torch.Tensor) else value for key, value in batch.items()
    }
    for name, (layout, key) in lists.items():
        items, lengths = columns[name], columns.pop(key)
        if layout == codes.WITH_OFFSETS:
            lengths = np.diff(lengths)
        elif layout == codes.PADDED:
            items = items[np.arange(items.shape[1]) < lengths[:, None]]
        columns[name] = RaggedColumn(items, lengths)
    return columns
