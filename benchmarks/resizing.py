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
from benchmarks.figures import Row, make_parser, show, table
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


def resize() -> list[Row]:
    """Resuming an epoch of a billion simulated records on another number of readers, twice in a row."""
    planning.lay_out()
    loader = _loader(0, LAYOUTS[0])
    sum(1 for _ in itertools.islice(loader, STEPS))
    rows = []
    for before, after in itertools.pairwise(LAYOUTS):
        state, loader = loader.state_dict(), _loader(after // 2, after)
        tracemalloc.start()
        _first_batch(loader, state)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        start = time.perf_counter()
        batches = _first_batch(loader, state)
        seconds = time.perf_counter() - start
        rows.append([before, after, len(json.dumps(state)), round(seconds, 2), round(peak / 1e6)])
        sum(1 for _ in itertools.islice(batches, STEPS // 4))
    header = ["Readers before", "Readers after", "State, bytes", "From loading it to the first batch, s"]
    return table([*header, "Peak memory allocated, MB"], rows)


def tiny_mix() -> list[Row]:
    """One reader's rate on a dataset of 100 records in a mix."""
    paths = tfr.write_shards(DATA / "tiny" / "a", ({"id": number} for number in range(100)))
    rows = []
    for readers in 1, 64:
        dataset = tfr.TFRecordDataset(paths, min_after_dequeue=10, num_epochs=None, rank=0, world_size=readers)
        batches = iter(tfr.DataLoader(tfr.mix([dataset], [1]), BATCH_SIZE))
        start = time.perf_counter()
        examples = sum(BATCH_SIZE for _ in itertools.islice(batches, sized(400, 2)))
        rows.append([readers, round(examples / (time.perf_counter() - start))])
    return table(["Readers", "Examples a second"], rows)


def main() -> None:
    options = make_parser("benchmarks.resizing", __doc__).parse_args()
    for study in resize, tiny_mix:
        show(options, f"resizing.{study.__name__}", study.__doc__, study())


if __name__ == "__main__":
    main()
