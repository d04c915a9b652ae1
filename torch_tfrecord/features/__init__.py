"""Feature specs: one vocabulary for every format. Each spec is a subclass of `base.Feature`, in a file of its own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch_tfrecord.errors import FeatureError, quote, quote_some
from torch_tfrecord.features.base import Feature, Features
from torch_tfrecord.features.categories import Hashed, Lookup
from torch_tfrecord.features.fixed import Fixed, Stack, Unsigned, as_feature
from torch_tfrecord.features.images import CenterCrop, Depth, Image, Mask, RandomResizedCrop
from torch_tfrecord.features.lists import Ragged, Sequence, VarLen
from torch_tfrecord.features.raw import Deflated, Raw, Serialized
from torch_tfrecord.features.shaped import Shaped
from torch_tfrecord.features.stored import from_json, to_json
from torch_tfrecord.features.tensorflow import from_tensorflow, is_tensorflows
from torch_tfrecord.features.values import Key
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
    "as_features",
    "can_be_inferred",
    "from_json",
    "optional_keys",
    "padding",
    "pick",
    "picked_names",
    "stored_names",
    "to_json",
]


def as_features(features: Any, is_list: Callable[[str], bool] = lambda name: False) -> Features:
    """Check a user's mapping and expand its short forms. `is_list` says which names the data has as feature lists."""
    if not isinstance(features, Mapping) or not features:
        raise ValueError(f'features must be a dict such as {{"label": "int64"}}, not {features!r}.')
    result = {}
    for name, spec in features.items():
        if not isinstance(name, str):
            raise ValueError(f"A feature's name must be a str, not {name!r}.")
        try:
            result[name] = from_tensorflow(name, spec, is_list) if is_tensorflows(spec) else as_feature(spec)
        except ValueError as error:
            raise ValueError(f"feature {quote(name)}: {error}") from None
    return result


def picked_names(features: Any) -> list[str] | None:
    """The names in `features=["a", "b"]`, or None for any other kind of argument."""
    if not isinstance(features, list | tuple):
        return None
    if not features or not all(isinstance(name, str) for name in features):
        raise ValueError(f'features must be a list of names or a dict such as {{"label": "int64"}}, not {features!r}.')
    return list(features)


def pick(found: Features, names: list[str]) -> Features:
    if missing := [name for name in names if name not in found]:
        raise FeatureError(f"features names {quote_some(missing)}, but the data has only: {quote_some(found)}.")
    return {name: found[name] for name in names}


def stored_names(features: Features) -> list[str]:
    """The names that the specs read in a record."""
    return [key[0] for name, spec in features.items() for key, _ in spec.wanted(name)]


def optional_keys(features: Features) -> list[Key]:
    """The stored features that a record may lack with no error."""
    keys = []
    for name, spec in features.items():
        storage = spec.storage
        if storage.optional or storage.many:
            keys += [key for key, _ in spec.wanted(name)[: len(storage.names) or 1]]
    return list(dict.fromkeys(keys))


def can_be_inferred(spec: Feature) -> bool:
    """Whether the records alone give the same values, so that nothing is lost without the spec."""
    storage = spec.storage
    flat = len(storage.shape) + storage.many <= 1 and not (storage.names or storage.with_shape)
    return flat and storage.item.encoding == "list" and storage.item.item_dtype in ("int64", "float32", "bytes")


def padding(features: Features) -> dict[str, PadRule | None]:
    """None for a feature that is never padded. Tabular ones have no entry, so a transform may put anything there."""
    return {name: spec.pad_rule() for name, spec in features.items() if not spec.storage.tabular}
