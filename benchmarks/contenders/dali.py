"""NVIDIA DALI's CPU pipeline. It needs an index for each shard, and it verifies no checksums."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from nvidia.dali import Pipeline, fn, tfrecord

from benchmarks.contenders import CORES, Settings
from benchmarks.content import Arrays
from benchmarks.workloads import Workload

_CROP_RANGES = {"random_area": [0.08, 1.0], "random_aspect_ratio": [3 / 4, 4 / 3], "num_attempts": 10}


def choices(workload: Workload) -> dict[str, list[Any]] | None:
    if workload.gzip or workload.kind in ("fixed", "csv", "tsv"):
        return None
    if workload.is_jpeg:
        return {"threads": [CORES, 2 * CORES], "mmap": [True], "fast_idct": [True, False]}
    return {"threads": [CORES, 1], "mmap": [True, False]}


def batches(workload: Workload, settings: Settings, endless: bool) -> Iterator[dict[str, Any]]:
    scalars = {
        "float32": tfrecord.FixedLenFeature((), tfrecord.float32, 0.0),
        "int64": tfrecord.FixedLenFeature((), tfrecord.int64, 0),
    }
    features = {name: scalars[dtype] for name, dtype in workload.columns.items()}
    features |= {name: tfrecord.VarLenFeature(tfrecord.int64, 0) for name in workload.list_names}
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
        elif workload.kind == "crops":
            crop = fn.decoders.image_random_crop(outputs["image"], use_fast_idct=settings["fast_idct"], **_CROP_RANGES)
            outputs["image"] = fn.resize(crop, size=workload.shape[1:], antialias=workload.antialias)
        pipeline.set_outputs(*outputs.values())
    pipeline.build()
    for _ in itertools.count() if endless else range(workload.records // workload.batch_size):
        yield dict(zip(outputs, pipeline.run(), strict=True))


def size(batch: dict[str, Any]) -> int:
    return len(batch["label"])


def arrays(batch: dict[str, Any]) -> Arrays:
    columns = {}
    for name, tensors in batch.items():
        if name.startswith("list_"):
            rows = [tensors.at(row) for row in range(len(tensors))]
            columns[name], columns[f"{name}_offsets"] = np.concatenate(rows), np.cumsum([0, *map(len, rows)])
        else:
            columns[name] = tensors.as_array()
    return columns
