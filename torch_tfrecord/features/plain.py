"""Numbers and text, as an Example's three lists hold them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_tfrecord.columns import Column
from torch_tfrecord.dtypes import FLOATS, INTEGERS, TEXT, Array, DoesNotFit, cast, dtype_name
from torch_tfrecord.errors import BadRow
from torch_tfrecord.features.base import Item
from torch_tfrecord.features.values import Values, decode_text
from torch_tfrecord.native import codes, core


@dataclass(frozen=True, repr=False)
class Plain(Item):
    """What a dtype stands for inside another spec."""

    dtype: str
    encoding = "list"

    @property
    def kind(self) -> int:
        if self.dtype in TEXT:
            return codes.BYTES
        return codes.FLOAT if self.dtype in FLOATS else codes.INT64

    @property
    def item_dtype(self) -> str:
        return self.dtype

    @property
    def item_shape(self) -> tuple[int, ...] | None:
        return None if self.dtype in TEXT else ()

    def decode_items(self, values: Values) -> Column:
        if self.dtype in TEXT:
            items = core.slices(values.data, values.flat)
            return items if self.dtype == "bytes" else decode_text(items, 'Declare it as "bytes".')
        try:
            return cast(values.flat, self.dtype)
        except DoesNotFit as error:
            raise BadRow(error.position, f"{error}. Declare a wider dtype.") from None

    def defaults(self, default: Any, shape: tuple[int, ...]) -> Array:
        """Bytes and str come as an array of objects."""
        values = np.array(default, dtype=object if self.dtype in TEXT else None)
        if self.dtype in TEXT:
            encoded = [item.encode() if isinstance(item, str) else item for item in values.flat]
            if not all(isinstance(item, bytes) for item in encoded):
                raise ValueError("it is not text")
            items = [item.decode() for item in encoded] if self.dtype == "str" else encoded
            values = np.array(items, object).reshape(values.shape)
        elif values.dtype.kind in "biuf":
            values = cast(values, self.dtype)
        else:
            raise ValueError("it is not a number")
        return (values if values.size == math.prod(shape) else np.broadcast_to(values, shape)).reshape(-1)


@dataclass(frozen=True, repr=False)
class Unsigned(Plain):
    """A uint64 that is stored as the bits of an int64, as TFDS stores it."""

    dtype: str = "uint64"
    private = "has an encoding of TFDS's, which only features=None decodes"

    def decode_items(self, values: Values) -> Column:
        return values.flat.view(np.uint64)


_PLAIN = {dtype: Plain(dtype) for dtype in INTEGERS + FLOATS + TEXT}


def as_item(dtype: str | Item) -> Item:
    return _PLAIN[dtype] if isinstance(dtype, str) else dtype


def checked_dtype(dtype: Any, allowed: tuple[str, ...] = INTEGERS + FLOATS + TEXT) -> str | Item:
    """A dtype's name, or a spec that makes a number of each stored value."""
    return dtype if isinstance(dtype, Item) and dtype.storage.tabular else dtype_name(dtype, allowed)
