"""From what a user passes as `files` and `split` to TFRecord shards.

The names of a dataset's classes, from our index or TFDS's metadata.
"""

from __future__ import annotations

import json
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch_tfrecord.errors import DataError
from torch_tfrecord.index import tfds
from torch_tfrecord.index.files import BadIndex
from torch_tfrecord.index.folders import Folder, fetch_each, one_index_lists, read_whole
from torch_tfrecord.index.lookup import Indexes, read_indexes
from torch_tfrecord.index.tfds import INFO, SplitArgument, split_shards
from torch_tfrecord.storage.patterns import (
    INDEX_SUFFIX,
    OFFSET_LIST_SUFFIXES,
    Files,
    as_paths,
    find_shards,
    is_tfrecord_metadata,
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
    shards = find_shards(files, storage_options, is_tfrecord_metadata, compression, complete=False)
    first = shards[0]
    if first.entry.base.endswith((INDEX_SUFFIX, *OFFSET_LIST_SUFFIXES)) and re.match(rb'{\s*"|0 \d', first.head(16)):
        raise DataError("it is an index, not data. Pass the shards as files, and this as index=.", path=first.path)
    if complete and next(series_problems(shards), None):
        indexes = read_indexes([replace(shard) for shard in shards], index, storage_options)  # a killed writer raises
        for problem in series_problems(shards, partial(one_index_lists, indexes.folders)):
            raise problem
    return shards


def shard_problems(shards: list[Shard], indexes: Indexes) -> list[DataError]:
    """Each shard that is missing, by its series or an index, or is of a second series."""
    found = *series_problems(shards, partial(one_index_lists, indexes.folders)), *indexes.missing
    return list({problem.path: problem for problem in found}.values())


def require_indexed_records(shards: list[Shard], storage_options: dict[str, Any] | None) -> None:
    """For readers that need no index. One file by its name is worth a listing of its folder if empty or of TFDS."""
    first = shards[0]
    if len(shards) > 1 or first.patterns or not first.size or _is_of_tfds(first):
        indexes = read_indexes(shards, None, storage_options)
        for loss in (*indexes.missing, *indexes.shrunk):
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


_MOST_NUMBERED = 2**20


def class_names(indexes: Indexes) -> dict[str, list[str]]:
    """By feature, for those on which the shards' indexes, or else their TFDS folders, agree."""
    used = {shard.counted_by for folder in indexes.folders for shard in folder.shards}
    read = [index for folder in indexes.folders for file, index, _ in folder.indexes if index and file.path in used]
    stored = [index.class_names or {} for index in read]
    first, *rest = stored if any(stored) else list(map(_of_folder, indexes.tfds_folders)) or [{}]
    return {name: own for name, own in first.items() if all(other.get(name) == own for other in rest)}


def _of_folder(folder: Folder) -> dict[str, list[str]]:
    files = [file for file in folder.files if file.entry.base.endswith(tfds.LABELS_SUFFIX)]
    stems = (file.entry.base.removesuffix(tfds.LABELS_SUFFIX) for file in files)
    listed = dict(zip(stems, fetch_each(_lines, files, folder.shards[0].store.remote), strict=True))
    names = {}
    stored = _read(file) if (file := folder.file(tfds.FEATURES)) else b""
    # Whoever passes features= does not need this file to be sound.
    with suppress(ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        for keys, count in _leaves(json.loads(stored), ()):
            stem = "-".join(key.replace("/", ".") for key in keys)
            numbers = range(count if count <= _MOST_NUMBERED else 0)  # what TFDS calls classes with no names
            names["/".join(keys)] = listed.pop(stem, []) or list(map(str, numbers))
    names |= {stem.replace("-", "/"): own for stem, own in listed.items()}
    return {name: own for name, own in sorted(names.items()) if own}


def _read(file: Shard) -> bytes:
    with suppress(BadIndex):
        return read_whole(file)
    return b""


def _lines(file: Shard) -> list[str]:
    return [line.strip() for line in _read(file).decode(errors="replace").split("\n") if line.strip()]


def _leaves(node: dict[str, Any], keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], int]]:
    """The keys that lead to each feature, and its number of classes."""
    kind, body = tfds.unwrap(node)
    if kind == "featuresDict":
        for key, child in body.get("features", {}).items():
            yield from _leaves(child, (*keys, key))
    elif kind == "sequence":
        yield from _leaves(body["feature"], keys)
    else:
        yield keys, int(body.get("numClasses") or body.get("num_classes") or 0) if kind == "classLabel" else 0
