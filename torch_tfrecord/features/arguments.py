"""Checking the arguments that several specs share."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

from torch_tfrecord.features.base import Item


def checked_shape(shape: Any, flexible: bool = False) -> tuple[Any, ...]:
    sizes = list(shape) if isinstance(shape, Iterable) and not isinstance(shape, str) else [shape]
    for axis, size in enumerate(sizes):
        if hasattr(size, "__index__") and (size > 0 or (flexible and size == -1)):
            sizes[axis] = operator.index(size)
        elif not (flexible and isinstance(size, str)):
            rule = "-1 or a feature's name" if flexible else "use VarLen where a length varies"
            raise ValueError(f"shape {shape!r} must hold positive sizes ({rule}).")
    if sizes.count(-1) > 1:
        raise ValueError(f"shape {shape!r} has more than one -1.")
    return tuple(sizes)


def checked_default(default: Any, item: Item, shape: tuple[int, ...], argument: str = "default") -> Any:
    default = hashable(default)
    if default is not None:
        try:
            item.defaults(default, shape)
        except ValueError as error:
            suited = f"{item.item_dtype} of shape {shape}"
            raise ValueError(f"{argument}={default!r} does not suit {suited}: {error}.") from None
    return default


def hashable(value: Any) -> Any:
    """Arrays, tensors and lists as nested tuples, so that specs compare and hash."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(hashable, value)) if isinstance(value, list | tuple) else value
