"""A sample: a dict that knows how its keys are padded, and costs almost nothing until it is looked at."""

from __future__ import annotations

import functools
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from torch_tfrecord.columns import Columns
from torch_tfrecord.padding import Padding, PadRule, common_rule
from torch_tfrecord.tensors import internals
from torch_tfrecord.tensors.conversion import row_reader
from torch_tfrecord.tensors.transport import compact


def _opening(method: Callable[..., Any]) -> Any:
    def call(sample: Sample, /, *arguments: Any, **more: Any) -> Any:
        return method(opened(sample) if sample._block else sample, *arguments, **more)

    return call


class Sample(dict[str, Any]):
    """A decoded record: a dict of tensors, bytes and str, whose variable-length keys are padded in a batch."""

    # Until its values are looked at it is a row of a block, which collation takes as a slice. It has its keys from
    # the start, so C code that goes round these methods fails on a blank, where it would skip an empty dict.
    __slots__ = ("_block", "_padding", "_row")

    def __init__(self, values: Any = (), padding: Padding = {}, /, **more: Any) -> None:  # noqa: B006
        super().__init__(dict.items(opened(values)) if type(values) is Sample else values, **more)
        self._block: Block | None = None
        self._row, self._padding = 0, padding

    if not TYPE_CHECKING:
        __iter__, __repr__ = map(_opening, (dict.__iter__, dict.__repr__))
        __setitem__, __delitem__, __ior__ = map(_opening, (dict.__setitem__, dict.__delitem__, dict.__ior__))
        get, values, setdefault, update = map(_opening, (dict.get, dict.values, dict.setdefault, dict.update))
        clear, pop, popitem = map(_opening, (dict.clear, dict.pop, dict.popitem))

    def __getitem__(self, key: str) -> Any:
        block = self._block
        if block and not block.by_key:
            opened(self)
        elif block and dict.get(self, key) is ...:
            dict.__setitem__(self, key, block.readers[key](self._row))
        return dict.__getitem__(self, key)

    def items(self) -> Any:
        """Whoever makes a plain dict of these, as the Hugging Face Trainer does, need not lose the pads."""
        for name, rule in self._padding.items():
            if rule and isinstance(value := self.get(name), torch.Tensor):
                _handed_out[value] = self._padding
        return dict.items(opened(self))

    def __eq__(self, other: object) -> bool:
        return dict.__eq__(opened(self), opened(other))

    def __ne__(self, other: object) -> bool:
        return dict.__ne__(opened(self), opened(other))

    def __or__(self, other: Mapping[str, Any]) -> Sample:  # type: ignore[override]
        return Sample({**self, **other}, self._padding)

    def __ror__(self, other: Mapping[str, Any]) -> Sample:  # type: ignore[override]
        return Sample({**other, **self}, self._padding)

    def copy(self) -> Sample:
        return Sample(self, self._padding)

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return Sample, (compact(dict(self)), self._padding)


class _Encoding(Sample):
    """A sample that was made of a `UserDict`, such as a tokenizer's `BatchEncoding`, and still has its attributes."""

    __slots__ = ("_source",)
    _source: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._source, name)


for _kind in Sample, _Encoding:
    internals.register_mapping(_kind, lambda sample: sample._padding, Sample)
_handed_out = WeakTensorKeyDictionary()


def opened(item: Any) -> Any:
    if isinstance(item, Sample) and (block := item._block):
        row, get, put = item._row, dict.get, dict.__setitem__
        for name, read in block.readers.items():
            if not block.by_key or get(item, name) is ...:
                put(item, name, read(row))
        item._block = None
    return item


def padding_of(samples: Sequence[Any]) -> Padding:
    """The rules for samples that go into one batch, and may come from several datasets."""
    paddings = [sample._padding for sample in samples if isinstance(sample, Sample)]
    if not paddings:
        return _padding_handed_out(samples[0])
    if paddings.count(paddings[0]) == len(paddings):
        return paddings[0]
    names = dict.fromkeys(name for padding in paddings for name in padding)
    return {name: common_rule([padding.get(name) for padding in paddings]) for name in names}


def _padding_handed_out(values: Mapping[str, Any]) -> Padding:
    tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
    return {name: rule for name, value in tensors.items() if (rule := _handed_out.get(value, {}).get(name))}


class Block:
    """Columns that many samples share, until each is looked at.

    With `by_key`, a sample reads only the keys that it is asked for. It keeps the block alive, so it must not be kept.
    """

    def __init__(self, columns: Columns, padding: Padding, by_key: bool = False) -> None:
        self.columns, self.padding, self.by_key = columns, padding, by_key

    @functools.cached_property
    def readers(self) -> dict[str, Callable[[int], Any]]:
        return {name: row_reader(column, self.padding.get(name)) for name, column in self.columns.items()}

    def samples(self, count: int) -> list[Sample]:
        samples: list[Sample] = list(map(dict.__new__, repeat(Sample, count)))
        blanks, padding, fill = dict.fromkeys(self.columns, ...), self.padding, dict.update
        for row, sample in enumerate(samples):
            fill(sample, blanks)
            sample._block, sample._row, sample._padding = self, row, padding
        return samples


def is_dict(item: Any) -> bool:
    """Whether it holds a sample's keys, and is of no class of the user's that a `Sample` could not stand for."""
    return type(item) in (Sample, dict, OrderedDict, defaultdict) or isinstance(item, Sample | UserDict)


def _as_sample(item: Any) -> Sample:
    if not isinstance(item, UserDict | _Encoding):
        return Sample(item)
    sample = _Encoding(item)
    sample._source = item._source if isinstance(item, _Encoding) else item
    return sample


def transformed(
    function: Callable[[Any], Any], item: Any, name: str = "transform=", pads: Padding | None = None
) -> Any:
    """Apply a user's function. A dict that it makes of a sample is still padded, and still has its `_valid`.

    `pads` are those of the chain so far, for an item that is no `Sample`. A batch has none.
    """
    if not isinstance(item, Sample):
        result = _result(function, item, name)
        return result if pads is None else _with_chains_pads(result, pads)
    rules, before = item._padding, _bequest(item)
    # Tokens or classes from 1 up leave 0 for the padding. A function that shifts them takes that away.
    from_one = [key for key, value in before.items() if _has_zero(value, rules.get(key)) is False]
    result = _result(function, item, name)
    if not is_dict(result):
        return result
    result = _inherit(item if result is item else _as_sample(result), before, rules)
    for key in from_one:
        if (rule := result._padding[key]) and _has_zero(dict.get(result, key), rule):
            doubted = rule._replace(doubt="has gained a 0 in a function, and is padded with 0", namesakes=())
            result._padding = {**result._padding, key: doubted}
    return result


def _with_chains_pads(item: Any, pads: Padding) -> Any:
    """For what is made of a batch or a tuple. A key takes a feature's pad if it has its name and as many axes."""
    if not is_dict(item) or (isinstance(item, Sample) and item._padding):
        return item
    sample = _as_sample(item)
    fitting = {key: rule for key, rule in pads.items() if rule and (rule.named or _has_axes(item.get(key), rule))}
    sample._padding = {key: rule._replace(declared=True) for key, rule in fitting.items()}
    return sample


def _has_axes(value: Any, rule: PadRule) -> bool:
    return rule.axes == 1 and rule.shape is not None and getattr(value, "ndim", None) == 1 + len(rule.shape)


def _result(function: Callable[[Any], Any], item: Any, name: str) -> Any:
    try:
        result = function(item)
    except StopIteration as error:
        raise RuntimeError(f"{name} raised StopIteration, which would pass for the end of the data.") from error
    if result is None:
        raise TypeError(f"{name} returned None. Return the sample or batch, and use filter to leave some out.")
    return result


def _has_zero(value: Any, rule: PadRule | None) -> bool | None:
    """None unless these are ids that are padded with 0 by default."""
    if not rule or rule.value or rule.named or rule.offsets or type(value) is not torch.Tensor:
        return None
    if value.ndim != 1 or value.dtype not in (torch.int64, torch.int32) or not value.is_cpu:
        return None
    ids = value.numpy()
    return int(np.count_nonzero(ids)) < len(ids)


def adopt(item: Any, parent: Any, pads: Padding) -> Any:
    """One of many items that were made from `parent`, as `transformed` would give it.

    A key that holds one step of the parent's sequence is not a sequence itself, and is not padded as one.
    """
    if not isinstance(parent, Sample) or not is_dict(item):
        return _with_chains_pads(item, pads)
    rules, before = parent._padding, _bequest(parent)
    steps = [key for key, rule in rules.items() if rule and not rule.named and _is_step(item.get(key), before.get(key))]
    if steps:
        inner = {key: rule._replace(axes=1) for key in steps if (rule := rules[key]) and rule.axes == 2}
        rules = {key: rule for key, rule in rules.items() if key not in steps} | inner
    return _inherit(_as_sample(item), before, rules)


def _is_step(value: Any, sequence: Any) -> bool:
    if isinstance(sequence, list):
        return value is not None and not isinstance(value, list)
    return isinstance(sequence, torch.Tensor) and getattr(value, "shape", None) == sequence.shape[1:]


def _bequest(sample: Sample) -> dict[str, Any]:
    """The values that matter to what is made of a sample."""
    return {key: dict.get(sample, key) for key in (*opened(sample)._padding, "_valid") if key in sample}


def _inherit(sample: Sample, before: dict[str, Any], rules: Padding) -> Sample:
    """A feature's own tensor keeps its rule under a new name, unless `pad=` names that.

    A second name for it is another matter: labels that are the ids themselves must not be padded as ids are.
    """
    sample._padding = rules
    homes = {id(value): key for key, value in before.items() if key in rules}
    for key, value in dict.items(sample) if homes else ():
        if value is before.get(key) or id(value) not in homes or getattr(rules.get(key), "named", False):
            continue
        home = homes[id(value)]
        rule, others = rules[home], tuple(name for name, one in dict.items(sample) if one is value and name != key)
        if rule and others and not rule.offsets:
            rule = rule._replace(doubt="is the same tensor as another key", namesakes=() if home in others else others)
        sample._padding = {**sample._padding, key: rule}
    if "_valid" in before:
        sample.setdefault("_valid", before["_valid"])
    return sample
