"""Synthetic values that cost as much to inflate, decode and parse as real ones."""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from benchmarks.photographs import photograph
from benchmarks.tiny import sized
from benchmarks.workloads import Workload

Arrays: TypeAlias = dict[str, NDArray[Any]]
VOCABULARY = 32_000
CANVAS = sized(2048, 512)
LONGEST_LIST = 5000
EMPTY_SHARE = 0.12  # of the cells of a click log


def generate(workload: Workload, start: int, count: int) -> Arrays:
    """The records from `start` on, as columns. Tokens are padded with 0, which is no token, and categories are text."""
    rng = np.random.default_rng(start)
    arrays: Arrays = {}
    for number, (name, dtype) in enumerate(workload.stored_columns.items()):
        if dtype == "float32":
            arrays[name] = rng.lognormal(1, 1.5, count).round(3).astype(dtype)
        else:
            # Categories of many cardinalities, so varints take from one to four bytes.
            arrays[name] = rng.integers(0, 10 ** (1 + number % 7), count)
    # JPEG decoders differ in their pixels, so there the label is what tells records apart.
    arrays["label"] = start + np.arange(count) if workload.is_jpeg else rng.integers(0, 10, count)
    for number, name in enumerate(workload.list_names):
        # Most lists have a few ids and some have thousands: 15 on average.
        lengths = np.minimum(4 * rng.pareto(1.2, count), LONGEST_LIST).astype(np.int64)
        arrays[name] = rng.integers(0, 10 ** (3 + number % 5), lengths.sum())
        arrays[f"{name}_offsets"] = np.concatenate([[0], np.cumsum(lengths)])
    if workload.kind == "tsv":
        arrays |= _click_log(rng, workload, count)
    elif workload.kind == "tokens":
        zipf = 1 / np.arange(3, VOCABULARY + 2)
        tokens = 1 + rng.choice(len(zipf), (count, 512), p=zipf / zipf.sum())
        arrays["tokens"] = tokens * (np.arange(512) < rng.integers(32, 513, (count, 1)))
    elif workload.kind == "crops":
        files, colours = zip(*(photograph(rng) for _ in range(count)), strict=True)
        arrays["encoded"] = np.array(files, object)
        arrays["image"] = np.broadcast_to(np.reshape(colours, (count, 3, 1, 1)), (count, *workload.shape))
    elif len(workload.shape) == 3:
        arrays["image"] = np.stack([_photo(rng, workload.shape[-1]) for _ in range(count)])
    elif workload.shape:
        arrays["image"] = rng.integers(0, 256, (count, *workload.shape), np.uint8)
    return arrays


def _click_log(rng: np.random.Generator, workload: Workload, count: int) -> Arrays:
    """As Criteo's: small counts, and categories of eight hex digits. An empty cell is a count of 0, or ""."""
    arrays: Arrays = {"label": rng.integers(0, 2, count)}
    for number in range(workload.ints):
        counts = 1 + rng.lognormal(number % 5, 1.5, count).astype(np.int64)
        arrays[f"int_{number}"] = np.where(rng.random(count) < EMPTY_SHARE, 0, counts)
    for number, name in enumerate(workload.category_names):
        codes = (1 + rng.integers(0, 10 ** (1 + number % 7), count)) * 0x9E3779B1 % 2**32
        arrays[name] = np.where(rng.random(count) < EMPTY_SHARE, "", np.char.mod("%08x", codes))
    return arrays


def _photo(rng: np.random.Generator, side: int) -> NDArray[np.uint8]:
    top, left = rng.integers(0, CANVAS - side, 2)
    crop = _canvas()[:, top : top + side, left : left + side]
    contrast, tint = rng.uniform(25, 75), rng.normal(120, 25) + rng.normal(0, 12, (3, 1, 1))
    return ((crop - crop.mean()) * (contrast / crop.std()) + tint).clip(0, 255).astype(np.uint8)


@functools.cache
def _canvas() -> NDArray[np.float32]:
    """Noise with the spectrum of photographs: amplitude falls with frequency, and colour varies little."""
    frequency = np.hypot(np.fft.fftfreq(CANVAS)[:, None], np.fft.rfftfreq(CANVAS))
    noise = np.fft.rfft2(np.random.default_rng(0).standard_normal((4, CANVAS, CANVAS)))
    fields = np.fft.irfft2(noise / np.maximum(frequency, 1 / 256) ** 1.3)
    return (fields[0] + 0.25 * fields[1:]).astype(np.float32)
