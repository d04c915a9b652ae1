"""Opens one encoded image with Pillow, and adjusts the result so that its pixels are those that TensorFlow gives.

images.py calls this for every image that the C core does not take. Here `image` is always a file's bytes, and
`picture` a Pillow image. JPEG XL is decoded by `imagecodecs`, which the extra `jxl` installs.
"""

from __future__ import annotations

import io
import os
import struct
import zlib
from typing import Any

import numpy as np
import PIL._imaging
import PIL.Image
import PIL.PpmImagePlugin  # saving an image would import it, perhaps in one of our threads
import PIL.TiffImagePlugin  # Pillow would import it at the first EXIF, perhaps in one of our threads
from PIL import BmpImagePlugin, GifImagePlugin, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from torch_tfrecord.dtypes import Array
from torch_tfrecord.native import backend, core

try:
    from imagecodecs import jpegxl_decode

    HAS_JPEG_XL = True
except ImportError:
    HAS_JPEG_XL = False

# Whether the C core has found Pillow's libjpeg. images.py tests it before it is used.
HAS_LIBJPEG = backend() == "native" and core.link_libjpeg(os.fsencode(getattr(PIL._imaging, "__file__", "")))

# The bytes that files start with. JPEG XL has two forms: a bare codestream, and a container.
JPEG, PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
_JPEG_XL = (b"\xff\x0a", b"\0\0\0\x0cJXL \r\n\x87\n")

FORMAT_NAMES = "a JPEG, PNG, GIF, BMP, WebP or JPEG XL"  # for messages
# What the functions here and Pillow raise for a damaged image.
DAMAGE = (OSError, ValueError, SyntaxError, EOFError, IndexError, struct.error, PIL.Image.DecompressionBombError)
BILINEAR = PIL.Image.Resampling.BILINEAR

# These are called directly, and not through `PIL.Image.open`, so that no other decoder ever sees the bytes.
_PLUGINS: dict[str, Any] = {
    "JPEG": JpegImagePlugin.JpegImageFile,
    "PNG": PngImagePlugin.PngImageFile,
    "GIF": GifImagePlugin.GifImageFile,
    "BMP": BmpImagePlugin.BmpImageFile,
    "WebP": WebPImagePlugin.WebPImageFile,
}
_BMP_HEADER_SIZES = (12, 40, 52, 56, 64, 108, 124)
# The markers of comments and of APP segments, except JFIF's and Adobe's, which decide the colours.
_JPEG_METADATA = {*range(0xE1, 0xEE), 0xEF, 0xFE}
# Two of a PNG's colour types. Byte 25 of the file is its colour type, and byte 24 its bits for each channel.
_PNG_PALETTE, _PNG_GREY_ALPHA = 3, 4
# By colour type, the valid sizes of a PNG's tRNS chunk, which says what is transparent.
_PNG_CLEAR_SIZES = {0: [2], 2: [6], _PNG_PALETTE: range(1, 257)}
# The ratios of width to height that a JPEG XL header can give by a code, from 1.
_JPEG_XL_ASPECTS = ((1, 1), (12, 10), (4, 3), (3, 2), (16, 9), (5, 4), (2, 1))


def image_format(image: bytes | memoryview) -> str | None:
    """Name the format by the first bytes, or return None if it is not one that can be decoded."""
    start = bytes(image[:18])
    if start.startswith(JPEG):
        return "JPEG"
    if start.startswith(PNG):
        return "PNG"
    if start.startswith((b"GIF87a", b"GIF89a")):
        return "GIF"
    if start.startswith(b"BM") and int.from_bytes(start[14:], "little") in _BMP_HEADER_SIZES:
        return "BMP"
    if start.startswith(b"RIFF") and start[8:12] == b"WEBP":
        return "WebP"
    return "JPEG XL" if start.startswith(_JPEG_XL) else None


def is_mask(image: bytes) -> bool:
    """Whether this is a PNG of palette indices or of 16-bit grey, whose values `Image` would lose."""
    return image.startswith(PNG) and (image[25:26] == bytes([_PNG_PALETTE]) or image[24:26] == b"\x10\x00")


def size_of(image: memoryview) -> tuple[int, int]:
    """Read the height and the width from the header, without decoding the pixels."""
    if image_format(image) == "JPEG XL":
        return _jpeg_xl_size(image)
    width, height = open_picture(image).size
    return height, width


def open_picture(image: memoryview) -> Any:
    """Open an image whose format `image_format` knows, as a Pillow image."""
    kind = image_format(image)
    if kind == "JPEG XL":
        return _decode_jpeg_xl(image)
    if kind == "JPEG":
        return _PLUGINS[kind](io.BytesIO(_bare_jpeg(image)))
    return _PLUGINS[str(kind)](io.BytesIO(_bare_png(image) if kind == "PNG" else image))


def _bare_jpeg(image: memoryview) -> bytes:
    """Strip a JPEG's metadata, since a flaw there makes Pillow warn or refuse the image."""
    kept, at = [image[:2]], 2
    while at + 4 <= len(image) and image[at] == 0xFF and 0xDB <= image[at + 1] < 0xFF:
        segment = image[at : at + 2 + int.from_bytes(image[at + 2 : at + 4])]
        if image[at + 1] not in _JPEG_METADATA:
            kept.append(segment)
        at += len(segment)
    return b"".join([*kept, image[at:]])


def _bare_png(image: memoryview) -> bytes:
    """Keep only the PNG chunks that decide pixels. A flaw in another makes Pillow refuse an image that libpng reads."""
    kept, at, colour_type = [image[:33]], 33, image[25]
    while at + 8 <= len(image) and bytes(image[at + 4 : at + 8]) != b"IEND":
        length, kind = struct.unpack_from(">I4s", image, at)
        chunk = image[at : at + length + 12]
        if kind == b"tRNS":
            intact = zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
            wanted = intact and length in _PNG_CLEAR_SIZES.get(colour_type, [])
        else:
            wanted = kind == b"IDAT" or (kind == b"PLTE" and colour_type == _PNG_PALETTE)
        if wanted:
            kept.append(chunk)
        at += len(chunk)
    return b"".join([*kept, image[at : at + 12]])


def stored_mode(image: memoryview) -> str:
    """The mode with the channels that the image stores, as TensorFlow gives them for `channels=0`."""
    picture = open_picture(image)
    if picture.format == "GIF":
        return "RGB"
    if picture.format == "BMP" and picture.tile[0][3][0] == "BGRX":
        return "RGBA"
    if picture.format == "PNG" and image[25] == _PNG_GREY_ALPHA:  # Pillow opens 16 bits of these as RGBA
        return "LA"
    colours = "L" if picture.mode in ("1", "L", "LA") or picture.mode.startswith("I") else "RGB"
    clear_palette = picture.mode == "P" and "transparency" in picture.info
    return colours + "A" if picture.mode.endswith("A") or clear_palette else colours


def in_mode(image: memoryview, mode: str) -> Any:
    """Decode the image to a Pillow image in `mode`, with the colours that TensorFlow gives."""
    picture = open_picture(image)
    if mode == "L":
        picture.draft("L", None)  # a JPEG's stored luma, as in TensorFlow
    if picture.mode.startswith("I"):  # 16 bits keep their high byte, as in TensorFlow; convert would clip
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    elif picture.format == "GIF":
        picture = _first_frame(picture)
    elif picture.mode == "P":
        picture = picture.convert("RGBA")
    elif picture.mode == "CMYK" and "adobe" not in picture.info:  # Pillow inverts the inks as if Adobe had
        picture = picture.point(lambda ink: 255 - ink)
    elif picture.format == "BMP" and picture.tile[0][3][0] == "BGRX" and mode.endswith("A"):
        _, _, offset, (_, stride, direction) = picture.tile[0]  # TensorFlow takes the fourth byte for alpha
        picture = PIL.Image.frombytes("RGBA", picture.size, bytes(image[offset:]), "raw", "BGRA", stride, direction)
    return picture if picture.mode == mode else picture.convert(mode)


def _first_frame(gif: Any) -> Any:
    """A GIF's first frame, with black wherever it is transparent or does not cover the screen."""
    box = gif.tile[0][1]
    frame = gif.convert("RGBA").crop(box)
    canvas = PIL.Image.new("RGBA", gif.size)
    canvas.paste(frame, box, frame)
    return canvas


def stored_values(image: memoryview) -> Array:
    """The palette indices or grey levels that the file stores, as `[H, W]`. Several channels make a third axis."""
    picture = open_picture(image)
    values: Array = np.asarray(picture)
    if picture.mode == "1":
        return values.astype(np.uint8)
    if picture.format == "PNG" and picture.mode == "L":  # Pillow stretches 2 and 4 bits to 8
        values = values // np.uint8(255 // (2 ** image[24] - 1))
    return values


def resize_nearest(values: Array, size: tuple[int, int]) -> Array:
    """Resize whole numbers of shape `[H, W]` by nearest neighbour."""
    return np.asarray(PIL.Image.fromarray(values.astype(np.int32)).resize(size[::-1], PIL.Image.Resampling.NEAREST))


def as_jpeg(pixels: Array, progressive: bool) -> memoryview:
    file = io.BytesIO()
    PIL.Image.fromarray(pixels).save(file, "JPEG", progressive=progressive)
    return file.getbuffer()


def apply_window(picture: Any, window: Array) -> Array:
    """Crop, resize and flip a picture as a window of images.py says, to the same pixels as the C core.

    The width is resized first, by a call of its own, since Pillow's order of the axes depends on its version.
    """
    (top, height, new_height, y, rows, _), (left, width, new_width, x, columns, flip) = window.tolist()
    picture = picture.crop((left, top, left + width, top + height))
    picture = picture.resize((new_width, height), BILINEAR).resize((new_width, new_height), BILINEAR)
    picture = picture.crop((x, y, x + columns, y + rows))
    return np.ascontiguousarray(picture.transpose(PIL.Image.Transpose.FLIP_LEFT_RIGHT) if flip else picture)


def _jpeg_xl_size(image: memoryview) -> tuple[int, int]:
    """Read the height and the width from the header's bits. The library tells no size before it has allocated."""
    bits = int.from_bytes(_jpeg_xl_codestream(image)[2:14], "little")

    def take(count: int) -> int:
        nonlocal bits
        bits, value = divmod(bits, 1 << count)
        return value

    def side() -> int:
        return 8 * (1 + take(5)) if small else 1 + take((9, 13, 18, 30)[take(2)])

    small = take(1)
    height, aspect = side(), take(3)
    width = height * _JPEG_XL_ASPECTS[aspect - 1][0] // _JPEG_XL_ASPECTS[aspect - 1][1] if aspect else side()
    all_default, has_orientation, orientation = take(1), take(1), take(3)
    return (width, height) if not all_default and has_orientation and orientation >= 4 else (height, width)


def _jpeg_xl_codestream(image: memoryview) -> memoryview:
    """Find the codestream: the file itself or, in a container, the contents of the first box that holds it."""
    if image[:2] == _JPEG_XL[0]:
        return image
    while True:
        size, kind = struct.unpack_from(">I4s", image)
        body = image[16:] if size == 1 else image[8:]
        if kind in (b"jxlc", b"jxlp"):
            return body[4:] if kind == b"jxlp" else body
        image = image[max(int.from_bytes(image[8:16]) if size == 1 else size, 8) :]


def _decode_jpeg_xl(image: memoryview) -> Any:
    """Decode the first frame to a Pillow image."""
    try:
        pixels = jpegxl_decode(bytes(image), index=0)
    except RuntimeError as error:
        raise ValueError(error) from None
    if pixels.dtype.kind == "f":
        pixels = np.rint(np.nan_to_num(pixels).clip(0, 1) * 255).astype(np.uint8)
    elif pixels.dtype == np.uint16 and pixels.ndim == 3:
        pixels = (pixels >> 8).astype(np.uint8)
    return PIL.Image.fromarray(pixels)
