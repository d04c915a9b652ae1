"""Turns decoded columns into tensors: whole batches, padded where rows differ in length, or single rows for samples.

Every tensor gets memory of its own. A view would keep a whole chunk's column alive for as long as the user keeps the
tensor, so slices are copied. The values that a user's function has made are padded here too, for `collation`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from torch_tfrecord.columns import (
    SMALL_BYTES,
    Column,
    Columns,
    RaggedColumn,
    cut,
    empty,
    owned,
    stack_if_alike,
    unsplit,
)
from torch_tfrecord.dtypes import BFLOAT16, Array, DoesNotFit, cast, numpy_dtype
from torch_tfrecord.errors import BadRow, quote
from torch_tfrecord.features.images import Image, decode_one
from torch_tfrecord.native import core
from torch_tfrecord.padding import Padding, PadRule, require_known_names

# A padded array is refused if it passes both limits, unless `pad=` names its key. A system that overcommits memory
# would grant it, and then kill the process as the padding is written.
_MAX_PADDED_BYTES = 2**31
_MAX_GROWTH = 32  # times the bytes of the values

Number: TypeAlias = int | float | np.number | np.bool_


# From columns to batches and samples


def to_batch(columns: Columns, padding: Padding) -> dict[str, Any]:
    """Make one batch of all the rows. Raises `BadRow` for a row that is too long to pad."""
    require_known_names(padding, columns)
    batch: dict[str, Any] = {}
    for name, column in columns.items():
        if name in padding or not isinstance(column, np.ndarray):
            batch |= _batch_entries(name, column, padding.get(name), columns)
        elif column.nbytes <= SMALL_BYTES:  # a wide table spends its time here
            batch[name] = to_tensor(column.copy())
        else:
            batch[name] = to_tensors(column)
    return batch


def to_batches(columns: Columns, padding: Padding, size: int) -> list[dict[str, Any]]:
    """Make a batch of each `size` rows, and one of any that are left. A `BadRow` gives its row within `columns`."""
    if 0 < len(next(iter(columns.values()), ())) <= size:
        return [to_batch(columns, padding)]
    return batches_from_parts(*batch_parts(columns, padding, size))


def batch_parts(columns: Columns, padding: Padding, size: int) -> tuple[dict[str, Any], range]:
    """Do the first half of `to_batches`, the padding. The halves are apart so that a worker can stop after this one.

    Returns a part for each key of the batches, and the row at which each batch starts. A part is either a list with
    the key's finished value for each batch, or a plain column that is still to be cut into batches.
    """
    require_known_names(padding, columns)
    row_count = len(next(iter(columns.values()), ()))
    starts = range(0, row_count, size)
    parts: dict[str, Any] = {}
    for name, column in columns.items():
        rule = padding.get(name)
        if not rule and isinstance(column, np.ndarray):
            parts[name] = column
            continue
        for start in starts:
            try:
                entries = _batch_entries(name, cut(column, start, start + size), rule, columns)
            except BadRow as bad:
                bad.row += start
                raise
            for key, value in entries.items():
                parts.setdefault(key, []).append(value)
    return parts, starts


def batches_from_parts(parts: dict[str, Any], starts: range) -> list[dict[str, Any]]:
    """Do the second half of `to_batches`: cut the plain columns into tensors, and make a dict for each batch."""
    slices = [slice(start, start + starts.step) for start in starts]
    per_key = [part if type(part) is list else _cut_into_tensors(part, slices) for part in parts.values()]
    return [dict(zip(parts, values, strict=True)) for values in zip(*per_key, strict=True)]


def _cut_into_tensors(array: Array, slices: list[slice]) -> list[Any]:
    views = map(array.__getitem__, slices)
    if array.nbytes > SMALL_BYTES * len(slices) or array.dtype.names:  # as bfloat16 has
        return list(map(to_tensors, views))
    return list(map(torch.from_numpy, map(np.ndarray.copy, views)))  # a wide table spends its time here


def _batch_entries(name: str, column: Column, rule: PadRule | None, sample_keys: Collection[str]) -> dict[str, Any]:
    """Return what one column adds to a batch: its values and, if it has a rule, their lengths or offsets."""
    column = unsplit(column)
    if not rule:
        return {name: to_tensors(stack_if_alike(column) if isinstance(column, list) else column)}
    # `pad=` may ask for an axis that the decoder did not make ragged.
    if rule.axis or not isinstance(column, RaggedColumn):
        rows = list(map(row_getter(column, rule), range(len(column))))
        column = ragged_from_rows(name, rows, rule)
    return ragged_entries(name, column, rule, sample_keys)


def row_getter(column: Column, rule: PadRule | None) -> Callable[[int], Any]:
    """Return a function from a row's number to its value as a sample holds it, unpadded."""
    column = unsplit(column)
    if isinstance(column, np.ndarray) and len(column) > 1:
        wrap = to_tensor if column.dtype == BFLOAT16 else torch.from_numpy
        return lambda row: wrap(column[row, ...].copy())
    if isinstance(column, np.ndarray):  # the only row may need no copy
        return lambda row: to_tensors(column[row, ...])
    if isinstance(column, list):
        return lambda row: to_tensors(column[row])
    assert rule
    items, bounds = column.items, list(itertools.pairwise(column.bounds()))
    if isinstance(items, RaggedColumn):
        get_step = row_getter(items, rule)
        return lambda row: list(map(get_step, range(*bounds[row])))
    return lambda row: to_tensors(_stack_items(items[slice(*bounds[row])], rule))


def decode_image(data: bytes, mode: str | None = "RGB", size: int | tuple[int, int] | None = None) -> torch.Tensor:
    """Decode one image to uint8 `[C, H, W]`, as the spec `Image(mode, size)` does.

    Use it to decode late, after a shuffle or a filter has handled the much smaller bytes.

    Args:
        data: The encoded image, such as the bytes of a JPEG or PNG file.
        mode: "L", "LA", "RGB" or "RGBA". None keeps the channels that the image stores.
        size: The `(height, width)` to resize to, or one number for both. None keeps the image's size.

    Examples:
        >>> encoded = tfr.TFRecordDataset("data/images-*", {"image": "bytes"}).shuffle(1000)
        >>> images = encoded.map(lambda sample: {"image": tfr.decode_image(sample["image"], size=16)})
        >>> next(iter(images))["image"].shape
        torch.Size([3, 16, 16])
    """
    spec = Image(mode, size)
    try:
        return torch.from_numpy(decode_one(data, spec.mode, spec.size))
    except BadRow as bad:
        raise bad.kind(bad.cause) from None


# Padding


def ragged_entries(name: str, column: RaggedColumn, rule: PadRule, sample_keys: Collection[str]) -> dict[str, Any]:
    """Return what rows of different lengths add to a batch: padded values and lengths, or flat values and offsets.

    The rows [1, 2] and [3] of "x" give `{"x": [[1, 2], [3, 0]], "x_length": [2, 1]}`. If `sample_keys` has
    "x_length" already, that key keeps its name and the lengths are left out.
    """
    if rule.offsets:
        if f"{name}_offsets" in sample_keys:
            raise ValueError(f"feature {quote(name)} needs the key {quote(name + '_offsets')}. Rename the other one.")
        offsets = np.concatenate([np.zeros(1, np.int64), np.cumsum(column.lengths)])
        return {name: to_tensors(_stack_items(column.items, rule)), f"{name}_offsets": to_tensor(offsets)}
    try:
        values, lengths = _pad_column(column, rule)
    except DoesNotFit as error:
        raise unfit_pad_error(name, error) from None
    except BadRow as bad:
        bad.cause = f"feature {quote(name)}: {bad.cause}"
        raise
    values = to_tensors(values)
    if rule.axis and isinstance(values, torch.Tensor):  # the padded axis goes back to where the samples had it
        values = values.movedim(1, rule.axis + 1 if rule.axis > 0 else rule.axis).contiguous()
    named_lengths = zip((f"{name}_length", f"{name}_step_length"), lengths, strict=False)
    return {name: values} | {key: to_tensor(array.copy()) for key, array in named_lengths if key not in sample_keys}


def _pad_column(column: RaggedColumn, rule: PadRule) -> tuple[Any, list[Array]]:
    """Return the padded rows, and the lengths along each padded axis. Items that do not stack stay in lists."""
    lengths = [column.lengths]
    if rule.length is not None and (too_long := np.flatnonzero(column.lengths > rule.length)).size:
        cause = f"its length is {column.lengths[too_long[0]]}, and pad= allows {rule.length}."
        raise BadRow(too_long[0], f"{cause} Raise length=, or cut it with max_len= or in a transform.")
    if isinstance(column.items, RaggedColumn):  # each row is a list of steps, which differ in length too
        try:
            items, (step_lengths,) = _pad_column(column.items, rule._replace(length=None))
        except BadRow as bad:  # it names a step, and the user needs that step's row
            bad.row = int(np.searchsorted(np.cumsum(column.lengths), bad.row, "right"))
            raise
        lengths.append(_pad_array(step_lengths, column.lengths, rule._replace(value=0)))
    else:
        items = _stack_items(column.items, rule)
    if isinstance(items, list):
        return [items[start:stop] for start, stop in itertools.pairwise(column.bounds())], lengths
    array = to_array(items) if isinstance(items, torch.Tensor) else items
    if array is not None:
        return _pad_array(array, column.lengths, rule), lengths
    # NumPy cannot view this tensor. So the items' indices are padded, with the index of one more item: the pad.
    indices = _pad_array(np.arange(len(items)), column.lengths, rule._replace(value=len(items)))
    items_and_pad = torch.cat([items, items.new_full((1, *items.shape[1:]), rule.value)])
    return items_and_pad[to_tensor(indices)], lengths


def _pad_array(items: Array, lengths: Array, rule: PadRule) -> Array:
    """Lay `items` out as rows of one width, where row i has the next `lengths[i]` of them and then the pad."""
    shape = len(lengths), rule.length or int(lengths.max(initial=0)), *items.shape[1:]
    size = math.prod(shape) * items.itemsize
    if not rule.named and size > max(_MAX_PADDED_BYTES, _MAX_GROWTH * items.nbytes):
        raise _too_long_error(lengths, size)
    try:
        rows = empty(shape, items.dtype)
        if rows.size:
            core.pad_rows(np.ascontiguousarray(items), lengths, math.prod(shape[2:]) * items.itemsize, rows)
        fill_ends(rows, lengths, rule.value)
    except MemoryError:
        raise _too_long_error(lengths, size) from None
    return rows


def fill_ends(rows: Array, lengths: Array, value: Any) -> None:
    """Write the pad `value` over the zeros that follow the first `lengths[i]` items of each row."""
    if value:
        pad = cast(np.array(value), "bfloat16" if rows.dtype == BFLOAT16 else rows.dtype.name)
        rows[np.arange(rows.shape[1]) >= lengths[:, None]] = pad


def _stack_items(items: Any, rule: PadRule) -> Any:
    """Return a ragged column's items as one array, if they have one shape.

    With no items, the shape comes from the spec, so that an empty row does not depend on the rows decoded with it.
    """
    if len(items) or isinstance(items, torch.Tensor):
        return stack_if_alike(items) if isinstance(items, list) else items
    return [] if rule.empty_shape is None else np.empty(rule.empty_shape, numpy_dtype(rule.dtype))


def ragged_from_rows(name: str, rows: list[Any], rule: PadRule) -> RaggedColumn:
    """Join several samples' values of one key into a ragged column, with the axis to pad moved first."""
    if rule.axes == 2 and not rule.axis and all(isinstance(row, list) for row in rows):
        steps = ragged_from_rows(name, [step for row in rows for step in row], rule._replace(axes=1))
        return RaggedColumn(steps, np.array([len(row) for row in rows], np.int64))
    rows = [_length_first(name, row, rule) for row in rows]
    lengths = np.array([row.shape[0] if isinstance(row, torch.Tensor) else len(row) for row in rows], np.int64)
    # Empty rows have no say in the dtype and shape, unless all are empty: then the first tensor gives them.
    deciding = list(itertools.compress(rows, lengths)) or [row for row in rows if isinstance(row, torch.Tensor)][:1]
    if deciding and all(isinstance(row, torch.Tensor) for row in deciding):
        item_shapes = list({row.shape[1:] for row in deciding})
        if len(item_shapes) == 1:
            require_no_rounding(name, deciding)
            items: Any = torch.cat(deciding)
            return RaggedColumn(items, lengths)
        if rule.named or not rule.shape_varies:
            raise other_axis_error(name, rule, item_shapes[0], item_shapes[1])
    return RaggedColumn([item for row in rows for item in row], lengths)


def _length_first(name: str, row: Any, rule: PadRule) -> Any:
    """Return one sample's value as a tensor whose first axis is the one to pad, or else as a list of its items."""
    if type(row) is torch.Tensor and row.ndim and not rule.axis:
        return row
    if isinstance(row, list | tuple) and row:
        if isinstance(row[0], int | float | np.number):
            row = numbers_as_tensor(row)
        elif rule.named and not isinstance(row[0], bytes | str):  # stack its items, which must have one shape
            items = [torch.as_tensor(array_as_tensor(item))[None] for item in row]
            row = ragged_from_rows(name, items, rule._replace(axis=0)).items
    row = array_as_tensor(row)
    if isinstance(row, torch.Tensor) and -row.ndim <= rule.axis < row.ndim:
        return row.movedim(rule.axis, 0) if rule.axis else row
    if isinstance(row, list | tuple) and not (row and rule.axis):
        return row
    found = f"has shape {list(row.shape)}" if isinstance(row, torch.Tensor) else f"is a {type(row).__name__}"
    raise ValueError(f"feature {quote(name)} has no axis {rule.axis} to pad: it {found}. Correct pad=.")


def unfit_pad_error(name: str, error: DoesNotFit) -> ValueError:
    """Return the error for a pad that the key's dtype cannot hold, such as -1 for uint8."""
    fix = f"Keep a dtype that holds the pad, or give another: pad={{{quote(name)}: 0}}."
    return ValueError(f"feature {quote(name)} cannot be padded: {error}. {fix}")


def other_axis_error(name: str, rule: PadRule, shape: torch.Size, other: torch.Size) -> ValueError:
    """Return the error for samples that differ in an axis that is not padded. The shapes leave out the padded one."""
    cause = f"its samples differ in more than axis {rule.axis}: the other axes are {list(shape)} and {list(other)}."
    fix = f"Say which one axis holds the length: pad={{{quote(name)}: tfr.Pad({rule.value}, axis=-1)}}."
    return ValueError(f"feature {quote(name)} cannot be padded, as {cause} {fix}")


def _too_long_error(lengths: Array, size: int) -> BadRow:
    cause = f"its length is {lengths.max():,}, and padding {len(lengths):,} rows would take {size / 2**20:,.0f} MiB."
    return BadRow(int(lengths.argmax()), f"{cause} Cut it with max_len=, or declare it as Ragged, which is not padded.")


# Arrays, lists and tensors


def to_tensor(array: Array) -> torch.Tensor:
    """Return a tensor that shares the array's memory, as `torch.from_numpy` does, but also for bfloat16."""
    try:
        return torch.from_numpy(array)
    except TypeError:
        if array.dtype != BFLOAT16:
            raise
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)


def to_array(tensor: torch.Tensor) -> Array | None:
    """Return a NumPy view, or None if the tensor is sparse, is on a GPU, has a gradient or a dtype that NumPy lacks."""
    try:
        if tensor.dtype is torch.bfloat16 and not tensor.requires_grad:
            return tensor.view(torch.int16).numpy().view(BFLOAT16)
        return tensor.numpy()
    except (TypeError, RuntimeError):
        return None


def to_tensors(value: Any) -> Any:
    """Turn a decoded array, or nested lists of them, into tensors with memory of their own. Text stays as it is."""
    if isinstance(value, np.ndarray):
        return to_tensor(owned(value))
    if isinstance(value, list) and value and not isinstance(value[0], bytes | str):
        return [to_tensors(item) for item in value]
    return value


def array_as_tensor(value: Any) -> Any:
    """Copy a user's NumPy array of numbers into a tensor. Any other value stays as it is."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.from_numpy(value.copy())
    return value


def list_as_tensor(value: Any) -> Any:
    """Turn a list of numbers, or of equally long lists of them, into a tensor. Any other value stays as it is."""
    first = value
    while type(first) in (list, tuple) and first:
        first = first[0]
    if type(value) is not list or not isinstance(first, Number):
        return value
    try:
        return numbers_as_tensor(value)
    except RoundingError:
        raise
    except (TypeError, ValueError, RuntimeError):
        return value


class RoundingError(ValueError):
    """A list holds a large Python float that float32 would change."""


def numbers_as_tensor(numbers: Sequence[Any]) -> torch.Tensor:
    """Return `torch.tensor(numbers)`, but refuse to round a float of 2**24 or more.

    Torch makes float32 of Python's floats, which could turn two different timestamps or ids into the same one.
    """
    tensor = torch.tensor(numbers)
    if tensor.dtype == torch.float32 and (is_large := tensor.abs() >= 2**24).any():
        exact = torch.tensor(numbers, dtype=torch.float64)[is_large]
        changed = exact[(exact != tensor[is_large]) & (exact.abs() <= 2.0**64)]
        if changed.numel():
            cause = f"A list of Python's floats becomes float32, which would round {changed[0].item()!r}."
            raise RoundingError(f"{cause} Return a NumPy array or a tensor, with the dtype that you want.")
    return tensor


def require_no_rounding(name: str, tensors: list[torch.Tensor]) -> None:
    """Raise if joining these would change an integer. Torch joins integers and floats as floats, with fewer digits."""
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) == 1:
        return
    common = functools.reduce(torch.promote_types, dtypes)
    if not common.is_floating_point:
        return
    for tensor in tensors:
        if not tensor.is_floating_point() and not tensor.to(common).to(tensor).equal(tensor):
            cause = f"{quote(str(name))} is {tensor.dtype} in one sample and {common} in another, which would round it."
            raise ValueError(f"{cause} Give it one dtype in all samples.")
