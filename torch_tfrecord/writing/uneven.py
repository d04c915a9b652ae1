"""A table's columns whose rows hold lists of different lengths. They become feature lists, with a list a step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from torch_tfrecord.dtypes import COMPLEX
from torch_tfrecord.errors import FeatureError, quote
from torch_tfrecord.features import Feature, Features, Raw, Sequence, VarLen
from torch_tfrecord.writing.tables import Table, is_list
from torch_tfrecord.writing.values import Value, as_value

_TOO_WIDE = ("uint64", "float64", *COMPLEX)  # for an Example's lists
_LISTS = (list, tuple, np.ndarray)


class UnevenTooLate(FeatureError):
    """Earlier rows of the column were even, and have been stored as arrays."""


class UnevenLists:
    """Finds such columns, part by part, and keeps their specs."""

    def __init__(self, declared: Iterable[str]) -> None:
        self._declared = set(declared)
        self._text_lengths: dict[str, set[int]] = defaultdict(set)
        self._kinds: dict[str, set[tuple[str, tuple[int, ...]]]] = defaultdict(set)  # of the innermost items
        self.specs: Features = {}

    def specs_for(self, table: Table) -> Features:
        for name, cells in table.items():
            if name in self.specs or (name not in self._declared and self._is_uneven(name, cells)):
                try:
                    self._learn(name, cells)
                except (ValueError, TypeError) as error:
                    raise FeatureError(f"column {quote(name)}: {error}.") from None
        return self.specs

    def _is_uneven(self, name: str, cells: Any) -> bool:
        if isinstance(cells, np.ndarray) or set(map(type, cells)).isdisjoint(_LISTS):
            return False
        for cell in filter(_holds_lists, cells):
            lengths = set(map(len, cell))
            # Arrays of numbers may differ in shape from row to row. Text has nowhere to keep a shape.
            if any(isinstance(inner[0], str | bytes) for inner in cell if len(inner)):
                self._text_lengths[name] |= lengths
            if len(lengths) > 1 or len(self._text_lengths[name]) > 1:
                return True
        return False

    def _learn(self, name: str, cells: Any) -> None:
        steps = (as_value(step) for cell in cells if cell is not None for step in cell)
        kinds = self._kinds[name]
        kinds.update((_exact_dtype(step), step.array.shape[1:]) for step in steps if step.array.size)
        kinds -= {("int64", shape) for dtype, shape in kinds if dtype == "float64"}
        if not kinds:
            return
        specs = {_spec(*kind) for kind in kinds}
        specs.add(self.specs.setdefault(name, _spec(*min(kinds))))
        if len(specs) > 1:
            needed = " and ".join(sorted(map(repr, specs))[:2])
            raise ValueError(f"its lists need both {needed}. Give their items one dtype and shape")


def _holds_lists(cell: Any) -> bool:
    return is_list(cell) and all(isinstance(inner, list | tuple) or getattr(inner, "ndim", 0) for inner in cell)


def _exact_dtype(step: Value) -> str:
    return step.array.dtype.name if step.untyped else str(step.dtype)


def _spec(dtype: str, shape: tuple[int, ...]) -> Feature:
    return Sequence(VarLen(Raw(dtype, shape)) if dtype in _TOO_WIDE else VarLen(dtype, shape))
