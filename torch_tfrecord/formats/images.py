"""JPEG and PNG to uint8 planes."""

from __future__ import annotations

import io
import struct
from typing import Any

import numpy as np

from torch_tfrecord import memory
from torch_tfrecord.columns import Column
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, CorruptRecordError
from torch_tfrecord.features import Depth, Image
from torch_tfrecord.native import core

MAX_PIXELS = 2**26
JPEG, PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
_JPEG_SPACES = {"L": "GRAY", "RGB": "RGB"}


def decode_images(spec: Image, data: Array, spans: Array) -> Column:
    encoded = [data.data[start : start + length] for start, length in spans.tolist()]
    channels, row = len(spec.mode), 0
    dtype = spec.dtype if isinstance(spec, Depth) else "uint8"
    if not encoded and spec.size:
        return np.empty((0, channels, *spec.size), dtype)
    try:
        sizes = []
        for row, image in enumerate(encoded):
            size = _size(image, row)
            sizes.append(spec.size or size)
        alike = len(set(sizes)) == 1
        images: Array | list[Array] = (
            memory.empty((len(sizes), channels, *sizes[0]), dtype)
            if alike
            else [np.empty((channels, *size), dtype) for size in sizes]
        )
        for row, image in enumerate(encoded):
            if isinstance(spec, Depth):
                images[row][0] = _depth(_open(image), dtype)
            else:
                core.to_planes(_pixels(image, spec), channels, images[row])
    except (OSError, ValueError, SyntaxError, EOFError, IndexError, struct.error) as error:
        cause = f'the image is damaged ({error}). Declare it as "bytes" to get it undecoded.'
        raise BadRow(row, cause, CorruptRecordError) from None
    return images


def _open(image: memoryview) -> Any:
    """The plugins are called by name, so that no other decoder ever sees the bytes."""
    from PIL import JpegImagePlugin, PngImagePlugin

    return (JpegImagePlugin.JpegImageFile if image[:3] == JPEG else PngImagePlugin.PngImageFile)(io.BytesIO(image))


def _size(image: memoryview, row: int) -> tuple[int, int]:
    import simplejpeg

    if image[:3] != JPEG and image[:8] != PNG:
        found = f"{len(image)} bytes that start {bytes(image[:8])!r}"
        raise BadRow(row, f'expected a JPEG or PNG, found {found}. Declare pixels as Raw, and others as "bytes".')
    try:
        height, width = simplejpeg.decode_jpeg_header(image)[:2] if image[:3] == JPEG else _open(image).size[::-1]
    except (ValueError, KeyError):
        width, height = _open(image).size
    if height * width > MAX_PIXELS:
        cause = f"the image is {height} by {width}, over the limit of {MAX_PIXELS} pixels."
        raise BadRow(row, f'{cause} Declare it as "bytes" and decode it in a transform.')
    return height, width


def _pixels(image: memoryview, spec: Image) -> Array:
    """Height, width and channel."""
    pixels = _common_jpeg(image, spec.mode)
    if pixels is not None and spec.size in (None, pixels.shape[:2]):
        return pixels
    import PIL.Image

    if pixels is not None:
        picture = PIL.Image.fromarray(pixels[..., 0] if spec.mode == "L" else pixels)
    else:
        picture = _open(image)
        if picture.mode.startswith("I"):  # 16 bits keep their high byte, as in TensorFlow; convert would clip
            picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        elif picture.mode == "P":
            picture = picture.convert("RGBA")
        picture = picture if picture.mode == spec.mode else picture.convert(spec.mode)
    if spec.size:
        picture = picture.resize(spec.size[::-1], PIL.Image.Resampling.BILINEAR)
    return np.ascontiguousarray(picture)


def _depth(picture: Any, dtype: str) -> Array:
    if dtype == "float32":
        return np.array(picture.convert("RGBA")).view(np.float32)[..., 0]
    if picture.mode.startswith("I"):
        return np.asarray(picture)
    return np.asarray(picture.convert("L"), np.uint16) * np.uint16(257)  # as TensorFlow widens 8 bits


def _common_jpeg(image: memoryview, mode: str) -> Array | None:
    """None leaves it to Pillow, which knows CMYK, and tells harmless oddities from missing data."""
    import simplejpeg

    try:
        if image[:3] != JPEG or mode not in _JPEG_SPACES or simplejpeg.decode_jpeg_header(image)[2] in ("CMYK", "YCCK"):
            return None
        pixels: Array = simplejpeg.decode_jpeg(image, _JPEG_SPACES[mode])
    except (ValueError, KeyError):
        return None
    return pixels
