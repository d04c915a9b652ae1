"""`Fixed` and `Stack`: the specs of features that have the same number of values in every record.

`Plain` is here too. It is the element that a dtype's name stands for, in these specs and in those of lists.py.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_tfrecord import columns
from torch_tfrecord.columns import Column
from torch_tfrecord.dtypes import FLOATS, INTEGERS, TEXT, Array, DoesNotFit, cast, dtype_name, require_same_numbers
from torch_tfrecord.errors import BadRow, quote
from torch_tfrecord.features.base import (
    Element,
    Feature,
    Parsed,
    StoredForm,
    Values,
    checked_default,
    checked_shape,
    decode_text,
    group_into_rows,
    naming_feature,
)
from torch_tfrecord.native import codes, core


@dataclass(frozen=True, repr=False)
class Fixed(Feature):
    """A feature with the same number of values in every record. A batch of B records holds `[B, *shape]`.

    In `features=`, a dtype alone is short for `Fixed(dtype)`.

    Args:
        dtype: A name such as `"int32"`, or a torch or NumPy dtype. Integers and `"bool"` are read from an
            `int64_list`, floats from a `float_list`, and `"bytes"` and `"str"` from a `bytes_list`. Text comes as
            lists, not tensors. A value that does not fit is an error. `Hashed` or `Lookup` may stand in its place.
        shape: The shape of one record's values, which are stored row by row. `()` is a single value.
        default: What a record gets if the feature is absent, unset or empty. It is broadcast or reshaped to `shape`.
            Without a default, such a record is an error.

    Examples:
        >>> features = {"label": "int64", "x": tfr.Fixed("float32", (2,)), "weight": tfr.Fixed("float32", default=1)}
        >>> batch = next(iter(tfr.TFRecordDataset("data/train-*", features, batch_size=3)))
        >>> batch["label"], batch["x"].shape, batch["weight"]
        (tensor([0, 1, 2]), torch.Size([3, 2]), tensor([1., 1., 1.]))
    """

    dtype: Any
    shape: Any = ()
    default: Any = None

    def __post_init__(self) -> None:
        self._set(dtype=checked_dtype(self.dtype), shape=checked_shape(self.shape))
        self._set(default=checked_default(self.default, as_element(self.dtype), self.shape))

    @property
    def storage(self) -> StoredForm:
        return StoredForm(as_element(self.dtype), self.shape, self.default)

    def short_code(self) -> str:
        return quote(self.dtype) if isinstance(self.dtype, str) and self == Fixed(self.dtype) else self.code()

    def decode(self, values: Values) -> Column:
        element, size = as_element(self.dtype), math.prod(self.shape)
        values.require(size, self.dtype, optional=self.default is not None)
        flat: Any = element.elements(values)
        if len(flat) < values.rows * size:  # some records lack the feature
            values.spend(8 * values.rows * size)  # even a record of no bytes gets the whole default
            is_text = isinstance(flat, list)
            filled = np.tile(element.defaults(self.default, self.shape), values.rows)
            filled[np.repeat(values.lengths != 0, size)] = np.array(flat, object) if is_text else flat
            flat = filled.tolist() if is_text else filled
        return group_into_rows(flat, self.shape)


@dataclass(frozen=True, repr=False)
class Stack(Feature):
    """Several scalar features or CSV columns, side by side in one tensor. A batch of B holds `[B, len(names)]`.

    In place of the dtype of a `VarLen` or `Ragged`, it reads parallel lists as rows, such as the corners of boxes.
    The lists must be equally long, unless one is missing and has a default.

    Args:
        names: The stored features or columns, in order. The key in `features=` only names the result.
        dtype: A numeric dtype, `Hashed` or `Lookup`, which reads every one of them. A dtype of floats also takes
            the features of Examples that store whole numbers. One that it would round is an error.
        default: What stands in for a missing value: one for all names, or a list with one for each. Without a
            default, a missing value is an error.

    Examples:
        >>> features = {"numbers": tfr.Stack(["people", "area"], "float32")}
        >>> next(iter(tfr.CSVDataset("data/cities.csv", features)))["numbers"].tolist()
        [717710.0, 454.0]
    """

    names: Any
    dtype: Any
    default: Any = None

    def __post_init__(self) -> None:
        names = () if isinstance(self.names, str) else tuple(self.names)
        if not names or not all(isinstance(name, str) for name in names):
            raise ValueError(f"Stack takes a list of feature or column names, not {self.names!r}.")
        self._set(names=names, dtype=checked_dtype(self.dtype, INTEGERS + FLOATS))
        self._set(default=checked_default(self.default, as_element(self.dtype), (len(names),)))
        # Making a `Fixed` checks its default, which takes longer than reading with it. So they are made only once.
        defaults = np.broadcast_to(np.array(self.default, object).reshape(-1), len(names))
        self._set(_scalars=[Fixed(self.dtype, (), default) for default in defaults])

    @property
    def storage(self) -> StoredForm:
        return StoredForm(as_element(self.dtype), (len(self.names),), self.default, self.names)

    def _parts(self) -> list[tuple[str, Fixed]]:
        """Each stored feature's name, with the spec that reads it alone."""
        return list(zip(self.names, vars(self)["_scalars"], strict=True))

    def read(self, name: str, parsed: Parsed) -> Column:
        return np.stack([np.asarray(scalar.read(part, parsed)) for part, scalar in self._parts()], axis=1)

    def read_lists(self, parsed: Parsed, max_len: int | None) -> Column:
        """Read parallel lists, for a `VarLen` or `Ragged`: `x=[1, 2]` and `y=[3, 4]` give `[[1, 3], [2, 4]]`.

        A list that a record lacks is filled with its default.
        """
        element = as_element(self.dtype)
        lists = [parsed.values(part) for part in self.names]
        longest = np.max([values.lengths for values in lists], axis=0)
        lengths = longest if max_len is None else np.minimum(longest, max_len)
        sides = []
        for (part, scalar), values in zip(self._parts(), lists, strict=True):
            wrong = (values.lengths != longest) & ((values.lengths != 0) | (scalar.default is None))
            with naming_feature(part):
                if wrong.any():
                    row = int(wrong.argmax())
                    other = next(other.name for other in lists if other.lengths[row] == longest[row])
                    cause = f"expected {longest[row]} values, as {quote(other)} has, found {values.lengths[row]}."
                    raise BadRow(row, f"{cause} Declare lists of different lengths apart.")
                side = found = np.asarray(element.elements(values.heads(max_len)))
            if len(found) < lengths.sum():
                side = np.tile(element.defaults(scalar.default, ()), lengths.sum())
                side[np.repeat(values.lengths != 0, lengths)] = found
            sides.append(side)
        return columns.RaggedColumn(np.stack(sides, axis=1), lengths)


@dataclass(frozen=True, repr=False)
class Plain(Element):
    """A number or a string, just as an Example's list holds it. It is what "int32" means in `VarLen("int32")`."""

    dtype: str
    encoding = "list"

    @property
    def kind(self) -> int:
        if self.dtype in TEXT:
            return codes.BYTES
        return codes.FLOAT if self.dtype in FLOATS else codes.INT64

    @property
    def element_dtype(self) -> str:
        return self.dtype

    @property
    def element_shape(self) -> tuple[int, ...] | None:
        return None if self.dtype in TEXT else ()

    def decode_elements(self, values: Values) -> Column:
        if self.dtype in TEXT:
            encoded = core.slices(values.data, values.flat)
            return encoded if self.dtype == "bytes" else decode_text(encoded, 'Declare it as "bytes".')
        try:
            numbers = cast(values.flat, self.dtype)
            if self.dtype in FLOATS and values.flat.dtype.kind == "i":  # in a `Stack`, which must not round them
                require_same_numbers(values.flat, numbers, self.dtype)
        except DoesNotFit as error:
            raise BadRow(error.position, f"{error}. Declare a wider dtype.") from None
        return numbers

    def defaults(self, default: Any, shape: tuple[int, ...]) -> Array:
        """For "bytes" and "str", the result is an array of objects."""
        values = np.array(default, dtype=object if self.dtype in TEXT else None)
        if self.dtype in TEXT:
            encoded = [text.encode() if isinstance(text, str) else text for text in values.flat]
            if not all(isinstance(text, bytes) for text in encoded):
                raise ValueError("it is not text")
            texts = [text.decode() for text in encoded] if self.dtype == "str" else encoded
            values = np.array(texts, object).reshape(values.shape)
        elif values.dtype.kind in "biuf":
            values = cast(values, self.dtype)
        else:
            raise ValueError("it is not a number")
        return (values if values.size == math.prod(shape) else np.broadcast_to(values, shape)).reshape(-1)


_PLAIN = {dtype: Plain(dtype) for dtype in INTEGERS + FLOATS + TEXT}


def as_element(dtype: str | Element) -> Element:
    """The element for a spec's `dtype` field, which holds a dtype's name or is an element already."""
    return _PLAIN[dtype] if isinstance(dtype, str) else dtype


def checked_dtype(dtype: Any, allowed: tuple[str, ...] = INTEGERS + FLOATS + TEXT) -> str | Element:
    """Check a `dtype` argument. Return its name, or the argument itself if it is a tabular element like `Hashed`."""
    return dtype if isinstance(dtype, Element) and dtype.storage.tabular else dtype_name(dtype, allowed)


def as_feature(spec: Any) -> Feature:
    """Return a spec as it is, and a dtype as `Fixed(dtype)`."""
    if isinstance(spec, type) and issubclass(spec, Feature):
        raise ValueError(f"{spec.__name__} is a class. Call it: {spec.__name__}(...).")
    return spec if isinstance(spec, Feature) else Fixed(spec)
