"""Storing a value so that a given spec reads it back."""

from __future__ import annotations

import io
import math
from typing import Any

from torch_tfrecord.features import Feature, Fixed, Image, Raw, Sequence, Shaped, Stack, VarLen
from torch_tfrecord.formats.raw import raw_bytes
from torch_tfrecord.writing.values import array_bytes, as_value, put_list, put_shape


def put_declared(example: Any, name: str, value: Any, spec: Feature) -> None:
    """`example` is a SequenceExample, whose bytes are an Example's if it has no feature lists."""
    if value is None:
        if not isinstance(spec, VarLen | Sequence) and getattr(spec, "default", None) is None:
            raise ValueError("it is missing, and its spec has no default")
    elif isinstance(spec, Sequence):
        steps = example.feature_lists.feature_list[name]
        for step in value:
            _put(steps.feature.add(), step, spec.feature)
    elif isinstance(spec, Stack):
        for (part, scalar), item in zip(spec.parts(), value, strict=True):
            _put(example.context.feature[part], item, scalar)
    elif isinstance(spec, Shaped):
        _put(example.context.feature[name], value, spec.flat)
        put_shape(example.context.feature, name, as_value(value).array.shape)
    else:
        _put(example.context.feature[name], value, spec)


def _put(feature: Any, value: Any, spec: Any) -> None:
    if isinstance(spec, Raw | Image):
        feature.bytes_list.value.append(_blob(value, spec))
    elif isinstance(spec.dtype, Raw | Image):
        feature.bytes_list.value.extend(_blob(item, spec.dtype) for item in value)
    else:
        array, size = as_value(value).as_dtype(spec.dtype), math.prod(spec.shape)
        axes = len(spec.shape)
        transposed = array.ndim > 1 and 0 < axes <= array.ndim and array.shape[-axes:] != spec.shape
        if transposed or (array.size != size if isinstance(spec, Fixed) else array.size % size):
            raise ValueError(f"expected values for {spec!r}, found shape {array.shape}")
        put_list(feature, array, spec.dtype)


def _blob(value: Any, spec: Raw | Image) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        data = bytes(value)
    elif isinstance(spec, Image):
        data = _png(value)
    else:
        array = as_value(value).as_dtype(spec.dtype)
        known = [(size, found) for size, found in zip(spec.shape, array.shape, strict=False) if isinstance(size, int)]
        if array.ndim == len(spec.shape) and any(size not in (-1, found) for size, found in known):
            raise ValueError(f"expected shape {spec.shape}, found {array.shape}")
        data = array_bytes(array, spec.byteorder)
    if isinstance(spec, Raw) and raw_bytes(spec) not in (None, len(data)):
        raise ValueError(f"expected {raw_bytes(spec)} bytes for {spec!r}, found {len(data)}")
    return data


def _png(image: Any) -> bytes:
    import PIL.Image

    if not isinstance(image, PIL.Image.Image):
        planes = as_value(image).as_dtype("uint8")
        if planes.ndim != 3 or not 1 <= len(planes) <= 4:
            raise ValueError(f"expected an encoded image or pixels of shape [C, H, W], found shape {planes.shape}")
        image = PIL.Image.fromarray(planes[0] if len(planes) == 1 else planes.transpose(1, 2, 0))
    encoded = io.BytesIO()
    (image.convert("RGB") if image.mode in ("CMYK", "YCbCr") else image).save(encoded, "PNG")
    return encoded.getvalue()
