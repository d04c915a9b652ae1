"""The names of a dataset's classes, from our index or TFDS's metadata."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch_tfrecord.catalog import tfds
from torch_tfrecord.catalog.folders import Folder, fetch_each, read_whole
from torch_tfrecord.catalog.index import BadIndex
from torch_tfrecord.catalog.sidecars import Sidecars
from torch_tfrecord.storage.shard import Shard

_MOST_NUMBERED = 2**20


def class_names(sidecars: Sidecars) -> dict[str, list[str]]:
    """By feature, for those on which the shards' indexes, or else their TFDS folders, agree."""
    used = {shard.counted_by for folder in sidecars.folders for shard in folder.shards}
    indexes = [index for folder in sidecars.folders for file, index, _ in folder.indexes if index and file.path in used]
    stored = [index.class_names or {} for index in indexes]
    first, *rest = stored if any(stored) else list(map(_of_folder, sidecars.tfds_folders)) or [{}]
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
