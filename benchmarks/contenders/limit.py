"""The limit on one core: read the files' bytes and checksum them. Nothing is inflated, split or decoded."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from benchmarks.contenders import Settings
from benchmarks.workloads import SHARDS, Workload
from torch_tfrecord.native import core

READ_BYTES = 256 * 2**10


def choices(workload: Workload) -> dict[str, list[Any]]:
    return {}


def batches(workload: Workload, settings: Settings, endless: bool) -> Iterator[int]:
    buffer = memoryview(bytearray(READ_BYTES))
    for path in itertools.cycle(workload.files) if endless else workload.files:
        with open(path, "rb", buffering=0) as file:
            while count := file.readinto(buffer):
                core.crc32c(buffer[:count])
        yield workload.records // SHARDS


def size(batch: int) -> int:
    return batch
