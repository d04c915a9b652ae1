"""Count the records of TFRecord shards, and write an index so that datasets need not."""

from __future__ import annotations

import argparse
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from torch_tfrecord.cli import indexes
from torch_tfrecord.cli.inputs import add_files, find_tfrecords, format_by_name
from torch_tfrecord.cli.output import counted, say, say_json
from torch_tfrecord.cli.samples import holes
from torch_tfrecord.errors import BadRow, CorruptRecordError, DataError, printable
from torch_tfrecord.features import Features
from torch_tfrecord.formats.example import ExampleDecoder
from torch_tfrecord.formats.tfrecord import MAX_RECORD_BYTES, PayloadCodec
from torch_tfrecord.records import OFFSET, Records
from torch_tfrecord.storage.index import (
    UNKNOWN_FEATURES,
    BadIndex,
    Index,
    Listing,
    dump_index,
    is_plausible,
    listing_of,
)
from torch_tfrecord.storage.patterns import INDEX_SUFFIX, find_shards
from torch_tfrecord.storage.scan import read_in_parallel
from torch_tfrecord.storage.shard import Shard, SparseOffsets
from torch_tfrecord.storage.sidecars import read_sidecars
from torch_tfrecord.writing.files import local_path, sync_folder, write_file

_SERIES = re.compile(r"([^.].*?)[-_.]?\d+-of-\d+.*", re.DOTALL)
_ELSEWHERE = f"Pass --output FILE{INDEX_SUFFIX}, and give that file to the dataset as index=."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="write one index here, and not beside the shards")
    parser.add_argument("--allow-damage", action="store_true", help="count each damaged place as one record")


def run(arguments: argparse.Namespace) -> int:
    shards = find_tfrecords(arguments)
    if (format := format_by_name(shards)) != "tfrecord":
        fix = "Pass scan=True to the dataset" + (", or run `torch-tfrecord convert csv`." if format == "csv" else ".")
        raise DataError(f"only TFRecord files have an index. {fix}", path=shards[0].path)
    sidecars = read_sidecars(shards, None, arguments.storage_options)
    targets = _elsewhere(shards, arguments.output) if arguments.output else _beside(shards)
    codec = PayloadCodec(
        [shard.uncounted() for shard in shards], min(arguments.max_record_bytes or MAX_RECORD_BYTES, 2**60)
    )
    consume = partial(_listing, codec, arguments.allow_damage)
    listings = read_in_parallel(codec.shards, codec.framer, codec.opener, consume, "Indexing")
    written = []
    for path, (kept, members) in targets.items():
        known = [sidecars.features.get(shard.number) for shard in members]
        features = kept.features or next(filter(None, known), None)
        unsure = [shard for shard, own in zip(members, known, strict=True) if own != features]
        if features and not _all_hold(unsure, features):
            cause = f"{printable(path)} now has no features, because the shards no longer all hold the same ones."
            warnings.warn(f"{cause} Arrays may come flat or as bytes: pass features= to the dataset.", stacklevel=1)
            features = None
        fresh = [listings[shard.number] for shard in members]
        write_file(path, dump_index(Index(sorted(kept.listings + fresh, key=lambda one: one.name), features)))
        sync_folder(os.path.dirname(path))
        written.append((path, len(fresh), sum(listing.records for listing in fresh)))
    if arguments.json:
        say_json({"indexes": [dict(zip(("path", "shards", "records"), one, strict=True)) for one in written]})
        return 0
    for path, count, records in written:
        say(f"{path}: {counted(records, 'record')} in {counted(count, 'shard')}")
    return 0


def _listing(codec: PayloadCodec, allow_damage: bool, shard: Shard, chunks: Iterator[Records]) -> Listing:
    offsets, damaged = SparseOffsets(), False
    for records in chunks:
        offsets.add(records.table[:, OFFSET])
        if not damaged and (bad := holes(records)):
            damaged, error = True, codec.locate(records, bad[0])
            if not allow_damage:
                raise CorruptRecordError(f"{error} No index was written: --allow-damage writes one all the same.")
            warnings.warn(str(error), stacklevel=1)
    if not is_plausible(offsets.count, shard.size, shard.compression == "none"):
        raise CorruptRecordError("it holds no records to index. Restore it, or leave it out.", path=shard.path)
    return listing_of(shard, offsets)


# For each index to write: what it says of other shards and goes on saying, and the shards that it is renewed for.
_Targets = dict[str, tuple[Index, list[Shard]]]


def _elsewhere(shards: list[Shard], output: str) -> _Targets:
    path = local_path(output)
    if not path.endswith(".json"):
        raise ValueError(f"--output must end in .json, as in train{INDEX_SUFFIX}.")
    if os.path.isfile(path) and indexes.load(find_shards(path)[0]) is None:
        raise DataError("it is not one of our indexes. Choose another name.", path=path)
    return {path: (Index([]), shards)}


def _beside(shards: list[Shard]) -> _Targets:
    """An index that lists a shard is renewed, so that no stale one is left to contradict the new."""
    targets: _Targets = {}
    for members in indexes.by_folder(shards):
        folder = os.path.dirname(members[0].path)
        if members[0].store.remote or not os.access(folder or ".", os.W_OK):
            raise DataError(f"an index cannot be written there. {_ELSEWHERE}", path=folder or ".")
        stored = {file.entry.base: indexes.load(file) for file in indexes.files_beside(members[0])}
        others = indexes.names_beside(members[0]) - {shard.entry.base for shard in members}
        assigned = _assign(members, {name: index for name, index in stored.items() if isinstance(index, Index)})
        for name, own in assigned.items():
            path, old = os.path.join(folder, name), stored.get(name, Index([]))
            if old is None:
                raise DataError(f"this file is in the way, and is not one of our indexes. {_ELSEWHERE}", path=path)
            old = old if isinstance(old, Index) else Index([])
            if old.unknown_features:
                raise DataError(f"{UNKNOWN_FEATURES}, or delete the index.", path=path)
            targets[path] = Index([one for one in old.listings if one.name in others], old.features), own
        for name in sorted(stored.keys() - assigned.keys()):
            if isinstance(stored[name], BadIndex):
                cause = f"{printable(os.path.join(folder, name))} is damaged, and may be for other shards."
                warnings.warn(f"{cause} Index those too, or delete it.", stacklevel=1)
    return targets


def _assign(shards: list[Shard], stored: dict[str, Index]) -> dict[str, list[Shard]]:
    """The shards of one folder, by the name of their index."""
    listed = defaultdict(list)
    for name, index in stored.items():
        for listing in index.listings:
            listed[listing.name].append(name)
    assigned = defaultdict(list)
    for shard in shards:
        base = shard.entry.base
        series = _SERIES.fullmatch(base)
        stem = series[1] if series else base.lstrip(".") if len(shards) == 1 else "shards"
        for name in dict.fromkeys(listed[base] or [stem + INDEX_SUFFIX]):
            assigned[name].append(shard)
    return assigned


def _all_hold(shards: list[Shard], features: Features) -> bool:
    """Whether features that were stored for other files, or for earlier versions of these, still read them."""
    decoder = ExampleDecoder(features, strict=True)
    try:
        for shard in shards:
            for records in PayloadCodec([shard.uncounted()]).sample():
                decoder.decode(records.take(slice(16)))
                break
    except BadRow:
        return False
    return True
