"""Which part of each image is wanted, and at what size. Arithmetic only.

A window has a row for each axis, down and across: `length` pixels from `start` are resized to `resized`, and `kept`
of those, from `offset`, are the output, which `flip` reverses. native/src/resample.h declares the same layout.
"""

from __future__ import annotations

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.hashing import fold

START, LENGTH, RESIZED, OFFSET, KEPT, FLIP = range(6)
_TRIES = 10
_LONGEST_STRIP = 100  # times its shorter side


def whole(sizes: Array) -> Array:
    """`sizes` holds each image's height and width."""
    windows = np.zeros((len(sizes), 2, 6), np.int64)
    windows[..., LENGTH] = windows[..., RESIZED] = windows[..., KEPT] = sizes
    return windows


def at_random(
    sizes: Array, keys: Array, size: tuple[int, int], scale: tuple[float, float], ratio: tuple[float, float], flip: bool
) -> Array:
    """Torchvision's law: the first of ten tries that fits, or else the middle, at the nearest allowed ratio."""
    draws = (fold(0, keys[:, None], np.arange(2 * _TRIES + 3)) >> np.uint64(11)) / 2**53
    for_area, for_aspect, for_place, for_flip = np.split(draws, [_TRIES, 2 * _TRIES, 2 * _TRIES + 2], axis=1)
    heights, widths = sizes.T
    areas = (heights * widths)[:, None] * (scale[0] + (scale[1] - scale[0]) * for_area)
    aspects = ratio[0] * (ratio[1] / ratio[0]) ** for_aspect
    tries = np.rint(np.sqrt(np.stack([areas / aspects, areas * aspects], axis=2)))
    fits = ((tries > 0) & (tries <= sizes[:, None])).all(axis=2)
    found = fits.any(axis=1, keepdims=True)
    middles = np.rint(np.stack([widths / ratio[0], heights * ratio[1]], axis=1)).clip(1, sizes)

    windows = whole(np.where(found, tries[np.arange(len(sizes)), fits.argmax(axis=1)], middles))
    spare = sizes - windows[..., LENGTH]
    windows[..., START] = np.where(found, for_place * (spare + 1), spare // 2)
    windows[..., RESIZED] = windows[..., KEPT] = size
    windows[:, 1:, FLIP] = flip & (for_flip < 0.5)
    return windows


def central(sizes: Array, size: tuple[int, int], resize: int | None) -> Array:
    """Rounds as torchvision does. An offset is negative where the image is too small, and is padded."""
    windows = whole(sizes)
    if resize is not None:
        shorter = sizes.min(axis=1, keepdims=True)
        # A thin strip would be enlarged to gigabytes, of which only the middle is kept.
        windows[..., START] = np.maximum(sizes - shorter * (_LONGEST_STRIP + max(size) // resize), 0) // 2
        windows[..., LENGTH] -= 2 * windows[..., START]
        windows[..., RESIZED] = resize * windows[..., LENGTH] // shorter
    spare = windows[..., RESIZED] - size
    windows[..., OFFSET] = np.where(spare < 0, -(-spare // 2), np.rint(spare / 2))
    windows[..., KEPT] = size
    return windows
