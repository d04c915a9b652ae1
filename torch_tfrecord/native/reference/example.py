"""Example parsing on protobuf."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from torch_tfrecord import proto
from torch_tfrecord.dtypes import Array
from torch_tfrecord.native import codes
from torch_tfrecord.records import LENGTH

_KINDS = {None: codes.UNSET, "bytes_list": codes.BYTES, "float_list": codes.FLOAT, "int64_list": codes.INT64}


class NotAnExample(Exception):
    """The payload is protobuf, but has none of an Example's fields."""


def entries(payload: bytes, with_lists: bool = True) -> dict[tuple[bytes, bool], Any]:
    """The unparsed values of each (key, is a feature list). The last entry of a key wins."""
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
    """The kind and values of each step of an entry. A context feature is one step."""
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
    """Protobuf does not say where a value lay, but any place that holds the same bytes will do."""
    spans, position = [], 0
    for item in items:
        position = payload.index(item, position)
        spans.append((start + position, len(item)))
        position += len(item)
    return spans


def _buffer(values: list[Any], dtype: type) -> bytearray:
    return bytearray(np.array(values, dtype).tobytes())
