"""A SequenceExample's feature lists."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_tfrecord.columns import Column, Ragged, ranges, take
from torch_tfrecord.errors import BadRow, require_int
from torch_tfrecord.features import lists
from torch_tfrecord.features.base import Feature, Storage
from torch_tfrecord.features.fixed import as_feature
from torch_tfrecord.features.values import Values, row_of
from torch_tfrecord.padding import PadRule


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
        if storage.names or storage.steps or storage.with_shape or isinstance(self.feature, lists.Ragged):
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
            kept: Any = take(Ragged(values.flat, values.lengths), ranges(starts, steps))
            values = values._replace(flat=kept.items, counts=kept.lengths, rows=len(kept), steps=steps)
        try:
            return Ragged(self.feature.decode(values), steps)
        except BadRow as bad:
            bad.row = row_of(bad.row, steps)
            raise

    def pad_rule(self) -> PadRule:
        inner: PadRule | None = self.feature.pad_rule()
        return PadRule(inner.value, 2, inner.dtype, inner.shape) if inner else PadRule(0, 1, *self.storage.decoded)
