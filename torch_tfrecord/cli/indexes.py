"""Our index files as they are stored, for the subcommands that check or renew them."""

from __future__ import annotations

import os
from collections import defaultdict

from torch_tfrecord.storage.index import BadIndex, Index, parse_index
from torch_tfrecord.storage.patterns import INDEX_SUFFIX
from torch_tfrecord.storage.shard import Shard


def by_folder(shards: list[Shard]) -> list[list[Shard]]:
    folders = defaultdict(list)
    for shard in shards:
        folders[os.path.dirname(shard.path)].append(shard)
    return list(folders.values())


def names_beside(shard: Shard) -> set[str]:
    return {entry.base for entry in shard.store.children(os.path.dirname(shard.entry.name))}


def files_beside(shard: Shard) -> list[Shard]:
    """The index files in a shard's folder."""
    store, folder = shard.store, os.path.dirname(shard.entry.name)
    entries = store.children(folder, lambda base: base.endswith(INDEX_SUFFIX) and not base.startswith("."))
    return [Shard(store, entry, store.path(entry.name)) for entry in sorted(entries) if not entry.is_folder]


def load(file: Shard) -> Index | BadIndex | None:
    """None for another program's JSON."""
    try:
        return parse_index(file.head(file.size), file.path)
    except BadIndex as error:
        return error
