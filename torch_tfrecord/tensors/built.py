"""Batches that native threads have built, on their way to the stage or the loader that would have stacked them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch

from torch_tfrecord.columns import Columns, RaggedColumn, join_all
from torch_tfrecord.native import codes
from torch_tfrecord.padding import Padding
from torch_tfrecord.tensors.conversion import to_array
from torch_tfrecord.tensors.sample import SampleColumns

Lists = Mapping[str, tuple[int, Any]]  # for each list, its layout and the key of its lengths or offsets


class BuiltBatches(SampleColumns):
    """Samples that are already stacked, `size` to a batch, as `batch(size, pad=pad)` would stack them.

    To the stages on the way they are samples like any others. If one cuts inside a batch, as at the end of an epoch
    of a set size, that batch is taken apart into columns again. Each of `batches` is a `core.BuiltBatch`.
    """

    by_key = False

    def __init__(self, batches: list[Any], size: int, pad: Any, lists: Lists, padding: Padding) -> None:
        self.batches, self.size, self.pad, self._lists, self.padding = batches, size, pad, lists, padding

    @cached_property
    def columns(self) -> Columns:  # type: ignore[override]
        return join_all([as_columns(batch(), self._lists) for batch in self.batches])

    def cut(self, start: int, stop: int) -> SampleColumns:
        first, last = start // self.size, -(-stop // self.size)
        cuts_inside = start % self.size or (stop % self.size and last <= len(self.batches))
        if cuts_inside:  # another cut will need the rest of the batch, which can be called only once
            self.batches[last - 1 : last] = map(cache, self.batches[last - 1 : last])
        part = BuiltBatches(self.batches[first:last], self.size, self.pad, self._lists, self.padding)
        if cuts_inside:
            return SampleColumns(part.columns, self.padding).cut(start % self.size, stop - first * self.size)
        return part


def as_columns(batch: dict[Any, Any], lists: Lists) -> Columns:
    """Return the columns of one built batch. They share its memory, unless they were padded."""
    columns: dict[Any, Any] = {
        key: to_array(value) if isinstance(value, torch.Tensor) else value for key, value in batch.items()
    }
    for name, (layout, key) in lists.items():
        items, lengths = columns[name], columns.pop(key)
        if layout == codes.WITH_OFFSETS:
            lengths = np.diff(lengths)
        elif layout == codes.PADDED:
            items = items[np.arange(items.shape[1]) < lengths[:, None]]
        columns[name] = RaggedColumn(items, lengths)
    return columns
