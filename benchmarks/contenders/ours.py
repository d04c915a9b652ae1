"""torch_tfrecord, through its public interface and with its checks on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from benchmarks.contenders import Settings
from benchmarks.content import Arrays
from benchmarks.workloads import BUCKETS, Workload
from torch_tfrecord import CSVDataset, FixedLengthDataset, Image, Raw, TFRecordDataset, VarLen, backend

if backend() != "native":
    raise ImportError("The benchmark measures torch_tfrecord's C core, which is not in use.")


def choices(workload: Workload) -> dict[str, list[Any]] | None:
    return {} if workload.antialias else None


def build_dataset(workload: Workload, **options: Any) -> Any:
    options["min_after_dequeue"] = workload.buffer - 1
    features: dict[str, Any] = dict(workload.columns)
    if workload.kind == "csv":
        return CSVDataset(workload.files, features, header=True, **options)
    if workload.kind == "tsv":
        features = dict.fromkeys(features, tfr.Fixed("int64", default=0))
        features |= dict.fromkeys(workload.category_names, tfr.Hashed(BUCKETS))
        return CSVDataset(workload.files, features, header=False, delimiter="\t", quote=None, **options)
    if workload.kind == "fixed":
        fields = {"label": Raw("uint8", to="int64"), "image": Raw("uint8", workload.shape)}
        return FixedLengthDataset(workload.files, fields, **options)
    if workload.kind == "raw":
        features["image"] = Raw("uint8", workload.shape)
    elif workload.kind == "jpeg":
        features["image"] = Image()
    elif workload.kind == "crops":
        features["image"] = tfr.RandomResizedCrop(workload.shape[1:])
    elif workload.kind == "tokens":
        features["tokens"] = VarLen("int64")
    features |= {name: tfr.Ragged("int64") for name in workload.list_names}
    return TFRecordDataset(workload.files, features, **options)


def batches(workload: Workload, settings: Settings, endless: bool) -> Iterator[dict[str, Any]]:
    batched_by, workers = settings.get("batched_by"), settings.get("workers", 0)
    options = {"threads": settings["threads"]} if "threads" in settings else {}
    dataset = build_dataset(workload, batch_size=None if batched_by else workload.batch_size, **options)
    loader = (tfr.DataLoader if batched_by == "tfr.DataLoader" else DataLoader)(
        dataset,
        batch_size=workload.batch_size if batched_by else None,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    for epoch in itertools.count() if endless else [0]:
        dataset.set_epoch(epoch)
        yield from loader


def size(batch: dict[str, Any]) -> int:
    return len(batch["label"])


def arrays(batch: dict[str, Any]) -> Arrays:
    return {name: tensor.numpy() for name, tensor in batch.items()}
