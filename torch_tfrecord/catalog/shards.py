"""From what a user passes as `files` and `split` to TFRecord shards."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from torch_tfrecord.catalog.splits import SplitArgument
from torch_tfrecord.catalog.tfds import split_shards
from torch_tfrecord.errors import DataError
from torch_tfrecord.storage.patterns import (
    INDEX_SUFFIX,
    OFFSET_LIST_SUFFIXES,
    Files,
    as_paths,
    find_shards,
    is_tfrecord_sidecar,
)
from torch_tfrecord.storage.shard import Shard


def tfrecord_shards(
    files: Files,
    split: SplitArgument = None,
    storage_options: dict[str, Any] | None = None,
    compression: str | None = None,
) -> list[Shard]:
    files = as_paths(files)  # it may be an iterator
    if found := split_shards(files, split, storage_options):
        return [replace(shard, number=number, compression=compression) for number, shard in enumerate(found)]
    shards = find_shards(files, storage_options, is_tfrecord_sidecar, compression)
    first = shards[0]
    if first.entry.base.endswith((INDEX_SUFFIX, *OFFSET_LIST_SUFFIXES)) and re.match(rb'{\s*"|0 \d', first.head(16)):
        raise DataError("it is an index, not data. Pass the shards as files, and this as index=.", path=first.path)
    return shards


def whole_files(shards: list[Shard]) -> list[Shard]:
    """Each file once and whole, however many slices of a split lie in it."""
    files = {shard.path: shard for shard in shards}
    return [replace(shard, number=number, part=None) for number, shard in enumerate(files.values())]
