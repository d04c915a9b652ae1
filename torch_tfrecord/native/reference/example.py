"""The reference for Examples, on protobuf: parsing them, telling them from other messages, and writing them."""

from __future__ import annotations

import functools
import itertools
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from torch_tfrecord import proto
from torch_tfrecord.dtypes import Array, cast
from torch_tfrecord.native import codes
from torch_tfrecord.native.reference.copies import slices
from torch_tfrecord.native.reference.pipeline import crc32c
from torch_tfrecord.records import LENGTH

_KINDS = {None: codes.UNSET, "bytes_list": codes.BYTES, "float_list": codes.FLOAT, "int64_list": codes.INT64}
_COUNTS_AS = {bool: "b1", int: "i8", float: "f4"}  # the dtype of a Python number

# The signs that `_judge` finds: the message holds a feature, or it has something that no Example has.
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


class NotAnExample(Exception):
    """The payload is protobuf, but has none of an Example's fields."""


def entries(payload: bytes, with_lists: bool = True) -> dict[tuple[bytes, bool], Any]:
    """Return an Example's unparsed values by (key, is a feature list). The last entry of a key wins."""
    outline = (proto._SequenceOutline if with_lists else proto._Outline).FromString(payload)
    if payload and not outline.ListFields() and (with_lists or not _has_lists(payload)):
        raise NotAnExample
    found = {(entry.key, False): entry.value for entry in outline.context.entry}
    if with_lists:
        found |= {(entry.key, True): entry.value for entry in outline.lists.entry}
    return found


def _has_lists(payload: bytes) -> bool:
    # An entry's values are field 2, unparsed, as a SequenceExample's lists are.
    return bool(proto._Entry.FromString(payload).value)


def steps(parts: Any, in_lists: bool) -> list[tuple[int, Any]]:
    """Return the kind and values of each step of an entry. A context feature is one step."""
    message = proto.FeatureList() if in_lists else proto.Feature()
    for part in parts:
        message.MergeFromString(part)
    result = []
    for feature in message.feature if in_lists else [message]:
        field = feature.WhichOneof("kind")
        result.append((_KINDS[field], getattr(feature, field).value if field else ()))
    return result


class Parser:
    def __init__(self, wanted: Sequence[tuple[bytes, int, bool]], strict: bool) -> None:
        self._wanted, self._strict = list(wanted), strict
        self._keys = {(name, in_lists) for name, _, in_lists in wanted}
        self._with_lists = strict or any(in_lists for _, _, in_lists in wanted)

    def parse(self, data: Any, table: Array) -> list[tuple[bytearray, int | bytearray, bytearray | None]]:
        view = memoryview(data)
        values, counts, widths = ([list[Any]() for _ in self._wanted] for _ in range(3))
        for row, (start, length) in enumerate(table[:, : LENGTH + 1].tolist()):
            payload, column = bytes(view[start : start + length]), 0
            try:
                found = entries(payload, self._with_lists)
                if self._strict and not found.keys() <= self._keys:
                    raise ValueError(codes.UNKNOWN_KEY, row, 0)
                for column, (name, kind, in_lists) in enumerate(self._wanted):
                    held = steps(found.get((name, in_lists), ()), in_lists)
                    if any(other not in (kind, codes.UNSET) for other, _ in held):
                        raise ValueError(codes.WRONG_KIND, row, column)
                    counts[column].append(len(held) if in_lists else len(held[0][1]))
                    for _, items in held:
                        widths[column].append(len(items))
                        values[column] += _spans(items, payload, start) if kind == codes.BYTES else items
            except DecodeError:
                raise ValueError(codes.MALFORMED, row, column) from None
            except NotAnExample:
                raise ValueError(codes.FOREIGN, row, 0) from None
        return [
            (
                _buffer(values[i], np.float32 if kind == codes.FLOAT else np.int64),
                _buffer(counts[i], np.int64) if len(set(counts[i])) > 1 else max(counts[i], default=0),
                _buffer(widths[i], np.int64) if in_lists else None,
            )
            for i, (_, kind, in_lists) in enumerate(self._wanted)
        ]


def _spans(items: Any, payload: bytes, start: int) -> list[tuple[int, int]]:
    """Find each value in the payload. Protobuf does not say where it lay, but any place with the same bytes will do."""
    spans, place = [], 0
    for item in items:
        place = payload.index(item, place)
        spans.append((start + place, len(item)))
        place += len(item)
    return spans


def _buffer(values: list[Any], dtype: type) -> bytearray:
    return bytearray(np.array(values, dtype).tobytes())


def first_foreign(data: Any, table: Array) -> int:
    payloads = slices(data, table[:, : LENGTH + 1])
    return next((row for row, payload in enumerate(payloads) if _judge("example", payload) == _ODD), -1)


def _fields(data: bytes) -> Any:
    try:
        return UnknownFieldSet(Empty.FromString(data))
    except DecodeError:
        return None


def _judge(role: str | None, data: Any) -> int:
    """Return the signs in a field that has this role in `_FIELDS`. src/foreign.c gives the rule."""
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


class Rule(NamedTuple):
    key: bytes
    kind: int
    letter: str
    size: int
    shape: tuple[int, ...]
    casts: bool


def _items(rule: Rule, value: Any, shape: tuple[int, ...]) -> list[bytes]:
    """Return a value's texts, or its numbers as bytes of the rule's dtype. Raises ValueError if the rule refuses it."""
    if type(value) in (list, tuple) and shape and shape[0] in (-1, len(value)):
        return [item for row in value for item in _items(rule, row, shape[1:])]
    if type(value) is {"S": bytes, "U": str}.get(rule.letter) and not shape:
        return [value.encode() if rule.letter == "U" else value]
    if rule.letter in "SU" or not (type(value) in _COUNTS_AS or isinstance(value, np.ndarray | np.generic)):
        raise ValueError
    if hasattr(value, "mask"):
        raise ValueError
    array, dtype = np.asarray(value), f"{rule.letter}{rule.size}"
    found = _COUNTS_AS.get(type(value)) or array.dtype.str.lstrip("<|")
    if array.ndim != len(shape) or any(size not in (-1, real) for size, real in zip(shape, array.shape, strict=True)):
        raise ValueError
    if array.dtype.kind not in "biufc" or not (found == dtype or (rule.casts and _converts(array, dtype))):
        raise ValueError
    if (dtype == "f4" and not rule.casts) or (dtype == "f8" and rule.kind == codes.FLOAT):
        _check_rounding(array.astype(np.float64), rule.casts)
    return [cast(array, np.dtype(dtype).name).tobytes()]


def _check_rounding(array: Any, exact: bool) -> None:
    sizes = abs(array[(cast(array, "float32") != array) & ~np.isnan(array)])
    if (exact | (sizes > 2.0**24) & (sizes <= 2.0**64)).any():
        raise ValueError


def _converts(array: Any, dtype: str) -> bool:
    if dtype in ("f4", "f8"):
        return bool(array.dtype.kind == "f" or (array.dtype.kind != "c" and (abs(array * 1.0) <= 2**24).all()))
    return dtype[0] in "biu" and array.dtype.kind in "biu"


def _entry(rule: Rule | None, value: Any) -> bytes:
    if rule is None:
        raise ValueError
    items, features = _items(rule, value, rule.shape), proto.Features()
    feature = features.feature[rule.key.decode()]
    if rule.kind == codes.BYTES:
        stored, values = feature.bytes_list, items if rule.letter in "SU" else [b"".join(items)]
    else:
        stored = feature.int64_list if rule.kind == codes.INT64 else feature.float_list
        numbers = np.frombuffer(b"".join(items), f"{rule.letter}{rule.size}")
        values = cast(numbers, codes.KIND_NAMES[rule.kind]).tolist()
    stored.value.extend(values)
    stored.SetInParent()
    return bytes(features.SerializeToString())


# Example.features and BytesList.value are both field 1 with a length, so a BytesList keeps the entries in order.
def _example(entries: list[bytes]) -> bytes:
    return bytes(proto.BytesList(value=[b"".join(entries)] if any(entries) else []).SerializeToString())


def encode_example(
    sample: dict[Any, Any], rules: dict[str, Rule | None], other: Callable[[Any, Any], bytes], begun: bytes
) -> bytes:
    entries = list(proto.BytesList.FromString(begun).value)
    for name, value in sample.items():
        try:
            entry = _entry(rules.get(name), value)
        except ValueError:
            entry = None
        entries += [entry] if entry else proto.BytesList.FromString(other(name, value)).value
    return _example(entries)


def encode_columns(arrays: tuple[Any, ...], rules: tuple[Rule | None, ...], rows: int) -> list[bytes] | int:
    columns = []
    for number, (array, rule) in enumerate(zip(arrays, rules, strict=True)):
        try:
            columns.append([_entry(rule, array[row, ...]) for row in range(rows)])
        except ValueError:
            return number
    return [_example([column[row] for column in columns]) for row in range(rows)]


def frame(payloads: Iterator[bytes], records: int, enough: int) -> tuple[bytearray, bytes]:
    frames, offsets = bytearray(), []
    for payload in itertools.islice(payloads, records if enough else 0):
        offsets.append(len(frames))
        for part in struct.pack("<Q", len(payload)), payload:
            frames += part + struct.pack("<I", codes.mask(crc32c(part)))
        if len(frames) >= enough:
            break
    return frames, np.array(offsets, np.int64).tobytes()
