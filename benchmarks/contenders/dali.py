"""NVIDIA DALI's CPU pipeline. It needs an index for each shard, and it verifies no checksums."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from nvidia.dali import Pipeline, fn, tfrecord

from benchmarks.contenders import CORES, Settings
from benchmarks.content import Arrays
from benchmarks.workloads import Workload


def choices(workload: Workload) -> dict[str, list[Any]] | None:
    if workload.gzip or workload.kind in ("fixed", "csv"):
        return None
    if workload.kind == "jpeg":
        return {"threads": [CORES, 2 * CORES], "mmap": [True], "fast_idct": [True, False]}
    return {"threads": [CORES, 1], "mmap": [True, False]}


def batches(workload: Workload, settings: Settings, endless: bool) -> Iterator[dict[str, Any]]:
    scalars = {
        "float32": tfrecord.FixedLenFeature((), tfrecord.float32, 0.0),
        "int64": tfrecord.FixedLenFeature((), tfrecord.int64, 0),
    }
    features = {name: scalars[dtype] for name, dtype in workload.columns.items()}
    if workload.kind == "tokens":
        features["tokens"] = tfrecord.VarLenFeature(tfrecord.int64, 0)
    elif workload.shape:
        features["image"] = tfrecord.FixedLenFeature((), tfrecord.string, "")
    with Pipeline(workload.batch_size, settings["threads"], device_id=None) as pipeline:
        outputs = fn.readers.tfrecord(
            path=workload.files,
            index_path=workload.offset_files,
            features=features,
            random_shuffle=True,
            initial_fill=workload.buffer,
            dont_use_mmap=not settings["mmap"],
            prefetch_queue_depth=2,
            # The default would reserve 1 MiB for each record in the buffer.
            tensor_init_bytes=2 * workload.size // workload.records,
        )
        if workload.kind == "tokens":
            outputs["tokens"] = fn.pad(outputs["tokens"])
        elif workload.kind == "raw":
            outputs["image"] = fn.reshape(outputs["image"], shape=workload.shape)
        elif workload.kind == "jpeg":
            outputs["image"] = fn.decoders.image(outputs["image"], use_fast_idct=settings["fast_idct"])
        pipeline.set_outputs(*outputs.values())
    pipeline.build()
    for _ in itertools.count() if endless else range(workload.records // workload.batch_size):
        yield dict(zip(outputs, pipeline.run(), strict=True))


def size(batch: dict[str, Any]) -> int:
    return len(batch["label"])


def arrays(batch: dict[str, Any]) -> Arrays:
    return {name: tensors.as_array() for name, tensors in batch.items()}
