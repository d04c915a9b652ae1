"""A TensorFlow Datasets folder: its splits, their shards and their counts."""

from __future__ import annotations

import json
import math
import os
from typing import Any, NamedTuple

from torch_tfrecord.errors import DataError, quote, quote_some
from torch_tfrecord.storage.patterns import Files, as_paths, require_all
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.stores import Entry, Store, open_store

INFO = "dataset_info.json"
FEATURES = "features.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class Split(NamedTuple):
    counts: dict[str, int]  # by the shard's base name
    size: int  # of all payloads, or 0 if not given


def load_json(store: Store, entry: Entry) -> Any:
    try:
        return json.loads(store.read_all(entry.name, 0, entry.size))
    except (ValueError, RecursionError) as error:
        raise DataError(f"it is not valid JSON ({error}). Restore it.", path=store.path(entry.name)) from None


def read_splits(store: Store, info: Entry) -> dict[str, Split]:
    stored, path = load_json(store, info), store.path(info.name)
    try:
        if stored.get("fileFormat", "tfrecord") != "tfrecord":
            raise DataError(f"the dataset is stored as {quote(stored['fileFormat'])}, not as TFRecord.", path=path)
        return {split["name"]: _split(stored["name"], split) for split in stored["splits"]}
    except DataError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        return {}  # other libraries use the same file name


def _split(dataset: str, split: dict[str, Any]) -> Split:
    lengths = [int(length) for length in split.get("shardLengths", [])]
    if not all(0 <= length < 2**62 for length in lengths):
        raise ValueError
    digits = max(5, math.ceil(math.log10(len(lengths) + 1)))
    counts = {}
    for number, length in enumerate(lengths):
        index, total = f"{number:0{digits}}", f"{len(lengths):0{digits}}"
        fields = {"DATASET": dataset, "SPLIT": split["name"], "FILEFORMAT": "tfrecord"}
        fields |= {"SHARD_INDEX": index, "NUM_SHARDS": total, "SHARD_X_OF_Y": f"{index}-of-{total}"}
        name = split.get("filepathTemplate", _TEMPLATE)
        for key, value in fields.items():
            name = name.replace(f"{{{key}}}", value)
        counts[name] = length
    return Split(counts, int(split.get("numBytes", 0)))


def split_shards(
    files: Files, split: str | None, storage_options: dict[str, Any] | None, compression: str | None
) -> list[Shard] | None:
    """The shards of a split, if `files` is a TFDS folder. The split may be left out where there is only one."""
    paths = as_paths(files)
    store, folder = open_store(paths[0], storage_options)
    found = store.entry(folder) if len(paths) == 1 else None
    info = store.entry(os.path.join(folder, INFO)) if found and found.is_folder else None
    splits = read_splits(store, info) if info else {}
    if not splits:
        if split is not None:
            cause = f"split= needs the one TFDS folder that holds {INFO}, such as mnist/3.0.1."
            raise DataError(f"{cause} For other data, name the split's files with a glob.", path=paths[0])
        return None
    if split is None and len(splits) == 1:
        (split,) = splits
    if split not in splits:
        hint = " For part of a split, use dataset.subset()." if split and "[" in split else ""
        raise DataError(f"pass split= as one of: {quote_some(splits)}.{hint}", path=paths[0])
    names = [os.path.join(folder, base) for base in splits[split].counts]
    if not names:
        raise DataError(f"it lists no shards for split {quote(split)}. Name them with a glob.", path=paths[0])
    entries = require_all(store, names, f"split {quote(split)}")
    return [Shard(store, entry, store.path(entry.name), number, compression) for number, entry in enumerate(entries)]
