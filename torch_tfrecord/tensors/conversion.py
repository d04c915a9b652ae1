"""Columns as batches of tensors, or as samples' values. A tensor that is kept holds only its own memory.

Between arrays and tensors.

Rows of different lengths in a batch, whether a decoder or a transform made them.

Decoding one image outside a dataset.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from torch_tfrecord import columns as memory
from torch_tfrecord.columns import SMALL_BYTES, Column, Columns, Pieces, Ragged, cut, stack_if_alike
from torch_tfrecord.dtypes import BFLOAT16, Array, DoesNotFit, cast, numpy_dtype
from torch_tfrecord.errors import BadRow, quote
from torch_tfrecord.features.image_decoding import decode_one
from torch_tfrecord.features.images import Image
from torch_tfrecord.native import core
from torch_tfrecord.padding import Padding, PadRule, require_known_names


def to_tensor(array: Array) -> torch.Tensor:
    try:
        return torch.from_numpy(array)
    except TypeError:
        if array.dtype != BFLOAT16:
            raise
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)


def to_array(tensor: torch.Tensor) -> Array | None:
    """A view, unless the tensor is sparse, is on a GPU, has a gradient or has a dtype that NumPy lacks."""
    try:
        if tensor.dtype is torch.bfloat16 and not tensor.requires_grad:
            return tensor.view(torch.int16).numpy().view(BFLOAT16)
        return tensor.numpy()
    except (TypeError, RuntimeError):
        return None


def to_tensors(value: Any) -> Any:
    """An array, or nested lists of them, as tensors that each hold only their own memory. Text stays."""
    if isinstance(value, np.ndarray):
        return to_tensor(memory.owned(value))
    if isinstance(value, list) and value and not isinstance(value[0], bytes | str):
        return [to_tensors(item) for item in value]
    return value


# A system that overcommits would grant a larger batch, and kill the process as the padding is written.
_MOST_BYTES, _MOST_GROWTH = 2**31, 32
Number: TypeAlias = int | float | np.number | np.bool_


class Rounded(ValueError):
    pass


def in_batch(name: str, column: Ragged, rule: PadRule, taken: Collection[str]) -> dict[str, Any]:
    """A key's entries in a batch. `taken` are the samples' keys, and one of those keeps a name that lengths want."""
    if rule.offsets:
        if f"{name}_offsets" in taken:
            raise ValueError(f"feature {quote(name)} needs the key {quote(name + '_offsets')}. Rename the other one.")
        offsets = np.concatenate([np.zeros(1, np.int64), np.cumsum(column.lengths)])
        return {name: to_tensors(items_of(column.items, rule)), f"{name}_offsets": to_tensor(offsets)}
    try:
        values, lengths = _padded(column, rule)
    except DoesNotFit as error:
        raise unfit_pad(name, error) from None
    except BadRow as bad:
        bad.cause = f"feature {quote(name)}: {bad.cause}"
        raise
    values = to_tensors(values)
    if rule.axis and isinstance(values, torch.Tensor):
        values = values.movedim(1, rule.axis + 1 if rule.axis > 0 else rule.axis).contiguous()
    counts = zip((f"{name}_length", f"{name}_step_length"), lengths, strict=False)
    return {name: values} | {key: to_tensor(count.copy()) for key, count in counts if key not in taken}


def unfit_pad(name: str, error: DoesNotFit) -> ValueError:
    fix = f"Keep a dtype that holds the pad, or give another: pad={{{quote(name)}: 0}}."
    return ValueError(f"feature {quote(name)} cannot be padded: {error}. {fix}")


def fill_ends(rows: Array, lengths: Array, value: Any) -> None:
    """Put a pad in place of the zeros after each row's items."""
    if value:
        filler = cast(np.array(value), "bfloat16" if rows.dtype == BFLOAT16 else rows.dtype.name)
        rows[np.arange(rows.shape[1]) >= lengths[:, None]] = filler


def items_of(items: Any, rule: PadRule) -> Any:
    """Some items as one array, if they are alike. Where there are none, the shape is not borrowed from other rows."""
    if len(items) or isinstance(items, torch.Tensor):
        return stack_if_alike(items) if isinstance(items, list) else items
    return [] if rule.empty_shape is None else np.empty(rule.empty_shape, numpy_dtype(rule.dtype))


def from_rows(name: str, rows: list[Any], rule: PadRule) -> Ragged:
    """Samples' values as a column, with the axis to pad first."""
    if rule.axes == 2 and not rule.axis and all(isinstance(row, list) for row in rows):
        steps = from_rows(name, [step for row in rows for step in row], rule._replace(axes=1))
        return Ragged(steps, np.array([len(row) for row in rows], np.int64))
    rows = [_row(name, row, rule) for row in rows]
    lengths = np.array([row.shape[0] if isinstance(row, torch.Tensor) else len(row) for row in rows], np.int64)
    filled = list(itertools.compress(rows, lengths)) or [row for row in rows if isinstance(row, torch.Tensor)][:1]
    if filled and all(isinstance(row, torch.Tensor) for row in filled):
        shapes = list({row.shape[1:] for row in filled})
        if len(shapes) == 1:
            require_exact(name, filled)
            items: Any = torch.cat(filled)
            return Ragged(items, lengths)
        if rule.named or not rule.shape_varies:
            raise other_axis(name, rule, shapes[0], shapes[1])
    return Ragged([item for row in rows for item in row], lengths)


def other_axis(name: str, rule: PadRule, one: torch.Size, another: torch.Size) -> ValueError:
    cause = f"its samples differ in more than axis {rule.axis}: the other axes are {list(one)} and {list(another)}."
    fix = f"Say which one axis holds the length: pad={{{quote(name)}: tfr.Pad({rule.value}, axis=-1)}}."
    return ValueError(f"feature {quote(name)} cannot be padded, as {cause} {fix}")


def require_exact(name: str, tensors: list[torch.Tensor]) -> None:
    """Torch joins whole numbers and floats as floats, which hold fewer digits."""
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) == 1:
        return
    common = functools.reduce(torch.promote_types, dtypes)
    for tensor in tensors if common.is_floating_point else ():
        if not tensor.is_floating_point() and not tensor.to(common).to(tensor).equal(tensor):
            cause = f"{quote(str(name))} is {tensor.dtype} in one sample and {common} in another, which would round it."
            raise ValueError(f"{cause} Give it one dtype in all samples.")


def _row(name: str, row: Any, rule: PadRule) -> Any:
    if type(row) is torch.Tensor and row.ndim and not rule.axis:
        return row
    if isinstance(row, list | tuple) and row:
        if isinstance(row[0], int | float | np.number):
            row = of_numbers(row)
        elif rule.named and not isinstance(row[0], bytes | str):
            items = [torch.as_tensor(as_tensor(item))[None] for item in row]
            row = from_rows(name, items, rule._replace(axis=0)).items
    row = as_tensor(row)
    if isinstance(row, torch.Tensor) and -row.ndim <= rule.axis < row.ndim:
        return row.movedim(rule.axis, 0) if rule.axis else row
    if isinstance(row, list | tuple) and not (row and rule.axis):
        return row
    found = f"has shape {list(row.shape)}" if isinstance(row, torch.Tensor) else f"is a {type(row).__name__}"
    raise ValueError(f"feature {quote(name)} has no axis {rule.axis} to pad: it {found}. Correct pad=.")


def as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return torch.from_numpy(value.copy())
    return value


def of_numbers(numbers: Sequence[Any]) -> torch.Tensor:
    """Python's floats become float32, which must not turn different times or ids into one."""
    tensor = torch.tensor(numbers)
    if tensor.dtype == torch.float32 and (is_large := tensor.abs() >= 2**24).any():
        given = torch.tensor(numbers, dtype=torch.float64)[is_large]
        if (changed := given[(given != tensor[is_large]) & (given.abs() <= 2.0**64)]).numel():
            cause = f"A list of Python's floats becomes float32, which would round {changed[0].item()!r}."
            raise Rounded(f"{cause} Return a NumPy array or a tensor, with the dtype that you want.")
    return tensor


def list_as_tensor(value: Any) -> Any:
    """Anything but an even list of numbers, or of such lists, stays as it is."""
    first = value
    while type(first) in (list, tuple) and first:
        first = first[0]
    if type(value) is not list or not isinstance(first, Number):
        return value
    try:
        return of_numbers(value)
    except Rounded:
        raise
    except (TypeError, ValueError, RuntimeError):
        return value


def _padded(column: Ragged, rule: PadRule) -> tuple[Any, list[Array]]:
    """The rows as one array, or as lists where their items do not stack, and the lengths of each padded axis."""
    lengths = [column.lengths]
    if rule.length is not None and (too_long := np.flatnonzero(column.lengths > rule.length)).size:
        cause = f"its length is {column.lengths[too_long[0]]}, and pad= allows {rule.length}."
        raise BadRow(too_long[0], f"{cause} Raise length=, or cut it with max_len= or in a transform.")
    if isinstance(column.items, Ragged):
        try:
            items, (widths,) = _padded(column.items, rule._replace(length=None))
        except BadRow as bad:
            bad.row = int(np.searchsorted(np.cumsum(column.lengths), bad.row, "right"))
            raise
        lengths.append(_pad(widths, column.lengths, rule._replace(value=0)))
    else:
        items = items_of(column.items, rule)
    if isinstance(items, list):
        return [items[start:stop] for start, stop in itertools.pairwise(column.bounds())], lengths
    array = to_array(items) if isinstance(items, torch.Tensor) else items
    if array is not None:
        return _pad(array, column.lengths, rule), lengths
    # NumPy cannot see these items, so their numbers are padded instead.
    places = _pad(np.arange(len(items)), column.lengths, rule._replace(value=len(items)))
    return torch.cat([items, items.new_full((1, *items.shape[1:]), rule.value)])[to_tensor(places)], lengths


def _pad(items: Array, lengths: Array, rule: PadRule) -> Array:
    shape = len(lengths), rule.length or int(lengths.max(initial=0)), *items.shape[1:]
    size = math.prod(shape) * items.itemsize
    if not rule.named and size > max(_MOST_BYTES, _MOST_GROWTH * items.nbytes):
        raise _too_long(lengths, size)
    try:
        out = memory.empty(shape, items.dtype)
        if out.size:
            core.pad_rows(np.ascontiguousarray(items), lengths, math.prod(shape[2:]) * items.itemsize, out)
        fill_ends(out, lengths, rule.value)
    except MemoryError:
        raise _too_long(lengths, size) from None
    return out


def _too_long(lengths: Array, size: int) -> BadRow:
    cause = f"its length is {lengths.max():,}, and padding {len(lengths):,} rows would take {size / 2**20:,.0f} MiB."
    return BadRow(int(lengths.argmax()), f"{cause} Cut it with max_len=, or declare it as Ragged, which is not padded.")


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


def decode_image(data: bytes, mode: str | None = "RGB", size: int | tuple[int, int] | None = None) -> torch.Tensor:
    """What `Image(mode, size)` makes of one encoded image: uint8 `[C, H, W]`.

    steps.shuffle(20_000).map(lambda step: {**step, "image": decode_image(step["image"])})
    """
    spec = Image(mode, size)
    try:
        return torch.from_numpy(decode_one(data, spec.mode, spec.size))
    except BadRow as bad:
        raise bad.kind(bad.cause) from None
