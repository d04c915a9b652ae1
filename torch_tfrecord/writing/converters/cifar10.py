"""CIFAR-10's binary files."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from torch_tfrecord.errors import BadRow
from torch_tfrecord.features import Raw
from torch_tfrecord.formats.fixed import FixedCodec
from torch_tfrecord.formats.tfrecord import MAX_RECORD_BYTES
from torch_tfrecord.storage.patterns import Path, find_shards
from torch_tfrecord.writing.converters.sources import decoded_with_progress, files_named, lacking, source_folder
from torch_tfrecord.writing.shards import write_shards

_IMAGE = Raw("uint8", (3, 32, 32))
_CLASSES = 10
_UNPACKED = "cifar-10-batches-bin"  # the folder in the official archive
_SPLITS = {"train": (r"data_batch_\d+\.bin", "data_batch_1.bin"), "test": (r"test_batch\.bin", "test_batch.bin")}


def convert_cifar10(
    source: Path,
    out: Path,
    *,
    records_per_shard: int = 5000,
    compression: str | None = None,
    storage_options: dict[str, Any] | None = None,
) -> dict[str, list[str]]:
    """Write `out/train-*` and `out/test-*` from a folder with `data_batch_*.bin` and `test_batch.bin`.

    Samples have a uint8 `image` of shape (3, 32, 32) and an int64 `label`. Returns each split's shards.
    """
    folder = source_folder(source)
    if os.path.isdir(os.path.join(folder, _UNPACKED)):
        folder = os.path.join(folder, _UNPACKED)
    files = {split: files_named(folder, pattern) for split, (pattern, _) in _SPLITS.items()}
    for split, (_, example) in _SPLITS.items():
        if not files[split]:
            raise lacking(folder, example, "Unpack CIFAR-10's binary version, cifar-10-binary.tar.gz, there.")
    numbers = {int(path.rpartition("_")[2].removesuffix(".bin")) for path in files["train"]}
    if absent := next((number for number in range(1, max(numbers)) if number not in numbers), None):
        raise lacking(folder, f"data_batch_{absent}.bin", "Unpack cifar-10-binary.tar.gz there again.")
    return {
        split: write_shards(
            os.path.join(out, split),
            _batches(paths),
            records_per_shard=records_per_shard,
            features={"image": _IMAGE, "label": "int64"},
            compression=compression,
            batched=True,
            storage_options=storage_options,
        )
        for split, paths in files.items()
    }


def _batches(paths: list[str]) -> Iterator[dict[str, Any]]:
    codec = FixedCodec(find_shards(paths), {"label": Raw("uint8"), "image": _IMAGE}, None, 0, 0, None, MAX_RECORD_BYTES)
    codec.count(scan=False)
    for records, columns in decoded_with_progress(codec):
        labels = np.asarray(columns["label"])
        if labels.max(initial=0) >= _CLASSES:
            row = int((labels >= _CLASSES).argmax())
            cause = f"the label is {labels[row]}, and CIFAR-10's go up to 9. Check that this is its binary version."
            raise codec.locate(records, BadRow(row, cause))
        yield columns
