"""A sample: a mapping over one row of decoded columns, which costs almost nothing until it is looked at."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from itertools import repeat
from typing import Any

import torch

from torch_tfrecord.columns import Columns
from torch_tfrecord.datasets.tensors import Padding, to_values
from torch_tfrecord.datasets.transport import pack, unpack


class Block:
    """Columns that many samples share."""

    __slots__ = ("_values", "columns", "padding")

    def __init__(self, columns: Columns, padding: Padding) -> None:
        self.columns, self.padding = columns, padding
        self._values: list[tuple[str, list[Any]]] | None = None

    def row(self, row: int) -> dict[str, Any]:
        if self._values is None:
            self._values = [(name, to_values(column, self.padding.get(name))) for name, column in self.columns.items()]
        return {name: values[row] for name, values in self._values}

    def samples(self, count: int) -> list[Sample]:
        samples = list(map(_new, repeat(Sample, count)))
        for row, sample in enumerate(samples):
            sample._block = self
            sample._row = row
        return samples


class Sample(MutableMapping[str, Any]):
    """Behaves as a dict. Once it has been looked at it is one, since its values may then change."""

    __slots__ = ("_block", "_padding", "_row", "_values")

    def __init__(self, values: Mapping[str, Any] = {}, padding: Padding = {}) -> None:  # noqa: B006
        self._block: Block | None = None
        self._row, self._values, self._padding = 0, dict(values), padding

    def _open(self) -> dict[str, Any]:
        if block := self._block:
            self._values, self._padding, self._block = block.row(self._row), block.padding, None
        return self._values

    def __getitem__(self, key: str) -> Any:
        return self._open()[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._open()[key] = value

    def __delitem__(self, key: str) -> None:
        del self._open()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._open())

    def __len__(self) -> int:
        return len(self._open())

    def __repr__(self) -> str:
        return repr(self._open())

    def __or__(self, other: Mapping[str, Any]) -> Sample:
        return Sample({**self._open(), **other}, self._padding)

    def __ror__(self, other: Mapping[str, Any]) -> Sample:
        return Sample({**other, **self._open()}, self._padding)

    def copy(self) -> Sample:
        return Sample(self._open(), self._padding)

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        # A view would take its whole column along.
        values = {name: value if torch.is_tensor(value) else _cloned(value) for name, value in self._open().items()}
        return _restore, (pack(values), self._padding)


_new = object.__new__


def _cloned(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_cloned, value))
    if type(value) is dict:
        return {key: _cloned(item) for key, item in value.items()}
    return value.clone() if isinstance(value, torch.Tensor) else value


def _restore(packed: Any, padding: Padding) -> Sample:
    return Sample(unpack(*packed), padding)


def transformed(transform: Callable[[Any], Any], sample: Sample) -> Any:
    """Apply a transform. A dict that it returns is still padded in a batch, and still has its `_valid`."""
    before = dict(sample._open())
    try:
        result = transform(sample)
    except StopIteration as error:
        raise RuntimeError("transform= raised StopIteration, which would pass for the end of the data.") from error
    if result is None:
        raise TypeError("transform= returned None. Return the sample, and use filter= to leave samples out.")
    if type(result) not in (dict, Sample, OrderedDict, defaultdict):
        return result
    padding = sample._padding
    homes = {id(value): name for name, value in before.items() if name in padding}
    moved = {name: padding[homes[id(value)]] for name, value in result.items() if homes.get(id(value), name) != name}
    result = Sample(result, {**padding, **moved} if moved else padding)
    if "_valid" in before:
        result.setdefault("_valid", before["_valid"])
    return result
