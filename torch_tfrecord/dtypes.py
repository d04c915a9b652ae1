"""The dtypes that specs name, and casts that never change a value silently.

Until a batch becomes tensors, its values are NumPy arrays and its dtypes are plain names such as "int64".
"""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

# NumPy has no bfloat16, so arrays hold its 16 bits under this dtype until they become tensors.
BFLOAT16 = np.dtype([("bfloat16", "u2")])

INTEGERS = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
FLOATS = ("float16", "bfloat16", "float32", "float64")
COMPLEX = ("complex64", "complex128")
TEXT = ("bytes", "str")
FLOAT32_EXACT = 2**24  # float32 holds every whole number up to this

_ALIASES = {"int": "int64", "long": "int64", "float": "float32", "double": "float64", "half": "float16"}


class DoesNotFit(ValueError):
    """A cast would change the value at `position` of the flattened array."""

    def __init__(self, position: int, value: object, dtype: str) -> None:
        super().__init__(f"the value {value} does not fit in {dtype}")
        self.position = position


def dtype_name(dtype: object, allowed: tuple[str, ...]) -> str:
    """Turn a string, a Python or NumPy type or a torch dtype into one of the `allowed` names."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    name = name.lower().rstrip("_")
    name = _ALIASES.get(name, name)
    if name not in allowed:
        raise ValueError(f"{dtype!r} is not a dtype that can be used here. Use one of: {', '.join(allowed)}.")
    return name


def numpy_dtype(name: str) -> np.dtype[Any]:
    """The NumPy dtype that holds values of a numeric dtype, bfloat16 included."""
    return BFLOAT16 if name == "bfloat16" else np.dtype(name)


def widen(values: Array) -> Array:
    """Turn bfloat16 into float32, which NumPy can compute with. Other arrays pass through."""
    if values.dtype != BFLOAT16:
        return values
    return (values.view(np.uint16).astype(np.uint32) << np.uint32(16)).view(np.float32)


def cast(values: Array, dtype: str) -> Array:
    """Convert `values` to `dtype`. A cast to floats may round; any other change of a value raises `DoesNotFit`."""
    target = numpy_dtype(dtype)
    if values.dtype == target:
        return values
    values = widen(values)
    if target != BFLOAT16 and np.can_cast(values.dtype, target):
        return values.astype(target)
    with np.errstate(all="ignore"):
        result = _to_bfloat16(values) if target == BFLOAT16 else values.astype(target)
        if dtype in INTEGERS:
            changed = (result.astype(values.dtype) != values) | ((result < 0) != (values < 0)) | np.isinf(values)
        else:
            changed = np.isinf(widen(result)) & np.isfinite(values)
    if changed.any():
        position = int(changed.argmax())
        raise DoesNotFit(position, values.flat[position], dtype)
    return result


def require_same_numbers(whole: Array, floats: Array, dtype: str) -> None:
    """Raise `DoesNotFit` if the cast of some int64 to `floats` has rounded one."""
    wide = widen(floats).astype(np.float64)
    with np.errstate(invalid="ignore"):
        changed = (wide.astype(np.int64) != whole) | (wide >= 2.0**63)
    if changed.any():
        raise DoesNotFit(int(changed.argmax()), whole[changed.argmax()], dtype)


def _to_bfloat16(values: Array) -> Array:
    """Keep the high 16 bits of each float32, rounded to the nearest and ties to even. A NaN stays a NaN."""
    bits = values.astype(np.float32).reshape(-1).view(np.uint32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    rounded[np.isnan(values).reshape(-1)] = 0x7FC0
    return rounded.astype(np.uint16).view(BFLOAT16).reshape(values.shape)
