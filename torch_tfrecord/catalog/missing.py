"""Shards that an index lists, that a glob or folder would have matched, and that are not there."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator

from torch_tfrecord.catalog.folders import Folder, IndexFile, fetch_each, load_index
from torch_tfrecord.catalog.index import Listing
from torch_tfrecord.errors import DataError, MissingShardError, printable
from torch_tfrecord.storage.series import MEANT
from torch_tfrecord.storage.shard import Shard


def missing_shards(shards: list[Shard], folders: list[Folder], of_text: bool) -> Iterator[DataError]:
    by_name = defaultdict(list)
    for shard in shards:
        by_name[shard.entry.base].append(shard)
    lone = list(shards[0].lone_indexes) if not folders[0].given else []
    loaded = fetch_each(load_index, lone, any(file.store.remote for file in lone))
    absent = [one for folder in folders for one in _absent(folder, of_text)]
    absent += [(one.file, listing, one.file) for one in loaded for listing in _listings(one, of_text)]
    for index, listing, neighbour in absent:
        unindexed = (shard for shard in by_name[listing.name] if not shard.counted_by)
        was_moved = (shard.size == listing.size and listing.is_of(shard) for shard in unindexed)
        if neighbour.matches(listing.name) and not any(was_moved):
            cause = f"this shard is missing: {printable(index.path)} lists it with {listing.records} records."
            fix = f"Restore it. {MEANT} If it is gone for good, run `torch-tfrecord index`, or delete the index."
            yield MissingShardError(f"{cause} {fix}", path=neighbour.beside(listing.name))


def _listings(index: IndexFile, of_text: bool) -> list[Listing]:
    return [one for one in index.content.listings if bool(one.layouts) == of_text] if index.content else []


def _absent(folder: Folder, of_text: bool) -> Iterator[tuple[Shard, Listing, Shard]]:
    """Each index file and listing that has no shard, with a shard for each pattern that might have found it."""
    names = {shard.entry.base for shard in folder.shards}
    names |= {name.rpartition(".")[0] for name in names}  # `gzip a` leaves a.gz
    # An index that is kept elsewhere may be for other folders too, so only names like those found are asked for.
    family = _family if folder.given else lambda name: ""
    neighbours: dict[str, dict[tuple[str, ...], Shard]] = defaultdict(dict)
    for shard in folder.shards:
        neighbours[family(shard.entry.base)][shard.patterns] = shard
    for index in folder.indexes:
        for listing in _listings(index, of_text):
            if listing.name not in names:
                yield from ((index.file, listing, shard) for shard in neighbours[family(listing.name)].values())


def _family(name: str) -> str:
    return re.sub(r"\d+", "0", name)
