"""Writing the samples of one of our datasets, which knows things that its samples do not show."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from torch_tfrecord.features import Feature, Features
from torch_tfrecord.writing.declared import Draft, is_writable
from torch_tfrecord.writing.values import as_value


def warn_of_ranks(samples: Any) -> None:
    if hasattr(samples, "_tfr_world_size") and (ranks := samples._tfr_world_size()) > 1:
        cause = f"The dataset is split over {ranks} ranks, so only this rank's share of it is written."
        fix = "Give it rank=0, world_size=1 to write it all, or copy its files with reshard."
        warnings.warn(f"{cause} {fix}", stacklevel=3)


def warn_of_batches(samples: Any) -> None:
    if hasattr(samples, "_makes_batches") and samples._makes_batches():
        cause = "The dataset makes batches, so each batch is written as one record."
        warnings.warn(f"{cause} For a record for each sample, leave out its batching.", stacklevel=3)


def kept_specs(samples: Any, first: Any, declared: Features) -> Features:
    """`declared`, and each of the dataset's own specs that still describes its samples: a transform may have run."""
    own = samples._head_features() if hasattr(samples, "_head_features") else getattr(samples, "features", None)
    if not isinstance(own, Mapping) or not isinstance(first, Mapping):
        return declared
    return {name: spec for name, spec in own.items() if _describes(spec, name, first)} | declared


def _describes(spec: Any, name: str, sample: Mapping[str, Any]) -> bool:
    if not isinstance(spec, Feature) or not is_writable(spec) or sample.get(name) is None:
        return False
    storage, value = spec.storage, sample[name]
    dtype, shape = storage.decoded
    item: Any = storage.item
    # A float list would round a CSV's float64, and a crop would be cropped again.
    if item.encoding == "text" or (item.encoding == "list" and dtype == "float64") or getattr(item, "crops", False):
        return False
    axes = storage.steps + storage.many
    try:
        Draft().put(name, value, storage)
        while axes and isinstance(value, list) and value:  # items of different shapes come as a list
            value, axes = value[0], axes - 1
        found = as_value(value)
    except (ValueError, TypeError):
        return False
    if found.dtype is None or storage.with_shape:
        return found.dtype in (None, dtype)
    sizes = found.array.shape[axes:]
    named = all(size in sample and int(sample[size]) in sizes for size in item.sized_by)
    shaped = shape is None or (
        len(shape) == len(sizes) and all(n in (-1, m) for n, m in zip(shape, sizes, strict=True))
    )
    return found.dtype == dtype and shaped and named
