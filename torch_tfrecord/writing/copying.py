"""Writing the samples of one of our datasets, which knows things that its samples do not show."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch_tfrecord.features import Feature, Features
from torch_tfrecord.writing.declared import Draft, is_writable
from torch_tfrecord.writing.values import as_value


def refuse_rank_share(samples: Any) -> None:
    """A dataset that was given `rank=` is meant to be a share. Loaders and concatenations are looked into."""
    held = _attributes(samples)
    if "_tfr_placement" in held and held["_tfr_placement"].rank is None and (ranks := samples._tfr_world_size()) > 1:
        raise ValueError(
            f"The dataset is split over {ranks} ranks, so only this rank's share of it would be written. To write it "
            "all, give it rank=0, world_size=1 and write on one rank, or copy its files with reshard. To write each "
            "rank's share, give it rank= and world_size=, and give each rank a prefix of its own."
        )
    several = held.get("datasets")
    for inner in filter(_attributes, [held.get("dataset"), *(several if isinstance(several, list | tuple) else ())]):
        refuse_rank_share(inner)


def refuse_batches(samples: Any) -> None:
    if _makes_batches(samples):
        raise ValueError(
            "The samples are batches, so each batch would become one record. Leave out the batching (for a DataLoader, "
            "pass batch_size=None), or pass batched=True. If that is meant, write dataset.batch(n).map(dict)."
        )


def _makes_batches(samples: Any) -> bool:
    held = _attributes(samples)
    if "_tfr_placement" in held:
        return bool(samples._makes_batches())
    # What a loader with a collate_fn of the user's own makes is not known.
    if not getattr(held.get("collate_fn"), "__module__", "").startswith(("torch.", "torch_tfrecord.")):
        return False
    return held.get("batch_sampler") is not None or _makes_batches(held.get("dataset"))


def _attributes(samples: Any) -> Mapping[str, Any]:
    """`getattr` would find a table's columns too."""
    return getattr(samples, "__dict__", {})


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
    if found.untyped and found.dtype == "float32":  # the spec would round Python's floats, however large
        return False
    if found.dtype is None or storage.with_shape:
        return found.dtype in (None, dtype)
    sizes = found.array.shape[axes:]
    named = all(size in sample and int(sample[size]) in sizes for size in item.sized_by)
    shaped = shape is None or (
        len(shape) == len(sizes) and all(n in (-1, m) for n, m in zip(shape, sizes, strict=True))
    )
    return found.dtype == dtype and shaped and named
