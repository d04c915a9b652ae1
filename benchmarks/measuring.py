"""The measurements, each of which runs inside a contender's own process."""

from __future__ import annotations

import importlib
import math
import os
import time
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import psutil

from benchmarks.contenders import Settings
from benchmarks.digest import Digest
from benchmarks.tiny import sized
from benchmarks.workloads import Workload

WARM_UP_SECONDS = sized(0.2, 0.0)
WARM_UP_BATCHES = 2


@dataclass(frozen=True)
class Timing:
    """Examples a second, CPU seconds an example, and seconds from the constructor to the first batch."""

    rate: float
    cpu: float
    first_batch: float


def choices(module: str, workload: Workload) -> dict[str, list[Any]] | None:
    return importlib.import_module(module).choices(workload)


def time_epochs(
    module: str, workload: Workload, settings: Settings, seconds: float, give_up: float = math.inf
) -> Timing:
    """Time whole epochs for at least `seconds`, or a part of one if it outlasts `give_up` seconds.

    The clock starts a little way into the first epoch and stops at the same point of a later one. So it
    spans one filling and one draining of the buffer for each epoch, but no tracing or starting of workers.
    """
    library = importlib.import_module(module)
    constructed = time.perf_counter()
    with closing(library.batches(workload, settings, endless=True)) as batches:
        next(batches)
        first = time.perf_counter()
        for _ in range(WARM_UP_BATCHES):
            next(batches)
        while time.perf_counter() < first + WARM_UP_SECONDS:
            next(batches)
        examples, cpu, start = 0, _cpu_seconds(), time.perf_counter()
        for batch in batches:
            examples += library.size(batch)
            elapsed = time.perf_counter() - start
            if elapsed >= seconds and examples % workload.records == 0:
                break
            if elapsed > give_up and examples < workload.records:
                break
        return Timing(examples / elapsed, (_cpu_seconds() - cpu) / examples, first - constructed)


def time_cold_epoch(module: str, workload: Workload, settings: Settings) -> float:
    """Examples a second over one epoch, constructor included, with the shards out of the page cache."""
    library = importlib.import_module(module)
    for path in workload.files:
        with open(path, "rb") as file:
            os.fsync(file.fileno())  # Pages that are not yet written cannot be dropped.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    examples = sum(map(library.size, library.batches(workload, settings, endless=False)))
    return examples / (time.perf_counter() - start)


def digest_epoch(module: str, workload: Workload, settings: Settings) -> Digest:
    library = importlib.import_module(module)
    digest = Digest()
    for batch in library.batches(workload, settings, endless=False):
        digest.add(workload, library.arrays(batch))
    return digest


def _cpu_seconds() -> float:
    """Return the CPU time of this process and of its workers, both live and ended."""
    this = psutil.Process()
    workers = sum(sum(child.cpu_times()[:4]) for child in this.children(recursive=True))
    return time.process_time() + sum(this.cpu_times()[2:4]) + workers
