"""From what a user passes as `files` and `split` to TFRecord shards."""

from __future__ import annotations

import os
import posixpath
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch_tfrecord.catalog.missing import one_index_lists
from torch_tfrecord.catalog.sidecars import Sidecars, read_sidecars
from torch_tfrecord.catalog.splits import SplitArgument
from torch_tfrecord.catalog.tfds import INFO, split_shards
from torch_tfrecord.errors import DataError
from torch_tfrecord.storage.patterns import (
    INDEX_SUFFIX,
    OFFSET_LIST_SUFFIXES,
    Files,
    as_paths,
    find_shards,
    is_tfrecord_sidecar,
    series_of,
    series_problems,
)
from torch_tfrecord.storage.shard import Shard


def tfrecord_shards(
    files: Files,
    split: SplitArgument = None,
    storage_options: dict[str, Any] | None = None,
    compression: str | None = None,
    complete: bool = True,
    index: Files | None = None,
) -> list[Shard]:
    """`complete` is as in `find_shards`. An index may show that one series is spread over folders."""
    files = as_paths(files)  # it may be an iterator
    if found := split_shards(files, split, storage_options):
        return [replace(shard, number=number, compression=compression) for number, shard in enumerate(found)]
    shards = find_shards(files, storage_options, is_tfrecord_sidecar, compression, complete=False)
    first = shards[0]
    if first.entry.base.endswith((INDEX_SUFFIX, *OFFSET_LIST_SUFFIXES)) and re.match(rb'{\s*"|0 \d', first.head(16)):
        raise DataError("it is an index, not data. Pass the shards as files, and this as index=.", path=first.path)
    if complete and next(series_problems(shards), None):
        sidecars = read_sidecars([replace(shard) for shard in shards], index, storage_options)  # a killed writer raises
        for problem in series_problems(shards, partial(one_index_lists, sidecars.folders)):
            raise problem
    return shards


def shard_problems(shards: list[Shard], sidecars: Sidecars) -> list[DataError]:
    """Each shard that is missing, by its series or an index, or is of a second series."""
    found = *series_problems(shards, partial(one_index_lists, sidecars.folders)), *sidecars.missing
    return list({problem.path: problem for problem in found}.values())


def require_indexed_records(shards: list[Shard], storage_options: dict[str, Any] | None) -> None:
    """For readers that need no index. One file by its name is worth a listing of its folder if empty or of TFDS."""
    first = shards[0]
    if len(shards) > 1 or first.patterns or not first.size or _is_of_tfds(first):
        sidecars = read_sidecars(shards, None, storage_options)
        for loss in (*sidecars.missing, *sidecars.shrunk):
            raise loss


def _is_of_tfds(shard: Shard) -> bool:
    with suppress(PermissionError):
        info = posixpath.join(os.path.dirname(shard.entry.name), INFO)
        return bool(shard.tfds_folder or (series_of(shard.entry.base) and shard.store.entry(info)))
    return False


def whole_files(shards: list[Shard]) -> list[Shard]:
    """Each file once and whole, however many slices of a split lie in it."""
    files = {shard.path: shard for shard in shards}
    return [replace(shard, number=number, part=None) for number, shard in enumerate(files.values())]
