"""The measurements of `benchmarks.scaling` that only torch_tfrecord takes, each in a process of its own."""

from __future__ import annotations

import itertools
import time
from typing import Any

import torch

from benchmarks.contenders.ours import build_dataset
from benchmarks.workloads import Workload


def read_epochs(workload: Workload, epochs: int) -> None:
    dataset = build_dataset(workload, batch_size=workload.batch_size)
    for epoch in range(epochs):
        dataset.set_epoch(epoch)
        records = sum(len(batch["label"]) for batch in dataset)
        if records != workload.records:
            raise RuntimeError(f"{workload.name}: expected {workload.records} records, found {records}.")


def checkpoint(workload: Workload, share: float) -> tuple[dict[str, Any], bytes]:
    """The state after `share` of an epoch, and the images of the batch that follows."""
    iterator = iter(build_dataset(workload, batch_size=workload.batch_size))
    for _ in itertools.islice(iterator, int(share * workload.records / workload.batch_size)):
        pass
    return iterator.state_dict(), _images(next(iterator))


def time_resume(workload: Workload, state: dict[str, Any], expected: bytes) -> tuple[float, float]:
    """Seconds in the constructor, and seconds from there to the first batch after `state`."""
    start = time.perf_counter()
    dataset = build_dataset(workload, batch_size=workload.batch_size)
    built = time.perf_counter()
    iterator = iter(dataset)
    iterator.load_state_dict(state)
    batch = next(iterator)
    resumed = time.perf_counter()
    if _images(batch) != expected:
        raise RuntimeError("The batch after resuming differs from the one that followed the checkpoint.")
    return built - start, resumed - built


def _images(batch: dict[str, torch.Tensor]) -> bytes:
    """A tensor would cross to the next process as shared memory, which ends with this one."""
    return batch["image"].numpy().tobytes()
