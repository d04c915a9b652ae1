"""How a batch holds the keys whose length varies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from torch_tfrecord.dtypes import TEXT
from torch_tfrecord.errors import quote, require_int


@dataclass(frozen=True)
class Pad:
    """Pad a key with `value` along a sample's `axis`: to `length`, or else to the longest in the batch.

    `pad={"labels": -100, "audio": Pad(0.0, axis=-1, length=16_000)}`. A sample longer than `length` is an error.
    """

    value: Any
    axis: int = 0
    length: int | None = None

    def __post_init__(self) -> None:
        value = self.value.tolist() if hasattr(self.value, "tolist") else self.value
        if not isinstance(value, int | float):
            raise TypeError(f"A pad must be one number, not {self.value!r}.")
        object.__setattr__(self, "value", value)
        require_int("axis", self.axis, -64)
        if self.length is not None:
            require_int("length", self.length, 1)


class PadRule(NamedTuple):
    """How a batch pads a key's one or two variable axes."""

    value: Any
    axes: int
    dtype: str
    shape: tuple[int, ...] | None  # of an item, with -1 where that depends on the record. None for text, or unknown.
    offsets: bool = False  # the rows lie end to end instead
    axis: int = 0
    length: int | None = None
    named: bool = False  # by the user's `pad=`

    @property
    def shape_varies(self) -> bool:
        return self.shape is None or -1 in self.shape

    @property
    def empty_shape(self) -> tuple[int, ...] | None:
        """Of a row with no items, unless that is a list."""
        return None if self.dtype in TEXT else (0, *(max(size, 0) for size in self.shape or ()))


Padding: TypeAlias = Mapping[str, PadRule | None]  # None for a feature that is not padded, though its shape may vary


def with_pads(padding: Padding, pad: Mapping[str, Any] | None) -> Padding:
    """Check a user's `pad=`, and lay it over the rules."""
    if pad is None:
        return padding
    if not isinstance(pad, Mapping) or not all(isinstance(name, str) for name in pad):
        raise TypeError(f'pad must be a dict such as {{"labels": -100}}, not {pad!r}.')
    rules = dict(padding)
    for name, given in pad.items():
        try:
            how = given if isinstance(given, Pad) else Pad(given)
        except TypeError as error:
            raise TypeError(f"pad= for {quote(name)}: {error}") from None
        rule = rules.get(name) or PadRule(0, 1, "float32" if isinstance(how.value, float) else "int64", None)
        rules[name] = rule._replace(value=how.value, offsets=False, axis=how.axis, length=how.length, named=True)
    return rules
