"""What all specs are made of: their base classes, and the parsed values that they decode.

`Feature` is the base of every spec. `Element` is the base of those that turn one stored value into one element: a
number, a word's id, an array or an image. The package's docstring says what a new spec must define.

The parser runs once over many records, and its result is a `Parsed`. Each spec takes its own feature's `Values` from
that, and turns them into a column. Bytes values are not copied: each is a span, a start and a length in the records'
byte buffer.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from torch_tfrecord.columns import Column, ranges
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, quote
from torch_tfrecord.native import codes
from torch_tfrecord.padding import PadRule

CLASSES: dict[str, type[Feature]] = {}  # every spec's class, by the name under which index files store it

Key: TypeAlias = tuple[str, bool]  # a stored feature's name, and whether it is a feature list
Counts: TypeAlias = int | Array  # a count for each row, or one int if all rows have the same
Output: TypeAlias = tuple[bytearray, int | bytearray, bytearray | None]  # what `Parser.parse` gives for one feature

# The dtype of the parser's values for each kind: each of the three lists that an Example's feature can be.
STORED = {codes.BYTES: np.dtype((np.int64, 2)), codes.FLOAT: np.dtype(np.float32), codes.INT64: np.dtype(np.int64)}


class StoredForm(NamedTuple):
    """How a spec's feature is stored in a record.

    Writers, the CSV format and the command look at this and not at the spec's class, so they serve any nesting of
    specs. `Sequence(VarLen("int32", (2,)))` has the element `Plain("int32")`, `shape=(2,)`, `many` and `steps`.
    """

    element: Element  # the spec of each stored value
    shape: tuple[int, ...] = ()  # the stored values come in groups of this shape: one group, or with `many` any number
    default: Any = None
    names: tuple[str, ...] = ()  # for a `Stack`, the stored features that its last axis is made of
    many: bool = False  # the feature is a list of any length
    steps: bool = False  # the feature is a feature list, and the other fields describe one of its steps
    with_shape: bool = False  # the feature "<name>/shape" holds each record's number of axes, and then their sizes

    @property
    def kind(self) -> int:
        return self.element.kind

    @property
    def decoded(self) -> tuple[str, tuple[int, ...] | None]:
        """The dtype and the shape of one group of values once it is decoded. See `Element.element_shape`."""
        inner = self.element.element_shape
        return self.element.element_dtype, None if inner is None else (*self.shape, *inner)

    @property
    def optional(self) -> bool:
        """Whether a record may lack the feature."""
        return (self.many and not self.with_shape) or self.steps or self.default is not None

    @property
    def tabular(self) -> bool:
        """Whether every record has the same number of plain numbers or words, as each row of a table does."""
        return self.element.encoding in ("list", "text") and not (self.many or self.steps)


@dataclass(frozen=True, repr=False)
class Feature:
    """The base of all specs: a frozen dataclass whose fields are the spec's arguments.

    A subclass defines `storage` and `decode`, and `pad_rule` if batches pad it. One that reads several stored features
    defines `read` in place of `decode`. `repr` gives the code that builds the spec.
    """

    # Set for a spec that users cannot build. The command prints it after the feature's name, in place of the code.
    private: ClassVar[str] = ""
    writable: ClassVar[bool] = True  # whether the writers can store a value so that this spec reads it back

    def __init_subclass__(cls) -> None:
        CLASSES.setdefault(cls.__name__, cls)

    @property
    def storage(self) -> StoredForm:
        """How the feature is stored in a record."""
        raise NotImplementedError

    def wanted(self, name: str) -> list[tuple[Key, int]]:
        """The stored features that the parser must find for `read`, each with its kind."""
        storage = self.storage
        values = [((part, storage.steps), storage.kind) for part in storage.names or [name]]
        sizes = [((size, False), codes.INT64) for size in storage.element.sized_by]
        return values + sizes

    def read(self, name: str, parsed: Parsed) -> Column:
        """Make the column of the feature `name`, with a row for each parsed record."""
        storage = self.storage
        values = parsed.values(name, storage.steps, storage.element.sized_by)
        with naming_feature(name):
            return self.decode(values)

    def decode(self, values: Values) -> Column:
        """Make a column with a row for each row of `values`. Raise `BadRow` for a row that does not fit the spec."""
        raise NotImplementedError

    def pad_rule(self) -> PadRule | None:
        """How a batch pads the feature, or None if it never does."""
        return None

    def code(self, prefix: str = "tfr.") -> str:
        """The Python code that builds the spec, with `prefix` before each class. Default arguments are left out."""
        arguments: list[str] = []
        positional = True
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            code = value.code(prefix) if isinstance(value, Feature) else literal(value)
            if field.default is not dataclasses.MISSING and value == field.default:
                positional = False
            elif field.default is dataclasses.MISSING or (positional and field.name == "shape"):
                arguments.append(code)
            else:
                arguments.append(f"{field.name}={code}")
        return f"{prefix}{type(self).__name__}({', '.join(arguments)})"

    def short_code(self) -> str:
        """The shortest code that `features=` takes for the spec, such as `"int64"` for `Fixed("int64")`."""
        return self.code()

    def __repr__(self) -> str:
        return self.code("")

    def _set(self, **checked: Any) -> None:
        """Set attributes in `__post_init__`, where a frozen dataclass refuses plain assignment."""
        vars(self).update(checked)


Features = dict[str, Feature]  # specs, by the feature's name


@dataclass(frozen=True, repr=False)
class Element(Feature):
    """The base of the specs that make one element of each stored value, as `Image` makes pixels of a JPEG.

    Alone, such a spec reads a feature of exactly one value. In place of a dtype, as in `VarLen(Image())`, it decodes
    each of many. A subclass defines `encoding`, `element_dtype`, `element_shape` and `decode_elements`.
    """

    # How a value is stored, which tells the writers how to encode one: "list" for a plain dtype, or else "text",
    # "raw", "image" or "tensor".
    encoding: ClassVar[str]
    slow: ClassVar[bool] = False  # decoding a value takes long or makes it much larger, so few are decoded ahead

    @property
    def storage(self) -> StoredForm:
        return StoredForm(self)

    @property
    def kind(self) -> int:
        """Which of an Example's three lists holds the values: `codes.BYTES`, `codes.FLOAT` or `codes.INT64`."""
        return codes.BYTES

    @property
    def sized_by(self) -> tuple[str, ...]:
        """The names of the record's int64 features that give an element's sizes, such as "height"."""
        return ()

    @property
    def element_dtype(self) -> str:
        """The name of a decoded element's dtype."""
        raise NotImplementedError

    @property
    def element_shape(self) -> tuple[int, ...] | None:
        """A decoded element's shape, with -1 for a size that varies. None for text, or if the number of axes varies."""
        raise NotImplementedError

    def decode_elements(self, values: Values) -> Column:
        """Make a column with an element for each of `values.flat`. A `BadRow` gives the bad value's place there."""
        raise NotImplementedError

    def defaults(self, default: Any, shape: tuple[int, ...]) -> Array:
        """The flat elements that fill `shape` for a `default=`, or a `ValueError`. Only tabular specs define this."""
        raise NotImplementedError

    def elements(self, values: Values) -> Column:
        """Call `decode_elements` for rows of any length, so that a `BadRow` gives the row that holds the bad value."""
        try:
            return self.decode_elements(values)
        except BadRow as bad:
            bad.row = row_of(bad.row, values.lengths)
            raise

    def decode(self, values: Values) -> Column:
        values.require(1, self)
        return self.decode_elements(values)


def literal(value: Any) -> str:
    """Write an argument as Python code. Unlike `repr`, this uses double quotes and works for inf and NaN."""
    if isinstance(value, str):
        return quote(value)
    if isinstance(value, tuple):
        entries = ", ".join(map(literal, value))
        return f"({entries},)" if len(value) == 1 else f"({entries})"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value)


def checked_shape(shape: Any, flexible: bool = False) -> tuple[Any, ...]:
    """Return a shape, or a single size, as a tuple. A `flexible` one may also hold features' names and one -1."""
    sizes = list(shape) if isinstance(shape, Iterable) and not isinstance(shape, str) else [shape]
    for axis, size in enumerate(sizes):
        if hasattr(size, "__index__") and (size > 0 or (flexible and size == -1)):
            sizes[axis] = operator.index(size)
        elif not (flexible and isinstance(size, str)):
            rule = "-1 or a feature's name" if flexible else "use VarLen where a length varies"
            raise ValueError(f"shape {shape!r} must hold positive sizes ({rule}).")
    if sizes.count(-1) > 1:
        raise ValueError(f"shape {shape!r} has more than one -1.")
    return tuple(sizes)


def checked_default(default: Any, element: Element, shape: tuple[int, ...], argument: str = "default") -> Any:
    """Check that `default` can fill `shape` with such elements, and return it in a hashable form."""
    default = hashable(default)
    if default is not None:
        try:
            element.defaults(default, shape)
        except ValueError as error:
            suited = f"{element.element_dtype} of shape {shape}"
            raise ValueError(f"{argument}={default!r} does not suit {suited}: {error}.") from None
    return default


def hashable(value: Any) -> Any:
    """Turn arrays, tensors and lists into nested tuples, so that specs can be compared and hashed."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(hashable, value)) if isinstance(value, list | tuple) else value


class Absent(BadRow):
    """A required feature has no values."""


class NotText(BadRow):
    """A value that is declared as str is not UTF-8."""


class Parsed(NamedTuple):
    """The parser's result for some records, and what specs may ask about those records."""

    data: Array  # the records' byte buffer
    rows: int  # the number of records
    outputs: list[Output]
    places: Mapping[Key, tuple[int, int]]  # each stored feature's place in `outputs`, and its kind
    keys: Callable[[], Array]  # gives a random uint64 for each record, from the seed, the epoch and the pass
    spend: Callable[[int], None]  # see `Values.spend`
    batch_size: int  # if not 0, the rows will only be stacked in batches of this size, so a `SplitArray` will do

    def values(self, name: str, in_lists: bool = False, sized_by: tuple[str, ...] = ()) -> Values:
        """One stored feature's values. `in_lists` asks for a feature list, and `sized_by` for `Values.sizes`."""
        place, kind = self.places[name, in_lists]
        stored_values, stored_counts, stored_widths = self.outputs[place]
        flat = np.frombuffer(stored_values, STORED[kind])
        sizes = {size: self._size(size) for size in sized_by}
        counts = stored_counts if isinstance(stored_counts, int) else np.frombuffer(stored_counts, np.int64)
        if stored_widths is None:
            return Values(name, self, flat, counts, self.rows, sizes)
        widths = np.frombuffer(stored_widths, np.int64)
        return Values(name, self, flat, widths, len(widths), sizes, steps=_per_row(counts, self.rows))

    def _size(self, name: str) -> Array:
        """Read a feature that a shape names, which must be one int64 in each record."""
        values = self.values(name)
        with naming_feature(name):
            values.require(1, "int64")
        return values.flat


class Values(NamedTuple):
    """One stored feature's values in some records. A row is a record or, in a feature list, one step of a record.

    Two records that hold `[5, 6, 7]` and `[8]` give `flat=[5, 6, 7, 8]`, `counts=[3, 1]` and `rows=2`.
    """

    name: str
    parsed: Parsed
    flat: Array  # all rows' numbers, or their spans of `data`, end to end
    counts: Counts  # how many values each row has
    rows: int
    sizes: Mapping[str, Array]  # the features that the spec's shape names, with a number for each record
    steps: Array | None = None  # for a feature list, how many steps each record has

    @property
    def data(self) -> Array:
        """The byte buffer that the spans point into."""
        return self.parsed.data

    @property
    def lengths(self) -> Array:
        """`counts`, always as an array."""
        return _per_row(self.counts, self.rows)

    def record_rows(self) -> Array:
        """For each value, which of the parsed records it is from."""
        records = np.arange(self.parsed.rows)
        return np.repeat(records if self.steps is None else np.repeat(records, self.steps), self.counts)

    def keys(self) -> Array:
        """For each value, the random key of its record."""
        return np.asarray(self.parsed.keys()[self.record_rows()])

    def spend(self, size: int) -> None:
        """Announce an allocation of `size` bytes, which a spec must do before it takes much more than the records do.

        This raises if the result would pass the memory that the caller allows.
        """
        self.parsed.spend(size)

    def heads(self, most: int | None) -> Values:
        """Keep only the first `most` values of each row, or all of them for None."""
        if most is None or self.lengths.max(initial=0) <= most:
            return self
        starts, kept = np.cumsum(self.lengths) - self.lengths, np.minimum(self.lengths, most)
        return self._replace(flat=self.flat[ranges(starts, kept)], counts=kept)

    def require(self, expected: int, dtype: Any, optional: bool = False) -> None:
        """Raise `BadRow` unless each row has `expected` values or, if `optional`, none.

        `dtype` is a dtype's name or an `Element`. The message uses it to suggest a spec that would fit.
        """
        if isinstance(self.counts, int) and self.counts == expected:
            return
        lengths = self.lengths
        wrong = (lengths != expected) & ((lengths != 0) | (not optional))
        if not wrong.any():
            return
        row = int(wrong.argmax())
        found = lengths[row]
        noun = dtype if isinstance(dtype, str) else codes.KIND_NAMES[dtype.kind]
        code = quote(dtype) if isinstance(dtype, str) else repr(dtype)
        cause = f"expected {expected} {noun}, found {found or 'none'}. Declare it as VarLen({code})"
        if not isinstance(dtype, str) and not dtype.storage.tabular:  # `Fixed` would not take it
            raise (BadRow if found else Absent)(row, f"{cause}.")
        if found:
            raise BadRow(row, f"{cause}, or Fixed({code}, ({found},)).")
        raise Absent(row, f"{cause}, or as a Fixed with a default=.")


def _per_row(counts: Counts, rows: int) -> Array:
    return np.full(rows, counts, np.int64) if isinstance(counts, int) else counts


def row_of(place: int, lengths: Array) -> int:
    """The row that holds a value, by its place among all values: with `lengths=[3, 1]`, place 3 is in row 1."""
    return int(np.searchsorted(np.cumsum(lengths), place, "right"))


@contextmanager
def naming_feature(name: str) -> Iterator[None]:
    """Put the feature's name before the cause of any `BadRow` that is raised inside."""
    try:
        yield
    except BadRow as bad:
        bad.cause = f"feature {quote(name)}: {bad.cause}"
        raise


def decode_text(encoded: list[bytes], fix: str) -> list[str]:
    """Decode UTF-8, or raise `NotText` with the bad value's place in the list and the advice in `fix`."""
    try:
        return [value.decode() for value in encoded]
    except UnicodeDecodeError as error:
        found = error.object[max(error.start - 10, 0) : error.start + 10]
        raise NotText(encoded.index(error.object), f"expected UTF-8 text, found {found!r}. {fix}") from None


def group_into_rows(flat: Any, shape: tuple[int, ...]) -> Column:
    """Group flat elements into rows of `shape`. A list of bytes or str becomes nested lists."""
    if not isinstance(flat, list):
        array: Array = flat.reshape(-1, *shape)
        return array
    for size in reversed(shape):
        flat = [flat[start : start + size] for start in range(0, len(flat), size)]
    return list(flat)
