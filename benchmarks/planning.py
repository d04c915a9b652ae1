"""Simulates one reader of a large training job: every shard is a link to the same file, under a real index."""

from __future__ import annotations

import shutil
import sys
import time
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

import psutil

from benchmarks.tiny import sized
from benchmarks.workloads import DATA
from torch_tfrecord import TFRecordDataset, write_shards
from torch_tfrecord.index.files import dump_index, parse_index

SHARDS, RECORDS_PER_SHARD, RECORD_BYTES = sized((100_000, 10_000, 1000), (32, 1000, 10))
RANKS, WORKERS = sized((1024, 8), (4, 2))
FOLDER = DATA / "planning"
INDEX = FOLDER / "shards" / "train.index.json"


def lay_out() -> None:
    if INDEX.exists():
        return
    shutil.rmtree(FOLDER, ignore_errors=True)
    samples = ({"label": number, "data": bytes(RECORD_BYTES)} for number in range(RECORDS_PER_SHARD))
    (original,) = write_shards(FOLDER / "one", samples, records_per_shard=RECORDS_PER_SHARD)
    index = parse_index((FOLDER / "one.index.json").read_bytes(), "one.index.json")
    names = [f"train-{number:06}-of-{SHARDS}" for number in range(SHARDS)]
    INDEX.parent.mkdir()
    for name in names:
        (INDEX.parent / name).symlink_to(original)
    INDEX.write_bytes(dump_index(index._replace(listings=[replace(index.listings[0], name=name) for name in names])))


def read_one_share() -> dict[str, float]:
    start = time.perf_counter()
    dataset = TFRecordDataset(
        INDEX.parent, min_after_dequeue=1000, batch_size=256, with_keys=True, rank=RANKS // 2, world_size=RANKS
    )
    constructor_seconds = time.perf_counter() - start

    opened: set[str] = set()

    def note_shard(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and str(arguments[0]).startswith(str(FOLDER)):
            opened.add(str(arguments[0]))

    dataset.set_epoch(0)
    worker = SimpleNamespace(id=WORKERS // 2, num_workers=WORKERS)
    with mock.patch("torch.utils.data._utils.worker._worker_info", worker):
        start = time.perf_counter()
        next(iter(dataset))
        first_batch_seconds = time.perf_counter() - start

        tracemalloc.start()
        next(iter(dataset))
        first_batch_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()

        sys.addaudithook(note_shard)
        this = psutil.Process()
        idle, busy, keys = this.num_fds(), 0, []
        for batch in dataset:
            busy = max(busy, this.num_fds())
            keys += batch["_key"]
    read = {key.rpartition(":")[0] for key in keys}
    return {
        "Constructor, once in each rank, ms": constructor_seconds * 1e3,
        "Planning the epoch and reading the first batch, ms": first_batch_seconds * 1e3,
        "Peak memory allocated for that, MB": first_batch_bytes / 1e6,
        "Distinct records delivered": len(set(keys)),
        "Shards that they came from": len(read),
        "Shards opened": len(opened),
        "Shards open at once, at most": busy - idle,
    }
