"""One set of specs for parts that were written apart, each of which saw only its own samples.

Specs as the JSON that index files hold.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from torch_tfrecord.features.base import CLASSES, Feature, Features
from torch_tfrecord.features.fixed import Fixed
from torch_tfrecord.features.images import Image
from torch_tfrecord.features.lists import Sequence, VarLen
from torch_tfrecord.features.raw import Raw
from torch_tfrecord.features.shaped import Shaped


def to_json(spec: Feature) -> dict[str, Any]:
    values = vars(spec)
    fields = {one.name: values[one.name] for one in dataclasses.fields(spec) if values[one.name] != one.default}
    return {"type": type(spec).__name__} | {key: _field_to_json(value) for key, value in fields.items()}


def from_json(stored: Mapping[str, Any]) -> Feature:
    fields = {key: _field_from_json(value) for key, value in stored.items() if key != "type"}
    return CLASSES[stored["type"]](**fields)


def _field_to_json(value: Any) -> Any:
    if isinstance(value, Feature):
        return to_json(value)
    if isinstance(value, tuple):
        return [_field_to_json(item) for item in value]
    if isinstance(value, bytes):
        return {"hex": value.hex()}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return value


def _field_from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_field_from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "type" in value:
        return from_json(value)
    return bytes.fromhex(value["hex"]) if "hex" in value else float(value["float"])


_IN_INT64_LISTS = {"int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"}
_NO_VALUES = VarLen("int64")  # what a writer says of a feature that was always empty


def merge_features(parts: list[Features]) -> tuple[Features, list[str]]:
    """The specs that read every part, and the names of the features for which there is none."""
    features, clashing = {}, []
    for name in dict.fromkeys(name for part in parts for name in part):
        specs = [part[name] for part in parts if name in part]
        valued = [spec for spec in specs if spec != _NO_VALUES]
        if valued and not all(isinstance(spec, Fixed | VarLen) and spec.dtype in _IN_INT64_LISTS for spec in valued):
            specs = valued
        try:
            merged = reduce(_merge, specs)
            features[name] = merged if len(specs) == len(parts) else _optional(merged)
        except ValueError:
            clashing.append(name)
    return features, clashing


def _optional(spec: Feature) -> Feature:
    """The spec for records that may lack the feature."""
    if isinstance(spec, VarLen | Sequence) or getattr(spec, "default", None) is not None:
        return spec
    return _as_list(spec)


def _as_list(spec: Feature) -> VarLen:
    if isinstance(spec, VarLen):
        return spec
    if isinstance(spec, Fixed):
        return VarLen(spec.dtype, spec.shape[1:])
    if isinstance(spec, Raw | Image):
        return VarLen(spec)
    raise ValueError


def _merge(one: Any, other: Any) -> Any:
    """Of two specs, or of two dtypes. Raises `ValueError` where no one reads both."""
    if one == other:
        return one
    if isinstance(one, str) and {one, other} <= _IN_INT64_LISTS:
        return "int64"
    if isinstance(one, str) or isinstance(other, str):
        raise ValueError
    if isinstance(one, Shaped) or isinstance(other, Shaped):
        return _shaped(one, other) if isinstance(one, Shaped) else _shaped(other, one)
    if type(one) is type(other) is Raw and one.shape and other.shape:
        return _same(*(replace(raw, shape=(-1, *raw.shape[1:])) for raw in (one, other)))
    if type(one) is type(other) is Fixed and one.shape == other.shape:
        defaults = [spec.default for spec in (one, other) if spec.default is not None] or [None]
        return Fixed(_merge(one.dtype, other.dtype), one.shape, _same(defaults[0], defaults[-1]))
    if isinstance(one, Raw | Image) and isinstance(other, Raw | Image):
        raise ValueError
    lists = _as_list(one), _as_list(other)
    dtype = _merge(lists[0].dtype, lists[1].dtype)
    return _same(*(replace(spec, dtype=dtype) for spec in lists))


def _shaped(shaped: Shaped, other: Any) -> Any:
    """A record that stores no shape takes the spec's, so that must suit the other part's records too."""
    if isinstance(other, Raw | Fixed):
        flat = replace(other, shape=(-1,)) if isinstance(other, Raw) else VarLen(other.dtype)
        return _same(shaped, Shaped(flat, (-1, *other.shape[1:]) if other.shape else ()))
    return _same(shaped, Shaped(VarLen(other.dtype), (-1, *other.shape)) if isinstance(other, VarLen) else other)


def _same(one: Any, other: Any) -> Any:
    if one != other:
        raise ValueError
    return one
