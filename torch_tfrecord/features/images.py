"""`Image`, `Mask`, `RandomResizedCrop` and `CenterCrop`: the specs of encoded images, and their decoding into columns.

The C core decodes and crops common JPEGs, with the libjpeg-turbo that Pillow has loaded. All other images go one by one
through Pillow, in image_files.py. Both ways give the same pixels.

A *window* says which part of an image is wanted, and at what size. It has a row for each axis, down and then across:
LENGTH pixels from START are resized to RESIZED pixels, KEPT of those from OFFSET are the output, and FLIP reverses it.
"""

from __future__ import annotations

import functools
import logging  # noqa: F401 (see `_IMPORTING`)
import math
import os
import threading
import warnings
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias

import numpy as np

from torch_tfrecord import columns
from torch_tfrecord.columns import Column
from torch_tfrecord.dtypes import INTEGERS, Array, DoesNotFit, cast, dtype_name
from torch_tfrecord.errors import BadRow, CorruptRecordError, quote, require_int
from torch_tfrecord.features.base import Element, Feature, Values, checked_shape
from torch_tfrecord.native import core
from torch_tfrecord.order.hashing import fold

if TYPE_CHECKING:
    from torch_tfrecord.features import image_files

Size: TypeAlias = tuple[int, int]  # height and width

MAX_PIXELS = 2**26

# The fields of a window's row. native/src/resample.h declares them in the same order.
START, LENGTH, RESIZED, OFFSET, KEPT, FLIP = range(6)
_TRIES = 10  # to find a random box that fits the image, as in torchvision
_LONGEST_STRIP = 100  # an image that is over about this many times as long as it is wide is cut before it is resized

# The size of the image that tests the library. Its middle starts past the first JPEG block of 16 by 16 pixels.
_HEIGHT, _WIDTH = 56, 72

# A user's function may first call `decode_image` in a thread. A child that is forked during that import would hang, so
# a fork waits for this lock. It must do so before it takes logging's, which Pillow needs, so logging is imported first.
_IMPORTING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_IMPORTING.acquire, after_in_parent=_IMPORTING.release, after_in_child=_IMPORTING.release
    )


@dataclass(frozen=True, repr=False)
class _Encoded(Element):
    """The base of the specs whose stored value is an image file."""

    encoding = "image"
    slow = True
    axes: ClassVar[int] = 3  # of a decoded image, which is what a writer expects to be given
    crops: ClassVar[bool] = False  # whether decoding keeps only a part of the image

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        """Import Pillow as the spec is made or unpickled, so that no decoding thread has to."""
        import_libraries()
        return super().__new__(cls)

    @property
    def element_dtype(self) -> str:
        return str(getattr(self, "dtype", "uint8"))


@dataclass(frozen=True, repr=False)
class Image(_Encoded):
    """An encoded image, decoded to uint8 `[C, H, W]`.

    It reads JPEG, PNG, GIF, BMP and WebP, and with the extra `jxl` also JPEG XL. An animation gives its first frame,
    and EXIF's orientation is not applied. An image may have up to 2^26 pixels.

    Args:
        mode: The channels to give: `"L"`, `"LA"`, `"RGB"` or `"RGBA"`. None keeps those that each image stores.
        size: `(height, width)`, or one number for both. The whole image is stretched to it with a bilinear filter.
            Without a size, a batch of images that differ in size is a list of tensors.
        stored_size: Rarely needed, and resizes nothing. In a `VarLen` or `Sequence`, it gives an empty list of images
            this `(height, width)`, with -1 for a side that varies.

    Examples:
        >>> next(iter(tfr.TFRecordDataset("data/images-*", {"image": tfr.Image()})))["image"].shape
        torch.Size([3, 32, 48])
        >>> (batch,) = tfr.TFRecordDataset("data/images-*", {"image": tfr.Image("L", size=16)}, batch_size=3)
        >>> batch["image"].shape
        torch.Size([3, 1, 16, 16])
    """

    mode: str | None = "RGB"
    size: Any = None
    stored_size: Any = field(default=None, kw_only=True, compare=False)

    def __post_init__(self) -> None:
        self._set(mode=None if self.mode is None else str(self.mode).upper())
        self._set(size=None if self.size is None else _checked_size(self.size))
        if self.mode not in ("L", "LA", "RGB", "RGBA", None):
            raise ValueError(f'mode must be "L", "LA", "RGB", "RGBA" or None, not {self.mode!r}.')
        if self.stored_size is not None:
            if np.shape(self.stored_size) != (2,):
                raise ValueError(f"stored_size must be (height, width), not {self.stored_size!r}.")
            self._set(stored_size=tuple(-1 if side == -1 else checked_shape([side])[0] for side in self.stored_size))

    @property
    def element_shape(self) -> tuple[int, ...]:
        return (len(self.mode) if self.mode else -1, *(self.size or self.stored_size or (-1, -1)))

    def decode_elements(self, values: Values) -> Column:
        return EncodedImages.of(values).colours(self.mode, self.size)


@dataclass(frozen=True, repr=False)
class Mask(_Encoded):
    """The palette indices or grey levels that an encoded image of one channel stores, as `[H, W]`.

    Use it for classes, instance ids and depths. `Image` would turn palette indices into colours, and keep only the high
    byte of 16 bits. An image of several channels is an error.

    Args:
        dtype: An integer dtype. A value that does not fit is an error.
        size: `(height, width)`, or one number for both. The mask is resized to it by nearest neighbour. Without a size,
            a batch of masks that differ in size is a list of tensors.

    Examples:
        >>> files = tfr.write_shards("masks", [{"classes": np.array([[0, 15], [15, 300]])}],
        ...                          features={"classes": tfr.Mask("int32")})
        >>> (sample,) = tfr.TFRecordDataset(files, {"classes": tfr.Mask("int64")})
        >>> sample["classes"].tolist()
        [[0, 15], [15, 300]]
    """

    dtype: Any = "uint8"
    size: Any = None
    axes = 2

    def __post_init__(self) -> None:
        self._set(dtype=dtype_name(self.dtype, INTEGERS), size=None if self.size is None else _checked_size(self.size))

    @property
    def element_shape(self) -> tuple[int, ...]:
        return self.size or (-1, -1)

    def decode_elements(self, values: Values) -> Column:
        return EncodedImages.of(values).masks(self.dtype, self.size)


@dataclass(frozen=True, repr=False)
class _Crop(_Encoded):
    """The base of the specs that give an RGB crop of a fixed size."""

    size: Any
    crops = True

    @property
    def element_shape(self) -> tuple[int, ...]:
        return (3, *self.size)


@dataclass(frozen=True, repr=False)
class RandomResizedCrop(_Crop):
    """A random box of an encoded image, resized to uint8 `[3, H, W]`, as torchvision's `RandomResizedCrop` gives.

    Only the part of a JPEG that the box needs is decoded. The box follows from the seed, the epoch, the pass, the
    record and the feature's name. So it differs between epochs, repeats after a resume, and does not depend on threads,
    workers or ranks. All of a record's images in one feature, such as the frames of a video, share one box and flip.

    Args:
        size: `(height, width)` of the result, or one number for both. Resizing is bilinear and antialiased.
        scale: The least and the greatest share of the image's area that the box covers.
        ratio: The least and the greatest width of the box, divided by its height.
        flip: Whether to mirror half of the crops, left to right.

    Examples:
        >>> features = {"image": tfr.RandomResizedCrop(24, flip=True), "label": "int64"}
        >>> (batch,) = tfr.TFRecordDataset("data/images-*", features, batch_size=3)
        >>> batch["image"].shape
        torch.Size([3, 3, 24, 24])
    """

    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    flip: bool = False

    def __post_init__(self) -> None:
        self._set(size=_checked_size(self.size), flip=bool(self.flip))
        self._set(scale=_checked_range("scale", self.scale), ratio=_checked_range("ratio", self.ratio))
        if self.ratio[0] == 0:
            raise ValueError(f"ratio must be above 0, not {self.ratio!r}.")

    def decode_elements(self, values: Values) -> Column:
        # The 0 must stay: without it every seed would give other crops, and checkpoints rely on the same ones.
        keys = fold(zlib.crc32(values.name.encode()), values.keys(), np.zeros(1))
        images = EncodedImages.of(values)
        windows = random_windows(images.sizes, keys, self.size, self.scale, self.ratio, self.flip)
        return images.crops(self.size, windows)


@dataclass(frozen=True, repr=False)
class CenterCrop(_Crop):
    """The middle of an encoded image, as uint8 `[3, H, W]`: torchvision's `Resize` and then its `CenterCrop`.

    Args:
        size: `(height, width)` of the result, or one number for both. An image that is too small is padded with black.
        resize: If given, the image is first resized so that its shorter side has this many pixels.

    Examples:
        >>> (batch,) = tfr.TFRecordDataset("data/images-*", {"image": tfr.CenterCrop(24, resize=28)}, batch_size=3)
        >>> batch["image"].shape
        torch.Size([3, 3, 24, 24])
    """

    resize: int | None = None

    def __post_init__(self) -> None:
        self._set(size=_checked_size(self.size))
        if self.resize is not None:
            require_int("resize", self.resize, 1)
            self._set(resize=int(self.resize))

    def decode_elements(self, values: Values) -> Column:
        images = EncodedImages.of(values)
        return images.crops(self.size, _central_windows(images.sizes, self.size, self.resize))


def refuse_shifted_masks(features: Mapping[str, Feature]) -> None:
    """Refuse a `Mask` that has the size of a `RandomResizedCrop`: it would seem to match the crop, and would not.

    If an `Image` has that size too, the mask may belong to it, and is allowed.
    """
    elements = {name: spec.storage.element for name, spec in features.items()}
    whole_sizes = {element.size for element in elements.values() if isinstance(element, Image)}
    crops = {element.size: name for name, element in elements.items() if isinstance(element, RandomResizedCrop)}
    for name, element in elements.items():
        if isinstance(element, Mask) and element.size in crops and element.size not in whole_sizes:
            crop = quote(crops[element.size])
            cause = f"feature {quote(name)} is resized whole, so it would not match the crop of {crop}."
            raise ValueError(f"{cause} Declare them as Mask() and Image(), and crop both together in a transform.")


def _checked_size(size: Any) -> Size:
    sides = () if size is None else checked_shape(size)
    if len(sides) not in (1, 2):
        raise ValueError(f"size must be (height, width), not {size!r}.")
    return sides[0], sides[-1]


def _checked_range(name: str, bounds: Any) -> tuple[float, float]:
    if np.shape(bounds) != (2,) or not 0 <= bounds[0] <= bounds[1] < math.inf:
        raise ValueError(f"{name} must be (least, most), from 0 up, not {bounds!r}.")
    return float(bounds[0]), float(bounds[1])


@functools.cache
def import_libraries() -> None:
    """Import image_files.py, and with it Pillow and imagecodecs, which data with no images does without."""
    global image_files
    with _IMPORTING:
        from torch_tfrecord.features import image_files


class EncodedImages:
    """Image files, one in each span of `data`, with a method for each way to decode them into a column.

    The constructor reads their headers into `sizes`, and refuses any that is no image or has too many pixels. `spend`
    is told the size of a column before it is allocated. A `BadRow` gives the bad image's place in `spans`.
    """

    def __init__(self, data: Array, spans: Array, spend: Callable[[int], None]) -> None:
        import_libraries()
        self._data, self._spans, self._spend = data, spans, spend
        self.sizes = np.zeros((len(spans), 2), np.int64)
        self._in_c = _agrees_with_pillow()
        if self._in_c:
            core.jpeg_sizes(data, spans, self.sizes)
        self._for_each(np.flatnonzero(self.sizes[:, 0] == 0), self._measure)
        for row in np.flatnonzero(self.sizes.prod(axis=1) > MAX_PIXELS).tolist():
            height, width = self.sizes[row]
            cause = f"the image is {height} by {width}, over the limit of {MAX_PIXELS} pixels."
            raise BadRow(row, f'{cause} Declare it as "bytes" and decode it in a transform.')

    @staticmethod
    def of(values: Values) -> EncodedImages:
        return EncodedImages(values.data, values.flat, values.spend)

    def colours(self, mode: str | None, size: Size | None) -> Column:
        """Decode whole images to uint8 `[C, H, W]`. With no `mode`, each has the channels that it stores."""
        if mode:
            return self._in_mode(mode, size)
        modes: list[str] = []
        self._for_each(range(len(self.sizes)), lambda row, image: modes.append(image_files.stored_mode(image)))
        if len(set(modes)) == 1:
            return self._in_mode(modes[0], size)
        images: list[Array] = []
        for row, stored_mode in enumerate(modes):
            try:
                alone = EncodedImages(self._data, self._spans[row : row + 1], self._spend)
                images.extend(np.asarray(alone.colours(stored_mode, size)))
            except BadRow as bad:
                bad.row = row
                raise
        return images

    def _in_mode(self, mode: str, size: Size | None) -> Column:
        def decode(row: int, image: memoryview) -> None:
            picture = image_files.in_mode(image, mode)
            pixels = np.ascontiguousarray(picture.resize(size[::-1], image_files.BILINEAR) if size else picture)
            core.to_planes(pixels, len(mode), out[row])

        out = self._new_column((len(mode),), size, "uint8")
        for_pillow = range(len(out)) if size else self._decode_in_c(whole_windows(self.sizes), len(mode), out)
        self._for_each(for_pillow, decode)
        return out

    def crops(self, size: Size, windows: Array) -> Column:
        """Decode each image's window to uint8 `[3, *size]`."""

        def decode(row: int, image: memoryview) -> None:
            core.to_planes(image_files.apply_window(image_files.in_mode(image, "RGB"), windows[row]), 3, out[row])

        out = self._new_column((3,), size, "uint8")
        self._for_each(self._decode_in_c(windows, 3, out), decode)
        return out

    def masks(self, dtype: str, size: Size | None) -> Column:
        """Decode the stored palette indices or grey levels to `[H, W]`."""

        def decode(row: int, image: memoryview) -> None:
            values = image_files.stored_values(image)
            if values.ndim > 2:
                cause = f"expected an image of one channel, found {values.shape[2]}."
                raise BadRow(row, f"{cause} Declare it as Image(), and turn its colours into classes in a transform.")
            try:
                values = cast(values, dtype)
            except DoesNotFit as error:
                raise BadRow(row, f'{error}. Declare a wider dtype, as in Mask("int32").') from None
            if size:  # resize in 32 bits, since in 16 Pillow chooses differently between two equally near pixels
                values = image_files.resize_nearest(values, size)
            out[row][:] = values

        out = self._new_column((), size, dtype)
        self._for_each(range(len(out)), decode)
        return out

    def depths(self, dtype: str) -> Column:
        """Decode TFDS's images of one channel to `[1, H, W]`: uint16, or float32 from the bytes of an RGBA pixel."""

        def decode(row: int, image: memoryview) -> None:
            picture = image_files.open_picture(image)
            if dtype == "float32":
                out[row][0] = np.array(picture.convert("RGBA")).view(np.float32)[..., 0]
            elif picture.mode.startswith("I"):
                out[row][0] = picture
            else:
                out[row][0] = np.asarray(picture.convert("L"), np.uint16) * np.uint16(257)  # as TensorFlow does

        out = self._new_column((1,), None, dtype)
        self._for_each(range(len(out)), decode)
        return out

    def _for_each(self, rows: Iterable[Any], work: Callable[[int, memoryview], None]) -> None:
        """Call `work` with each of these rows and its image, and turn Pillow's errors into a `BadRow`."""
        for row in rows:
            start, length = self._spans[row].tolist()
            try:
                work(row, self._data.data[start : start + length])
            except image_files.DAMAGE as error:
                cause = f'the image is damaged ({error}). Declare it as "bytes" to get it undecoded.'
                raise BadRow(row, cause, CorruptRecordError) from None

    def _measure(self, row: int, image: memoryview) -> None:
        """Read the size of an image that the C core has not measured."""
        kind = image_files.image_format(image)
        if kind is None:
            cause = f"expected {image_files.FORMAT_NAMES}, found {len(image)} bytes that start {bytes(image[:8])!r}."
            raise BadRow(row, f'{cause} Declare pixels as Raw, and others as "bytes".')
        if kind == "JPEG XL" and not image_files.HAS_JPEG_XL:
            raise BadRow(row, "JPEG XL needs another package: pip install imagecodecs.")
        self.sizes[row] = image_files.size_of(image)

    def _new_column(self, channels: tuple[int, ...], size: Size | None, dtype: str) -> Array | list[Array]:
        """Allocate the result: one array if all images come out at one size, or else a list of arrays."""
        sizes = np.tile(size, (len(self.sizes), 1)) if size else self.sizes
        self._spend(int(sizes.prod(axis=1).sum()) * math.prod(channels) * np.dtype(dtype).itemsize)
        if size or (len(sizes) and (sizes == sizes[0]).all()):
            return columns.empty((len(sizes), *channels, *(size or sizes[0].tolist())), dtype)
        return [np.empty((*channels, *sides), dtype) for sides in sizes.tolist()]

    def _decode_in_c(self, windows: Array, channels: int, out: Array | list[Array]) -> Array:
        """Decode into `out` the images that the C core can take, and return the rows that are left for Pillow."""
        done = np.zeros(len(out), bool)
        if self._in_c and isinstance(out, list):
            for row, planes in enumerate(out):
                core.decode_jpegs(self._data, self._spans[row], windows[row], channels, planes, done[row : row + 1])
        elif self._in_c and isinstance(out, np.ndarray):
            core.decode_jpegs(self._data, self._spans, windows, channels, out, done)
        return np.flatnonzero(~done)


def decode_one(image: bytes, mode: str | None = "RGB", size: Size | None = None) -> Array:
    """Decode a single image to uint8 `[C, H, W]`, or raise `BadRow`."""
    data = np.frombuffer(image, np.uint8)
    column = EncodedImages(data, np.array([[0, len(data)]], np.int64), lambda size: None).colours(mode, size)
    return np.asarray(column).squeeze(0)


def whole_windows(sizes: Array) -> Array:
    """Windows that keep whole images as they are. `sizes` holds each image's height and width."""
    windows = np.zeros((len(sizes), 2, 6), np.int64)
    windows[..., LENGTH] = windows[..., RESIZED] = windows[..., KEPT] = sizes
    return windows


def random_windows(
    sizes: Array, keys: Array, size: tuple[int, int], scale: tuple[float, float], ratio: tuple[float, float], flip: bool
) -> Array:
    """Choose each image's box from its random key, with the distribution of torchvision's `RandomResizedCrop`.

    The box is the first of ten random tries that fits in the image. If none does, it is the middle of the image, at the
    nearest allowed ratio.
    """
    # For each image, numbers from 0 up to 1: an area and an aspect for each try, a place on each axis, and the flip.
    draws = (fold(0, keys[:, None], np.arange(2 * _TRIES + 3)) >> np.uint64(11)) / 2**53
    for_area, for_aspect, for_place, for_flip = np.split(draws, [_TRIES, 2 * _TRIES, 2 * _TRIES + 2], axis=1)
    heights, widths = sizes.T
    areas = (heights * widths)[:, None] * (scale[0] + (scale[1] - scale[0]) * for_area)
    aspects = ratio[0] * (ratio[1] / ratio[0]) ** for_aspect
    tries = np.rint(np.sqrt(np.stack([areas / aspects, areas * aspects], axis=2)))
    fits = ((tries > 0) & (tries <= sizes[:, None])).all(axis=2)
    found = fits.any(axis=1, keepdims=True)
    middles = np.rint(np.stack([widths / ratio[0], heights * ratio[1]], axis=1)).clip(1, sizes)

    windows = whole_windows(np.where(found, tries[np.arange(len(sizes)), fits.argmax(axis=1)], middles))
    margin = sizes - windows[..., LENGTH]
    windows[..., START] = np.where(found, for_place * (margin + 1), margin // 2)
    windows[..., RESIZED] = windows[..., KEPT] = size
    windows[:, 1:, FLIP] = flip & (for_flip < 0.5)
    return windows


def _central_windows(sizes: Array, size: tuple[int, int], resize: int | None) -> Array:
    """Windows on the middle of each image, once its shorter side is `resize`. They round as torchvision does.

    Where an image is too small, OFFSET is negative, and the output is padded.
    """
    windows = whole_windows(sizes)
    if resize is not None:
        shorter = sizes.min(axis=1, keepdims=True)
        # A thin strip would be enlarged to gigabytes, of which only the middle is kept.
        windows[..., START] = np.maximum(sizes - shorter * (_LONGEST_STRIP + max(size) // resize), 0) // 2
        windows[..., LENGTH] -= 2 * windows[..., START]
        windows[..., RESIZED] = resize * windows[..., LENGTH] // shorter
    margin = windows[..., RESIZED] - size
    windows[..., OFFSET] = np.where(margin < 0, -(-margin // 2), np.rint(margin / 2))
    windows[..., KEPT] = size
    return windows


@functools.cache
def _agrees_with_pillow() -> bool:
    """Check, once in a process, that the C core decodes known JPEGs as Pillow does. Warn if it does not.

    The C core has its own declaration of libjpeg's struct, and the library checks only that the size is right.
    """
    if not image_files.HAS_LIBJPEG:
        return False
    pattern = (np.arange(_HEIGHT * _WIDTH * 3) ** 2 % 251).astype(np.uint8).reshape(_HEIGHT, _WIDTH, 3)
    for progressive in (False, True):
        if not _decodes_alike(image_files.as_jpeg(pattern, progressive)):
            cause = "The C core and Pillow decode a known JPEG differently, so Pillow decodes all of them, more slowly."
            warnings.warn(f"{cause} Pillow's own wheels have a libjpeg that suits.", RuntimeWarning, stacklevel=2)
            return False
    return True


def _decodes_alike(image: memoryview) -> bool:
    """Whether the C core and Pillow agree on the image's size, its pixels in colour and grey, and a resized crop."""
    data = np.frombuffer(image, np.uint8)
    spans = np.array([[0, len(image)]], np.int64)
    sizes = np.zeros((1, 2), np.int64)
    core.jpeg_sizes(data, spans, sizes)
    if sizes.tolist() != [[_HEIGHT, _WIDTH]]:
        return False
    uncropped, middle = whole_windows(sizes), _central_windows(sizes, (8, 8), 40)
    for mode, window in ("RGB", uncropped), ("L", uncropped), ("RGB", middle):
        pixels = image_files.apply_window(image_files.in_mode(image, mode), window[0])
        expected = np.atleast_3d(pixels).transpose(2, 0, 1)
        found, done = np.zeros(expected.shape, np.uint8), np.zeros(1, bool)
        core.decode_jpegs(data, spans, window, len(mode), found, done)
        if not (done[0] and np.array_equal(found, expected)):
            return False
    return True
