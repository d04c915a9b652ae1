"""What the bytes features of Examples hold, and the specs that would read them best."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torch_tfrecord.columns import Ragged
from torch_tfrecord.features import Feature, Features, Fixed, Image, Raw, Sequence, VarLen
from torch_tfrecord.formats.codec import Codec
from torch_tfrecord.formats.images import JPEG, PNG
from torch_tfrecord.pipeline.decoding import decode_tray

_CHANNELS = ("channels", "depth", "num_channels")


def image_format(value: bytes) -> str | None:
    return "JPEG" if value.startswith(JPEG) else "PNG" if value.startswith(PNG) else None


@dataclass
class Contents:
    """Of all the values of one bytes feature."""

    least: int = 2**63
    most: int = 0
    formats: set[str | None] = field(default_factory=set)
    shapes: set[tuple[Any, ...]] | None = None  # those that have suited every value as uint8 pixels

    @property
    def images(self) -> str | None:
        return " or ".join(sorted(map(str, self.formats))) if self.formats and None not in self.formats else None


def find_contents(codec: Codec) -> dict[str, Contents]:
    """`codec` reads the features as they are stored."""
    found: dict[str, Contents] = {}
    for records in codec.sample():
        columns: dict[str, Any] = decode_tray(records, codec, True, False).columns if records.size else {}
        for name, column in columns.items():
            values = column
            while isinstance(values, Ragged):
                values = values.items
            items = [item for value in values for item in _items(value)] if isinstance(values, list) else []
            if not items:
                continue
            contents, sizes = found.setdefault(name, Contents()), np.array([len(item) for item in items])
            contents.least, contents.most = min(contents.least, int(sizes.min())), max(contents.most, int(sizes.max()))
            contents.formats |= set(map(image_format, items))
            shapes = _pixel_shapes(name, codec.features) if contents.shapes is None else contents.shapes
            contents.shapes = {
                shape for shape in shapes if np.all(math.prod(columns.get(size, size) for size in shape) == sizes)
            }
    return found


def _items(value: Any) -> list[bytes]:
    return value if isinstance(value, list) else [value]


def _pixel_shapes(name: str, features: Features) -> set[tuple[Any, ...]]:
    """The shapes that features beside this one could give it, as `image/height` could for `image/encoded`."""
    shapes: set[tuple[Any, ...]] = set()
    for prefix in {"", name[: name.rfind("/") + 1]} if features[name] == Fixed("bytes") else ():
        sizes = [
            prefix + size for size in ("height", "width", *_CHANNELS) if features.get(prefix + size) == Fixed("int64")
        ]
        if sizes[:2] == [f"{prefix}height", f"{prefix}width"]:
            shapes |= {(*sizes[:2], channels) for channels in sizes[2:] or (1, 3, 4)}
    return shapes


def best_spec(spec: Any, contents: Contents | None) -> Feature:
    if contents and contents.images:
        if isinstance(spec, Sequence):
            return Sequence(best_spec(spec.feature, contents))
        return Image() if spec == Fixed("bytes") else VarLen(Image())
    if contents and contents.shapes:
        return Raw("uint8", min(contents.shapes, key=str))
    assert isinstance(spec, Feature)
    return spec
