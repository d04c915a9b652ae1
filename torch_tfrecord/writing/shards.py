"""`write_shards`: from what users hold to a stream of payloads."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

from torch_tfrecord.errors import require_int
from torch_tfrecord.features import Features, as_features
from torch_tfrecord.storage.patterns import Path
from torch_tfrecord.threads import Promised, Workers
from torch_tfrecord.writing.copying import kept_specs, refuse_batches, refuse_rank_share
from torch_tfrecord.writing.encoding import Encoder
from torch_tfrecord.writing.series import Series
from torch_tfrecord.writing.tables import NullsAndEmpties, is_table, parts
from torch_tfrecord.writing.uneven import UnevenLists, UnevenTooLate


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
