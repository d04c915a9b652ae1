"""The measurements of `benchmarks.preparing`, each in a process of its own."""

from __future__ import annotations

import time
from typing import Any

import torch_tfrecord as tfr
from benchmarks.workloads import Workload

_FILTERS: dict[str, dict[str, Any]] = {
    "sample by sample": {},
    "keys": {"keys": ["label"]},
    "batched": {"batched": True},
    "batched, keys": {"batched": True, "keys": ["label"]},
}


def _is_one_class(item: Any) -> Any:
    return item["label"] == 4  # which has 409 of the 4,096 images


def _is_in_first_half(item: Any) -> Any:
    return item["label"] < 5


def rate(workload: Workload, way: str, seconds: float) -> float:
    """The stored records a second, over whole passes. They are unshuffled, which is the quickest way to read."""
    # The JPEGs' labels are all different, so a hash makes ten classes of them.
    features = {"label": tfr.Hashed(10), "image": tfr.Image()} if workload.is_jpeg else workload.columns
    chain = dataset = tfr.TFRecordDataset(workload.files, features)
    keeps, share = (_is_one_class, 0.1) if workload.is_jpeg else (_is_in_first_half, 0.5)
    if way in _FILTERS:
        chain = dataset.filter(keeps, **_FILTERS[way])
    elif way == "split":
        chain, _ = dataset.split([0.5, 0.5], by="int_6")
    share = 1 if chain is dataset else share
    loader, passes, start = tfr.DataLoader(chain, workload.batch_size), 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds or not passes:
        if way == "statistics":
            samples = min(feature.count for feature in dataset.statistics().values())
        else:
            samples = sum(len(batch["label"]) for batch in loader)
        if abs(samples - share * len(dataset)) > 3 * len(dataset) ** 0.5:
            raise RuntimeError(f"{way}: expected about {share * len(dataset):.0f} samples, found {samples}.")
        passes += 1
    return passes * len(dataset) / elapsed
