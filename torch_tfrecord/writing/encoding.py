"""Dicts to Examples, keeping track of the specs that will read them back as they were."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch_tfrecord import proto
from torch_tfrecord.dtypes import FLOATS, INTEGERS, TEXT
from torch_tfrecord.errors import FeatureError, quote
from torch_tfrecord.features import Feature, Features, Fixed, Raw, Shaped, VarLen
from torch_tfrecord.writing.declared import put_declared
from torch_tfrecord.writing.values import Value, array_bytes, as_value, put_list, put_shape


@dataclass
class _History:
    """What one feature has been so far. The first value decides how all are stored."""

    dtype: str
    shape: tuple[int, ...]
    as_bytes: bool
    count: int = 0
    lengths_differ: bool = False
    shapes_differ: bool = False

    def spec(self, name: str, sometimes_missing: bool) -> Feature:
        shape = (-1, *self.shape[1:]) if self.shape else ()
        if self.shapes_differ:
            if sometimes_missing and (self.as_bytes or not shape):
                raise FeatureError(f"feature {quote(name)}: its shape varies, so every sample must have it.")
            return Shaped(Raw(self.dtype, (-1,)) if self.as_bytes else VarLen(self.dtype), shape)
        varies = self.lengths_differ or 0 in self.shape
        if self.as_bytes:
            raw = Raw(self.dtype, shape if varies else self.shape)
            return VarLen(raw) if sometimes_missing else raw
        return VarLen(self.dtype, self.shape[1:]) if varies or sometimes_missing else Fixed(self.dtype, self.shape)


class Encoder:
    """Example's lists hold int64, float32 and bytes. Arrays of narrow integers go as their bytes instead.

    So do uint64 and the other floats if the samples are `indexed`: a series whose index will say what they are.
    """

    def __init__(self, declared: Features | None = None, indexed: bool = True) -> None:
        self._declared, self._indexed = declared or {}, indexed
        self._histories: dict[str, _History] = {}
        self._names: dict[str, None] = dict.fromkeys(self._declared)
        self._samples = self._dicts = 0

    def encode(self, sample: Any) -> bytes:
        self._samples += 1
        if isinstance(sample, bytes | bytearray | memoryview):
            return bytes(sample)
        if hasattr(sample, "SerializeToString"):
            return bytes(sample.SerializeToString(deterministic=True))
        if not isinstance(sample, Mapping):
            raise TypeError(f"A record is a dict, a protobuf message or bytes, not a {type(sample).__name__}.")
        self._dicts += 1
        example = proto.SequenceExample()
        for name in {**self._declared, **sample}:
            try:
                if not isinstance(name, str):
                    raise ValueError("its name is not a str")
                if name in self._declared:
                    put_declared(example, name, sample.get(name), self._declared[name])
                elif sample[name] is not None:
                    self._names[name] = None
                    self._put(example.context.feature, name, as_value(sample[name]))
            except (ValueError, TypeError) as error:
                place = f"sample {self._samples - 1}, " if self._indexed else ""
                raise FeatureError(f"{place}feature {quote(str(name))}: {str(error).rstrip('.')}.") from None
        return bytes(example.SerializeToString(deterministic=True))

    def _put(self, features: Any, name: str, value: Value) -> None:
        history, shape = self._histories.get(name), value.array.shape
        if history is None:
            if value.dtype is None:
                features[name].SetInParent()
                return
            history = self._histories[name] = _History(value.dtype, shape, self._as_bytes(value.dtype, shape))
        widens = value.untyped and history.dtype != "bool" and (value.dtype in INTEGERS or history.dtype in FLOATS)
        if value.dtype not in (None, history.dtype) and not widens:
            raise ValueError(
                f"it is {value.dtype}, after {history.dtype} in earlier samples. Convert it, or pass features="
            )
        array = value.as_dtype(history.dtype)
        history.count += 1
        history.lengths_differ |= shape[:1] != history.shape[:1]
        reshaped = len(shape) != len(history.shape) or shape[1:] != history.shape[1:] or 0 in shape[1:]
        if reshaped and not (value.dtype is None and history.shape):
            if history.dtype in TEXT:
                raise ValueError(f"it has shape {shape}, after {history.shape} in earlier samples. Pass features=")
            history.shapes_differ = True
            put_shape(features, name, shape)
        if history.as_bytes:
            features[name].bytes_list.value.append(array_bytes(array))
        else:
            put_list(features[name], array, history.dtype)

    def _as_bytes(self, dtype: str, shape: tuple[int, ...]) -> bool:
        if dtype in (*TEXT, "bool", "int32", "int64", "float32"):
            return False
        if dtype in INTEGERS:
            return bool(shape) or (dtype == "uint64" and self._indexed)
        return self._indexed or dtype not in FLOATS

    def features(self) -> Features | None:
        """The specs for all that was encoded. None where some payloads came ready-made and nothing is declared."""
        if self._dicts < self._samples:
            return self._declared or None
        features: Features = {}
        for name in self._names:
            history = self._histories.get(name)
            if history and history.shapes_differ and f"{name}/shape" in self._names:
                cause = f"its shape varies and is kept in {quote(f'{name}/shape')}. Rename your feature of that name."
                raise FeatureError(f"feature {quote(name)}: {cause}")
            found = history.spec(name, history.count < self._samples) if history else VarLen("int64")
            features[name] = self._declared.get(name, found)
        return features or None
