"""`VarLen`, `Ragged` and `Sequence`: the specs of features whose length differs from record to record.

All three decode to a `RaggedColumn`. It is padded only when a batch is made, by the spec's `pad_rule`.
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
from torch_tfrecord.features.base import (
    Element,
    Feature,
    Parsed,
    StoredForm,
    Values,
    checked_default,
    checked_shape,
    group_into_rows,
    hashable,
    row_of,
)
from torch_tfrecord.features.fixed import Plain, Stack, as_element, as_feature, checked_dtype
from torch_tfrecord.padding import PadRule


@dataclass(frozen=True, repr=False)
class _List(Feature):
    """The base of `VarLen` and `Ragged`, which decode alike and differ only in how a batch holds the rows."""

    dtype: Any
    shape: Any = ()

    if TYPE_CHECKING:  # each subclass declares this field itself, since `VarLen` takes `pad` before it

        @property
        def max_len(self) -> int | None: ...

    def __post_init__(self) -> None:
        self._set(shape=checked_shape(self.shape))
        if not isinstance(self.dtype, Element | Stack):
            self._set(dtype=checked_dtype(self.dtype))
        elif self.shape and (self.dtype.storage.names or not self.dtype.storage.tabular):
            inner = type(self.dtype).__name__
            raise ValueError(f"A {type(self).__name__} of {inner} takes no shape: the {inner} has its own.")
        if self.max_len is not None:
            require_int("max_len", self.max_len, 1)

    @property
    def storage(self) -> StoredForm:
        inner = self.dtype.storage if isinstance(self.dtype, Stack) else StoredForm(as_element(self.dtype), self.shape)
        return inner._replace(many=True)

    def read(self, name: str, parsed: Parsed) -> Column:
        if isinstance(self.dtype, Stack):
            return self.dtype.read_lists(parsed, self.max_len)
        return super().read(name, parsed)

    def decode(self, values: Values) -> Column:
        size = math.prod(self.shape)
        if size > 1 and (values.lengths % size).any():
            row = int((values.lengths % size != 0).argmax())
            cause = f"expected a multiple of {size} values for shape {self.shape}, found {values.lengths[row]}."
            raise BadRow(row, f"{cause} Correct the shape.")
        values = values.heads(self.max_len and self.max_len * size)
        elements = as_element(self.dtype).elements(values)
        if self.shape:
            return columns.RaggedColumn(group_into_rows(elements, self.shape), values.lengths // size)
        return columns.RaggedColumn(elements, values.lengths)


@dataclass(frozen=True, repr=False)
class VarLen(_List):
    """A feature with any number of elements in each record, which a batch pads to its longest row.

    A sample holds the elements unpadded. A batch of B holds `[B, L, *shape]`, and the rows' lengths as
    `"<name>_length"`. A missing feature gives a row of length 0. Bytes and str come as lists, and are never padded.

    Args:
        dtype: A dtype as for `Fixed`. It may also be a spec of one value, such as `Image()` for the frames of a video,
            or a `Stack` for parallel lists.
        shape: The shape of each element: `(2,)` reads the values in pairs.
        pad: The number to pad with.
        max_len: If given, only the first `max_len` elements of a row are kept.

    Examples:
        >>> features = {"tokens": tfr.VarLen("int32", pad=-1)}
        >>> batch = next(iter(tfr.TFRecordDataset("data/train-*", features, batch_size=3)))
        >>> batch["tokens"].tolist()
        [[1, -1, -1], [1, 2, -1], [1, 2, 3]]
        >>> batch["tokens_length"].tolist()
        [1, 2, 3]
    """

    pad: Any = 0
    max_len: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(pad=hashable(self.pad))
        if (dtype := self.storage.element.element_dtype) not in TEXT:
            if not isinstance(self.pad, int | float):
                raise ValueError(f"pad must be one number, not {self.pad!r}.")
            checked_default(self.pad, Plain(dtype), (), "pad")

    def pad_rule(self) -> PadRule:
        return PadRule(self.pad, 1, *self.storage.decoded)


@dataclass(frozen=True, repr=False)
class Ragged(_List):
    """A feature with any number of elements in each record, which a batch holds end to end, with no padding.

    A batch of B holds all N elements as `[N, *shape]`, and where each row starts and ends as int64 `"<name>_offsets"`
    of `[B + 1]`. The two go straight into `nn.EmbeddingBag(..., include_last_offset=True)`. Prefer it to `VarLen`
    where a few rows are very long. A missing feature gives a row of length 0.

    Args:
        dtype: A dtype as for `Fixed`. It may also be a spec of one value, such as `Hashed(1000)`, or a `Stack` for
            parallel lists.
        shape: The shape of each element: `(2,)` reads the values in pairs.
        max_len: If given, only the first `max_len` elements of a row are kept.

    Examples:
        >>> batch = next(iter(tfr.TFRecordDataset("data/train-*", {"tokens": tfr.Ragged("int64")}, batch_size=3)))
        >>> batch["tokens"].tolist()
        [1, 1, 2, 1, 2, 3]
        >>> batch["tokens_offsets"].tolist()
        [0, 1, 3, 6]
    """

    max_len: int | None = None

    def pad_rule(self) -> PadRule:
        return PadRule(0, 1, *self.storage.decoded, offsets=True)


@dataclass(frozen=True, repr=False)
class Sequence(Feature):
    """A feature list of a SequenceExample. Specs that are not inside a `Sequence` read the record's context.

    A batch of B holds `[B, steps, ...]`, padded to the most steps, and each record's number of steps as
    `"<name>_length"`. Steps of a `VarLen` are padded too, and their lengths are `"<name>_step_length"`. A missing
    feature list has no steps.

    Args:
        feature: The spec of each step: a dtype, a `Fixed`, a `VarLen`, or a spec of one value such as `Image()`.
        max_len: If given, only the first `max_len` steps are kept.

    Examples:
        >>> song = tfr.proto.SequenceExample()
        >>> for step in ([1, 2], [3]):
        ...     song.feature_lists.feature_list["notes"].feature.add().int64_list.value.extend(step)
        >>> with tfr.TFRecordWriter("songs.tfrecord") as writer:
        ...     writer.write(song)
        >>> (batch,) = tfr.TFRecordDataset("songs.tfrecord", {"notes": tfr.Sequence(tfr.VarLen("int64"))}, batch_size=1)
        >>> batch["notes"].tolist(), batch["notes_length"].tolist(), batch["notes_step_length"].tolist()
        ([[[1, 2], [3, 0]]], [2], [[2, 1]])
    """

    feature: Any
    max_len: int | None = None

    def __post_init__(self) -> None:
        self._set(feature=as_feature(self.feature))
        storage = self.feature.storage
        if storage.names or storage.steps or storage.with_shape or isinstance(self.feature, Ragged):
            allowed = "a Fixed, a VarLen or a spec of one value such as Image"
            raise ValueError(f"A Sequence holds {allowed}, not {self.feature!r}.")
        if self.max_len is not None:
            require_int("max_len", self.max_len, 1)

    @property
    def storage(self) -> StoredForm:
        inner: StoredForm = self.feature.storage
        return inner._replace(steps=True)

    def decode(self, values: Values) -> Column:
        steps = values.steps
        assert steps is not None
        if self.max_len is not None and steps.max(initial=0) > self.max_len:
            starts = np.cumsum(steps) - steps
            steps = np.minimum(steps, self.max_len)
            kept: Any = take(columns.RaggedColumn(values.flat, values.lengths), ranges(starts, steps))
            values = values._replace(flat=kept.items, counts=kept.lengths, rows=len(kept), steps=steps)
        try:
            return columns.RaggedColumn(self.feature.decode(values), steps)
        except BadRow as bad:
            bad.row = row_of(bad.row, steps)  # from the bad step to its record
            raise

    def pad_rule(self) -> PadRule:
        inner: PadRule | None = self.feature.pad_rule()
        return PadRule(inner.value, 2, inner.dtype, inner.shape) if inner else PadRule(0, 1, *self.storage.decoded)
