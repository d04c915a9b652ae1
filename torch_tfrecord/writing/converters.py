"""Other layouts as sharded, indexed TFRecords. `torch-tfrecord convert` and the examples both call these."""

from __future__ import annotations

import math
import os
import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from torch_tfrecord.errors import BadRow, CorruptRecordError, DataError, FeatureError, printable, quote, quote_some
from torch_tfrecord.features import Features, Fixed, Raw
from torch_tfrecord.formats.csv.dialect import CsvOptions
from torch_tfrecord.formats.csv.format import CsvFormat
from torch_tfrecord.formats.fixed import FixedLengthFormat
from torch_tfrecord.formats.text import MAX_LINE_BYTES
from torch_tfrecord.formats.tfrecord import MAX_RECORD_BYTES
from torch_tfrecord.storage.damage import Damage, foreign_file
from torch_tfrecord.storage.patterns import Files, Path, find_shards
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.streams import Opener
from torch_tfrecord.writing.image_folders import convert_images
from torch_tfrecord.writing.shards import write_shards
from torch_tfrecord.writing.sources import (
    decoded,
    decoded_with_progress,
    files_named,
    lacking,
    source_folder,
)

__all__ = ["convert_cifar10", "convert_csv", "convert_images", "convert_mnist"]

_IMAGE = Raw("uint8", (3, 32, 32))
_CLASSES = 10
_UNPACKED = "cifar-10-batches-bin"  # the folder in the official archive
_CIFAR_SPLITS = {"train": (r"data_batch_\d+\.bin", "data_batch_1.bin"), "test": (r"test_batch\.bin", "test_batch.bin")}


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
    files = {split: files_named(folder, pattern) for split, (pattern, _) in _CIFAR_SPLITS.items()}
    for split, (_, example) in _CIFAR_SPLITS.items():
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
    format = FixedLengthFormat(
        find_shards(paths), {"label": Raw("uint8"), "image": _IMAGE}, None, 0, 0, None, MAX_RECORD_BYTES
    )
    format.count(scan=False)
    for records, columns in decoded_with_progress(format):
        labels = np.asarray(columns["label"])
        if labels.max(initial=0) >= _CLASSES:
            row = int((labels >= _CLASSES).argmax())
            cause = f"the label is {labels[row]}, and CIFAR-10's go up to 9. Check that this is its binary version."
            raise format.locate(records, BadRow(row, cause))
        yield columns


_MNIST_SPLITS = {"train": "train", "test": "t10k"}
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
    pairs = {split: pair for split, stem in _MNIST_SPLITS.items() if (pair := _pair(folder, stem))}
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
        self.format = FixedLengthFormat(
            shards, {"value": Raw("uint8", self.shape)}, None, size, 0, None, MAX_RECORD_BYTES
        )
        self.format.count(scan=True)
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
    numbers = (label for _, columns in decoded(labels.format) for label in np.asarray(columns["value"]).tolist())
    pixels = (image for _, columns in decoded_with_progress(images.format) for image in np.asarray(columns["value"]))
    for image, label in zip(pixels, numbers, strict=True):
        yield {"image_raw": image.tobytes(), "label": label, "height": height, "width": width, "depth": 1}


# The dtypes that a column can have, and what stands in for a missing cell.
_COLUMN_TYPES: dict[str, Any] = {"bool": None, "int64": None, "float32": math.nan, "float64": math.nan, "str": ""}


def convert_csv(
    source: Files,
    out: Path,
    *,
    name: str = "data",
    dtypes: Mapping[str, str] | None = None,
    records_per_shard: int | None = None,
    compression: str | None = None,
    storage_options: dict[str, Any] | None = None,
    **dialect: Any,
) -> dict[str, list[str]]:
    """Write `out/<name>-*`, which `TFRecordDataset` reads as `CSVDataset` reads `source`. Returns `{name: shards}`.

    `dtypes` overrules the inferred type of some columns. `dialect` takes `CSVDataset`'s `header`, `names`,
    `delimiter`, `decimal`, `quote`, `escape`, `short_rows`, `skip_rows`, `skip_footer`, `na_values` and `encoding`.
    """
    format = column_format(find_shards(source, storage_options), CsvOptions(**dialect), dtypes or {})
    specs: dict[str, Any] = format.features
    if not specs:
        raise FeatureError("there are no columns to convert. Check the file.", path=format.shards[0].path)
    found = {column: spec.dtype for column, spec in specs.items()}
    shards = write_shards(
        os.path.join(out, name),
        (columns for _, columns in decoded_with_progress(format)),
        records_per_shard=records_per_shard,
        # A float list would round a float64.
        features={column: Raw(dtype) if dtype == "float64" else dtype for column, dtype in found.items()},
        compression=compression,
        batched=True,
        storage_options=storage_options,
    )
    return {name: shards}


def column_format(
    shards: list[Shard],
    options: CsvOptions,
    dtypes: Mapping[str, str],
    tolerant: bool = False,
    limit: int = MAX_LINE_BYTES,
) -> CsvFormat:
    """Reads every column, as its type in `dtypes` or else as inferred."""
    for column, dtype in dtypes.items():
        if dtype not in _COLUMN_TYPES:
            raise ValueError(f"column {quote(column)}: its type must be one of {quote_some(_COLUMN_TYPES)}.")
    chosen: Features = {column: Fixed(dtype, default=_COLUMN_TYPES[dtype]) for column, dtype in dtypes.items()}
    format = CsvFormat(shards, None, None, options, limit, tolerant, chosen)
    if unknown := [column for column in dtypes if column not in format.features]:
        cause = f"no column is called {quote(unknown[0])}. The columns are: {quote_some(format.features)}."
        raise FeatureError(cause, path=shards[0].path)
    return format
