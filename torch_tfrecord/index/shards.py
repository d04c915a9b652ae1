"""From the user's `files` and `split` to TFRecord shards, and to the names of their classes.

`storage/patterns.py` finds files by their names alone. This adds what needs metadata: TFDS splits, and the index that
shows a series to be whole although it is spread over several folders.
"""

from __future__ import annotations

import gc
import json
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch_tfrecord.errors import DataError
from torch_tfrecord.index import tfds
from torch_tfrecord.index.files import BadIndex, Folder, read_whole
from torch_tfrecord.index.lookup import Indexes, one_index_lists, read_indexes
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
from torch_tfrecord.storage.stores import Shard, map_requests

_MOST_UNNAMED_CLASSES = 2**20


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Each shard takes several objects and none is garbage, so Python would search them again and again in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def shards_and_indexes(
    files: Files,
    split: tfds.SplitArgument = None,
    storage_options: dict[str, Any] | None = None,
    compression: str | None = None,
    index: Files | None = None,
) -> tuple[list[Shard], Indexes]:
    """Find the TFRecord shards, give them the counts in their indexes, and raise unless each series is whole."""
    with _without_garbage_collection():
        shards = tfrecord_shards(files, split, storage_options, compression, complete=False)
        indexes = read_indexes(shards, index, storage_options)
        _require_whole_series(shards, indexes)
    return shards, indexes


def tfrecord_shards(
    files: Files,
    split: tfds.SplitArgument = None,
    storage_options: dict[str, Any] | None = None,
    compression: str | None = None,
    complete: bool = True,
) -> list[Shard]:
    """Find the TFRecord shards, with no counts. If `complete`, raise unless each series is whole."""
    files = as_paths(files)  # it may be an iterator
    if found := tfds.split_shards(files, split, storage_options):
        return [replace(shard, number=number, compression=compression) for number, shard in enumerate(found)]
    shards = find_shards(files, storage_options, is_tfrecord_metadata, compression, complete=False)
    first = shards[0]
    if first.entry.base.endswith((INDEX_SUFFIX, *OFFSET_LIST_SUFFIXES)) and re.match(rb'{\s*"|0 \d', first.head(16)):
        raise DataError("it is an index, not data. Pass the shards as files, and this as index=.", path=first.path)
    if complete and next(series_problems(shards), None):
        # An index may explain the gap: the series is spread over folders, or its writer was killed, which raises.
        copies = [replace(shard) for shard in shards]
        _require_whole_series(shards, read_indexes(copies, None, storage_options))
    return shards


def shard_problems(shards: list[Shard], indexes: Indexes) -> list[DataError]:
    """Return an error for each shard that a series or an index shows to be missing, or that is of a second series."""
    found = *series_problems(shards, partial(one_index_lists, indexes.folders)), *indexes.missing
    return list({problem.path: problem for problem in found}.values())


def require_indexed_records(shards: list[Shard], storage_options: dict[str, Any] | None) -> None:
    """Raise if a series has a gap, or an index shows that records are gone. This is for callers that need no counts.

    One file that was named outright is not worth a listing of its folder, unless it is empty or belongs to TFDS.
    """
    first = shards[0]
    if len(shards) > 1 or first.patterns or not first.size or _is_of_tfds(first):
        indexes = read_indexes(shards, None, storage_options)
        _require_whole_series(shards, indexes)
        for loss in (*indexes.missing, *indexes.shrunk):
            raise loss


def _require_whole_series(shards: list[Shard], indexes: Indexes) -> None:
    if problem := next(series_problems(shards, partial(one_index_lists, indexes.folders)), None):
        raise problem


def _is_of_tfds(shard: Shard) -> bool:
    with suppress(PermissionError):
        info = posixpath.join(os.path.dirname(shard.entry.name), tfds.INFO)
        return bool(shard.tfds_folder or (series_of(shard.entry.base) and shard.store.entry(info)))
    return False


def class_names(indexes: Indexes) -> dict[str, list[str]]:
    """Return the names of each feature's classes, where the shards' indexes, or else their TFDS folders, agree."""
    used = {shard.counted_by for folder in indexes.folders for shard in folder.shards}
    ours = [index for folder in indexes.folders for file, index, _ in folder.indexes if index and file.path in used]
    stored = [index.class_names or {} for index in ours]
    if not any(stored):
        stored = [_tfds_class_names(folder) for folder in indexes.tfds_folders]
    first, *others = stored or [{}]
    return {feature: names for feature, names in first.items() if all(other.get(feature) == names for other in others)}


def _tfds_class_names(folder: Folder) -> dict[str, list[str]]:
    """TFDS lists the classes of the feature "objects/label" in objects-label.labels.txt, if they have names."""
    files = [file for file in folder.files if file.entry.base.endswith(tfds.LABELS_SUFFIX)]
    stems = (file.entry.base.removesuffix(tfds.LABELS_SUFFIX) for file in files)
    by_stem = dict(zip(stems, map_requests(_lines, files, folder.shards[0].store.remote), strict=True))
    by_feature = {}
    stored = _read_or_empty(file) if (file := folder.file(tfds.FEATURES)) else b""
    # Damage is no error here, since a user who passes features= does not need features.json.
    with suppress(ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        for keys, count in tfds.class_counts(json.loads(stored)):
            stem = "-".join(key.replace("/", ".") for key in keys)
            numbers = range(count if count <= _MOST_UNNAMED_CLASSES else 0)  # TFDS calls unnamed classes "0", "1"...
            by_feature["/".join(keys)] = by_stem.pop(stem, []) or list(map(str, numbers))
    by_feature |= {stem.replace("-", "/"): names for stem, names in by_stem.items()}
    return {feature: names for feature, names in sorted(by_feature.items()) if names}


def _read_or_empty(file: Shard) -> bytes:
    with suppress(BadIndex):
        return read_whole(file)
    return b""


def _lines(file: Shard) -> list[str]:
    return [line.strip() for line in _read_or_empty(file).decode(errors="replace").split("\n") if line.strip()]
