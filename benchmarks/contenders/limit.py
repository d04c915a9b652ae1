"""The limit on all cores: read the files' bytes and checksum them. Nothing is inflated, split or decoded."""

from __future__ import annotations

import itertools
import mmap
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.contenders import CORES, Settings
from benchmarks.workloads import Workload
from torch_tfrecord.native import core

READ_BYTES = 256 * 2**10
ROUND_BYTES = 256 * 2**20


def choices(workload: Workload) -> dict[str, list[Any]]:
    return {}


def batches(workload: Workload, settings: Settings, endless: bool) -> Iterator[int]:
    with ThreadPoolExecutor(CORES) as threads:
        for _ in itertools.count() if endless else [0]:
            # Several epochs of small data at once, so that the cores seldom wait for each other.
            epochs = max(ROUND_BYTES // workload.size, 1) if endless else 1
            list(threads.map(_checksum, [workload.files[first::CORES] * epochs for first in range(CORES)]))
            yield epochs * workload.records


def size(batch: int) -> int:
    return batch


def _checksum(paths: list[str]) -> None:
    # On a page's edge: AMD's Zen 3 reads five times slower into memory that starts just after one.
    buffer = memoryview(mmap.mmap(-1, READ_BYTES, mmap.MAP_PRIVATE))
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while count := file.readinto(buffer):
                core.crc32c(buffer[:count])
