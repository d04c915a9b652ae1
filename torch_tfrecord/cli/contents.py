"""What the bytes features of Examples hold, and the specs that would read them best."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torch_tfrecord.features import Feature, Fixed, Image, Mask, Raw, Sequence, Serialized, VarLen
from torch_tfrecord.features import image_files as pictures
from torch_tfrecord.features.base import Storage
from torch_tfrecord.features.raw import parse_tensor
from torch_tfrecord.features.values import Parsed, Values
from torch_tfrecord.native import codes, core

_CHANNELS = ("channels", "depth", "num_channels")
_SIGNATURE_BYTES = 16  # a word such as "GIF89a" is no image


def image_format(value: bytes) -> str | None:
    return pictures.image_format(value) if len(value) > _SIGNATURE_BYTES else None


@dataclass
class Contents:
    """Of all the values of one bytes feature."""

    least: int = 2**63
    most: int = 0
    formats: set[str | None] = field(default_factory=set)
    tensors: set[str | None] = field(default_factory=set)  # the dtypes of serialized ones
    masks: set[str | None] = field(default_factory=set)  # see `_mask_dtype`
    shapes: set[tuple[Any, ...]] | None = None  # those that have suited every value as uint8 pixels

    @property
    def images(self) -> str | None:
        return " or ".join(sorted(map(str, self.formats))) if self.formats and None not in self.formats else None

    def add(self, values: Values) -> None:
        sizes = values.flat[:, 1]
        self.least, self.most = min(self.least, int(sizes.min())), max(self.most, int(sizes.max()))
        suiting = _pixel_shapes(values) if self.shapes != set() else set()
        self.shapes = suiting if self.shapes is None else self.shapes & suiting
        if None in self.formats and None in self.tensors:
            return
        for value in core.slices(values.data, values.flat):
            self.formats.add(image_format(value))
            self.masks.add(_mask_dtype(value))
            if None not in self.tensors:
                tensor = parse_tensor(value)
                self.tensors.add(tensor[1] if tensor else None)

    def best_spec(self, stored: Feature) -> Feature:
        if None not in self.masks and self.masks - {"grey"}:
            return in_place_of(stored.storage, Mask("uint16" if "uint16" in self.masks else "uint8"))
        if self.images:
            return in_place_of(stored.storage, Image())
        if len(self.tensors) == 1 and None not in self.tensors:
            return in_place_of(stored.storage, Serialized(*self.tensors))
        if self.shapes and stored == Fixed("bytes"):
            return Raw("uint8", min(self.shapes, key=str))
        return stored


def _mask_dtype(value: bytes) -> str | None:
    """Of a PNG whose values `Image` would lose, or "grey" for one that suits either spec."""
    depth_and_colour = value[24:26] if value.startswith(pictures.PNG) else b""
    if pictures.is_mask(value):
        return "uint16" if depth_and_colour[0] == 16 else "uint8"
    return "grey" if depth_and_colour[1:] == b"\0" else None


def add_contents(found: dict[str, Contents], parsed: Parsed) -> None:
    for key, (_, kind) in parsed.places.items():
        if kind == codes.BYTES and len((values := parsed.values(*key)).flat):
            found.setdefault(values.name, Contents()).add(values)


def in_place_of(storage: Storage, item: Feature) -> Feature:
    """A spec that reads each of the stored values as `item`."""
    spec = VarLen(item) if storage.many or storage.shape else item
    return Sequence(spec) if storage.steps else spec


def _pixel_shapes(values: Values) -> set[tuple[Any, ...]]:
    """The shapes that features beside this one give it, as `image/height` could for `image/encoded`."""
    parsed, shapes = values.parsed, set[tuple[Any, ...]]()
    for prefix in {"", values.name[: values.name.rfind("/") + 1]} if len(values.flat) == parsed.rows else ():
        sizes: dict[Any, Any] = {}
        for name in (prefix + size for size in ("height", "width", *_CHANNELS)):
            if parsed.places.get((name, False), (0, 0))[1] == codes.INT64 and np.all(parsed.values(name).counts == 1):
                sizes[name] = parsed.values(name).flat
        names = list(sizes)
        if names[:2] == [f"{prefix}height", f"{prefix}width"]:
            for shape in ((*names[:2], channels) for channels in names[2:] or (1, 3, 4)):
                if np.all(math.prod(sizes.get(size, size) for size in shape) == values.flat[:, 1]):
                    shapes.add(shape)
    return shapes
