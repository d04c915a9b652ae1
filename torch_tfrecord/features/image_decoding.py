"""Many encoded images to one column. The C core takes the common JPEGs, and `pictures` the rest.

Which part of each image is wanted, and at what size. Arithmetic only.

A window has a row for each axis, down and across: `length` pixels from `start` are resized to `resized`, and `kept`
of those, from `offset`, are the output, which `flip` reverses. native/src/resample.h declares the same layout.

Whether the C core may call the libjpeg-turbo that Pillow has loaded.
"""

from __future__ import annotations

import functools
import io
import math
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import PIL._imaging
import PIL.Image
import PIL.PpmImagePlugin  # saving an image would import it, perhaps in one of our threads

from torch_tfrecord import columns as memory
from torch_tfrecord.columns import Column
from torch_tfrecord.dtypes import Array, DoesNotFit, cast
from torch_tfrecord.errors import BadRow, CorruptRecordError
from torch_tfrecord.features import image_files as jpeg_xl
from torch_tfrecord.features import image_files as pictures
from torch_tfrecord.native import backend, core
from torch_tfrecord.order.hashing import fold

START, LENGTH, RESIZED, OFFSET, KEPT, FLIP = range(6)
_TRIES = 10
_LONGEST_STRIP = 100  # times its shorter side


def whole(sizes: Array) -> Array:
    """`sizes` holds each image's height and width."""
    windows = np.zeros((len(sizes), 2, 6), np.int64)
    windows[..., LENGTH] = windows[..., RESIZED] = windows[..., KEPT] = sizes
    return windows


def at_random(
    sizes: Array, keys: Array, size: tuple[int, int], scale: tuple[float, float], ratio: tuple[float, float], flip: bool
) -> Array:
    """Torchvision's law: the first of ten tries that fits, or else the middle, at the nearest allowed ratio."""
    draws = (fold(0, keys[:, None], np.arange(2 * _TRIES + 3)) >> np.uint64(11)) / 2**53
    for_area, for_aspect, for_place, for_flip = np.split(draws, [_TRIES, 2 * _TRIES, 2 * _TRIES + 2], axis=1)
    heights, widths = sizes.T
    areas = (heights * widths)[:, None] * (scale[0] + (scale[1] - scale[0]) * for_area)
    aspects = ratio[0] * (ratio[1] / ratio[0]) ** for_aspect
    tries = np.rint(np.sqrt(np.stack([areas / aspects, areas * aspects], axis=2)))
    fits = ((tries > 0) & (tries <= sizes[:, None])).all(axis=2)
    found = fits.any(axis=1, keepdims=True)
    middles = np.rint(np.stack([widths / ratio[0], heights * ratio[1]], axis=1)).clip(1, sizes)

    windows = whole(np.where(found, tries[np.arange(len(sizes)), fits.argmax(axis=1)], middles))
    spare = sizes - windows[..., LENGTH]
    windows[..., START] = np.where(found, for_place * (spare + 1), spare // 2)
    windows[..., RESIZED] = windows[..., KEPT] = size
    windows[:, 1:, FLIP] = flip & (for_flip < 0.5)
    return windows


def central(sizes: Array, size: tuple[int, int], resize: int | None) -> Array:
    """Rounds as torchvision does. An offset is negative where the image is too small, and is padded."""
    windows = whole(sizes)
    if resize is not None:
        shorter = sizes.min(axis=1, keepdims=True)
        # A thin strip would be enlarged to gigabytes, of which only the middle is kept.
        windows[..., START] = np.maximum(sizes - shorter * (_LONGEST_STRIP + max(size) // resize), 0) // 2
        windows[..., LENGTH] -= 2 * windows[..., START]
        windows[..., RESIZED] = resize * windows[..., LENGTH] // shorter
    spare = windows[..., RESIZED] - size
    windows[..., OFFSET] = np.where(spare < 0, -(-spare // 2), np.rint(spare / 2))
    windows[..., KEPT] = size
    return windows


_HEIGHT, _WIDTH = 56, 72  # so that the middle starts past the first block of 16 by 16


def link() -> bool:
    return backend() == "native" and core.link_libjpeg(os.fsencode(getattr(PIL._imaging, "__file__", "")))


@functools.cache
def agrees_with_pillow() -> bool:
    """The library's struct is declared by hand, and the library checks only its size. So known images are tried."""
    pattern = (np.arange(_HEIGHT * _WIDTH * 3) ** 2 % 251).astype(np.uint8).reshape(_HEIGHT, _WIDTH, 3)
    for progressive in (False, True):
        file = io.BytesIO()
        PIL.Image.fromarray(pattern).save(file, "JPEG", progressive=progressive)
        if not _decodes_alike(file.getbuffer()):
            cause = "The C core and Pillow decode a known JPEG differently, so Pillow decodes all of them, more slowly."
            warnings.warn(f"{cause} Pillow's own wheels have a libjpeg that suits.", RuntimeWarning, stacklevel=2)
            return False
    return True


def _decodes_alike(image: memoryview) -> bool:
    """Its size, the whole of it in colour and in grey, and a resized crop."""
    data, spans, sizes = (
        np.frombuffer(image, np.uint8),
        np.array([[0, len(image)]], np.int64),
        np.zeros((1, 2), np.int64),
    )
    core.jpeg_sizes(data, spans, sizes)
    if sizes.tolist() != [[_HEIGHT, _WIDTH]]:
        return False
    uncropped, middle = whole(sizes), central(sizes, (8, 8), 40)
    for mode, window in ("RGB", uncropped), ("L", uncropped), ("RGB", middle):
        expected = np.atleast_3d(pictures.through(pictures.in_mode(image, mode), window[0])).transpose(2, 0, 1)
        found, done = np.zeros(expected.shape, np.uint8), np.zeros(1, bool)
        core.decode_jpegs(data, spans, window, len(mode), found, done)
        if not (done[0] and np.array_equal(found, expected)):
            return False
    return True


MAX_PIXELS = 2**26
IN_C = link()

Size: TypeAlias = tuple[int, int]


class Images:
    """Encoded images whose sizes are known and allowed. `spend` is told the size of a column before it is made."""

    def __init__(self, data: Array, spans: Array, spend: Callable[[int], None]) -> None:
        self._data, self._spans, self._spend = data, spans, spend
        self.sizes = np.zeros((len(spans), 2), np.int64)
        self._in_c = IN_C and agrees_with_pillow()
        if self._in_c:
            core.jpeg_sizes(data, spans, self.sizes)
        self._each(np.flatnonzero(self.sizes[:, 0] == 0), self._measure)
        for row in np.flatnonzero(self.sizes.prod(axis=1) > MAX_PIXELS).tolist():
            height, width = self.sizes[row]
            cause = f"the image is {height} by {width}, over the limit of {MAX_PIXELS} pixels."
            raise BadRow(row, f'{cause} Declare it as "bytes" and decode it in a transform.')

    def colours(self, mode: str | None, size: Size | None) -> Column:
        """With no `mode`, each image has the channels that it stores."""
        if mode:
            return self._in_mode(mode, size)
        modes: list[str] = []
        self._each(range(len(self.sizes)), lambda row, image: modes.append(pictures.own_mode(image)))
        if len(set(modes)) == 1:
            return self._in_mode(modes[0], size)
        images: list[Array] = []
        for row, own in enumerate(modes):
            try:
                images.extend(
                    np.asarray(Images(self._data, self._spans[row : row + 1], self._spend).colours(own, size))
                )
            except BadRow as bad:
                bad.row = row
                raise
        return images

    def _in_mode(self, mode: str, size: Size | None) -> Column:
        def decode(row: int, image: memoryview) -> None:
            picture = pictures.in_mode(image, mode)
            pixels = np.ascontiguousarray(picture.resize(size[::-1], pictures.BILINEAR) if size else picture)
            core.to_planes(pixels, len(mode), out[row])

        out = self._column((len(mode),), size, "uint8")
        self._each(range(len(out)) if size else self._left_by_c(whole(self.sizes), len(mode), out), decode)
        return out

    def crops(self, size: Size, windows: Array) -> Column:
        def decode(row: int, image: memoryview) -> None:
            core.to_planes(pictures.through(pictures.in_mode(image, "RGB"), windows[row]), 3, out[row])

        out = self._column((3,), size, "uint8")
        self._each(self._left_by_c(windows, 3, out), decode)
        return out

    def masks(self, dtype: str, size: Size | None) -> Column:
        def decode(row: int, image: memoryview) -> None:
            values = pictures.stored_values(image)
            if values.ndim > 2:
                cause = f"expected an image of one channel, found {values.shape[2]}."
                raise BadRow(row, f"{cause} Declare it as Image(), and turn its colours into classes in a transform.")
            try:
                values = cast(values, dtype)
            except DoesNotFit as error:
                raise BadRow(row, f'{error}. Declare a wider dtype, as in Mask("int32").') from None
            if size:  # in 32 bits, since Pillow breaks ties another way in 16
                picture = PIL.Image.fromarray(values.astype(np.int32))
                values = np.asarray(picture.resize(size[::-1], PIL.Image.Resampling.NEAREST))
            out[row][:] = values

        out = self._column((), size, dtype)
        self._each(range(len(out)), decode)
        return out

    def depths(self, dtype: str) -> Column:
        """TFDS's one channel of uint16, or of float32 as the four bytes of an RGBA pixel."""

        def decode(row: int, image: memoryview) -> None:
            picture = pictures.open_picture(image)
            if dtype == "float32":
                out[row][0] = np.array(picture.convert("RGBA")).view(np.float32)[..., 0]
            elif picture.mode.startswith("I"):
                out[row][0] = picture
            else:
                out[row][0] = np.asarray(picture.convert("L"), np.uint16) * np.uint16(257)  # as TensorFlow widens

        out = self._column((1,), None, dtype)
        self._each(range(len(out)), decode)
        return out

    def _each(self, rows: Iterable[Any], work: Callable[[int, memoryview], None]) -> None:
        for row in rows:
            start, length = self._spans[row].tolist()
            try:
                work(row, self._data.data[start : start + length])
            except pictures.DAMAGE as error:
                cause = f'the image is damaged ({error}). Declare it as "bytes" to get it undecoded.'
                raise BadRow(row, cause, CorruptRecordError) from None

    def _measure(self, row: int, image: memoryview) -> None:
        kind = pictures.image_format(image)
        if kind is None:
            cause = f"expected {pictures.KINDS}, found {len(image)} bytes that start {bytes(image[:8])!r}."
            raise BadRow(row, f'{cause} Declare pixels as Raw, and others as "bytes".')
        if kind == "JPEG XL" and not jpeg_xl.INSTALLED:
            raise BadRow(row, "JPEG XL needs another package: pip install imagecodecs.")
        self.sizes[row] = pictures.size_of(image)

    def _column(self, channels: tuple[int, ...], size: Size | None, dtype: str) -> Array | list[Array]:
        """One array where the images are alike in size."""
        sizes = np.tile(size, (len(self.sizes), 1)) if size else self.sizes
        self._spend(int(sizes.prod(axis=1).sum()) * math.prod(channels) * np.dtype(dtype).itemsize)
        if size or (len(sizes) and (sizes == sizes[0]).all()):
            return memory.empty((len(sizes), *channels, *(size or sizes[0].tolist())), dtype)
        return [np.empty((*channels, *one), dtype) for one in sizes.tolist()]

    def _left_by_c(self, windows: Array, channels: int, out: Array | list[Array]) -> Array:
        """Decode what the C core takes, and return the other rows."""
        done = np.zeros(len(out), bool)
        if self._in_c and isinstance(out, list):
            for row, planes in enumerate(out):
                core.decode_jpegs(self._data, self._spans[row], windows[row], channels, planes, done[row : row + 1])
        elif self._in_c and isinstance(out, np.ndarray):
            core.decode_jpegs(self._data, self._spans, windows, channels, out, done)
        return np.flatnonzero(~done)


def decode_one(image: bytes, mode: str | None = "RGB", size: Size | None = None) -> Array:
    data = np.frombuffer(image, np.uint8)
    column = Images(data, np.array([[0, len(data)]], np.int64), lambda size: None).colours(mode, size)
    return np.asarray(column).squeeze(0)
