"""JPEG XL, through the extra `jxl`. The library tells no size before it allocates, so the header is read here."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
import PIL.Image

try:
    from imagecodecs import jpegxl_decode

    INSTALLED = True
except ImportError:
    INSTALLED = False

SIGNATURES = (b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n")
_ASPECTS = ((1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))


def size_of(image: memoryview) -> tuple[int, int]:
    bits = int.from_bytes(_codestream(image)[2:14], "little")

    def take(count: int) -> int:
        nonlocal bits
        bits, value = divmod(bits, 1 << count)
        return value

    def side() -> int:
        return 8 * (1 + take(5)) if small else 1 + take((9, 13, 18, 30)[take(2)])

    small = take(1)
    height, aspect = side(), take(3)
    width = height * _ASPECTS[aspect - 1][0] // _ASPECTS[aspect - 1][1] if aspect else side()
    all_default, has_orientation, orientation = take(1), take(1), take(3)
    return (width, height) if not all_default and has_orientation and orientation >= 4 else (height, width)


def _codestream(image: memoryview) -> memoryview:
    """The image itself, or what the container's first box of code holds."""
    if image[:2] == SIGNATURES[0]:
        return image
    while True:
        size, kind = struct.unpack_from(">I4s", image)
        body = image[16:] if size == 1 else image[8:]
        if kind in (b"jxlc", b"jxlp"):
            return body[4:] if kind == b"jxlp" else body
        image = image[max(int.from_bytes(image[8:16]) if size == 1 else size, 8) :]


def decode(image: memoryview) -> Any:
    """The first frame, as a Pillow image."""
    try:
        pixels = jpegxl_decode(bytes(image), index=0)
    except RuntimeError as error:
        raise ValueError(error) from None
    if pixels.dtype.kind == "f":
        pixels = np.rint(np.nan_to_num(pixels).clip(0, 1) * 255).astype(np.uint8)
    elif pixels.dtype == np.uint16 and pixels.ndim == 3:
        pixels = (pixels >> 8).astype(np.uint8)
    return PIL.Image.fromarray(pixels)
