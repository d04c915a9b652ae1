"""Storing a value so that a given spec reads it back.

How a feature that was not declared is stored, and the spec that will read it back as it was.
"""

from __future__ import annotations

import io
import math
from typing import Any

import numpy as np

from torch_tfrecord import proto
from torch_tfrecord.dtypes import FLOATS, INTEGERS, TEXT, cast, widen
from torch_tfrecord.errors import FeatureError, quote
from torch_tfrecord.features import Feature, Fixed, Raw, Shaped, VarLen
from torch_tfrecord.features.base import Storage
from torch_tfrecord.native import core
from torch_tfrecord.threads import Promised, Workers
from torch_tfrecord.writing.values import (
    Value,
    array_bytes,
    as_value,
    changed_by,
    put_list,
    put_shape,
    refuse_large_rounded,
    rule_for,
)

FLOAT64_FIX = 'Declare it as Raw("float64"), with any nulls filled, or as VarLen(Raw("float64")) or "float32"'
_BYTES = bytes | bytearray | memoryview


def is_writable(spec: Feature) -> bool:
    return spec.writable and spec.storage.item.writable


def require_writable(name: str, spec: Feature) -> Storage:
    if not is_writable(spec):
        raise ValueError(f"feature {quote(name)}: {spec!r} only reads TFDS's files. To write it, declare it as Raw.")
    return spec.storage


def declared_rule(name: str, storage: Storage) -> core.Rule | None:
    item: Any = storage.item
    if storage.steps or storage.names or storage.with_shape:
        return None
    shape = (-1, *storage.shape) if storage.many else storage.shape
    if item.encoding == "list":
        return rule_for(name, item.dtype, shape, raw=False, casts=True)
    if item.encoding != "raw":
        return rule_for(name, "str" if item.encoding == "text" else "bytes", shape, raw=False, casts=False)
    if storage.many or item.byteorder != "little":
        return None
    shape = tuple(-1 if isinstance(size, str) else size for size in item.shape)
    return rule_for(name, item.dtype, shape, raw=True, casts=True)


class Draft:
    """A SequenceExample, whose bytes are an Example's if it has no feature lists. Its images are not yet encoded."""

    def __init__(self) -> None:
        self._example = proto.SequenceExample()
        self._pictures: list[tuple[Any, int, Any]] = []  # a list of bytes, a place in it, and what goes there

    def put(self, name: str, value: Any, storage: Storage) -> None:
        features = self._example.context.feature
        if storage.steps:
            steps = self._example.feature_lists.feature_list[name]
            for step in value:
                self._put(steps.feature.add(), step, storage)
        elif storage.names:
            array, count = as_value(value).array, len(storage.names)
            if array.shape[storage.many :] != (count,) and not (storage.many and array.shape == (0,)):
                raise ValueError(f"expected {count} values in the last axis, found shape {array.shape}")
            for part, column in zip(storage.names, array.reshape(-1, count).T, strict=True):
                self._put(features[part], column, storage._replace(shape=()))
        else:
            self._put(features[name], value, storage)
            if storage.with_shape:
                put_shape(features, name, as_value(value).array.shape)

    def _put(self, feature: Any, value: Any, storage: Storage) -> None:
        item: Any = storage.item
        if item.encoding in ("list", "text"):
            _put_plain(feature, value, storage)
            return
        stored = feature.bytes_list.value
        if storage.many and item.encoding == "raw" and item.shape == () and getattr(value, "ndim", 0) == 1:
            data = array_bytes(as_value(value).as_dtype(item.dtype), item.byteorder)
            stored.extend(data[start : start + item.nbytes] for start in range(0, len(data), item.nbytes))
            return
        for one in value if storage.many else [value]:
            if item.encoding == "raw":
                stored.append(_raw(one, item))
            elif isinstance(one, _BYTES) and not (item.encoding == "tensor" and item.dtype in TEXT):
                stored.append(bytes(one))
            elif item.encoding == "tensor":
                stored.append(item.encode(_shaped(one, item)))
            else:
                self._pictures.append((stored, len(stored), _picture(one, item)))
                stored.append(b"")

    def complete(self, example: bytes, workers: Workers) -> Promised:
        """The payload, with the features of `example` too."""
        self._example.MergeFromString(example)
        return workers.submit(self.serialize) if self._pictures else self.serialize()

    def serialize(self) -> bytes:
        for stored, place, picture in self._pictures:
            encoded = io.BytesIO()
            picture.save(encoded, "PNG")
            stored[place] = encoded.getvalue()
        return bytes(self._example.SerializeToString(deterministic=True))


def _put_plain(feature: Any, given: Any, storage: Storage) -> None:
    value, shape = as_value(given), storage.shape
    if storage.item.encoding == "text" and value.dtype not in (None, *TEXT):
        raise ValueError(f"{type(storage.item).__name__} reads text, so give the text and not its id")
    dtype = "str" if storage.item.encoding == "text" else storage.item.item_dtype
    array, size = value.as_dtype(dtype), math.prod(shape)
    transposed = array.ndim > 1 and 0 < len(shape) <= array.ndim and array.shape[-len(shape) :] != shape
    if transposed or (array.size % size if storage.many else array.size != size):
        expected = f"any number of items of shape {shape}" if storage.many else f"shape {shape}"
        raise ValueError(f"expected {expected}, found shape {array.shape}")
    if dtype == "float64" and (changed := changed_by("float32", array)).size:
        raise ValueError(f"a float list has 32 bits, which would round {changed[0]}. {FLOAT64_FIX}")
    put_list(feature, array, dtype)


def _shaped(value: Any, item: Any) -> Any:
    """An array of the item's dtype. A flat one is left for `Raw` to judge by its size."""
    array = as_value(value).as_dtype(item.dtype)
    if item.shape is not None and (array.ndim == len(item.shape) or item.encoding != "raw"):
        known = [(size, found) for size, found in zip(item.shape, array.shape, strict=False) if isinstance(size, int)]
        if array.ndim != len(item.shape) or any(size not in (-1, found) for size, found in known):
            raise ValueError(f"expected shape {item.shape}, found {array.shape}")
    return array if item.dtype in TEXT else array.astype(array.dtype.newbyteorder("<"), copy=False)


def _raw(value: Any, item: Any) -> bytes:
    data = bytes(value) if isinstance(value, _BYTES) else array_bytes(_shaped(value, item), item.byteorder)
    if item.nbytes not in (None, len(data)):
        raise ValueError(f"expected {item.nbytes} bytes for {item!r}, found {len(data)}")
    return data


def _picture(value: Any, item: Any) -> Any:
    """A Pillow image of our own, since the caller may change theirs before a thread encodes it."""
    import PIL.Image

    PIL.Image.preinit()  # or the thread would import the PNG encoder
    if isinstance(value, PIL.Image.Image):
        picture = value.convert("RGB") if value.mode in ("CMYK", "YCbCr") else value.copy()
        if picture.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B"):
            raise ValueError(f"a PNG cannot hold an image of mode {picture.mode}. Convert it, or store it as an array")
        if item.axes == 2 and len(picture.getbands()) > 1:
            raise ValueError(f"expected an image of one channel, found mode {value.mode}")
        return picture
    found = as_value(value)
    if item.axes == 2:
        if found.array.ndim != 2:
            raise ValueError(f"expected an encoded image or values of shape [H, W], found shape {found.array.shape}")
        wide = cast(found.as_dtype(item.item_dtype), "uint16")
        return PIL.Image.fromarray(np.array(wide, np.uint16 if wide.max(initial=0) > 255 else np.uint8))
    planes = found.as_dtype("uint8")
    if planes.ndim != 3 or not 1 <= len(planes) <= 4:
        raise ValueError(f"expected an encoded image or pixels of shape [C, H, W], found shape {planes.shape}")
    return PIL.Image.fromarray(np.array(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0), order="C"))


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
