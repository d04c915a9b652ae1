"""Finding and fetching the files that describe shards. Requests to an object store go side by side."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torch_tfrecord.catalog import tfds
from torch_tfrecord.catalog.index import BadIndex, Index, parse_index
from torch_tfrecord.errors import DataError
from torch_tfrecord.storage.patterns import INDEX_SUFFIX, OFFSET_LIST_SUFFIXES, Files, find_shards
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
