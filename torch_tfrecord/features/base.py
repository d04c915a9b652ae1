"""What every spec knows: how it is stored, decoded, padded and shown.

Checking the arguments that several specs share.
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
from torch_tfrecord.features.values import Key, Parsed, Values, blaming, row_of
from torch_tfrecord.native import codes
from torch_tfrecord.padding import PadRule

CLASSES: dict[str, type[Feature]] = {}


class Storage(NamedTuple):
    """How a spec's value lies in a record. Writers, CSV and the command go by this, and not by the spec's class."""

    item: Item
    shape: tuple[int, ...] = ()  # of the items that a record, a step or one of `many` has
    default: Any = None
    names: tuple[str, ...] = ()  # of the features that the last axis is spread over
    many: bool = False  # a list of any length
    steps: bool = False  # a feature list
    with_shape: bool = False  # "<name>/shape" holds the rank and the sizes

    @property
    def kind(self) -> int:
        return self.item.kind

    @property
    def decoded(self) -> tuple[str, tuple[int, ...] | None]:
        """The dtype and shape of what a record, a step or one of `many` decodes to."""
        inner = self.item.item_shape
        return self.item.item_dtype, None if inner is None else (*self.shape, *inner)

    @property
    def optional(self) -> bool:
        return (self.many and not self.with_shape) or self.steps or self.default is not None

    @property
    def tabular(self) -> bool:
        """Whether every record has the same few numbers or words, as a table's row does."""
        return self.item.encoding in ("list", "text") and not (self.many or self.steps)


@dataclass(frozen=True, repr=False)
class Feature:
    """The base of all specs. `repr` gives the code that builds the spec."""

    private: ClassVar[str] = ""  # where users cannot build the spec, what to tell them about the feature
    writable: ClassVar[bool] = True  # a value can be stored so that it reads it

    def __init_subclass__(cls) -> None:
        CLASSES.setdefault(cls.__name__, cls)

    @property
    def storage(self) -> Storage:
        raise NotImplementedError

    def wanted(self, name: str) -> list[tuple[Key, int]]:
        """The stored features that `read` needs, and their kinds."""
        storage = self.storage
        own = [((part, storage.steps), storage.kind) for part in storage.names or [name]]
        return own + [((size, False), codes.INT64) for size in storage.item.sized_by]

    def read(self, name: str, parsed: Parsed) -> Column:
        """The feature's column. Specs that read one stored feature need only `decode`."""
        storage = self.storage
        values = parsed.values(name, storage.steps, storage.item.sized_by)
        with blaming(name):
            return self.decode(values)

    def decode(self, values: Values) -> Column:
        raise NotImplementedError

    def pad_rule(self) -> PadRule | None:
        """None for what is never padded."""
        return None

    def code(self, prefix: str = "tfr.") -> str:
        """The code that builds the spec, with `prefix` before each class."""
        arguments: list[str] = []
        positional = True
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            spelled = value.code(prefix) if isinstance(value, Feature) else spell(value)
            if field.default is not dataclasses.MISSING and value == field.default:
                positional = False
            elif field.default is dataclasses.MISSING or (positional and field.name == "shape"):
                arguments.append(spelled)
            else:
                arguments.append(f"{field.name}={spelled}")
        return f"{prefix}{type(self).__name__}({', '.join(arguments)})"

    def short_code(self) -> str:
        """As `code`, in the shortest form that `features=` takes."""
        return self.code()

    def __repr__(self) -> str:
        return self.code("")

    def _set(self, **checked: Any) -> None:
        """For `__post_init__`, since specs are frozen."""
        vars(self).update(checked)


@dataclass(frozen=True, repr=False)
class Item(Feature):
    """A spec that makes one item of each stored value. It stands alone, or in place of a dtype."""

    encoding: ClassVar[str]  # "list" for a plain dtype, or else "text", "raw", "image" or "tensor"
    slow: ClassVar[bool] = False  # decoding an item takes long, or makes it much larger

    @property
    def storage(self) -> Storage:
        return Storage(self)

    @property
    def kind(self) -> int:
        return codes.BYTES

    @property
    def sized_by(self) -> tuple[str, ...]:
        """The int64 features that decoding needs."""
        return ()

    @property
    def item_dtype(self) -> str:
        raise NotImplementedError

    @property
    def item_shape(self) -> tuple[int, ...] | None:
        """With -1 for a size that depends on the record. None for text, and where the number of axes does too."""
        raise NotImplementedError

    def decode_items(self, values: Values) -> Column:
        """An item for each of `values.flat`. A `BadRow` counts in items."""
        raise NotImplementedError

    def defaults(self, default: Any, shape: tuple[int, ...]) -> Array:
        """The items that a `default=` stands for, flat. Only for what is `tabular`."""
        raise NotImplementedError

    def items(self, values: Values) -> Column:
        """As `decode_items`, with a bad item laid at the door of its row."""
        try:
            return self.decode_items(values)
        except BadRow as bad:
            bad.row = row_of(bad.row, values.lengths)
            raise

    def decode(self, values: Values) -> Column:
        values.require(1, self)
        return self.decode_items(values)


def spell(value: Any) -> str:
    if isinstance(value, str):
        return quote(value)
    if isinstance(value, tuple):
        items = ", ".join(map(spell, value))
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value)


Features = dict[str, Feature]


def checked_shape(shape: Any, flexible: bool = False) -> tuple[Any, ...]:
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


def checked_default(default: Any, item: Item, shape: tuple[int, ...], argument: str = "default") -> Any:
    default = hashable(default)
    if default is not None:
        try:
            item.defaults(default, shape)
        except ValueError as error:
            suited = f"{item.item_dtype} of shape {shape}"
            raise ValueError(f"{argument}={default!r} does not suit {suited}: {error}.") from None
    return default


def hashable(value: Any) -> Any:
    """Arrays, tensors and lists as nested tuples, so that specs compare and hash."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(hashable, value)) if isinstance(value, list | tuple) else value
