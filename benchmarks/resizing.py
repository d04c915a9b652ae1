"""Simulates a cluster that changes size: how long one new reader takes to its first batch, on a billion records.

Also times a tiny dataset in a mix on many readers, where a pass holds only a record or two for each reader.
"""

from __future__ import annotations

import itertools
import json
import time
import tracemalloc
from typing import Any

import torch_tfrecord as tfr
from benchmarks import planning
from benchmarks.tiny import sized
from benchmarks.workloads import DATA

BUFFER, BATCH_SIZE, STEPS = sized((10_000, 256, 2000), (100, 16, 8))
LAYOUTS = sized((1024, 768, 896), (4, 2, 3))


def _loader(rank: int, world_size: int) -> Any:
    dataset = tfr.TFRecordDataset(planning.INDEX.parent, min_after_dequeue=BUFFER, rank=rank, world_size=world_size)
    return tfr.DataLoader(dataset, BATCH_SIZE)


def _first_batch(loader: Any, state: dict[str, Any]) -> Any:
    loader.load_state_dict(state)
    batches = iter(loader)
    next(batches)
    return batches


def resize() -> None:
    planning.lay_out()
    loader = _loader(0, LAYOUTS[0])
    sum(1 for _ in itertools.islice(loader, STEPS))
    print("| Readers | State, bytes | From loading it to the first batch, s | Peak memory allocated for that, MB |")
    print("|---|---|---|---|")
    for before, after in itertools.pairwise(LAYOUTS):
        state, loader = loader.state_dict(), _loader(after // 2, after)
        tracemalloc.start()
        _first_batch(loader, state)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        start = time.perf_counter()
        batches = _first_batch(loader, state)
        seconds = time.perf_counter() - start
        print(f"| {before:,} to {after:,} | {len(json.dumps(state)):,} | {seconds:.2f} | {peak / 1e6:.0f} |")
        sum(1 for _ in itertools.islice(batches, STEPS // 4))


def tiny_mix() -> None:
    paths = tfr.write_shards(DATA / "tiny" / "a", ({"id": number} for number in range(100)))
    rates = []
    for readers in 1, 64:
        dataset = tfr.TFRecordDataset(paths, min_after_dequeue=10, num_epochs=None, rank=0, world_size=readers)
        batches = iter(tfr.DataLoader(tfr.mix([dataset], [1]), BATCH_SIZE))
        start = time.perf_counter()
        rates.append(sum(BATCH_SIZE for _ in itertools.islice(batches, sized(400, 2))) / (time.perf_counter() - start))
    print(f"\n100 records in a mix: {rates[0]:,.0f} a second on one reader, and {rates[1]:,.0f} on one of 64.")


if __name__ == "__main__":
    resize()
    tiny_mix()
