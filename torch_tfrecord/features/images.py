"""Encoded images. Every library that they need is imported with this package, so that no thread imports one."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from torch_tfrecord.columns import Column
from torch_tfrecord.dtypes import INTEGERS, dtype_name
from torch_tfrecord.errors import quote, require_int
from torch_tfrecord.features import image_decoding as windows
from torch_tfrecord.features.base import Feature, Item, checked_shape
from torch_tfrecord.features.image_decoding import Images, Size
from torch_tfrecord.features.values import Values
from torch_tfrecord.order.hashing import fold


@dataclass(frozen=True, repr=False)
class _Encoded(Item):
    encoding = "image"
    slow = True
    axes: ClassVar[int] = 3
    crops: ClassVar[bool] = False

    @property
    def item_dtype(self) -> str:
        return str(getattr(self, "dtype", "uint8"))

    def _images(self, values: Values) -> Images:
        return Images(values.data, values.flat, values.spend)


@dataclass(frozen=True, repr=False)
class Image(_Encoded):
    """An encoded image, decoded to uint8 `[C, H, W]`. `size` is `(height, width)`, or one number for both.

    `mode=None` keeps the channels that each image stores. `stored_size` changes no image: it is the height and width
    of an empty list of them, with -1 for a side that varies.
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
    def item_shape(self) -> tuple[int, ...]:
        return (len(self.mode) if self.mode else -1, *(self.size or self.stored_size or (-1, -1)))

    def decode_items(self, values: Values) -> Column:
        return self._images(values).colours(self.mode, self.size)


@dataclass(frozen=True, repr=False)
class Depth(Image):
    """A TFDS image of one channel of uint16, or of float32 that is stored as the four bytes of an RGBA pixel."""

    mode: str | None = "L"
    dtype: str = "uint16"
    private = "has an encoding of TFDS's, which only features=None decodes"
    writable = False

    def decode_items(self, values: Values) -> Column:
        return self._images(values).depths(self.dtype)


@dataclass(frozen=True, repr=False)
class Mask(_Encoded):
    """The palette indices or grey levels that an image of one channel stores, as `[H, W]`.

    `size` resizes by nearest neighbour. A value that does not fit `dtype` is an error.
    """

    dtype: Any = "uint8"
    size: Any = None
    axes = 2

    def __post_init__(self) -> None:
        self._set(dtype=dtype_name(self.dtype, INTEGERS), size=None if self.size is None else _checked_size(self.size))

    @property
    def item_shape(self) -> tuple[int, ...]:
        return self.size or (-1, -1)

    def decode_items(self, values: Values) -> Column:
        return self._images(values).masks(self.dtype, self.size)


@dataclass(frozen=True, repr=False)
class _Crop(_Encoded):
    size: Any
    crops = True

    @property
    def item_shape(self) -> tuple[int, ...]:
        return (3, *self.size)


@dataclass(frozen=True, repr=False)
class RandomResizedCrop(_Crop):
    """A random box of an encoded image, by torchvision's law, resized to uint8 `[3, H, W]` with antialiasing.

    `scale` bounds the box's share of the area, and `ratio` its width over its height. `flip` mirrors half of the
    crops. A crop differs between epochs and repeats after a resume. A record's frames in one feature share a crop.
    """

    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)
    flip: bool = False

    def __post_init__(self) -> None:
        self._set(size=_checked_size(self.size), flip=bool(self.flip))
        self._set(scale=_checked_range("scale", self.scale), ratio=_checked_range("ratio", self.ratio))
        if self.ratio[0] == 0:
            raise ValueError(f"ratio must be above 0, not {self.ratio!r}.")

    def decode_items(self, values: Values) -> Column:
        # The 0 is part of every seed's crops, which checkpoints rest on.
        keys = fold(zlib.crc32(values.name.encode()), values.keys(), np.zeros(1))
        images = self._images(values)
        drawn = windows.at_random(images.sizes, keys, self.size, self.scale, self.ratio, self.flip)
        return images.crops(self.size, drawn)


@dataclass(frozen=True, repr=False)
class CenterCrop(_Crop):
    """The middle of an encoded image, as uint8 `[3, H, W]`, once its shorter side has been resized to `resize`."""

    resize: int | None = None

    def __post_init__(self) -> None:
        self._set(size=_checked_size(self.size))
        if self.resize is not None:
            require_int("resize", self.resize, 1)
            self._set(resize=int(self.resize))

    def decode_items(self, values: Values) -> Column:
        images = self._images(values)
        return images.crops(self.size, windows.central(images.sizes, self.size, self.resize))


def refuse_shifted_masks(features: Mapping[str, Feature]) -> None:
    """A mask of a random crop's size looks as if it lay over the crop, and does not."""
    items = {name: spec.storage.item for name, spec in features.items()}
    whole = {item.size for item in items.values() if isinstance(item, Image)}
    crops = {item.size: name for name, item in items.items() if isinstance(item, RandomResizedCrop)}
    for name, item in items.items():
        if isinstance(item, Mask) and item.size in crops and item.size not in whole:
            cause = (
                f"feature {quote(name)} is resized whole, so it would not match the crop of {quote(crops[item.size])}."
            )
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
