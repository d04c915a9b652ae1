"""The `tfrecord` package, which verifies no checksums.

Its own datasets pick a file for every record and leave collation to the slow default, so its reader and
its shuffle are put together here in the fastest way we know. It gets the same JPEG decoder as we use.
"""

from __future__ import annotations

import functools
import itertools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import simplejpeg
import torch
from tfrecord.iterator_utils import shuffle_iterator
from tfrecord.reader import tfrecord_loader
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks.contenders import Settings
from benchmarks.content import Arrays
from benchmarks.workloads import Workload

# Smaller arrays leave a worker faster through the pipe than through shared memory.
SHARED_MEMORY_BYTES = 256 * 2**10


class Shards(IterableDataset[dict[str, Any]]):
    """Each worker reads whole shards of its own, which needs no index."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    def __iter__(self) -> Iterator[dict[str, Any]]:
        workload, worker = self.workload, get_worker_info()
        files = workload.files[worker.id :: worker.num_workers] if worker else workload.files
        random.shuffle(files)
        description = {name: "float" if dtype == "float32" else "int" for name, dtype in workload.columns.items()}
        description |= dict.fromkeys(workload.list_names, "int")
        if workload.kind == "tokens":
            description["tokens"] = "int"
        elif workload.shape:
            description["image"] = "byte"
        compression = "gzip" if workload.gzip else None
        shards = (tfrecord_loader(path, None, description, compression_type=compression) for path in files)
        return shuffle_iterator(itertools.chain.from_iterable(shards), workload.buffer)


def choices(workload: Workload) -> dict[str, list[Any]] | None:
    return None if workload.kind in ("fixed", "csv", "tsv", "crops") else {"workers": [2, 0]}


def batches(workload: Workload, settings: Settings, endless: bool) -> Iterator[dict[str, torch.Tensor]]:
    loader = DataLoader(
        Shards(workload),
        batch_size=workload.batch_size,
        collate_fn=functools.partial(_collate, workload),
        num_workers=settings["workers"],
        persistent_workers=settings["workers"] > 0,
    )
    for _ in itertools.count() if endless else [0]:
        for batch in loader:
            yield {name: torch.as_tensor(values) for name, values in batch.items()}


def size(batch: dict[str, torch.Tensor]) -> int:
    return len(batch["label"])


def arrays(batch: dict[str, torch.Tensor]) -> Arrays:
    return {name: tensor.numpy() for name, tensor in batch.items()}


def _collate(workload: Workload, samples: list[dict[str, Any]]) -> dict[str, Any]:
    batch = {name: np.concatenate([sample[name] for sample in samples]) for name in workload.columns}
    for name in workload.list_names:
        rows = [sample[name] for sample in samples]
        batch[name], batch[f"{name}_offsets"] = np.concatenate(rows), np.cumsum([0, *map(len, rows)])
    if workload.kind == "raw":
        pixels = bytearray().join(sample["image"] for sample in samples)
        batch["image"] = np.frombuffer(pixels, np.uint8).reshape(-1, *workload.shape)
    elif workload.kind == "jpeg":
        batch["image"] = np.empty((len(samples), *workload.shape[1:], 3), np.uint8)
        for image, sample in zip(batch["image"], samples, strict=True):
            simplejpeg.decode_jpeg(sample["image"], buffer=image)
    elif workload.kind == "tokens":
        batch["tokens"] = np.zeros((len(samples), max(len(sample["tokens"]) for sample in samples)), np.int64)
        for row, sample in zip(batch["tokens"], samples, strict=True):
            row[: len(sample["tokens"])] = sample["tokens"]
    return {
        name: torch.from_numpy(values) if values.nbytes > SHARED_MEMORY_BYTES else values
        for name, values in batch.items()
    }
