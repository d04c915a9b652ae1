"""How a feature that was not declared is stored, and the spec that will read it back as it was."""

from __future__ import annotations

from typing import Any

from torch_tfrecord.dtypes import FLOATS, INTEGERS, TEXT, widen
from torch_tfrecord.errors import FeatureError, quote
from torch_tfrecord.features import Feature, Fixed, Raw, Shaped, VarLen
from torch_tfrecord.native import core
from torch_tfrecord.writing.values import Value, array_bytes, put_list, put_shape, refuse_large_rounded, rule_for

_AS_INT = "Give ids and times as int, with None for a gap"
_FIX_IN_SERIES = f'{_AS_INT}, or declare it in features= as Raw("float64"). To round it, declare it as "float32"'
_FIX_IN_FILE = f'{_AS_INT}, or as np.float64(x).tobytes(), which Raw("float64") reads. To round it, give np.float32(x)'


class History:
    """What one feature has been so far. The first value decides how all are stored.

    Example's lists hold int64, float32 and bytes. Arrays of narrow integers go as their bytes instead. So do
    uint64 and the other floats if the samples are `indexed`: a series whose index will say what they are.
    """

    def __init__(self, name: str, dtype: str, shape: tuple[int, ...], indexed: bool) -> None:
        self.name, self.dtype, self.shape = name, dtype, shape
        self.lengths_differ, self.shapes_differ = 0 in shape, False
        self._fix = _FIX_IN_SERIES if indexed else _FIX_IN_FILE
        if dtype in (*TEXT, "bool", "int32", "int64", "float32"):
            self.as_bytes = False
        elif dtype in INTEGERS:
            self.as_bytes = bool(shape) or (dtype == "uint64" and indexed)
        else:
            self.as_bytes = indexed or dtype not in FLOATS

    def put(self, features: Any, value: Value) -> None:
        widens = value.untyped and self.dtype != "bool" and (value.dtype in INTEGERS or self.dtype in FLOATS)
        if value.dtype not in (None, self.dtype) and not widens:
            raise ValueError(
                f"it is {value.dtype}, after {self.dtype} in earlier samples. Convert it, or pass features="
            )
        array, shape = value.as_dtype(self.dtype), value.array.shape
        if self.dtype in FLOATS:
            refuse_large_rounded(self.dtype if self.as_bytes else "float32", value.array, self._fix)
        if self.dtype in FLOATS and value.dtype in INTEGERS and widen(array).tolist() != value.array.tolist():
            raise ValueError(
                f"{self.dtype}, as in earlier samples, would round this whole number. Use one dtype for all"
            )
        self.lengths_differ |= shape[:1] != self.shape[:1]
        reshaped = len(shape) != len(self.shape) or shape[1:] != self.shape[1:] or 0 in shape[1:]
        if reshaped and not (value.dtype is None and self.shape):
            if self.dtype in TEXT:
                raise ValueError(f"it has shape {shape}, after {self.shape} in earlier samples. Pass features=")
            self.shapes_differ = True
            put_shape(features, self.name, shape)
        if self.as_bytes:
            features[self.name].bytes_list.value.append(array_bytes(array))
        else:
            put_list(features[self.name], array, self.dtype)

    def _usual_shape(self) -> tuple[int, ...]:
        varies = self.lengths_differ or self.shapes_differ
        return (-1, *self.shape[1:]) if varies and self.shape else self.shape

    def rule(self) -> core.Rule | None:
        """For the values that would add nothing to this history."""
        return rule_for(self.name, self.dtype, self._usual_shape(), raw=self.as_bytes, casts=False)

    def spec(self, sometimes_missing: bool) -> Feature:
        shape = self._usual_shape()
        if self.shapes_differ:
            if sometimes_missing and (self.as_bytes or not shape):
                raise FeatureError(f"feature {quote(self.name)}: its shape varies, so every sample must have it.")
            return Shaped(Raw(self.dtype, (-1,)) if self.as_bytes else VarLen(self.dtype), shape)
        if self.as_bytes:
            return VarLen(Raw(self.dtype, shape)) if sometimes_missing else Raw(self.dtype, shape)
        return VarLen(self.dtype, shape[1:]) if self.lengths_differ or sometimes_missing else Fixed(self.dtype, shape)
