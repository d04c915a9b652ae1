"""The same number of values in every record."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_tfrecord.columns import Column
from torch_tfrecord.errors import quote
from torch_tfrecord.features.arguments import checked_default, checked_shape
from torch_tfrecord.features.base import Feature, Storage
from torch_tfrecord.features.plain import as_item, checked_dtype
from torch_tfrecord.features.values import Values, shaped


@dataclass(frozen=True, repr=False)
class Fixed(Feature):
    """The same number of values in every record: `Fixed("float32", (4,))` gives `[B, 4]`.

    `default` is broadcast to `shape`, and stands in where the feature is absent, unset or empty.
    """

    dtype: Any
    shape: Any = ()
    default: Any = None

    def __post_init__(self) -> None:
        self._set(dtype=checked_dtype(self.dtype), shape=checked_shape(self.shape))
        self._set(default=checked_default(self.default, as_item(self.dtype), self.shape))

    @property
    def storage(self) -> Storage:
        return Storage(as_item(self.dtype), self.shape, self.default)

    def short_code(self) -> str:
        return quote(self.dtype) if isinstance(self.dtype, str) and self == Fixed(self.dtype) else self.code()

    def decode(self, values: Values) -> Column:
        item, size = as_item(self.dtype), math.prod(self.shape)
        values.require(size, self.dtype, optional=self.default is not None)
        items: Any = item.items(values)
        if len(items) < values.rows * size:
            values.spend(8 * values.rows * size)  # an empty record gets the whole default
            is_text = isinstance(items, list)
            filled = np.tile(item.defaults(self.default, self.shape), values.rows)
            filled[np.repeat(values.lengths != 0, size)] = np.array(items, object) if is_text else items
            items = filled.tolist() if is_text else filled
        return shaped(items, self.shape)


def as_feature(spec: Any) -> Feature:
    """A spec, for a dtype too."""
    if isinstance(spec, type) and issubclass(spec, Feature):
        raise ValueError(f"{spec.__name__} is a class. Call it: {spec.__name__}(...).")
    return spec if isinstance(spec, Feature) else Fixed(spec)
