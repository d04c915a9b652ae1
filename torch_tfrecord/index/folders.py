"""Shards that an index lists, that a glob or folder would have matched, and that are not there.

Finding and fetching the files that describe shards. Requests to an object store go side by side.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torch_tfrecord.errors import DataError, MissingShardError, printable
from torch_tfrecord.index import tfds
from torch_tfrecord.index.files import BadIndex, Index, Listing, parse_index
from torch_tfrecord.storage.patterns import (
    INDEX_SUFFIX,
    MEANT,
    OFFSET_LIST_SUFFIXES,
    Files,
    find_shards,
    plain_name,
    series_of,
)
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.threads import side_by_side

T = TypeVar("T")
U = TypeVar("U")
MAX_INDEX_BYTES = 2**27
_SUFFIXES = (INDEX_SUFFIX, tfds.LABELS_SUFFIX, *OFFSET_LIST_SUFFIXES)


class IndexFile(NamedTuple):
    """With neither content nor a flaw, it is another program's JSON."""

    file: Shard
    content: Index | None
    flaw: BadIndex | DataError | None = None  # it is damaged, or of a later release


@dataclass(eq=False)
class Folder:
    """Shards, and the files that may speak of them: those of one folder, or else those given as `index=`."""

    name: str | None  # as the shards' store knows it
    shards: list[Shard]
    files: list[Shard]
    indexes: list[IndexFile] = field(default_factory=list)

    @property
    def given(self) -> bool:
        return self.name is None

    def file(self, base: str) -> Shard | None:
        return next((file for file in self.files if file.entry.base == base), None)

    def all_names(self) -> set[str]:
        return {entry.base for entry in self.shards[0].store.children(self.name or "")}


def fetch_each(function: Callable[[T], U], items: list[T], remote: bool) -> list[U]:
    """A local disk answers sooner than a thread starts."""
    return list(side_by_side(function, items) if remote else map(function, items))


def find_folders(shards: list[Shard], of_tfds: bool = False) -> list[Folder]:
    """The shards' own folders, or the TFDS folders above them."""
    members = defaultdict(list)
    for shard in shards:
        name = shard.tfds_folder if of_tfds else os.path.dirname(shard.entry.name)
        if name is not None:
            members[name, shard.store.origin, shard.store.url(name)].append(shard)
    folders = [Folder(name, own, []) for (name, *_), own in members.items()]
    fetch_each(_list, folders, any(shard.store.remote for shard in shards))
    return folders


def _list(folder: Folder) -> None:
    def wanted(base: str) -> bool:
        return (base.endswith(_SUFFIXES) and base[0] != ".") or base in (tfds.INFO, tfds.FEATURES)

    store = folder.shards[0].store
    try:
        entries = store.children(folder.name or "", wanted)
    except (PermissionError, FileNotFoundError):  # reading a file does not need the right to list its folder
        return
    folder.files = [
        Shard(store, one, store.path(one.name)) for one in sorted(entries) if not (one.is_folder or one.flaw)
    ]


def find_indexes(folders: list[Folder], index: Files | None, storage_options: dict[str, Any] | None) -> list[Folder]:
    """The folders with their indexes read, or else all their shards with the given indexes."""
    if index is not None:
        shards = sorted((shard for folder in folders for shard in folder.shards), key=lambda shard: shard.number)
        folders = [Folder(None, shards, find_shards(index, storage_options, lambda base: base.startswith(".")))]
    suffix = INDEX_SUFFIX if index is None else ".json"
    owners = {file: folder for folder in folders for file in folder.files if file.entry.base.endswith(suffix)}
    for found in fetch_each(load_index, list(owners), any(file.store.remote for file in owners)):
        owners[found.file].indexes.append(found)
    return folders


def load_index(file: Shard) -> IndexFile:
    try:
        return IndexFile(file, parse_index(read_whole(file), file.path))
    except OSError:  # a passing failure of the store must not leave the ranks with different counts
        raise
    except (BadIndex, DataError) as flaw:
        return IndexFile(file, None, flaw)


def read_whole(file: Shard) -> bytes:
    if file.size > MAX_INDEX_BYTES:
        raise BadIndex(f"it is larger than {MAX_INDEX_BYTES >> 20} MiB")
    try:
        return file.head(file.size)
    except (PermissionError, FileNotFoundError) as error:
        raise BadIndex(f"it cannot be opened ({error.strerror or 'it is gone'})") from None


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
