"""The base classes of all specs, and checks of the arguments that several specs share.

`Feature` is the base of every spec. `Element` is the base of those that turn one stored value into one element: a
number, a word's id, an array or an image. The package's docstring says what a new spec must define.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch_tfrecord.columns import Column
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, quote
from torch_tfrecord.features.values import Key, Parsed, Values, naming_feature, row_of
from torch_tfrecord.native import codes
from torch_tfrecord.padding import PadRule

CLASSES: dict[str, type[Feature]] = {}  # every spec's class, by the name under which index files store it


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
        """See `Element.kind`."""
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
