"""The reference for copying into columns, packing, and word ids."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from torch_tfrecord.dtypes import Array

# For `_fingerprint`. Its sums and products may outgrow 64 bits, and are cut back only before a shift to the right.
_MASK = 2**64 - 1
_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F


def slices(data: Any, spans: Array) -> list[bytes]:
    view = memoryview(data)
    return [bytes(view[start : start + length]) for start, length in spans.tolist()]


def gather(data: Any, spans: Array, out: Array) -> None:
    out.reshape(-1).view(np.uint8)[:] = np.frombuffer(b"".join(slices(data, spans)), np.uint8)


def pad_rows(items: Array, lengths: Array, item_bytes: int, out: Array) -> None:
    out.view(np.uint8).fill(0)
    out[np.arange(out.shape[1]) < lengths[:, None]] = items


def to_planes(pixels: Array, channels: int, out: Array) -> None:
    out[:] = pixels.reshape(*out.shape[1:], channels).transpose(2, 0, 1)


def best_fit(needs: Array, sizes: Array, rows: Array) -> None:
    room, opened = np.tile(sizes, (len(rows), 1)), 0
    for item, need in enumerate(needs):
        fitting = np.flatnonzero((room[:opened] >= need).all(axis=1))
        rows[item] = fitting[room[fitting].sum(axis=1).argmin()] if len(fitting) else opened
        room[rows[item]] -= need
        opened += not len(fitting)


def number_segments(sizes: Array, counts: Array, ids: Array, positions: Array) -> None:
    ids[:] = positions[:] = 0
    coming = iter(sizes.tolist())
    for row, count in enumerate(counts.tolist()):
        used = 0
        for number, size in enumerate(itertools.islice(coming, count), 1):
            ids[row, used : used + size], positions[row, used : used + size] = number, np.arange(size)
            used += size


def hash_buckets(data: Any, spans: Array, buckets: int, out: Array) -> None:
    out[:] = [(_fingerprint(word) & _MASK) % buckets for word in slices(data, spans)]


class Vocabulary:
    def __init__(self, words: Sequence[bytes]) -> None:
        self._ids = {word: place for place, word in enumerate(words)}

    def find(self, data: Any, spans: Array, unknown: int, out: Array) -> int:
        words = slices(data, spans)
        out[:] = [self._ids.get(word, unknown) for word in words]
        return next((place for place, word in enumerate(words) if word not in self._ids), -1)


def _at(data: bytes, start: int, size: int = 8) -> int:
    return int.from_bytes(data[start:][:size], "little")


def _right(word: int, bits: int) -> int:
    return ((word & _MASK) >> bits | word << 64 - bits) & _MASK


def _folded(word: int) -> int:
    return (word ^ (word & _MASK) >> 47) & _MASK


def _merged(u: int, v: int, factor: int) -> int:
    return _folded((v ^ _folded((u ^ v) * factor)) * factor) * factor


def _fingerprint(data: bytes) -> int:
    """Compute FarmHash's Fingerprint64: see src/fingerprint.c."""
    size, factor = len(data), _K2 + 2 * len(data)
    if size > 64:
        return _of_blocks(data)
    if size > 16:
        a, b, c = _at(data, 0) * (_K1 if size <= 32 else _K2), _at(data, 8), _at(data, -8) * factor
        y = _right(a + b, 43) + _right(c, 30) + _at(data, -16) * _K2
        z = _merged(y, a + _right(b + _K2, 18) + c, factor)
        if size <= 32:
            return z
        e, f, g, h = _at(data, 16) * factor, _at(data, 24), (y + _at(data, -32)) * factor, (z + _at(data, -24)) * factor
        return _merged(_right(e + f, 43) + _right(g, 30) + h, e + _right(f + a, 18) + g, factor)
    if size >= 8:
        first, last = _at(data, 0) + _K2, _at(data, -8)
        return _merged(_right(last, 37) * factor + first, (_right(first, 25) + last) * factor, factor)
    if size >= 4:
        return _merged(size + (_at(data, 0, 4) << 3), _at(data, -4), factor)
    return _folded((data[0] + (data[size // 2] << 8)) * _K2 ^ (size + (data[-1] << 2)) * _K0) * _K2 if data else _K2


def _stirred(half: bytes, a: int, b: int) -> tuple[int, int]:
    last, start = _at(half, 24), a + _at(half, 0)
    total = start + _at(half, 8) + _at(half, 16)
    return (total + last) & _MASK, (_right(b + start + last, 21) + _right(total, 44) + start) & _MASK


def _of_blocks(data: bytes) -> int:
    x, y = 81 * _K2 + _at(data, 0), 81 * _K1 + 113
    z, v0, v1, w0, w1, factor, weight = _folded(y * _K2 + 113) * _K2, 0, 0, 0, 0, _K1, 1
    for start in range(0, len(data), 64):
        block = data[start : start + 64]
        if start + 64 >= len(data):
            block, factor, weight = data[-64:], _K1 + ((z & 0xFF) << 1), 9
            w0 += (len(data) - 1) & 63
            v0 += w0
            w0 += v0
        x = _right(x + y + v0 + _at(block, 8), 37) * factor ^ w1 * weight
        y = _right(y + v1 + _at(block, 48), 42) * factor + v0 * weight + _at(block, 40)
        z = _right(z + w0, 33) * factor
        (v0, v1), (w0, w1) = _stirred(block, v1 * factor, x + w0), _stirred(block[32:], z + w1, y + _at(block, 16))
        x, z = z, x
    return _merged(_merged(v0, w0, factor) + _folded(y) * _K0 + z, _merged(v1, w1, factor) + x, factor)
