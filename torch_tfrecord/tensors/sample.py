"""A sample: a dict that knows how its keys are padded, and costs almost nothing until it is looked at."""

from __future__ import annotations

import functools
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from torch_tfrecord.columns import Columns
from torch_tfrecord.padding import Padding, common_rule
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
