"""A sample: a dict that knows how its keys are padded, and costs almost nothing until it is looked at.

What a function makes of a sample inherits its pads and its "_valid", as far as they still hold.
"""

from __future__ import annotations

import functools
import re
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import TYPE_CHECKING, Any, NamedTuple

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
        self._block: SampleColumns | None = None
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


internals.register_mapping(Sample, lambda sample: sample._padding, Sample)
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
    paddings = [getattr(sample, "_padding", {}) for sample in samples if isinstance(sample, Sample | UserDict)]
    if not paddings:
        return _padding_handed_out(samples[0])
    if paddings.count(paddings[0]) == len(paddings):
        return paddings[0]
    names = dict.fromkeys(name for padding in paddings for name in padding)
    return {name: common_rule([padding.get(name) for padding in paddings]) for name in names}


def _padding_handed_out(values: Mapping[str, Any]) -> Padding:
    tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
    return {name: rule for name, value in tensors.items() if (rule := _handed_out.get(value, {}).get(name))}


class SampleColumns:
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


_LABELS = re.compile("label|target", re.IGNORECASE)


class Parent(NamedTuple):
    """What matters of a sample, noted before a function can change it."""

    rules: Padding
    values: dict[str, Any]  # of the keys that have a rule, and "_valid"
    from_one: list[str]  # keys whose ids leave 0 for the padding


def parent_of(item: Any) -> Parent | None:
    """None for what is no sample, such as a batch or a tuple."""
    if not isinstance(item, Sample | UserDict) or not hasattr(item, "_padding"):
        return None
    rules: Padding = opened(item)._padding
    values = {key: item[key] for key in (*rules, "_valid") if key in item}
    return Parent(rules, values, [key for key, value in values.items() if _has_zero(value, rules.get(key)) is False])


def is_dict(item: Any) -> bool:
    """A tokenizer's `BatchEncoding` is a `UserDict`. Other classes of the user's are left alone."""
    return type(item) in (Sample, dict, OrderedDict, defaultdict) or isinstance(item, UserDict)


def transformed(
    function: Callable[[Any], Any], item: Any, name: str = "transform=", pads: Padding | None = None
) -> Any:
    """Apply a user's function. `pads` are those of the chain so far, or None if its result is a batch."""
    parent = parent_of(item)
    try:
        result = function(item)
    except StopIteration as error:
        raise RuntimeError(f"{name} raised StopIteration, which would pass for the end of the data.") from error
    if result is None:
        raise TypeError(f"{name} returned None. Return the sample or batch, and use filter to leave some out.")
    if not is_dict(result):
        return result
    if parent:
        return _inherit(result if result is item else _as_sample(result), parent)
    return result if pads is None else _with_chains_pads(result, pads)


def adopt(item: Any, parent: Parent | None, pads: Padding) -> Any:
    """One of many items that were made from `parent`, as `transformed` would give it.

    A key that holds one step of the parent's sequence is not a sequence itself, and is not padded as one.
    """
    if not is_dict(item):
        return item
    if not parent:
        return _with_chains_pads(item, pads)
    rules, before, _ = parent
    steps = [key for key, rule in rules.items() if rule and not rule.named and _is_step(item.get(key), before.get(key))]
    if steps:
        inner = {key: rule._replace(axes=1) for key in steps if (rule := rules[key]) and rule.axes == 2}
        rules = {key: rule for key, rule in rules.items() if key not in steps} | inner
    return _inherit(_as_sample(item), parent._replace(rules=rules))


def _is_step(value: Any, sequence: Any) -> bool:
    if isinstance(sequence, list):
        return value is not None and not isinstance(value, list)
    return isinstance(sequence, torch.Tensor) and getattr(value, "shape", None) == sequence.shape[1:]


def _as_sample(item: Any) -> Any:
    """Something that can hold `_padding`. A `UserDict` can as it is, and so keeps its class."""
    return item if isinstance(item, UserDict) else Sample(item)


def _inherit(sample: Any, parent: Parent) -> Any:
    rules = parent.rules
    homes = {id(value): key for key, value in parent.values.items() if key in rules}
    entries = dict.items(sample) if isinstance(sample, Sample) else sample.items()
    for key, value in entries if homes else ():
        if id(value) in homes and value is not parent.values.get(key) and not getattr(rules.get(key), "named", False):
            others = tuple(name for name, one in entries if one is value and name != key)
            home = homes[id(value)]
            rules = {**rules, key: _under_new_name(parent.rules[home], key, home in sample, others)}
    for key in parent.from_one:
        if (rule := rules.get(key)) and _has_zero(sample.get(key), rule):
            rules = {**rules, key: rule._replace(doubt="has gained a 0, and is padded with 0", namesakes=())}
    sample._padding = rules
    if "_valid" in parent.values:
        sample.setdefault("_valid", parent.values["_valid"])
    return sample


def _under_new_name(rule: PadRule | None, name: str, keeps_old_name: bool, others: tuple[str, ...]) -> PadRule | None:
    """A feature that is only renamed keeps its rule. Labels that are the ids themselves must not be padded as ids."""
    if not rule or rule.offsets:
        return rule
    is_labels = not rule.value and not rule.named and _LABELS.search(str(name))
    if keeps_old_name or is_labels:
        return rule._replace(doubt="is another key's tensor", namesakes=())
    return rule._replace(doubt="is another key's tensor", namesakes=others) if others else rule


def _has_zero(value: Any, rule: PadRule | None) -> bool | None:
    """None unless these are ids that are padded with 0 by default."""
    if not rule or rule.value or rule.named or rule.offsets:
        return None
    if type(value) is list and value and type(value[0]) is int:
        return 0 in value
    if type(value) is torch.Tensor and value.ndim == 1 and value.is_cpu and not value.is_floating_point():
        value = value.numpy()
    if not isinstance(value, np.ndarray) or value.ndim != 1 or value.dtype.kind not in "iu":
        return None
    return int(np.count_nonzero(value)) < len(value)


def _with_chains_pads(item: Any, pads: Padding) -> Any:
    """For what is made of a batch or a tuple, whose history is not known. Only pads that were chosen hold for it."""
    if getattr(item, "_padding", None):
        return item
    sample = _as_sample(item)
    chosen = {key: rule for key, rule in pads.items() if rule and (rule.named or _fits_spec(item.get(key), rule))}
    sample._padding = {key: rule._replace(declared=True) for key, rule in chosen.items()}
    return sample


def _fits_spec(value: Any, rule: PadRule) -> bool:
    has_its_axes = rule.axes == 1 and rule.shape is not None and getattr(value, "ndim", None) == 1 + len(rule.shape)
    return has_its_axes and bool(rule.value or rule.offsets)
