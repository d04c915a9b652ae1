"""torch_tfrecord, through its public interface and with its checks on."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from benchmarks.contenders import Settings
from benchmarks.content import Arrays
from benchmarks.workloads import Workload
from torch_tfrecord import CSVDataset, FixedLengthDataset, Image, Raw, TFRecordDataset, VarLen, backend

if backend() != "native":
    raise ImportError("The benchmark measures torch_tfrecord's C core, which is not in use.")


def choices(workload: Workload) -> dict[str, list[Any]]:
    return {"threads": [workload.threads]}


def build_dataset(workload: Workload, **options: Any) -> Any:
    options["min_after_dequeue"] = workload.buffer - 1
    features: dict[str, Any] = dict(workload.columns)
    if workload.kind == "csv":
        return CSVDataset(workload.files, features, header=True, **options)
    if workload.kind == "fixed":
        layout = {"label": Raw("uint8", to="int64"), "image": Raw("uint8", workload.shape)}
        return FixedLengthDataset(workload.files, layout, **options)
    if workload.kind == "raw":
        features["image"] = Raw("uint8", workload.shape)
    elif workload.kind == "jpeg":
        features["image"] = Image()
    elif workload.kind == "tokens":
        features["tokens"] = VarLen("int64")
    return TFRecordDataset(workload.files, features, **options)


def batches(workload: Workload, settings: Settings, endless: bool) -> Iterator[dict[str, Any]]:
    drop_in, workers = settings.get("batched_by") == "DataLoader", settings.get("workers", 0)
    dataset = build_dataset(workload, batch_size=None if drop_in else workload.batch_size, threads=settings["threads"])
    loader = DataLoader(
        dataset,
        batch_size=workload.batch_size if drop_in else None,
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
