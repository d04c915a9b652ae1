"""A user's value as an array, and an array as a Feature."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord.dtypes import BFLOAT16, COMPLEX, FLOATS, INTEGERS, TEXT, Array, cast, widen
from torch_tfrecord.errors import FeatureError, quote
from torch_tfrecord.native import codes, core

_BYTES = bytes | bytearray | memoryview
_MOST_AXES = 8  # of a rule
_UNEVEN = (
    "it mixes types, or its lists differ in length. write_shards stores a list of such lists if features= declares it "
    "as Sequence(VarLen(dtype)). Deeper ones must be padded or flattened"
)


class Value(NamedTuple):
    array: Array  # of objects for bytes and str
    dtype: str | None  # None for an empty list
    untyped: bool  # made of Python numbers, which have no width of their own

    def as_dtype(self, dtype: str) -> Array:
        if self.dtype is None:
            return self.array.astype(object) if dtype in TEXT else cast(self.array, dtype)
        if (dtype in TEXT) != (self.dtype in TEXT):
            raise ValueError(f"expected {dtype}, found {self.dtype}")
        return self.array if dtype in TEXT else cast(self.array, dtype)


def flatten(sample: Mapping[Any, Any], above: str = "") -> dict[Any, Any]:
    """Nested dicts as one, with their names joined by "/"."""
    flat: dict[Any, Any] = {}
    for key, value in sample.items():
        name = f"{above}{key}" if above else key
        inner = flatten(value, f"{name}/") if isinstance(value, Mapping) else {name: value}
        if twice := [name for name in inner if name in flat]:
            raise FeatureError(f"feature {quote(twice[0])}: two values have this name once dicts are joined by /.")
        flat |= inner
    return flat


def parents_of(name: str) -> list[str]:
    """The dicts that `flatten` may have taken this name from."""
    return [name[:at] for at, letter in enumerate(name) if letter == "/"]


def is_numpy_tensor(value: Any) -> bool:
    """Whether it is a torch tensor of a dtype that NumPy has too."""
    return hasattr(value, "detach") and str(value.dtype) != "torch.bfloat16"


def as_value(value: Any) -> Value:
    if is_numpy_tensor(value):
        value = value.numpy(force=True)
    elif hasattr(value, "detach"):
        return Value(cast(value.float().numpy(force=True), "bfloat16"), "bfloat16", False)
    if hasattr(value, "mask") and np.ma.is_masked(value):
        raise ValueError("it holds a masked value, which an Example cannot. Fill it, or give None for a gap")
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if hasattr(first, "getbands") and first.mode in ("P", "PA", "CMYK", "YCbCr", "LAB", "HSV"):
        fix = 'Pass image.convert("RGB"), declare it as Image(), or pass np.asarray(image) for the bare numbers'
        raise ValueError(f"an image of mode {first.mode} would lose its colours as an array. {fix}")
    if isinstance(first, _BYTES | str) or (isinstance(first, np.ndarray) and first.dtype.kind in "OSUT"):
        return _text(value)
    if isinstance(first, Mapping):
        raise ValueError("a list of dicts cannot be stored in a sample. Give a dict with a list for each field")
    try:
        array, untyped = np.asarray(value), not hasattr(first, "dtype")
    except ValueError:
        raise ValueError(_UNEVEN) from None
    if isinstance(first, list | tuple) and not array.size:
        return Value(array, None, True)
    if array.dtype.name not in INTEGERS + FLOATS + COMPLEX:
        raise ValueError(f"a {type(value).__name__} such as this cannot be stored: give numbers, bytes, str or arrays")
    if untyped and array.dtype.kind == "f" and not any(isinstance(x, float) for x in np.array(value, object).flat):
        raise ValueError("its whole numbers do not fit in int64")
    return Value(array, "float32" if untyped and array.dtype.kind == "f" else array.dtype.name, untyped)


def _text(value: Any) -> Value:
    array = np.array(bytes(value) if isinstance(value, _BYTES) else value, object)
    kinds = {"str" if isinstance(item, str) else "bytes" if isinstance(item, bytes) else "" for item in array.flat}
    if len(kinds) > 1 or "" in kinds:
        raise ValueError(_UNEVEN)
    return Value(array, kinds.pop() if kinds else None, False)


def rule_for(name: str, dtype: str, shape: tuple[int, ...], raw: bool, casts: bool) -> core.Rule | None:
    """How the core stores such values, if it can."""
    if dtype == "bfloat16" or (dtype == "float16" and not raw) or len(shape) > _MOST_AXES:
        return None
    if 0 in shape or -1 in shape[1:]:
        return None
    if dtype in TEXT:
        return core.Rule(name.encode(), codes.BYTES, "U" if dtype == "str" else "S", 0, shape, False)
    kind = codes.INT64 if dtype in INTEGERS else codes.FLOAT
    stored = np.dtype(dtype)
    return core.Rule(name.encode(), codes.BYTES if raw else kind, stored.kind, stored.itemsize, shape, casts)


def changed_by(dtype: str, array: Array) -> Array:
    """The numbers that a float of this dtype would round."""
    array = widen(array)
    return np.asarray(array[(widen(cast(array, dtype)) != array) & ~np.isnan(array)])


def refuse_large_rounded(dtype: str, array: Array, fix: str) -> None:
    """Past 2**24, float32 changes a number's whole part, so ids and times that differ would become equal.

    No id or time is past 2**64, or both past 2**53 and as round as 1e18.
    """
    changed = changed_by(dtype, array).astype(np.float64)
    for value in changed[(abs(changed) > 2.0**24) & (abs(changed) <= 2.0**64)].tolist():
        if abs(value) <= 2.0**53 or float(f"{value:.4g}") != value:
            rounded = float(widen(cast(np.array(value), dtype)))
            raise ValueError(f"the value {value} does not fit in {dtype}, which would round it to {rounded}. {fix}")


def put_list(feature: Any, array: Array, dtype: str) -> None:
    if dtype in TEXT:
        feature.bytes_list.value.extend(item.encode() if isinstance(item, str) else item for item in array.flat)
        feature.bytes_list.SetInParent()
    elif dtype in INTEGERS:
        feature.int64_list.value.extend(cast(array, "int64").ravel().tolist())
        feature.int64_list.SetInParent()
    else:
        feature.float_list.value.extend(cast(widen(array), "float32").ravel().tolist())
        feature.float_list.SetInParent()


def put_shape(features: Any, name: str, shape: tuple[int, ...]) -> None:
    """For a `Shaped` spec. The rank comes first, or a scalar's shape would pass for an absent one."""
    features[f"{name}/shape"].int64_list.value.extend([len(shape), *shape])


def array_bytes(array: Array, byteorder: str = "little") -> bytes:
    array = array.view(np.uint16) if array.dtype == BFLOAT16 else array
    return array.astype(array.dtype.newbyteorder("<" if byteorder == "little" else ">"), copy=False).tobytes()
