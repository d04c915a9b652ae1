"""The measurements of `benchmarks.overheads`, each in a process of its own. `options` go to every dataset."""

from __future__ import annotations

import itertools
import resource
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import psutil
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from benchmarks.contenders import Settings
from benchmarks.contenders.ours import build_dataset
from benchmarks.tiny import sized
from benchmarks.workloads import Workload
from torch_tfrecord.native import core

WARM_UP, STEPS, STEP_SECONDS = sized((50, 300, 0.005), (1, 2, 0.001))
READERS, MIXED, CROWD_BATCHES, SETTLING_SECONDS = sized((64, 200, 256, 1.0), (4, 4, 8, 0.0))
SAMPLE_EVERY = 8  # batches, since counting descriptors and threads takes time
BURSTS, BURST_RECORDS, PAUSE_SECONDS = sized((8, 8192, 0.15), (1, 1, 0.001))  # a pause lets threads build a burst


def between_steps(workload: Workload, options: Settings) -> tuple[float, ...]:
    """The mean, median and worst µs in `next()`, and a step's time in percent of its time with no reader about."""
    alone = [_step() for _ in range(WARM_UP)]
    batches = iter(tfr.DataLoader(build_dataset(workload, num_epochs=None, **options), workload.batch_size))
    waits, turns = [], []
    for _ in range(WARM_UP + STEPS):
        start = time.perf_counter()
        next(batches)
        waits.append((time.perf_counter() - start) * 1e6)
        turns.append(_step())
    del batches  # which ends its threads
    alone += [_step() for _ in range(WARM_UP)]
    waits, lengthened = waits[WARM_UP:], statistics.mean(alone) / statistics.mean(turns[WARM_UP:])
    return statistics.mean(waits), statistics.median(waits), max(waits), 100 * lengthened


def map_one_scalar(workload: Workload, options: Settings) -> tuple[float, float, float]:
    """Time a function that only looks one scalar up, and runs in the caller's thread.

    Returns the µs from the last call, or from the request for a batch, until it has its scalar; the samples a second
    in those batches; and the samples a second one by one, when each must then be given all its tensors.
    """
    since = reaching = 0.0

    def touch(sample: Any) -> Any:
        nonlocal since, reaching
        sample["float_0"]
        reaching, since = reaching + time.perf_counter() - since, time.perf_counter()
        return sample

    def rate(chain: Any) -> int:
        """A whole epoch is timed, so that no work done ahead is missed."""
        nonlocal since, reaching
        start, reaching = (since := time.perf_counter()), 0.0
        for _ in chain:
            since = time.perf_counter()
        return round(len(samples) / (time.perf_counter() - start))

    dataset = build_dataset(workload, **options | ({"threads": 0} if options else {}))
    list(dataset.subset(0, 1 / 32).map(touch).batch(workload.batch_size))  # to warm up
    samples = dataset.subset(0, 1 / 4).map(touch)
    singly, in_batches = rate(samples), rate(samples.batch(workload.batch_size))
    return reaching / len(samples) * 1e6, in_batches, singly


def many_readers(workload: Workload, options: Settings) -> tuple[float, ...]:
    def batches() -> Iterator[Any]:
        share = replace(workload, buffer=workload.buffer // READERS)
        common = options | {"world_size": READERS, "batch_size": workload.batch_size, "num_epochs": None}
        readers = [iter(build_dataset(share, rank=rank, **common)) for rank in range(READERS)]
        return map(next, itertools.cycle(readers))

    return _peaks_and_rate(workload, batches)


def large_mix(workload: Workload, options: Settings) -> tuple[float, ...]:
    def batches() -> Iterator[Any]:
        share = replace(workload, buffer=workload.buffer // MIXED)
        parts = [build_dataset(share, **options).subset(part / MIXED, (part + 1) / MIXED) for part in range(MIXED)]
        mixed = tfr.mix(parts, [1] * MIXED, epoch_size=10 * workload.records)
        return iter(mixed.batch(workload.batch_size))

    return _peaks_and_rate(workload, batches)


def serial_time(workload: Workload) -> tuple[float, float, float]:
    """The CPU seconds for a batch: with no threads, to take one that is built, and in the buffer's draws.

    Batches are taken in bursts, so that the caller's caches are as warm as they would be at full speed.
    """
    burst = max(BURST_RECORDS // workload.batch_size, 1)

    def per_batch(pause: float, **options: Any) -> tuple[float, float]:
        dataset = build_dataset(workload, batch_size=workload.batch_size, num_epochs=None, **options)
        batches = iter(DataLoader(dataset, batch_size=None))
        _take(batches, 4 * burst)
        taking, drawn = 0.0, core.serial_seconds()
        for _ in range(BURSTS):
            time.sleep(pause)
            start = time.thread_time()
            _take(batches, burst)
            taking += time.thread_time() - start
        return taking / BURSTS / burst, (core.serial_seconds() - drawn) / BURSTS / burst

    return per_batch(0.0, threads=0)[0], *per_batch(PAUSE_SECONDS)


def _step() -> int:
    """Hold the GIL for a step. Return how many turns the loop made, which is fewer if it was interrupted or slowed."""
    turns, end = 0, time.perf_counter() + STEP_SECONDS
    while time.perf_counter() < end:
        turns += 1
    return turns


def _take(items: Iterator[Any], count: int) -> None:
    for _ in range(count):
        next(items)


def _peaks_and_rate(workload: Workload, open_batches: Callable[[], Iterator[Any]]) -> tuple[float, ...]:
    """The peak growth of resident MB, peak descriptors and threads, and examples a second after the constructors."""
    this = psutil.Process()
    resident, counts = this.memory_info().rss, []
    batches = open_batches()
    start = time.perf_counter()
    for _ in range(CROWD_BATCHES // SAMPLE_EVERY):
        _take(batches, SAMPLE_EVERY)
        counts.append((this.num_fds(), this.num_threads()))
    rate = CROWD_BATCHES * workload.batch_size / (time.perf_counter() - start)
    time.sleep(SETTLING_SECONDS)  # the threads get as far ahead as they may
    counts.append((this.num_fds(), this.num_threads()))
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - resident
    return growth / 1e6, *map(max, zip(*counts, strict=True)), round(rate)
