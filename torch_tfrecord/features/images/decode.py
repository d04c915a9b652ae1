"""Many encoded images to one column. The C core takes the common JPEGs, and `pictures` the rest."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import PIL.Image

from torch_tfrecord import columns as memory
from torch_tfrecord.columns import Column
from torch_tfrecord.dtypes import Array, DoesNotFit, cast
from torch_tfrecord.errors import BadRow, CorruptRecordError
from torch_tfrecord.features.images import jpeg_xl, libjpeg, pictures
from torch_tfrecord.features.images.windows import whole
from torch_tfrecord.native import core

MAX_PIXELS = 2**26
IN_C = libjpeg.link()

Size: TypeAlias = tuple[int, int]


class Images:
    """Encoded images whose sizes are known and allowed. `spend` is told the size of a column before it is made."""

    def __init__(self, data: Array, spans: Array, spend: Callable[[int], None]) -> None:
        self._data, self._spans, self._spend = data, spans, spend
        self.sizes = np.zeros((len(spans), 2), np.int64)
        self._in_c = IN_C and libjpeg.agrees_with_pillow()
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
