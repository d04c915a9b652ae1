"""`Image`, `Mask`, `RandomResizedCrop` and `CenterCrop`: the specs of encoded images.

They check their arguments, and leave the pixels to image_decoding.py.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from torch_tfrecord.columns import Column
from torch_tfrecord.dtypes import INTEGERS, dtype_name
from torch_tfrecord.errors import quote, require_int
from torch_tfrecord.features import image_decoding
from torch_tfrecord.features.base import Element, Feature, checked_shape
from torch_tfrecord.features.image_decoding import EncodedImages, Size
from torch_tfrecord.features.values import Values
from torch_tfrecord.order.hashing import fold


@dataclass(frozen=True, repr=False)
class _Encoded(Element):
    """The base of the specs whose stored value is an image file."""

    encoding = "image"
    slow = True
    axes: ClassVar[int] = 3  # of a decoded image, which is what a writer expects to be given
    crops: ClassVar[bool] = False  # whether decoding keeps only a part of the image

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        """Import Pillow as the spec is made or unpickled, so that no decoding thread has to."""
        image_decoding.import_libraries()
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

    Example:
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

    Example:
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

    Example:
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
        windows = image_decoding.random_windows(images.sizes, keys, self.size, self.scale, self.ratio, self.flip)
        return images.crops(self.size, windows)


@dataclass(frozen=True, repr=False)
class CenterCrop(_Crop):
    """The middle of an encoded image, as uint8 `[3, H, W]`: torchvision's `Resize` and then its `CenterCrop`.

    Args:
        size: `(height, width)` of the result, or one number for both. An image that is too small is padded with black.
        resize: If given, the image is first resized so that its shorter side has this many pixels.

    Example:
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
        return images.crops(self.size, image_decoding.central_windows(images.sizes, self.size, self.resize))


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
