"""Storing one value in an Example, so that a given spec reads it back.

`as_value` turns whatever a user gave into an array, and `ExampleBuilder` stores it through protobuf. That is the slow
way, which takes every value. The C core stores the usual values quickly, by a rule from `rule_for`.
"""

from __future__ import annotations

import functools
import io
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord import proto
from torch_tfrecord.dtypes import BFLOAT16, COMPLEX, FLOATS, INTEGERS, TEXT, Array, cast, widen
from torch_tfrecord.errors import FeatureError, quote
from torch_tfrecord.features import Feature
from torch_tfrecord.features.base import StoredForm
from torch_tfrecord.native import codes, core
from torch_tfrecord.threads import Promised, ThreadPool

FLOAT64_FIX = 'Declare it as Raw("float64"), with any nulls filled, or as VarLen(Raw("float64")) or "float32"'
_UNEVEN = (
    "it mixes types, or its lists differ in length. write_shards stores a list of such lists if features= declares it "
    "as Sequence(VarLen(dtype)). Deeper ones must be padded or flattened"
)
_BYTES = bytes | bytearray | memoryview
_MAX_RULE_AXES = 8


class Value(NamedTuple):
    """A user's value as an array."""

    array: Array  # of Python objects for bytes and str
    dtype: str | None  # None for an empty list. Python's floats count as "float32", though `array` keeps 64 bits.
    untyped: bool  # it was made of Python numbers, which have no width of their own

    def as_dtype(self, dtype: str) -> Array:
        """Return the array in another dtype. Raises ValueError if the values do not fit it."""
        if self.dtype is None:
            return self.array.astype(object) if dtype in TEXT else cast(self.array, dtype)
        if (dtype in TEXT) != (self.dtype in TEXT):
            raise ValueError(f"expected {dtype}, found {self.dtype}")
        return self.array if dtype in TEXT else cast(self.array, dtype)


def as_value(value: Any) -> Value:
    """Convert a number, text, an array, a tensor, a Pillow image or nested lists of them. Else raise ValueError."""
    if type(value) is Value:
        return value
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
        return _as_text_value(value)
    if isinstance(first, Mapping):
        raise ValueError("a list of dicts cannot be stored in a sample. Give a dict with a list for each field")
    try:
        array = np.asarray(value)
    except ValueError:
        raise ValueError(_UNEVEN) from None
    if isinstance(first, list | tuple) and not array.size:
        return Value(array, None, True)
    dtype = array.dtype.name
    if dtype not in INTEGERS + FLOATS + COMPLEX:
        raise ValueError(f"a {type(value).__name__} such as this cannot be stored: give numbers, bytes, str or arrays")
    untyped = not hasattr(first, "dtype")
    if untyped and array.dtype.kind == "f":
        if not any(isinstance(number, float) for number in np.array(value, object).flat):  # NumPy made floats of ints
            raise ValueError("its whole numbers do not fit in int64")
        return Value(array, "float32", True)
    return Value(array, dtype, untyped)


def _as_text_value(value: Any) -> Value:
    array = np.array(bytes(value) if isinstance(value, _BYTES) else value, object)
    dtypes = {"str" if isinstance(item, str) else "bytes" if isinstance(item, bytes) else "" for item in array.flat}
    if len(dtypes) > 1 or "" in dtypes:
        raise ValueError(_UNEVEN)
    return Value(array, dtypes.pop() if dtypes else None, False)


def is_numpy_tensor(value: Any) -> bool:
    """Whether `value` is a torch tensor of a dtype that NumPy has too."""
    return hasattr(value, "detach") and str(value.dtype) != "torch.bfloat16"


def flatten(sample: Mapping[Any, Any], prefix: str = "") -> dict[Any, Any]:
    """Return nested dicts as one, with their names joined by "/": {"a": {"b": 1}} becomes {"a/b": 1}."""
    flat: dict[Any, Any] = {}
    for key, value in sample.items():
        name = f"{prefix}{key}" if prefix else key
        inner = flatten(value, f"{name}/") if isinstance(value, Mapping) else {name: value}
        if twice := [name for name in inner if name in flat]:
            raise FeatureError(f"feature {quote(twice[0])}: two values have this name once dicts are joined by /.")
        flat |= inner
    return flat


def parents_of(name: str) -> list[str]:
    """Return the names of the dicts that `flatten` may have taken a name from: "a" and "a/b" for "a/b/c"."""
    return [name[:end] for end, letter in enumerate(name) if letter == "/"]


def is_writable(spec: Feature) -> bool:
    """Whether a value can be stored so that `spec` reads it. Some specs only read TFDS's encodings."""
    return spec.writable and spec.storage.element.writable


class ExampleBuilder:
    """Collects features, each stored as its spec's `StoredForm` says, and serializes them.

    The message is a SequenceExample, whose bytes are those of an Example if it has no feature lists. Images are encoded
    only by `serialize`, so that another thread can do it.
    """

    def __init__(self) -> None:
        self._example = proto.SequenceExample()
        self._images: list[tuple[Any, int, Any]] = []  # a bytes list, a place in it, and the Pillow image to go there

    def put(self, name: str, value: Any, storage: StoredForm) -> None:
        """Store one feature. Raises ValueError if the value does not suit `storage`."""
        features = self._example.context.feature
        if storage.steps:
            steps = self._example.feature_lists.feature_list[name]
            for step in value:
                self._fill(steps.feature.add(), step, storage)
        elif storage.names:  # a Stack, whose last axis is spread over several features
            array, count = as_value(value).array, len(storage.names)
            if array.shape[storage.many :] != (count,) and not (storage.many and array.shape == (0,)):
                raise ValueError(f"expected {count} values in the last axis, found shape {array.shape}")
            for stacked_name, column in zip(storage.names, array.reshape(-1, count).T, strict=True):
                self._fill(features[stacked_name], column, storage._replace(shape=()))
        else:
            self._fill(features[name], value, storage)
            if storage.with_shape:
                # The number of axes comes first, or a scalar's shape would pass for an absent one.
                shape = as_value(value).array.shape
                features[f"{name}/shape"].int64_list.value.extend([len(shape), *shape])

    def put_empty(self, name: str) -> None:
        """Store a feature that has no values and no dtype."""
        self._example.context.feature[name].SetInParent()

    def _fill(self, feature: Any, value: Any, storage: StoredForm) -> None:
        """Put a value in one Feature message."""
        item: Any = storage.element
        if item.encoding in ("list", "text"):
            _fill_list(feature, as_value(value), storage)
            return
        stored = feature.bytes_list.value
        if storage.many and item.encoding == "raw" and item.shape == () and getattr(value, "ndim", 0) == 1:
            data = _array_bytes(as_value(value).as_dtype(item.dtype), item.byteorder)  # all the scalars in one cast
            stored.extend(data[start : start + item.nbytes] for start in range(0, len(data), item.nbytes))
            return
        for element in value if storage.many else [value]:
            if item.encoding == "raw":
                stored.append(_raw_bytes(element, item))
            elif isinstance(element, _BYTES) and not (item.encoding == "tensor" and item.dtype in TEXT):
                stored.append(bytes(element))  # an image or a tensor that is encoded already
            elif item.encoding == "tensor":
                stored.append(item.encode(_checked_array(element, item)))
            else:
                self._images.append((stored, len(stored), _pillow_copy(element, item)))
                stored.append(b"")

    def finish(self, example: bytes, pool: ThreadPool) -> Promised:
        """Add the features of a serialized Example, and serialize the whole. Any images are encoded by `pool`."""
        self._example.MergeFromString(example)
        return pool.submit(self.serialize) if self._images else self.serialize()

    def serialize(self) -> bytes:
        for stored, place, image in self._images:
            encoded = io.BytesIO()
            image.save(encoded, "PNG")
            stored[place] = encoded.getvalue()
        return bytes(self._example.SerializeToString(deterministic=True))


def _fill_list(feature: Any, value: Value, storage: StoredForm) -> None:
    """Put a value, flat, in a Feature's own list of bytes, int64s or floats."""
    shape = storage.shape
    is_word = storage.element.encoding == "text"
    if is_word and (value.dtype not in (None, *TEXT) or storage.kind != codes.BYTES):
        cause = f"{type(storage.element).__name__} stores only words, so give the text and not its id"
        raise ValueError(f'{cause}. Store whole numbers as "int64", and declare it when you read them')
    dtype = "str" if is_word else storage.element.element_dtype
    array, size = value.as_dtype(dtype), math.prod(shape)
    transposed = array.ndim > 1 and 0 < len(shape) <= array.ndim and array.shape[-len(shape) :] != shape
    if transposed or (array.size % size if storage.many else array.size != size):
        expected = f"any number of items of shape {shape}" if storage.many else f"shape {shape}"
        raise ValueError(f"expected {expected}, found shape {array.shape}")
    if dtype == "float64" and (rounded := rounded_by("float32", array)).size:
        raise ValueError(f"a float list has 32 bits, which would round {rounded[0]}. {FLOAT64_FIX}")
    if dtype in TEXT:
        feature.bytes_list.value.extend(text.encode() if isinstance(text, str) else text for text in array.flat)
        feature.bytes_list.SetInParent()
    elif dtype in INTEGERS:
        feature.int64_list.value.extend(cast(array, "int64").ravel().tolist())
        feature.int64_list.SetInParent()
    else:
        feature.float_list.value.extend(cast(widen(array), "float32").ravel().tolist())
        feature.float_list.SetInParent()


def rounded_by(dtype: str, array: Array) -> Array:
    """Return the numbers in `array` that a float of this dtype would round."""
    array = widen(array)
    return np.asarray(array[(widen(cast(array, dtype)) != array) & ~np.isnan(array)])


def _checked_array(value: Any, spec: Any) -> Any:
    """Return the value as an array of a `Raw` or `Serialized` spec's dtype, and check its shape.

    For `Raw`, an array with another number of axes, such as a flat one, is checked only by its size in `_raw_bytes`.
    """
    array = as_value(value).as_dtype(spec.dtype)
    if spec.shape is not None and (array.ndim == len(spec.shape) or spec.encoding != "raw"):
        known = [(size, found) for size, found in zip(spec.shape, array.shape, strict=False) if isinstance(size, int)]
        if array.ndim != len(spec.shape) or any(size not in (-1, found) for size, found in known):
            raise ValueError(f"expected shape {spec.shape}, found {array.shape}")
    return array if spec.dtype in TEXT else array.astype(array.dtype.newbyteorder("<"), copy=False)


def _raw_bytes(value: Any, spec: Any) -> bytes:
    data = bytes(value) if isinstance(value, _BYTES) else _array_bytes(_checked_array(value, spec), spec.byteorder)
    if spec.nbytes not in (None, len(data)):
        raise ValueError(f"expected {spec.nbytes} bytes for {spec!r}, found {len(data)}")
    return data


def _array_bytes(array: Array, byteorder: str) -> bytes:
    array = array.view(np.uint16) if array.dtype == BFLOAT16 else array
    return array.astype(array.dtype.newbyteorder("<" if byteorder == "little" else ">"), copy=False).tobytes()


def _pillow_copy(value: Any, spec: Any) -> Any:
    """Return an image or a mask as a new Pillow image, since the caller may change theirs before it is encoded."""
    import PIL.Image

    PIL.Image.preinit()  # otherwise the encoding thread would import the PNG encoder
    is_mask = spec.axes == 2
    if isinstance(value, PIL.Image.Image):
        image = value.convert("RGB") if value.mode in ("CMYK", "YCbCr") else value.copy()
        if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B"):
            raise ValueError(f"a PNG cannot hold an image of mode {image.mode}. Convert it, or store it as an array")
        if is_mask and len(image.getbands()) > 1:
            raise ValueError(f"expected an image of one channel, found mode {value.mode}")
        return image
    pixels = as_value(value)
    if is_mask:
        if pixels.array.ndim != 2:
            raise ValueError(f"expected an encoded image or values of shape [H, W], found shape {pixels.array.shape}")
        wide = cast(pixels.as_dtype(spec.element_dtype), "uint16")
        return PIL.Image.fromarray(np.array(wide, np.uint16 if wide.max(initial=0) > 255 else np.uint8))
    planes = pixels.as_dtype("uint8")
    if planes.ndim != 3 or not 1 <= len(planes) <= 4:
        raise ValueError(f"expected an encoded image or pixels of shape [C, H, W], found shape {planes.shape}")
    return PIL.Image.fromarray(np.array(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0), order="C"))


@functools.lru_cache(1024)  # a feature whose shape varies asks again for every sample
def rule_for(name: str, dtype: str, shape: tuple[int, ...], raw: bool, casts: bool) -> core.Rule | None:
    """Return the rule by which the C core stores values of this dtype and shape, or None if it cannot store them.

    The first size may be -1, for any length. `raw` stores the array's bytes, and `casts` admits other dtypes too.
    """
    if dtype == "bfloat16" or (dtype == "float16" and not raw) or len(shape) > _MAX_RULE_AXES:
        return None
    if 0 in shape or -1 in shape[1:]:
        return None
    if dtype in TEXT:
        return core.Rule(name.encode(), codes.BYTES, "U" if dtype == "str" else "S", 0, shape, False)
    kind = codes.INT64 if dtype in INTEGERS else codes.FLOAT
    stored = np.dtype(dtype)
    return core.Rule(name.encode(), codes.BYTES if raw else kind, stored.kind, stored.itemsize, shape, casts)
