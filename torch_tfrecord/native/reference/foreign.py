"""Telling an Example from another message. src/foreign.c gives the rule."""

from __future__ import annotations

import functools
import operator
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from torch_tfrecord.dtypes import Array
from torch_tfrecord.native.reference.copies import slices
from torch_tfrecord.records import LENGTH

_HOLDS, _ODD = 1, 2
_VARINT, _DELIMITED, _FIXED32 = 0, 2, 5

# What each message's fields are, by number and wire type.
_FIELDS = {
    "example": {(1, _DELIMITED): "context", (2, _DELIMITED): "lists"},
    "context": {(1, _DELIMITED): "context entry"},
    "lists": {(1, _DELIMITED): "list entry"},
    "context entry": {(1, _DELIMITED): "key", (2, _DELIMITED): "feature"},
    "list entry": {(1, _DELIMITED): "key", (2, _DELIMITED): "steps"},
    "steps": {(1, _DELIMITED): "feature"},
    "feature": {(1, _DELIMITED): "bytes", (2, _DELIMITED): "floats", (3, _DELIMITED): "ints"},
    "bytes": {(1, _DELIMITED): "values"},
    "floats": {(1, _DELIMITED): "values", (1, _FIXED32): "values"},
    "ints": {(1, _DELIMITED): "values", (1, _VARINT): "values"},
}


def first_foreign(data: Any, table: Array) -> int:
    payloads = slices(data, table[:, : LENGTH + 1])
    return next((row for row, payload in enumerate(payloads) if _judge("example", payload) == _ODD), -1)


def _fields(data: bytes) -> Any:
    try:
        return UnknownFieldSet(Empty.FromString(data))
    except DecodeError:
        return None


def _judge(role: str | None, data: Any) -> int:
    if role not in _FIELDS:
        return {"values": _HOLDS, "key": 0, None: _ODD}[role]
    if (found := _fields(data)) is None:
        return _ODD
    fields = [(_FIELDS[role].get((field.field_number, field.wire_type)), field.data) for field in found]
    signs = functools.reduce(operator.or_, (_judge(*field) for field in fields), 0)
    if "values" in _FIELDS[role].values():
        return signs if data else _HOLDS
    if "key" not in _FIELDS[role].values():
        return signs
    key = dict(fields).get("key", b"")
    if not data or (min(key, default=ord(" ")) < ord(" ") and _fields(key) is not None):
        return _ODD
    return signs if key or signs == _ODD else 0
