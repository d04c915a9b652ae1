"""`write_shards`: from what users hold to a stream of payloads.

Writing the samples of one of our datasets, which knows things that its samples do not show.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

from torch_tfrecord.errors import require_int
from torch_tfrecord.features import Feature, Features, as_features
from torch_tfrecord.storage.patterns import Path
from torch_tfrecord.threads import Promised, Workers
from torch_tfrecord.writing.encoding import Encoder
from torch_tfrecord.writing.series import Series
from torch_tfrecord.writing.specs import Draft, is_writable
from torch_tfrecord.writing.tables import NullsAndEmpties, UnevenLists, UnevenTooLate, is_table, parts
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


def write_shards(
    prefix: Path,
    samples: Iterable[Any],
    *,
    num_shards: int | None = None,
    records_per_shard: int | None = None,
    features: Mapping[str, Any] | None = None,
    compression: str | None = None,
    threads: int = 0,
    batched: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> list[str]:
    """Write `<prefix>-00000-of-0000N` and `<prefix>.index.json`, and return the shards' paths.

        write_shards("data/train", ({"image": image, "label": label} for image, label in pairs))

    Samples are dicts, protobuf messages or bytes. `samples` may also be a pandas or Arrow table, or an iterable of
    them; with `batched`, each dict holds columns. Values come back from `TFRecordDataset` with the same dtypes and
    shapes; `features` chooses how some are stored and read instead.

    Shards hold about 256 MiB unless `num_shards` or `records_per_shard` is given. `threads` compress, and encode
    images. `prefix` may be an fsspec URL. Earlier shards of the same prefix go when the new ones are whole.
    """
    series = Series(prefix, num_shards, records_per_shard, compression, storage_options)
    declared = {} if features is None else as_features(features)
    require_int("threads", threads, 0)
    if isinstance(samples, Mapping) and not batched:
        raise TypeError("samples is one dict. Pass an iterable of dicts, or batched=True if it holds columns.")
    refuse_rank_share(samples)
    if not batched:
        refuse_batches(samples)
    uneven = UnevenLists(declared)
    while True:
        known = len(uneven.specs)
        try:
            return _write(series, samples, declared, uneven, threads, batched)
        except UnevenTooLate:  # tables that are all at hand are written again, with what `uneven` has learned
            tables = samples if isinstance(samples, list | tuple) else [samples]
            if len(uneven.specs) == known or not all(map(is_table, tables)):
                raise


def _write(
    series: Series, samples: Any, declared: Features, uneven: UnevenLists, threads: int, batched: bool
) -> list[str]:
    with series, closing(Workers(threads)) as workers:
        items = iter([samples] if is_table(samples) or isinstance(samples, Mapping) else samples)
        first = list(itertools.islice(items, 1))
        items, in_tables = itertools.chain(first, items), batched or any(map(is_table, first))
        payloads: Iterator[Any]
        if in_tables:
            encoder = Encoder(declared, workers)
            payloads = itertools.chain.from_iterable(_lots(encoder, items, NullsAndEmpties(declared), uneven))
        else:
            encoder = Encoder(kept_specs(samples, first[0], declared) if first else declared, workers)
            payloads = map(encoder.encode, items)
        if threads and encoder.encodes_images:
            payloads = workers.in_order(payloads)
        counted = is_table(samples) or not in_tables
        return series.write(payloads, lambda: _length(samples) if counted else None, encoder.features, workers)


def _length(samples: Any) -> int | None:
    try:
        return len(samples)
    except TypeError:
        return None


def _lots(
    encoder: Encoder, tables: Iterator[Any], nulls: NullsAndEmpties, uneven: UnevenLists
) -> Iterator[Iterable[Promised]]:
    for table in tables:
        for part in map(nulls.settled, parts(table)):
            yield from encoder.encode_table(part, uneven.specs_for(part))
