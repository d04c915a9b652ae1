"""Encoded images of every kind and variant that we read."""

import struct
import zlib

import numpy as np
import PIL.Image

from tests.payloads import encoded, noise

SMOOTH = PIL.Image.fromarray(noise(3, 4, 4)).resize((37, 21), PIL.Image.Resampling.BICUBIC)
RGB = SMOOTH.convert("RGB")


def planes(picture):
    """The pixels as `[C, H, W]`."""
    return np.atleast_3d(picture).transpose(2, 0, 1)


def distance(ours, theirs):
    """The largest difference between two images' values."""
    assert ours.numpy().dtype == np.uint8 and ours.shape == theirs.shape
    return np.abs(ours.numpy().astype(int) - np.asarray(theirs)).max()


def chunk(kind, body, crc=None):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", crc or zlib.crc32(kind + body))


def before_pixels(png, *chunks):
    at = png.index(b"IDAT") - 4
    return png[:at] + b"".join(chunks) + png[at:]


def grey_png(values, bits):
    """Encode a grey PNG directly, since Pillow writes none of 2 or 4 bits."""
    packed = np.packbits(np.unpackbits(values[..., None], axis=2)[..., 8 - bits :].reshape(len(values), -1), axis=1)
    header = chunk(b"IHDR", struct.pack(">IIB4x", *values.shape[::-1], bits))
    pixels = chunk(b"IDAT", zlib.compress(np.pad(packed, ((0, 0), (1, 0))).tobytes()))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


def _top_down(bmp):
    return bmp[:22] + struct.pack("<i", -RGB.height) + bmp[26:]


def _without_adobe_marker(jpeg):
    return jpeg.replace(b"Adobe", b"other")


def _small_first_frame():
    """A GIF whose second frame fills the screen, and whose first lies inside it."""
    small, large = (encoded(picture, "GIF", include_color_table=True) for picture in (RGB.crop((0, 0, 9, 5)), RGB))
    start = b",\0\0\0\0"
    first = b",\3\0\2\0" + small[small.index(start) + len(start) : -1]
    return large[: large.index(start)] + first + large[large.index(start) :]


_PNG, _FRAMES = encoded(RGB), {"save_all": True, "append_images": [RGB.rotate(90)]}
_HUGE = zlib.compress(bytes(2**21))
VARIANTS = {
    "png with a large profile": before_pixels(_PNG, chunk(b"iCCP", b"name\0\0" + _HUGE)),
    "png with a large text": before_pixels(_PNG, chunk(b"zTXt", b"name\0\0" + _HUGE)),
    "png with a large text after its pixels": _PNG[:-12] + chunk(b"iTXt", b"name\0\1\0\0\0" + _HUGE) + _PNG[-12:],
    "png with a bad checksum on a text": before_pixels(_PNG, chunk(b"tEXt", b"a\0b", crc=1)),
    "png with a bad checksum on its clear colour": before_pixels(_PNG, chunk(b"tRNS", bytes(6), crc=1)),
    "png with short chunks": before_pixels(_PNG, chunk(b"pHYs", b"a"), chunk(b"gAMA", b""), chunk(b"tRNS", b"a")),
    "png with a trailer": _PNG + b"trailer",
    "png animated": encoded(RGB, **_FRAMES),
    "png 2 bits": grey_png(noise(5, 7) >> 6, 2),
    "jpeg CMYK not by Adobe": _without_adobe_marker(encoded(RGB.convert("CMYK"), "JPEG")),
    "jpeg 4:2:2": encoded(RGB, "JPEG", subsampling=1),
    "jpeg with a trailer": encoded(RGB, "JPEG") + b"trailer",
    "jpeg CMYK with bad EXIF": encoded(RGB.convert("CMYK"), "JPEG", exif=b"Exif\0\0MM\0*junk"),
    "jpeg of two pictures": encoded(RGB, "MPO", **_FRAMES),
    "gif": encoded(RGB, "GIF", interlace=False),
    "gif interlaced": encoded(RGB, "GIF", interlace=True),
    "gif grey": encoded(RGB.convert("L"), "GIF", optimize=False),
    "gif animated": encoded(RGB, "GIF", disposal=2, **_FRAMES),
    "gif with a clear colour": encoded(RGB.quantize(8), "GIF", transparency=3),
    "gif grey with a clear colour": encoded(
        RGB.convert("L"), "GIF", optimize=False, transparency=RGB.convert("L").getpixel((0, 0))
    ),
    "gif with a small first frame": _small_first_frame(),
    "bmp": encoded(RGB, "BMP"),
    "bmp top down": _top_down(encoded(RGB, "BMP")),
    "bmp grey": encoded(RGB.convert("L"), "BMP"),
    "bmp alpha": encoded(SMOOTH, "BMP"),
    "webp": encoded(RGB, "WEBP"),
    "webp lossless": encoded(RGB, "WEBP", lossless=True),
    "webp alpha": encoded(SMOOTH, "WEBP"),
    "webp lossless alpha": encoded(SMOOTH, "WEBP", lossless=True, exact=True),
    "webp animated": encoded(SMOOTH, "WEBP", save_all=True, append_images=[SMOOTH.rotate(90)]),
}
