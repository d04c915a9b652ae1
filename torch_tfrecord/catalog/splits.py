"""TFDS's split strings, such as "train[:80%]+test", by TFDS's own arithmetic."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from torch_tfrecord.errors import quote, quote_some

SplitArgument: TypeAlias = str | Sequence[str] | None

_TERM = re.compile(r"([^\[]*)(?:\[(.*)\])?", re.DOTALL)
_SLICE = re.compile(r"(?:(-?[\d_.]+)(%|shard)?)?:(?:(-?[\d_.]+)(%|shard)?)?")
_SPELLING = 'Write it as "train[:80%]", "train[100:200]", "train[:2shard]", "train+test" or "all"'


class Selection(NamedTuple):
    split: str
    start: int
    stop: int


def select(split: str | Sequence[str], lengths: Mapping[str, Sequence[int]]) -> list[Selection]:
    """`lengths` gives each split's records, shard by shard. A list of strings selects what their sum does."""
    texts = list(split) if isinstance(split, Iterable) and not isinstance(split, str) else [split]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise TypeError(f'split must be a string such as "train[:80%]", or a list of them, not {split!r}.')
    selections = []
    for term in map(str.strip, "+".join(map(str, texts)).split("+")):
        match = _TERM.fullmatch(term)
        if match and match[1] in lengths:
            selections.append(Selection(match[1], *_bounds(term, match[2], lengths[match[1]])))
        elif term == "all":
            selections += [Selection(name, 0, sum(own)) for name, own in lengths.items()]
        else:
            raise ValueError(f"there is no split {quote(term)}. Pass split= as one of: {quote_some(lengths)}.")
    return selections


def _bounds(term: str, selector: str | None, lengths: Sequence[int]) -> tuple[int, int]:
    total = sum(lengths)
    try:
        start, stop = (0, total) if selector is None else _edges(selector, lengths)
    except (ValueError, OverflowError):
        raise ValueError(f"split={quote(term)} is not a slice that TFDS takes. {_SPELLING}.") from None
    if max(abs(start), abs(stop)) > total:
        raise ValueError(f"split={quote(term)} reaches past the split's {total} records.")
    start, stop = (edge + total if edge < 0 else edge for edge in (start, stop))
    if start > stop:  # TFDS fails on most of these, and reads to the end of a shard on the rest
        raise ValueError(f"split={quote(term)} starts at record {start}, after its end at {stop}.")
    return start, stop


def _edges(selector: str, lengths: Sequence[int]) -> tuple[int, int]:
    """Negative ones count from the end."""
    if one := re.fullmatch(r"(-?\d+)shard", selector):
        selector += f":{int(one[1]) + 1}"
    match = _SLICE.fullmatch(selector)
    if not match:
        raise ValueError
    start, stop, unit, total = match[1], match[3], match[2] or match[4], sum(lengths)
    if unit == "shard":
        last = int(stop or 0)
        return sum(lengths[: int(start or 0)]), sum(lengths[: last if last > 0 else len(lengths) + last])
    if unit == "%":
        least, most = float(start or 0), float(stop or 100)
        if max(abs(least), abs(most)) > 100:
            raise ValueError
        return round(least * total / 100), round(most * total / 100)
    return int(start or 0), int(stop or total)
