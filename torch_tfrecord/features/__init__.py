"""Specs, which say how a feature's stored values become a column. The same specs serve every format.

| File | Holds |
|---|---|
| fixed.py | `Fixed` and `Stack` |
| lists.py | `VarLen`, `Ragged` and `Sequence` |
| categories.py | `Hashed` and `Lookup` |
| raw.py | `Raw` and `Serialized` |
| images.py | `Image`, `Mask` and the crops, which decode in the C core or through image_files.py |
| stored.py | The specs that only metadata gives, and how index files store specs |
| base.py | The base classes of specs, and the parsed values that they decode |

This file turns a user's `features=` into specs, and answers questions about a whole dict of them.

To add a spec:

1. Write a `@dataclass(frozen=True, repr=False)` whose fields are its arguments, and check them in `__post_init__`.
   Index files store the class's name and its fields, so choose names that can stay.
2. If it makes one element of each stored value, as most do, derive it from `base.Element`. Give it `encoding`,
   `element_dtype`, `element_shape` and `decode_elements`. It then works inside `VarLen`, `Ragged` and `Sequence` too.
   `Mask` is a short model. Otherwise derive it from `base.Feature`, and give it `storage`, `decode` and, if batches
   pad it, `pad_rule`.
3. If its `encoding` is a new one, teach writing/values.py to store it, or else set `writable = False`.
4. Export it from this file and from the package's own `__init__.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch_tfrecord.columns import Column
from torch_tfrecord.errors import FeatureError, quote, quote_some
from torch_tfrecord.features.base import Feature, Features, Key, Parsed, StoredForm
from torch_tfrecord.features.categories import Hashed, Lookup
from torch_tfrecord.features.fixed import Fixed, Stack, as_feature
from torch_tfrecord.features.images import CenterCrop, Image, Mask, RandomResizedCrop
from torch_tfrecord.features.lists import Ragged, Sequence, VarLen
from torch_tfrecord.features.raw import Raw, Serialized
from torch_tfrecord.features.stored import Deflated, Depth, Shaped, Unsigned, from_json, to_json
from torch_tfrecord.native import codes
from torch_tfrecord.padding import PadRule

__all__ = [
    "CenterCrop",
    "Deflated",
    "Depth",
    "Feature",
    "Features",
    "Fixed",
    "Hashed",
    "Image",
    "Lookup",
    "Mask",
    "Ragged",
    "RandomResizedCrop",
    "Raw",
    "Sequence",
    "Serialized",
    "Shaped",
    "Stack",
    "Unsigned",
    "VarLen",
    "from_json",
    "to_json",
]

# TensorFlow's specs are recognised by these names of their classes, so that TensorFlow is never imported.
_TENSORFLOW_SPECS = ("FixedLenFeature", "FixedLenSequenceFeature", "VarLenFeature", "RaggedFeature", "SparseFeature")


def as_features(features: Any, is_list: Callable[[str], bool] = lambda name: False) -> Features:
    """Check a user's dict of features, and turn the dtypes and TensorFlow specs in it into our specs.

    `is_list` says whether the data has a name as a feature list. It is asked only for TensorFlow's specs.
    """
    if not isinstance(features, Mapping) or not features:
        raise ValueError(f'features must be a dict such as {{"label": "int64"}}, not {features!r}.')
    result = {}
    for name, spec in features.items():
        if not isinstance(name, str):
            raise ValueError(f"A feature's name must be a str, not {name!r}.")
        try:
            is_tensorflows = type(spec).__name__ in _TENSORFLOW_SPECS
            result[name] = _from_tensorflow(name, spec, is_list) if is_tensorflows else as_feature(spec)
        except ValueError as error:
            raise ValueError(f"feature {quote(name)}: {error}") from None
    return result


def _from_tensorflow(name: str, spec: Any, is_list: Callable[[str], bool]) -> Feature:
    """Translate one of TensorFlow's specs.

    Such a spec does not say whether it is for a feature list: TensorFlow learns that from the call that parses. Here
    `is_list` asks the data.
    """
    kind = type(spec).__name__
    stored = getattr(spec, "value_key", None) or name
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
    elif not spec.allow_missing or is_list(stored):  # `parse_example` refuses one without allow_missing
        ours = Sequence(Fixed(dtype, spec.shape))
    else:
        ours = VarLen(dtype, spec.shape, 0 if default is None else default)
    return ours if stored == name else Renamed(ours, stored)


@dataclass(frozen=True, repr=False)
class Renamed(Feature):
    """Reads `feature` from the name `stored`, as TensorFlow's `RaggedFeature` with a `value_key` does."""

    feature: Feature
    stored: str
    writable = False

    @property
    def storage(self) -> StoredForm:
        return self.feature.storage

    def wanted(self, name: str) -> list[tuple[Key, int]]:
        return self.feature.wanted(self.stored)

    def read(self, name: str, parsed: Parsed) -> Column:
        return self.feature.read(self.stored, parsed)

    def pad_rule(self) -> PadRule | None:
        return self.feature.pad_rule()


def picked_names(features: Any) -> list[str] | None:
    """The names in `features=["a", "b"]`, or None for any other kind of argument."""
    if not isinstance(features, list | tuple):
        return None
    if not features or not all(isinstance(name, str) for name in features):
        raise ValueError(f'features must be a list of names or a dict such as {{"label": "int64"}}, not {features!r}.')
    return list(features)


def pick(found: Features, names: list[str]) -> Features:
    """The specs of these names, in their order, among those that were `found` in the data."""
    if missing := [name for name in names if name not in found]:
        raise FeatureError(f"features names {quote_some(missing)}, but the data has only: {quote_some(found)}.")
    return {name: found[name] for name in names}


def stored_names(features: Features) -> list[str]:
    """The names of the stored features that the specs read. A `Stack`, for one, reads other names than its own."""
    return [key[0] for name, spec in features.items() for key, _ in spec.wanted(name)]


def optional_keys(features: Features) -> list[Key]:
    """The stored features that a record may lack with no error. Those that only give a size or shape are left out."""
    keys = []
    for name, spec in features.items():
        storage = spec.storage
        if storage.optional or storage.many:
            keys += [key for key, _ in spec.wanted(name)[: len(storage.names) or 1]]
    return list(dict.fromkeys(keys))


def second_kind(spec: Feature) -> int | None:
    """The kind of list that a spec reads besides its own, if there is one.

    `Hashed` and a `Stack` of floats also read int64. A `Lookup` of whole numbers also reads floats.
    """
    storage = spec.storage
    if isinstance(storage.element, Lookup) and storage.kind == codes.INT64:
        return codes.FLOAT
    if isinstance(storage.element, Hashed) or (storage.names and storage.kind == codes.FLOAT):
        return codes.INT64
    return None


def can_be_inferred(spec: Feature) -> bool:
    """Whether a spec inferred from the records would give the same values, so that nothing is lost without this one."""
    storage, element = spec.storage, spec.storage.element
    flat = len(storage.shape) + storage.many <= 1 and not (storage.names or storage.with_shape)
    return flat and element.encoding == "list" and element.element_dtype in ("int64", "float32", "bytes")


def padding(features: Features) -> dict[str, PadRule | None]:
    """Each feature's rule for padding, or None for one that is never padded.

    Tabular features get no entry, so that a transform may put anything under their names.
    """
    return {name: spec.pad_rule() for name, spec in features.items() if not spec.storage.tabular}
