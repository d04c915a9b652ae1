"""MNIST's idx files, which Fashion-MNIST and KMNIST use too."""

from __future__ import annotations

import math
import os
import re
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from torch_tfrecord.errors import CorruptRecordError, DataError, printable
from torch_tfrecord.features import Raw
from torch_tfrecord.formats.fixed import FixedCodec
from torch_tfrecord.formats.tfrecord import MAX_RECORD_BYTES
from torch_tfrecord.storage.damage import Damage, foreign_file
from torch_tfrecord.storage.patterns import Path, find_shards
from torch_tfrecord.storage.streams import Opener
from torch_tfrecord.writing.converters.sources import (
    decoded,
    decoded_with_progress,
    files_named,
    lacking,
    source_folder,
)
from torch_tfrecord.writing.shards import write_shards

_SPLITS = {"train": "train", "test": "t10k"}
_FEATURES = {
    "image_raw": Raw("uint8", ("height", "width", "depth")),
    **dict.fromkeys(("label", "height", "width", "depth"), "int64"),
}


def convert_mnist(
    source: Path,
    out: Path,
    *,
    records_per_shard: int = 5000,
    compression: str | None = None,
    storage_options: dict[str, Any] | None = None,
) -> dict[str, list[str]]:
    """Write `out/train-*` and `out/test-*` from a folder of idx files, plain or gzipped.

    Samples have a uint8 `image_raw` of shape (height, width, depth), and `label`, `height`, `width` and `depth`.
    A split whose files are both absent is left out. Returns each split's shards.
    """
    folder = source_folder(source)
    pairs = {split: pair for split, stem in _SPLITS.items() if (pair := _pair(folder, stem))}
    if not pairs:
        raise lacking(folder, "train-images-idx3-ubyte or t10k-images-idx3-ubyte", "Put MNIST's idx files there.")
    return {
        split: write_shards(
            os.path.join(out, split),
            _samples(*pair),
            records_per_shard=records_per_shard,
            features=_FEATURES,
            compression=compression,
            storage_options=storage_options,
        )
        for split, pair in pairs.items()
    }


class _IdxFile:
    """An array of bytes, with a record for each entry of its first axis."""

    def __init__(self, path: str, axes: int) -> None:
        shards, size = find_shards(path), 4 + 4 * axes
        try:
            header, _ = Opener().read_head(shards[0], 64)
        except Damage as damage:
            raise CorruptRecordError(damage.cause, path=path) from None
        if len(header) < size or header[:4] != bytes([0, 0, 8, axes]):
            fix = foreign_file(header) or "Download it again."
            raise DataError(f"it is not an idx{axes} file of bytes. {fix}", path=path)
        self.path = path
        self.count, *self.shape = struct.unpack_from(f">{axes}I", header, 4)
        if not 0 < math.prod(self.shape) <= MAX_RECORD_BYTES:
            raise DataError(f"its header gives images of shape {self.shape}. Download it again.", path=path)
        self.codec = FixedCodec(shards, {"value": Raw("uint8", self.shape)}, None, size, 0, None, MAX_RECORD_BYTES)
        self.codec.count(scan=True)
        if shards[0].count != self.count:
            cause = f"its header gives {self.count} records, and it holds {shards[0].count}. Download it again."
            raise CorruptRecordError(cause, path=path)


def _pair(folder: str, stem: str) -> tuple[_IdxFile, _IdxFile] | None:
    names = rf"({stem}|emnist-\w+-{stem.replace('t10k', 'test')})"
    image_files, label_files = (
        files_named(folder, rf"{names}-{kind}[-.]idx\d-ubyte(\.gz)?") for kind in ("images", "labels")
    )
    if len({re.split("-images|-labels", os.path.basename(path))[0] for path in image_files + label_files}) > 1:
        raise DataError("it holds the files of several datasets. Put one in a folder of its own.", path=folder)
    if not image_files and not label_files:
        return None
    if not image_files or not label_files:
        absent = f"{stem}-labels-idx1-ubyte" if image_files else f"{stem}-images-idx3-ubyte"
        raise lacking(folder, absent, "Put it there, plain or as .gz.")
    images, labels = _IdxFile(image_files[0], 3), _IdxFile(label_files[0], 1)
    if images.count != labels.count:
        cause = f"it has {labels.count} labels for the {images.count} images of {printable(images.path)}."
        raise DataError(f"{cause} Download both again.", path=labels.path)
    return images, labels


def _samples(images: _IdxFile, labels: _IdxFile) -> Iterator[dict[str, Any]]:
    height, width = images.shape
    numbers = (label for _, columns in decoded(labels.codec) for label in np.asarray(columns["value"]).tolist())
    pixels = (image for _, columns in decoded_with_progress(images.codec) for image in np.asarray(columns["value"]))
    for image, label in zip(pixels, numbers, strict=True):
        yield {"image_raw": image.tobytes(), "label": label, "height": height, "width": width, "depth": 1}
