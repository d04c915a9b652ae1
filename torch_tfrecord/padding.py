"""The rules for padding the keys whose length varies. tensors/ applies them when it makes a batch.

Each spec gives a `PadRule` for its feature, and the user's `pad=` overrides it. The rules go with the samples through
the stages. Where a transform has made a rule doubtful, batching raises an error that asks for `pad=`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from torch_tfrecord.dtypes import TEXT
from torch_tfrecord.errors import quote, quote_some, require_int


@dataclass(frozen=True)
class Pad:
    """How to pad one key of a batch, as a value of `pad=`. There a plain number is short for `Pad(number)`.

    A key that `pad=` names is always padded, whether a feature or a transform made it, and the batch gains
    `"<name>_length"`.

    Args:
        value: The number to pad with.
        axis: The axis to pad along, counted in a sample and not in the batch. It may be negative.
        length: The size of that axis in every batch. A longer sample is an error. By default each batch is padded to
            its longest sample.

    Examples:
        >>> pad = {"tokens": tfr.Pad(-100, length=4)}
        >>> batch = next(iter(tfr.TFRecordDataset("data/train-*", ["tokens"], batch_size=2, pad=pad)))
        >>> batch["tokens"].tolist()
        [[1, -100, -100, -100], [1, 2, -100, -100]]
        >>> batch["tokens_length"].tolist()
        [1, 2]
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
    """How a batch pads one key, and how far that can be trusted."""

    value: Any  # the number to pad with
    axes: int  # how many axes vary in length: 1, or 2 for a `Sequence` of `VarLen`
    dtype: str
    shape: tuple[int, ...] | None  # of one element, with -1 for a size that varies. None for text, or if not known.
    offsets: bool = False  # nothing is padded: the rows are joined end to end, as `Ragged` asks
    axis: int = 0  # as in `Pad`
    length: int | None = None  # as in `Pad`
    named: bool = False  # the user's `pad=` names the key
    declared: bool = True  # false if no spec gave the key a rule, so that its name in `pad=` may be misspelt
    doubt: str = ""  # why `value` may be wrong, in words that follow the key's name: "is another key's tensor"
    namesakes: tuple[str, ...] = ()  # other keys with the same tensor. If `pad=` names them all, there is no doubt.

    @property
    def effect(self) -> tuple[Any, ...]:
        """A value that is equal for two rules that pad alike, even if they pad with NaN."""
        return repr(float(self.value)), self.offsets, self.axis, self.length

    @property
    def shape_varies(self) -> bool:
        """Whether the elements themselves may differ in shape."""
        return self.shape is None or -1 in self.shape

    @property
    def empty_shape(self) -> tuple[int, ...] | None:
        """The shape of a row with no elements. None for text, whose rows are lists."""
        return None if self.dtype in TEXT else (0, *(max(size, 0) for size in self.shape or ()))


PAD_WITH_ZEROS = PadRule(0, 1, "int64", None)  # for a key that has no rule

# The rules, by key. None marks a feature that is never padded, though its shape may vary, such as an `Image`.
Padding: TypeAlias = Mapping[str, PadRule | None]


def with_pads(padding: Padding, pad: Mapping[str, Any] | None) -> Padding:
    """Check the user's `pad=`, and return the rules with its choices in place of their own."""
    if pad is None:
        return padding
    if not isinstance(pad, Mapping) or not all(isinstance(name, str) for name in pad):
        raise TypeError(f'pad must be a dict such as {{"labels": -100}}, not {pad!r}.')
    rules = dict(padding)
    for name, given in pad.items():
        try:
            chosen = given if isinstance(given, Pad) else Pad(given)
        except TypeError as error:
            raise TypeError(f"pad= for {quote(name)}: {error}") from None
        dtype = "float32" if isinstance(chosen.value, float) else "int64"
        rule = rules.get(name) or PadRule(0, 1, dtype, None, declared=name in rules)
        rules[name] = rule._replace(
            value=chosen.value,
            axis=chosen.axis,
            length=chosen.length,
            offsets=False,
            named=True,
            doubt="",
            namesakes=(),
        )
    return rules


def common_rule(rules: Sequence[PadRule | None]) -> PadRule | None:
    """Choose one rule for a key whose samples each bring their own, as those of a mix do.

    If the rules disagree, the result has a `doubt`, whichever sample comes first.
    """
    given = [rule for rule in rules if rule]
    if not given:
        return None
    rule = max(given, key=lambda rule: (bool(rule.doubt), rule.named, rule.offsets))
    if len({other.effect for other in given}) > 1 or (len(given) < len(rules) and not rule.named):
        return rule._replace(doubt="is not padded alike in all samples", namesakes=())
    return rule


def doubt_about(name: str, padding: Padding) -> str:
    """Say why the user must choose the pad for a key that holds numbers. Return "" if its rule can be trusted."""
    if not (rule := padding.get(name)) or (rule.dtype in TEXT and not rule.named and not rule.offsets):
        return "varies in length and has no pad"
    settled = rule.namesakes and all(getattr(padding.get(other), "named", False) for other in rule.namesakes)
    return "" if settled else rule.doubt


def ask_for_pads(doubts: Mapping[str, str], takers: str) -> ValueError:
    """The error for keys that need `pad=`. `doubts` has each key's reason, and `takers` names what accepts `pad=`."""
    causes = "; ".join(f"{quote(str(name))} {doubt}" for name, doubt in doubts.items())
    pads = ", ".join(f"{quote(str(name))}: ..." for name in doubts)
    example = f"pad={{{pads}}}, such as -100 for labels"
    return ValueError(f"{causes}. Padding may pass for a real value, so choose it: give {takers} {example}.")


def require_known_names(padding: Padding, keys: Collection[str]) -> None:
    """Refuse a name in `pad=` that is not among the samples' `keys`, if another key is left with its default pad.

    The name may be a misspelling of that key, which would then be padded wrongly without a word.
    """
    for name, rule in padding.items():
        if not rule or rule.declared or name in keys:
            continue
        others = [other for key in keys if (other := padding.get(key))]
        if any(not other.named for other in others) and not any(other is rule for other in others):
            cause = f"pad= names {quote(name)}, but the samples have: {quote_some(map(str, keys))}."
            raise ValueError(f"{cause} Correct the name, or leave it out.")
