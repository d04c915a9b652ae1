"""The same number of values in every record.

Numbers and text, as an Example's three lists hold them.

Several stored features as one.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_tfrecord import columns
from torch_tfrecord.columns import Column
from torch_tfrecord.dtypes import FLOATS, INTEGERS, TEXT, Array, DoesNotFit, cast, dtype_name
from torch_tfrecord.errors import BadRow, quote
from torch_tfrecord.features.base import Feature, Item, Storage, checked_default, checked_shape
from torch_tfrecord.features.values import Parsed, Values, blaming, decode_text, shaped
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


@dataclass(frozen=True, repr=False)
class Fixed(Feature):
    """The same number of values in every record: `Fixed("float32", (4,))` gives `[B, 4]`.

    `default` is broadcast to `shape`, and stands in where the feature is absent, unset or empty.
    """

    dtype: Any
    shape: Any = ()
    default: Any = None

    def __post_init__(self) -> None:
        self._set(dtype=checked_dtype(self.dtype), shape=checked_shape(self.shape))
        self._set(default=checked_default(self.default, as_item(self.dtype), self.shape))

    @property
    def storage(self) -> Storage:
        return Storage(as_item(self.dtype), self.shape, self.default)

    def short_code(self) -> str:
        return quote(self.dtype) if isinstance(self.dtype, str) and self == Fixed(self.dtype) else self.code()

    def decode(self, values: Values) -> Column:
        item, size = as_item(self.dtype), math.prod(self.shape)
        values.require(size, self.dtype, optional=self.default is not None)
        items: Any = item.items(values)
        if len(items) < values.rows * size:
            values.spend(8 * values.rows * size)  # an empty record gets the whole default
            is_text = isinstance(items, list)
            filled = np.tile(item.defaults(self.default, self.shape), values.rows)
            filled[np.repeat(values.lengths != 0, size)] = np.array(items, object) if is_text else items
            items = filled.tolist() if is_text else filled
        return shaped(items, self.shape)


def as_feature(spec: Any) -> Feature:
    """A spec, for a dtype too."""
    if isinstance(spec, type) and issubclass(spec, Feature):
        raise ValueError(f"{spec.__name__} is a class. Call it: {spec.__name__}(...).")
    return spec if isinstance(spec, Feature) else Fixed(spec)


@dataclass(frozen=True, repr=False)
class Stack(Feature):
    """Scalar features or CSV columns side by side: `Stack(["x", "y"], "float32")` gives `[B, 2]`.

    Inside a `VarLen` or `Ragged` it reads parallel lists as rows, such as boxes.
    """

    names: Any
    dtype: Any
    default: Any = None

    def __post_init__(self) -> None:
        names = () if isinstance(self.names, str) else tuple(self.names)
        if not names or not all(isinstance(name, str) for name in names):
            raise ValueError(f"Stack takes a list of feature or column names, not {self.names!r}.")
        self._set(names=names, dtype=checked_dtype(self.dtype, INTEGERS + FLOATS))
        self._set(default=checked_default(self.default, as_item(self.dtype), (len(names),)))
        # Checking each part's default takes longer than reading it, so the parts are made once.
        defaults = np.broadcast_to(np.array(self.default, object).reshape(-1), len(names))
        self._set(_scalars=[Fixed(self.dtype, (), default) for default in defaults])

    @property
    def storage(self) -> Storage:
        return Storage(as_item(self.dtype), (len(self.names),), self.default, self.names)

    def parts(self) -> list[tuple[str, Fixed]]:
        """Each name with the scalar spec that reads it."""
        return list(zip(self.names, vars(self)["_scalars"], strict=True))

    def read(self, name: str, parsed: Parsed) -> columns.Column:
        return np.stack([np.asarray(scalar.read(part, parsed)) for part, scalar in self.parts()], axis=1)

    def read_lists(self, parsed: Parsed, max_len: int | None) -> columns.Column:
        """Lists of one length as rows. A list that is missing takes its default in every row."""
        item, lists = as_item(self.dtype), [parsed.values(part) for part in self.names]
        longest = np.max([values.lengths for values in lists], axis=0)
        lengths = longest if max_len is None else np.minimum(longest, max_len)
        sides = []
        for (part, scalar), values in zip(self.parts(), lists, strict=True):
            wrong = (values.lengths != longest) & ((values.lengths != 0) | (scalar.default is None))
            with blaming(part):
                if wrong.any():
                    row = int(wrong.argmax())
                    other = next(other.name for other in lists if other.lengths[row] == longest[row])
                    cause = f"expected {longest[row]} values, as {quote(other)} has, found {values.lengths[row]}."
                    raise BadRow(row, f"{cause} Declare lists of different lengths apart.")
                side = found = np.asarray(item.items(values.heads(max_len)))
            if len(found) < lengths.sum():
                side = np.tile(item.defaults(scalar.default, ()), lengths.sum())
                side[np.repeat(values.lengths != 0, lengths)] = found
            sides.append(side)
        return columns.Ragged(np.stack(sides, axis=1), lengths)
