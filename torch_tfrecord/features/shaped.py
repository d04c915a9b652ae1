"""Arrays that are stored flat, with a shape of their own in each record."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_tfrecord.columns import Column, Ragged, stack_if_alike
from torch_tfrecord.errors import BadRow, quote
from torch_tfrecord.features.base import Feature, Storage
from torch_tfrecord.features.lists import VarLen
from torch_tfrecord.features.raw import Raw
from torch_tfrecord.features.values import Key, Parsed

_SHAPES = VarLen("int64")  # the rank, then the sizes


@dataclass(frozen=True, repr=False)
class Shaped(Feature):
    """Arrays whose shapes differ beyond the first axis, as `write_shards` and TFDS store them.

    `flat` reads the values. They take the shape in the record's `"<name>/shape"`, or else `shape`.
    """

    flat: VarLen | Raw
    shape: Any
    private = "has a shape of its own in each record, which only features=None restores"

    def __post_init__(self) -> None:
        self._set(shape=tuple(map(operator.index, self.shape)))
        if not isinstance(self.flat, VarLen | Raw):
            raise ValueError(f"flat must be a VarLen or a Raw, not {self.flat!r}.")

    @property
    def storage(self) -> Storage:
        return self.flat.storage._replace(with_shape=True)

    def wanted(self, name: str) -> list[tuple[Key, int]]:
        return self.flat.wanted(name) + _SHAPES.wanted(f"{name}/shape")

    def read(self, name: str, parsed: Parsed) -> Column:
        flat, shapes = self.flat.read(name, parsed), _SHAPES.read(f"{name}/shape", parsed)
        arrays = []
        for row, (values, stored) in enumerate(zip(_rows(flat), _rows(shapes), strict=True)):
            shape = tuple(stored[1:].tolist()) if len(stored) else self.shape
            try:
                arrays.append(values.reshape(shape))
            except ValueError:
                raise BadRow(row, f"feature {quote(name)}: {values.size} values do not make shape {shape}.") from None
        return stack_if_alike(arrays)


def _rows(column: Any) -> Any:
    return np.split(np.asarray(column.items), column.bounds()[1:-1]) if isinstance(column, Ragged) else column
