"""Any number of items in a record.

A SequenceExample's feature lists.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from torch_tfrecord import columns
from torch_tfrecord.columns import Column, ranges, take
from torch_tfrecord.dtypes import TEXT
from torch_tfrecord.errors import BadRow, require_int
from torch_tfrecord.features.base import Feature, Item, Storage, checked_default, checked_shape, hashable
from torch_tfrecord.features.fixed import Plain, Stack, as_feature, as_item, checked_dtype
from torch_tfrecord.features.values import Parsed, Values, row_of, shaped
from torch_tfrecord.padding import PadRule


@dataclass(frozen=True, repr=False)
class _List(Feature):
    """`VarLen` and `Ragged` read the same, and differ in how a batch holds the rows."""

    dtype: Any
    shape: Any = ()

    if TYPE_CHECKING:  # a field of each subclass, in its own place among the arguments

        @property
        def max_len(self) -> int | None: ...

    def __post_init__(self) -> None:
        self._set(shape=checked_shape(self.shape))
        if not isinstance(self.dtype, Item | Stack):
            self._set(dtype=checked_dtype(self.dtype))
        elif self.shape and (self.dtype.storage.names or not self.dtype.storage.tabular):
            inner = type(self.dtype).__name__
            raise ValueError(f"A {type(self).__name__} of {inner} takes no shape: the {inner} has its own.")
        if self.max_len is not None:
            require_int("max_len", self.max_len, 1)

    @property
    def storage(self) -> Storage:
        inner = self.dtype.storage if isinstance(self.dtype, Stack) else Storage(as_item(self.dtype), self.shape)
        return inner._replace(many=True)

    def read(self, name: str, parsed: Parsed) -> columns.Column:
        if isinstance(self.dtype, Stack):
            return self.dtype.read_lists(parsed, self.max_len)
        return super().read(name, parsed)

    def decode(self, values: Values) -> columns.Column:
        size = math.prod(self.shape)
        if size > 1 and (values.lengths % size).any():
            row = int((values.lengths % size != 0).argmax())
            cause = f"expected a multiple of {size} values for shape {self.shape}, found {values.lengths[row]}."
            raise BadRow(row, f"{cause} Correct the shape.")
        values = values.heads(self.max_len and self.max_len * size)
        items = as_item(self.dtype).items(values)
        if self.shape:
            return columns.Ragged(shaped(items, self.shape), values.lengths // size)
        return columns.Ragged(items, values.lengths)


@dataclass(frozen=True, repr=False)
class VarLen(_List):
    """Any number of items of `shape`. A batch is padded with `pad` and gains `"<name>_length"`.

    `max_len` keeps only the first items. `dtype` may also be a spec such as `Image`, `Hashed` or `Stack`.
    """

    pad: Any = 0
    max_len: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(pad=hashable(self.pad))
        if (dtype := self.storage.item.item_dtype) not in TEXT:
            if not isinstance(self.pad, int | float):
                raise ValueError(f"pad must be one number, not {self.pad!r}.")
            checked_default(self.pad, Plain(dtype), (), "pad")

    def pad_rule(self) -> PadRule:
        return PadRule(self.pad, 1, *self.storage.decoded)


@dataclass(frozen=True, repr=False)
class Ragged(_List):
    """As `VarLen`, but a batch holds the values end to end, and int64 `"<name>_offsets"` of `[B + 1]`.

    They go straight into `nn.EmbeddingBag(..., include_last_offset=True)`.
    """

    max_len: int | None = None

    def pad_rule(self) -> PadRule:
        return PadRule(0, 1, *self.storage.decoded, offsets=True)


@dataclass(frozen=True, repr=False)
class Sequence(Feature):
    """A SequenceExample's feature list, each step read as `feature`. A batch is padded over steps.

    `max_len` keeps only the first steps.
    """

    feature: Any
    max_len: int | None = None

    def __post_init__(self) -> None:
        self._set(feature=as_feature(self.feature))
        storage = self.feature.storage
        if storage.names or storage.steps or storage.with_shape or isinstance(self.feature, Ragged):
            raise ValueError(f"A Sequence holds a Fixed, a VarLen or an item such as Image, not {self.feature!r}.")
        if self.max_len is not None:
            require_int("max_len", self.max_len, 1)

    @property
    def storage(self) -> Storage:
        inner: Storage = self.feature.storage
        return inner._replace(steps=True)

    def decode(self, values: Values) -> Column:
        steps = values.steps
        assert steps is not None
        if self.max_len is not None and steps.max(initial=0) > self.max_len:
            starts, steps = np.cumsum(steps) - steps, np.minimum(steps, self.max_len)
            kept: Any = take(columns.Ragged(values.flat, values.lengths), ranges(starts, steps))
            values = values._replace(flat=kept.items, counts=kept.lengths, rows=len(kept), steps=steps)
        try:
            return columns.Ragged(self.feature.decode(values), steps)
        except BadRow as bad:
            bad.row = row_of(bad.row, steps)
            raise

    def pad_rule(self) -> PadRule:
        inner: PadRule | None = self.feature.pad_rule()
        return PadRule(inner.value, 2, inner.dtype, inner.shape) if inner else PadRule(0, 1, *self.storage.decoded)
