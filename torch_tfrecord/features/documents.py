"""Specs as the JSON that index files hold."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from torch_tfrecord.features.base import CLASSES, Feature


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
