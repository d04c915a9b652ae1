"""Examples by protobuf, and frames."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord import proto
from torch_tfrecord.dtypes import cast
from torch_tfrecord.native import codes
from torch_tfrecord.native.reference.framing import crc32c

_COUNTS_AS = {bool: "b1", int: "i8", float: "f4"}


class Rule(NamedTuple):
    key: bytes
    kind: int
    letter: str
    size: int
    shape: tuple[int, ...]
    casts: bool


def _items(rule: Rule, value: Any, shape: tuple[int, ...]) -> list[bytes]:
    """Each text, or runs of numbers as bytes of the rule's dtype. Raises ValueError if the rule does not take them."""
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
    if array.ndim != len(shape) or any(size not in (-1, own) for size, own in zip(shape, array.shape, strict=True)):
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
