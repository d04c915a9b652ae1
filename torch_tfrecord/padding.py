"""How a batch holds the keys whose length varies."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from torch_tfrecord.dtypes import TEXT
from torch_tfrecord.errors import quote, quote_some, require_int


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
    declared: bool = True  # false if only `pad=` speaks of the key, which may then be misspelt
    doubt: str = ""  # why `value` may be wrong for this key, as the end of a sentence about it
    namesakes: tuple[str, ...] = ()  # other keys with the same claim to this rule. It holds if `pad=` names them.

    @property
    def effect(self) -> tuple[Any, ...]:
        """Equal for two rules that make the same batches."""
        return repr(float(self.value)), self.offsets, self.axis, self.length

    @property
    def shape_varies(self) -> bool:
        return self.shape is None or -1 in self.shape

    @property
    def empty_shape(self) -> tuple[int, ...] | None:
        """Of a row with no items, unless that is a list."""
        return None if self.dtype in TEXT else (0, *(max(size, 0) for size in self.shape or ()))


ZEROS = PadRule(0, 1, "int64", None)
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
        dtype = "float32" if isinstance(how.value, float) else "int64"
        rule = rules.get(name) or PadRule(0, 1, dtype, None, declared=name in rules)
        rules[name] = rule._replace(
            value=how.value, offsets=False, axis=how.axis, length=how.length, named=True, doubt="", namesakes=()
        )
    return rules


def common_rule(rules: Sequence[PadRule | None]) -> PadRule | None:
    """One key's rule for samples that each bring their own, whichever of them comes first."""
    given = [rule for rule in rules if rule]
    if not given:
        return None
    rule = max(given, key=lambda one: (bool(one.doubt), one.named, one.offsets))
    if len({one.effect for one in given}) > 1 or (len(given) < len(rules) and not rule.named):
        return rule._replace(doubt="is not padded alike in all samples", namesakes=())
    return rule


def doubt_about(name: str, padding: Padding) -> str:
    """Why nobody can tell what to pad a key's numbers with. Empty if its rule can be trusted."""
    if not (rule := padding.get(name)) or (rule.dtype in TEXT and not rule.named and not rule.offsets):
        return "varies in length and has no pad"
    settled = rule.namesakes and all(getattr(padding.get(other), "named", False) for other in rule.namesakes)
    return "" if settled else rule.doubt


def ask_for_pads(doubts: Mapping[str, str], takers: str) -> ValueError:
    causes = "; ".join(f"{quote(str(name))} {doubt}" for name, doubt in doubts.items())
    pads = ", ".join(f"{quote(str(name))}: ..." for name in doubts)
    example = f"pad={{{pads}}}, such as -100 for labels"
    return ValueError(f"{causes}. Padding may pass for a real value, so choose it: give {takers} {example}.")


def require_known_names(padding: Padding, keys: Collection[str]) -> None:
    """A misspelt name in `pad=` would leave the key that was meant with its default."""
    for name, rule in padding.items():
        if not rule or rule.declared or name in keys:
            continue
        others = [other for key in keys if (other := padding.get(key))]
        if any(not other.named for other in others) and not any(other is rule for other in others):
            cause = f"pad= names {quote(name)}, but the samples have: {quote_some(map(str, keys))}."
            raise ValueError(f"{cause} Correct the name, or leave it out.")
