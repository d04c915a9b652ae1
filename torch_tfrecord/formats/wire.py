"""Finds the names and kinds of an Example's features in its bytes, which saves importing protobuf.

A message is a series of fields. Each starts with a tag, which gives its number and its wire type. Nothing is checked
here: what this finds holds only if the core's parser takes the record too.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from torch_tfrecord.features.values import Key
from torch_tfrecord.native import codes

_VARINT, _FIXED64, _DELIMITED, _GROUP_START, _GROUP_END, _FIXED32 = range(6)
_KINDS = {1: codes.BYTES, 2: codes.FLOAT, 3: codes.INT64}  # by the number of a Feature's field


def stored_kinds(payload: bytes) -> dict[Key, list[int]]:
    """For each feature, the kind of each step. A context feature has one step, and the last entry of a name wins."""
    found = {}
    for section, in_lists in (1, False), (2, True):
        for entry in _bodies(_bodies([payload], section), 1):
            fields = list(_fields(entry))
            name = dict(fields).get(1, b"").decode(errors="surrogateescape")
            parts = [body for number, body in fields if number == 2]
            found[name, in_lists] = list(map(_kind, _bodies(parts, 1) if in_lists else [b"".join(parts)]))
    return found


def _kind(feature: bytes) -> int:
    kinds = [_KINDS[number] for number, _ in _fields(feature) if number in _KINDS]
    return kinds[-1] if kinds else codes.UNSET


def _bodies(messages: Iterable[bytes], wanted: int) -> list[bytes]:
    return [body for message in messages for number, body in _fields(message) if number == wanted]


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the number and the body of each field that holds bytes or a message, and is not inside a group."""
    at = depth = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == _DELIMITED:
            length, at = _varint(message, at)
            if not depth:
                yield number, message[at : at + length]
            at += length
        elif wire_type == _VARINT:
            _, at = _varint(message, at)
        else:
            at += {_FIXED64: 8, _FIXED32: 4}.get(wire_type, 0)
            depth += {_GROUP_START: 1, _GROUP_END: -1}.get(wire_type, 0)


def _varint(message: bytes, at: int) -> tuple[int, int]:
    """Return the number that starts at `at`, and where it ends. It has up to ten bytes, of seven bits each."""
    value = 0
    for place, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    return 0, len(message)
