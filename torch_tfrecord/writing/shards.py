"""`write_shards`: from the samples, tables or dataset that a user holds to a series of shards."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

from torch_tfrecord.errors import require_int
from torch_tfrecord.features import Feature, Features, as_features
from torch_tfrecord.storage.patterns import Path
from torch_tfrecord.threads import Promised, ThreadPool
from torch_tfrecord.writing.encoding import Encoder
from torch_tfrecord.writing.series import Series
from torch_tfrecord.writing.tables import NullsAndEmpties, UnevenLists, UnevenTooLate, is_table, table_parts
from torch_tfrecord.writing.values import ExampleBuilder, as_value, is_writable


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
    """Write samples as TFRecord shards with an index, and return the shards' paths.

    The index keeps each feature's spec, so values come back from `TFRecordDataset` with their dtypes and shapes. A
    value that cannot be stored is a `FeatureError`. Earlier shards of the same prefix are replaced once the new ones
    are whole, and stay as they were after an error.

    Args:
        prefix: A path or an fsspec URL. The shards are `<prefix>-00000-of-0000N`, and the index is
            `<prefix>.index.json`. Folders are made as needed.
        samples: An iterable of dicts, protobuf messages or bytes, which is read once. Nested dicts get names joined by
            `/`. It may also be one of our datasets, a pandas or Arrow table, or an iterable of tables.
        num_shards: Write so many shards, whose counts differ by one at most. Samples with no `len()` are counted
            through a temporary file.
        records_per_shard: Put so many records in each shard but the last. With neither this nor `num_shards`, a shard
            holds about 256 MiB of records.
        features: Specs for some or all of the names. Each of those features is stored so that its spec reads it back.
            The specs of the others follow from their values.
        compression: `"gzip"`, `"zlib"` or None. The shards' names get no suffix.
        threads: How many threads compress, and encode images as PNG. They never change the bytes.
        batched: Each dict holds columns: arrays, tensors or lists with a value for each row.
        storage_options: Passed to fsspec, for a URL.

    Example:
        >>> samples = ({"image": np.full((3, 8, 8), n, np.uint8), "label": n} for n in range(5))
        >>> tfr.write_shards("out/train", samples, records_per_shard=3)
        ['out/train-00000-of-00002', 'out/train-00001-of-00002']
        >>> next(iter(tfr.TFRecordDataset("out/train-*")))["image"].shape
        torch.Size([3, 8, 8])
    """
    series = Series(prefix, num_shards, records_per_shard, compression, storage_options)
    declared = {} if features is None else as_features(features)
    require_int("threads", threads, 0)
    if isinstance(samples, Mapping) and not batched:
        raise TypeError("samples is one dict. Pass an iterable of dicts, or batched=True if it holds columns.")
    _refuse_rank_share(samples)
    if not batched and _makes_batches(samples):
        raise ValueError(
            "The samples are batches, so each batch would become one record. Leave out the batching (for a DataLoader, "
            "pass batch_size=None), or pass batched=True. If that is meant, write dataset.batch(n).map(dict)."
        )
    uneven = UnevenLists(declared)
    while True:
        specs_before = len(uneven.specs)
        try:
            return _write(series, samples, declared, uneven, threads, batched)
        except UnevenTooLate:
            # A table or a list of tables can be written again from its start, with the spec that `uneven` has found.
            tables = samples if isinstance(samples, list | tuple) else [samples]
            if len(uneven.specs) == specs_before or not all(map(is_table, tables)):
                raise


def _write(
    series: Series, samples: Any, declared: Features, uneven: UnevenLists, threads: int, batched: bool
) -> list[str]:
    with series, closing(ThreadPool(threads)) as pool:
        items = iter([samples] if is_table(samples) or isinstance(samples, Mapping) else samples)
        first = list(itertools.islice(items, 1))
        items = itertools.chain(first, items)
        items_are_tables = batched or any(map(is_table, first))
        records: Iterator[Any]
        if items_are_tables:
            encoder = Encoder(declared, pool)
            records = itertools.chain.from_iterable(_encode_tables(encoder, items, NullsAndEmpties(declared), uneven))
        else:
            kept = _specs_of_dataset(samples, first[0]) if first else {}
            encoder = Encoder(kept | declared, pool)
            records = map(encoder.encode, items)
        if threads and encoder.encodes_images:
            records = pool.in_order(records)
        len_is_count = is_table(samples) or not items_are_tables
        return series.write(records, lambda: _length(samples) if len_is_count else None, encoder.features, pool)


def _encode_tables(
    encoder: Encoder, tables: Iterator[Any], nulls: NullsAndEmpties, uneven: UnevenLists
) -> Iterator[Iterable[Promised]]:
    """Yield the records of the tables' rows, some at a time."""
    for table in tables:
        for part in map(nulls.fill, table_parts(table)):
            yield from encoder.encode_table(part, uneven.specs_for(part))


def _length(samples: Any) -> int | None:
    try:
        return len(samples)
    except TypeError:
        return None


# One of our datasets knows things that its samples do not show. Its class cannot be imported without torch, so the
# functions below recognise it, and torch's loaders, by their attributes.


def _attributes(samples: Any) -> Mapping[str, Any]:
    """Return an object's attributes by name. `getattr` would also find the columns of a DataFrame."""
    return getattr(samples, "__dict__", {})


def _refuse_rank_share(samples: Any) -> None:
    """Refuse a dataset that gives only this rank's share, unless the user asked for that share with `rank=`.

    The datasets inside a loader or a concatenation are checked too.
    """
    attributes = _attributes(samples)
    rank_not_given = "_tfr_placement" in attributes and attributes["_tfr_placement"].rank is None
    if rank_not_given and (ranks := samples._tfr_world_size()) > 1:
        raise ValueError(
            f"The dataset is split over {ranks} ranks, so only this rank's share of it would be written. To write it "
            "all, give it rank=0, world_size=1 and write on one rank, or copy its files with reshard. To write each "
            "rank's share, give it rank= and world_size=, and give each rank a prefix of its own."
        )
    several = attributes.get("datasets")
    inner = [attributes.get("dataset"), *(several if isinstance(several, list | tuple) else ())]
    for dataset in filter(_attributes, inner):
        _refuse_rank_share(dataset)


def _makes_batches(samples: Any) -> bool:
    """Whether `samples` is a dataset or a loader that is known to give batches."""
    attributes = _attributes(samples)
    if "_tfr_placement" in attributes:
        return bool(samples._makes_batches())
    # A collate_fn of the user's own may return anything.
    if not getattr(attributes.get("collate_fn"), "__module__", "").startswith(("torch.", "torch_tfrecord.")):
        return False
    return attributes.get("batch_sampler") is not None or _makes_batches(attributes.get("dataset"))


def _specs_of_dataset(samples: Any, first: Any) -> Features:
    """Return those of a dataset's specs that describe its first sample. A transform may have changed some features."""
    specs = samples._head_features() if hasattr(samples, "_head_features") else getattr(samples, "features", None)
    if not isinstance(specs, Mapping) or not isinstance(first, Mapping):
        return {}
    return {name: spec for name, spec in specs.items() if _describes(spec, name, first)}


def _describes(spec: Any, name: str, sample: Mapping[str, Any]) -> bool:
    """Whether `sample[name]`, stored by `spec`, would read back unchanged."""
    if not isinstance(spec, Feature) or not is_writable(spec) or sample.get(name) is None:
        return False
    storage, value = spec.storage, sample[name]
    dtype, shape = storage.decoded
    item: Any = storage.element
    # An id cannot be stored as its text, a float list would round a CSV's float64, and a crop would be cropped again.
    if item.encoding == "text" or (item.encoding == "list" and dtype == "float64") or getattr(item, "crops", False):
        return False
    list_axes = storage.steps + storage.many  # the leading axes, which may have any length
    try:
        ExampleBuilder().put(name, value, storage)
        while list_axes and isinstance(value, list) and value:  # values of different shapes come as a list
            value, list_axes = value[0], list_axes - 1
        found = as_value(value)
    except (ValueError, TypeError):
        return False
    if found.untyped and found.dtype == "float32":  # the spec would round Python's floats, however large
        return False
    if found.dtype is None or storage.with_shape:
        return found.dtype in (None, dtype)
    sizes = found.array.shape[list_axes:]
    named_sizes_fit = all(size in sample and int(sample[size]) in sizes for size in item.sized_by)
    shape_fits = shape is None or (
        len(shape) == len(sizes) and all(wanted in (-1, size) for wanted, size in zip(shape, sizes, strict=True))
    )
    return found.dtype == dtype and shape_fits and named_sizes_fit
