"""Finds the files that describe shards, folder by folder, and loads the indexes among them.

The second half checks the other way round: whether an index lists shards that should have been found, and were not.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Any

from torch_tfrecord.errors import DataError, MissingShardError, printable
from torch_tfrecord.index import tfds
from torch_tfrecord.index.files import IndexFile, Listing, load_index
from torch_tfrecord.storage.patterns import (
    HOW_TO_LEAVE_OUT,
    INDEX_SUFFIX,
    OFFSET_LIST_SUFFIXES,
    Files,
    find_shards,
    plain_name,
    series_of,
)
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.stores import map_requests

_SUFFIXES = (INDEX_SUFFIX, tfds.LABELS_SUFFIX, *OFFSET_LIST_SUFFIXES)


@dataclass(eq=False)
class Folder:
    """Shards, and the files that may describe them: those of one folder, or else all shards and the user's `index=`."""

    name: str | None  # as the shards' store spells it, or None for `index=`
    shards: list[Shard]
    files: list[Shard]  # indexes, offset lists and TFDS metadata
    indexes: list[IndexFile] = field(default_factory=list)  # those of `files` that may be our indexes, once loaded

    @property
    def given(self) -> bool:
        """Whether the files were given as `index=`."""
        return self.name is None

    def file(self, base: str) -> Shard | None:
        return next((file for file in self.files if file.entry.base == base), None)


def find_folders(shards: list[Shard], of_tfds: bool = False) -> list[Folder]:
    """List the folders that the shards lie in. With `of_tfds`, list the TFDS folders above those."""
    members: dict[tuple[str, str, str], list[Shard]] = defaultdict(list)
    for (store, name), group in groupby(shards, attrgetter("store", "tfds_folder" if of_tfds else "entry.folder")):
        if name is not None:
            members[name, store.origin, store.url(name)].extend(group)
    folders = [Folder(name, inside, []) for (name, *_), inside in members.items()]
    map_requests(_list_files, folders, any(folder.shards[0].store.remote for folder in folders))
    return folders


def _list_files(folder: Folder) -> None:
    def wanted(base: str) -> bool:
        return (base.endswith(_SUFFIXES) and base[0] != ".") or base in (tfds.INFO, tfds.FEATURES)

    store = folder.shards[0].store
    try:
        entries = store.children(folder.name or "", wanted)
    except (PermissionError, FileNotFoundError):  # reading a file does not need the right to list its folder
        return
    files = (entry for entry in sorted(entries) if not (entry.is_folder or entry.flaw))
    folder.files = [Shard(store, entry, store.path(entry.name)) for entry in files]


def with_indexes(folders: list[Folder], index: Files | None, storage_options: dict[str, Any] | None) -> list[Folder]:
    """Return the folders with their indexes loaded. If `index` is given, return one `Folder` for it instead."""
    if index is not None:
        shards = sorted((shard for folder in folders for shard in folder.shards), key=lambda shard: shard.number)
        folders = [Folder(None, shards, find_shards(index, storage_options, lambda base: base.startswith(".")))]
    suffix = INDEX_SUFFIX if index is None else ".json"
    folder_of = {file: folder for folder in folders for file in folder.files if file.entry.base.endswith(suffix)}
    for loaded in _load_all(list(folder_of)):
        folder_of[loaded.file].indexes.append(loaded)
    return folders


def _load_all(files: list[Shard]) -> list[IndexFile]:
    return map_requests(load_index, files, any(file.store.remote for file in files))


def one_index_lists(folders: list[Folder], shards: list[Shard]) -> bool:
    """Whether one index lists all these shards, as they are or under their names before they were compressed."""

    def has(listed: dict[str, Listing], shard: Shard) -> bool:
        base = shard.entry.base
        return _describes(listed[base], shard) if base in listed else plain_name(base) in listed

    for folder in folders:
        for index in folder.indexes:
            listed = {listing.name: listing for listing in index.listings}
            if index.content and all(has(listed, shard) for shard in shards):
                return True
    return False


def missing_shards(shards: list[Shard], folders: list[Folder], of_text: bool) -> Iterator[DataError]:
    """Yield an error for each shard that an index lists, and that the dataset should have but lacks.

    A listed shard that is not in the index's folder is no error in four cases:

    1. The user's patterns would not have matched it (`_would_be_found`).
    2. The file is there, and was left out on purpose (`_absent`).
    3. The whole index is left over from other data (`_absent`).
    4. The shard has moved to another of the dataset's folders (here).
    """
    if not folders[0].given:  # a searched folder may have lost all its shards
        lone = _load_all(list(shards[0].lone_indexes))
        folders = folders + [Folder(os.path.dirname(index.file.entry.name), [], [], [index]) for index in lone]
    absent = {folder: found for folder in folders if (found := list(_absent(folder, shards, of_text)))}
    if not absent:
        return
    # A moved shard has no index in its new folder, or one that lacks shards too, as when each disk has a copy of it.
    may_have_moved = defaultdict(list)
    for folder in folders:
        for shard in folder.shards:
            if folder in absent or not shard.counted_by:
                may_have_moved[shard.entry.base].append(shard)
    for found in absent.values():
        for listing, error in found:
            if not any(_describes(listing, shard) for shard in may_have_moved[listing.name]):
                yield error


def _absent(folder: Folder, shards: list[Shard], of_text: bool) -> Iterator[tuple[Listing, DataError]]:
    """Yield each listing whose shard should be in this folder and is not, with its error. `shards` is the dataset's."""
    present = {shard.entry.base for shard in folder.shards}
    if all(listing.name in present for index in folder.indexes for listing in index.listings):
        return
    present |= {name.rpartition(".")[0] for name in present}  # after `gzip a`, the file a.gz stands for a
    neighbours = _neighbours(folder)
    for index in folder.indexes:
        listed = {listing.name: listing for listing in index.listings if listing.is_text == of_text}
        lacking = [name for name in listed if name not in present and plain_name(name) not in present]
        wanted = {
            name: neighbour
            for name in lacking
            for neighbour in neighbours.get(_family(name) if folder.given else "", ())
            if _would_be_found(name, neighbour, listed)
        }
        if not wanted:
            continue
        first, neighbour = next(iter(wanted.items()))
        left_out = neighbour.store.readable_children(os.path.dirname(neighbour.entry.name), listed.__contains__)
        if left_out or len(lacking) < len(listed):  # some of the index's shards still exist
            output = f" --output {printable(index.file.path)}" if folder.given else ""
            fix = f" If it is gone for good, run `torch-tfrecord index --allow-missing{output}` on the others."
            if series_of(first):  # a new index would not help, since the names would still show the gap
                fix = ""
        elif _is_lost_part(first, neighbour, folder, shards):
            fix = " If it is gone for good, delete that index."
        else:  # the index is left over from other data
            continue
        for name in sorted(wanted.keys() - {entry.base for entry in left_out}):
            cause = f"this shard is missing: {printable(index.file.path)} lists it with {listed[name].records} records."
            path = wanted[name].beside(name)
            yield listed[name], MissingShardError(f"{cause} Restore it. {HOW_TO_LEAVE_OUT}{fix}", path=path)


def _neighbours(folder: Folder) -> dict[str, list[Shard]]:
    """Return one file for each way in which the folder's files were found, to ask what else that would have found.

    An `index=` may cover other folders too, so there a file speaks only for names of its `_family`, which is the key.
    Otherwise all are under the key "".
    """
    found: dict[str, dict[object, Shard]] = defaultdict(dict)
    for file in folder.shards or [folder.indexes[0].file]:
        found[_family(file.entry.base) if folder.given else ""][file.patterns, file.unnamed] = file
    return {family: list(files.values()) for family, files in found.items()}


def _would_be_found(name: str, neighbour: Shard, listed: dict[str, Listing]) -> bool:
    """Whether a file called `name` would have been found along with `neighbour`.

    If a command was passed every listed file that exists, we take it that a shell expanded a glob for all of them.
    """
    return neighbour.matches(name) or (neighbour.unnamed is not None and neighbour.unnamed.isdisjoint(listed))


def _is_lost_part(name: str, neighbour: Shard, folder: Folder, shards: list[Shard]) -> bool:
    """For an index whose shards are all gone: whether `name` was a part of this dataset, as `part1-*` beside `part0-*`.

    It was not if another series has taken its prefix, or if the user has left out other files of its family.
    """
    family, series = _family(name), series_of(name)
    if series and any(shard.entry.base.startswith(series.stem) for shard in folder.shards):
        return False
    if family in map(_family, neighbour.unnamed or ()):
        return False
    return any(_family(shard.entry.base) == family for shard in shards)


def _family(name: str) -> str:
    """Return what names share that differ only in their numbers: "part0-0" for "part12-003"."""
    return re.sub(r"\d+", "0", name)


def _describes(listing: Listing, shard: Shard) -> bool:
    return shard.size == listing.size and listing.is_of(shard)
