"""A user's value as an array, and an array as a Feature."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord.dtypes import BFLOAT16, COMPLEX, FLOATS, INTEGERS, TEXT, Array, cast, widen

_BYTES = bytes | bytearray | memoryview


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


def as_value(value: Any) -> Value:
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        if str(tensor.dtype) == "torch.bfloat16":
            return Value(cast(tensor.float().numpy(), "bfloat16"), "bfloat16", False)
        value = tensor.numpy()
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if hasattr(first, "getbands") and first.mode in ("P", "PA", "CMYK", "YCbCr", "LAB", "HSV"):
        fix = 'Pass image.convert("RGB"), declare it as Image(), or pass np.asarray(image) for the bare numbers'
        raise ValueError(f"an image of mode {first.mode} would lose its colours as an array. {fix}")
    if isinstance(first, _BYTES | str) or (isinstance(first, np.ndarray) and first.dtype.kind in "OSUT"):
        return _text(value)
    if isinstance(first, list | tuple) and not np.size(value):
        return Value(np.array(value), None, True)
    array, untyped = np.asarray(value), not hasattr(first, "dtype")
    if array.dtype.name not in INTEGERS + FLOATS + COMPLEX:
        raise ValueError(f"a {type(value).__name__} such as this cannot be stored: give numbers, bytes, str or arrays")
    if untyped and array.dtype.kind == "f" and not any(isinstance(x, float) for x in np.array(value, object).flat):
        raise ValueError("its whole numbers do not fit in int64")
    return Value(array, "float32" if untyped and array.dtype.kind == "f" else array.dtype.name, untyped)


def _text(value: Any) -> Value:
    array = np.array(bytes(value) if isinstance(value, _BYTES) else value, object)
    kinds = {"str" if isinstance(item, str) else "bytes" if isinstance(item, bytes) else "" for item in array.flat}
    if len(kinds) > 1 or "" in kinds:
        raise ValueError("it mixes types, or has rows of different lengths")
    return Value(array, kinds.pop() if kinds else None, False)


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
