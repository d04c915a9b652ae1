"""The measurements of `benchmarks.streams`, each in a process of its own."""

from __future__ import annotations

import itertools
import time
from typing import Any

import torch_tfrecord as tfr
from benchmarks import planning
from benchmarks.contenders.ours import build_dataset
from benchmarks.tiny import sized
from benchmarks.workloads import Workload

ROW, ROWS = sized((2048, 64), (64, 4))  # the length of a packed row, and the rows in a batch
MAP_SECONDS, MAP_STEPS = sized((0.002, 12), (0.0, 1))
BUFFER, BATCH_SIZE = sized((1_000_000, 8), (100, 8))  # of the simulated job


def epochs(workload: Workload, stage: str, streams: int | None) -> tuple[float, ...]:
    """The examples a second in each of two epochs."""
    dataset, size = build_dataset(workload), ROWS if stage else workload.batch_size
    options = {"global_batch_size": size, "streams": streams} if streams else {}
    loader, rates = tfr.DataLoader(dataset.pack(ROW) if stage else dataset, size, **options), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        start = time.perf_counter()
        for _ in loader:
            pass
        rates.append(len(dataset) / (time.perf_counter() - start))
    return tuple(rates)


def _slow(sample: Any) -> Any:
    end = time.thread_time() + MAP_SECONDS
    while time.thread_time() < end:
        pass
    return sample


def slow_map(workload: Workload, stage: str, streams: int, workers: int) -> float:
    """The steps a second from the start of an iteration, so with that of its workers."""
    chain, size = build_dataset(workload).map(_slow), ROWS if stage else workload.batch_size
    chain = chain.pack(ROW) if stage else chain
    loader = tfr.DataLoader(chain, size, num_workers=workers, global_batch_size=size, streams=streams)
    start, batches = time.perf_counter(), iter(loader)
    steps = sum(1 for _ in itertools.islice(batches, MAP_STEPS))
    return steps / (time.perf_counter() - start)


def seek(name: str, streams: int) -> tuple[float, ...]:
    """The seconds to the first batch from the first, a middle and the last step, and those for `records`."""
    ranks = planning.RANKS
    dataset = tfr.TFRecordDataset(planning.INDEX.parent, min_after_dequeue=BUFFER, rank=ranks // 2, world_size=ranks)
    chains = {
        "dataset": dataset,
        "shuffle": dataset.shuffle(BUFFER // 100),
        "mix": tfr.mix([dataset.subset(0, 0.7), dataset.subset(0.7, 1)], [7, 3]),
    }

    def new_loader() -> Any:
        """One that has been used would remember the order of the blocks."""
        return tfr.DataLoader(chains[name], BATCH_SIZE, global_batch_size=BATCH_SIZE * ranks, streams=streams)

    seconds, steps = [], len(new_loader())
    for step in 0, steps // 2, steps - 1:
        loader, start = new_loader(), time.perf_counter()
        loader.seek(step)
        next(iter(loader))
        seconds.append(time.perf_counter() - start)
    loader, start = new_loader(), time.perf_counter()
    assert len(loader.records(steps // 2)) == loader.global_batch_size
    return *seconds, time.perf_counter() - start
