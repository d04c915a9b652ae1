"""TensorFlow's own spec objects as ours. They are told by their class's name, so TensorFlow is never imported."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch_tfrecord.columns import Column
from torch_tfrecord.features.base import Feature, Storage
from torch_tfrecord.features.fixed import Fixed
from torch_tfrecord.features.lists import Ragged, Sequence, VarLen
from torch_tfrecord.features.values import Key, Parsed
from torch_tfrecord.padding import PadRule

_CLASSES = ("FixedLenFeature", "FixedLenSequenceFeature", "VarLenFeature", "RaggedFeature", "SparseFeature")


def is_tensorflows(spec: Any) -> bool:
    return type(spec).__name__ in _CLASSES


def stored_name(name: str, spec: Any) -> str:
    return getattr(spec, "value_key", None) or name


def from_tensorflow(name: str, spec: Any, is_list: Callable[[str], bool]) -> Feature:
    """TensorFlow learns from the call whether a spec is for a feature list. We ask the data."""
    kind, stored = type(spec).__name__, stored_name(name, spec)
    if kind == "SparseFeature" or getattr(spec, "partitions", None):
        raise ValueError(f"this {kind} joins several stored features. Declare each of them, as Ragged or VarLen.")
    if not hasattr(spec, "dtype"):
        raise ValueError(f"this {kind} is not TensorFlow's. Use tfr.Fixed(dtype, shape), tfr.VarLen or tfr.Sequence.")
    dtype = getattr(spec.dtype, "name", spec.dtype)
    dtype = "bytes" if dtype == "string" else dtype
    default: Any = getattr(spec, "default_value", None)
    default = default.numpy() if hasattr(default, "numpy") else default
    ours: Feature
    if kind == "FixedLenFeature":
        ours = Fixed(dtype, spec.shape, default)
    elif kind != "FixedLenSequenceFeature":
        in_context = VarLen(dtype) if kind == "VarLenFeature" else Ragged(dtype)
        ours = Sequence(VarLen(dtype)) if is_list(stored) else in_context
    elif not spec.allow_missing or is_list(stored):  # parse_example insists on allow_missing
        ours = Sequence(Fixed(dtype, spec.shape))
    else:
        ours = VarLen(dtype, spec.shape, 0 if default is None else default)
    return ours if stored == name else Renamed(ours, stored)


@dataclass(frozen=True, repr=False)
class Renamed(Feature):
    """A `RaggedFeature` with a `value_key`."""

    feature: Feature
    stored: str
    writable = False

    @property
    def storage(self) -> Storage:
        return self.feature.storage

    def wanted(self, name: str) -> list[tuple[Key, int]]:
        return self.feature.wanted(self.stored)

    def read(self, name: str, parsed: Parsed) -> Column:
        return self.feature.read(self.stored, parsed)

    def pad_rule(self) -> PadRule | None:
        return self.feature.pad_rule()
