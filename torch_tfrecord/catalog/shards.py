"""From what a user passes as `files` and `split` to TFRecord shards."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from torch_tfrecord.catalog.sidecars import read_sidecars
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
from torch_tfrecord.storage.series import series_problems
from torch_tfrecord.storage.shard import Shard


def tfrecord_shards(
    files: Files,
    split: SplitArgument = None,
    storage_options: dict[str, Any] | None = None,
    compression: str | None = None,
    complete: bool = True,
) -> list[Shard]:
    """`complete` is as in `find_shards`."""
    files = as_paths(files)  # it may be an iterator
    if found := split_shards(files, split, storage_options):
        return [replace(shard, number=number, compression=compression) for number, shard in enumerate(found)]
    shards = find_shards(files, storage_options, is_tfrecord_sidecar, compression, complete=False)
    first = shards[0]
    if first.entry.base.endswith((INDEX_SUFFIX, *OFFSET_LIST_SUFFIXES)) and re.match(rb'{\s*"|0 \d', first.head(16)):
        raise DataError("it is an index, not data. Pass the shards as files, and this as index=.", path=first.path)
    if complete and (problem := next(series_problems(shards), None)):
        read_sidecars(shards, None, storage_options)  # which raises if a killed writer is the cause
        raise problem
    return shards


def require_indexed_records(shards: list[Shard], storage_options: dict[str, Any] | None) -> None:
    """For readers that use no index. One file by its name is not worth a listing of its folder, unless it is empty."""
    if len(shards) > 1 or shards[0].patterns or not shards[0].size:
        sidecars = read_sidecars([replace(shard) for shard in shards], None, storage_options)
        for loss in (*sidecars.missing, *sidecars.shrunk):
            raise loss


def whole_files(shards: list[Shard]) -> list[Shard]:
    """Each file once and whole, however many slices of a split lie in it."""
    files = {shard.path: shard for shard in shards}
    return [replace(shard, number=number, part=None) for number, shard in enumerate(files.values())]
