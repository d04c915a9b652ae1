"""Shards that an index lists, that a glob or folder would have matched, and that are not there."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator

from torch_tfrecord.catalog.folders import Folder, IndexFile, fetch_each, load_index
from torch_tfrecord.catalog.index import Listing
from torch_tfrecord.errors import DataError, MissingShardError, printable
from torch_tfrecord.storage.patterns import MEANT, plain_name, series_of
from torch_tfrecord.storage.shard import Shard


def missing_shards(shards: list[Shard], folders: list[Folder], of_text: bool) -> Iterator[DataError]:
    lone = list(shards[0].lone_indexes) if not folders[0].given else []
    loaded = fetch_each(load_index, lone, any(file.store.remote for file in lone))
    folders = folders + [Folder(os.path.dirname(one.file.entry.name), [], [], [one]) for one in loaded]
    absent = [(folder, one) for folder in folders for one in _absent(folder, shards, of_text)]
    partial = {folder for folder, _ in absent}  # each disk may have a copy of the index
    by_name = defaultdict(list)
    for folder in folders if absent else ():
        for shard in folder.shards:
            if folder in partial or not shard.counted_by:
                by_name[shard.entry.base].append(shard)
    for _, (listing, error) in absent:
        if not any(_is_listed(shard, listing) for shard in by_name[listing.name]):  # or else it was moved
            yield error


def one_index_lists(folders: list[Folder], shards: list[Shard]) -> bool:
    """Whether they are all in one index, as they are now or before they were compressed."""
    indexes = (index.content for folder in folders for index in folder.indexes if index.content)

    def has(listed: dict[str, Listing], shard: Shard) -> bool:
        base = shard.entry.base
        return _is_listed(shard, listed[base]) if base in listed else plain_name(base) in listed

    listings = ({one.name: one for one in index.listings} for index in indexes)
    return any(all(has(listed, shard) for shard in shards) for listed in listings)


def _is_listed(shard: Shard, listing: Listing) -> bool:
    return shard.size == listing.size and listing.is_of(shard)


def _absent(folder: Folder, shards: list[Shard], of_text: bool) -> Iterator[tuple[Listing, DataError]]:
    """The listings that have no file in this folder, and that would have been among all the `shards`."""
    names = {shard.entry.base for shard in folder.shards}
    names |= {name.rpartition(".")[0] for name in names}  # `gzip a` leaves a.gz
    # An index that is kept elsewhere may be for other folders too, so only names like those found are asked for.
    family = _family if folder.given else lambda name: ""
    neighbours: dict[str, dict[object, Shard]] = defaultdict(dict)
    for shard in folder.shards or [folder.indexes[0].file]:
        neighbours[family(shard.entry.base)][shard.patterns, shard.unnamed] = shard
    for index in folder.indexes:
        listed = {one.name: one for one in _listings(index, of_text)}
        lacking = [name for name in listed if name not in names and plain_name(name) not in names]
        wanted = {
            name: shard
            for name in lacking
            for shard in neighbours[family(name)].values()
            if shard.matches(name) or (shard.unnamed is not None and shard.unnamed.isdisjoint(listed))
        }
        if not wanted:
            continue
        name, shard = next(iter(wanted.items()))
        passed_over = shard.store.readable_children(os.path.dirname(shard.entry.name), listed.__contains__)
        if passed_over or len(lacking) < len(listed):
            output = f" --output {printable(index.file.path)}" if folder.given else ""
            fix = f" If it is gone for good, run `torch-tfrecord index --allow-missing{output}` on the others."
            fix = "" if series_of(name) else fix  # their names would still show the gap
        elif _is_part(name, shard, folder, shards):
            fix = " If it is gone for good, delete that index."
        else:  # the index is left over from other data
            continue
        for name in sorted(wanted.keys() - {entry.base for entry in passed_over}):
            cause = f"this shard is missing: {printable(index.file.path)} lists it with {listed[name].records} records."
            yield listed[name], MissingShardError(f"{cause} Restore it. {MEANT}{fix}", path=wanted[name].beside(name))


def _is_part(name: str, neighbour: Shard, folder: Folder, shards: list[Shard]) -> bool:
    """Whether it is to the shards as `part1-*` is to `part0-*`, and no other series has taken its prefix."""
    family, series = _family(name), series_of(name)
    if series and any(shard.entry.base.startswith(series.stem) for shard in folder.shards):
        return False
    are_picked = family in map(_family, neighbour.unnamed or ())
    return not are_picked and any(_family(shard.entry.base) == family for shard in shards)


def _listings(index: IndexFile, of_text: bool) -> list[Listing]:
    return [one for one in index.content.listings if bool(one.layouts) == of_text] if index.content else []


def _family(name: str) -> str:
    return re.sub(r"\d+", "0", name)
