"""Converting CIFAR-10, MNIST, CSV files and folders of images to TFRecord shards with an index.

`torch-tfrecord convert` calls these functions. The index holds the features' specs, so a dataset needs none. Earlier
shards of the same name are replaced only once the new ones are whole.
"""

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
from torch_tfrecord.formats.csv import CsvFormat
from torch_tfrecord.formats.csv.dialect import CsvOptions
from torch_tfrecord.formats.fixed import FixedLengthFormat
from torch_tfrecord.formats.text import MAX_LINE_BYTES
from torch_tfrecord.formats.tfrecord import MAX_RECORD_BYTES
from torch_tfrecord.storage.damage import Damage, foreign_file
from torch_tfrecord.storage.patterns import Files, Path, find_shards
from torch_tfrecord.storage.stores import Shard
from torch_tfrecord.storage.streams import Opener
from torch_tfrecord.writing.image_folders import convert_images, missing_from, source_folder
from torch_tfrecord.writing.reshard import read_columns
from torch_tfrecord.writing.shards import write_shards

__all__ = ["convert_cifar10", "convert_csv", "convert_images", "convert_mnist"]

_CIFAR_IMAGE = Raw("uint8", (3, 32, 32))
_CIFAR_CLASSES = 10
_CIFAR_FOLDER = "cifar-10-batches-bin"  # in the official archive
# For each split, the pattern of its files' names and one such name.
_CIFAR_SPLITS = {"train": (r"data_batch_\d+\.bin", "data_batch_1.bin"), "test": (r"test_batch\.bin", "test_batch.bin")}

_MNIST_SPLITS = {"train": "train", "test": "t10k"}  # how the names of each split's files start
_MNIST_FEATURES = {
    "image_raw": Raw("uint8", ("height", "width", "depth")),
    **dict.fromkeys(("label", "height", "width", "depth"), "int64"),
}

# The dtypes that a CSV column can have, each with the value that stands in for a missing cell.
_COLUMN_TYPES: dict[str, Any] = {"bool": None, "int64": None, "float32": math.nan, "float64": math.nan, "str": ""}


def convert_cifar10(
    source: Path,
    out: Path,
    *,
    records_per_shard: int = 5000,
    compression: str | None = None,
    storage_options: dict[str, Any] | None = None,
) -> dict[str, list[str]]:
    """Convert CIFAR-10's binary version to `out/train-*` and `out/test-*`, and return each split's shards.

    Samples have a uint8 `image` of shape (3, 32, 32) and an int64 `label`.

    Args:
        source: A local folder that holds `data_batch_*.bin` and `test_batch.bin`, or `cifar-10-batches-bin`.
        out: The folder or fsspec URL to write to.
        records_per_shard: So many records go in each shard but the last.
        compression: `"gzip"`, `"zlib"` or None.
        storage_options: Passed to fsspec, if `out` is a URL.

    Examples:
        >>> from torch_tfrecord.writing.converters import convert_cifar10
        >>> for name in "data_batch_1.bin", "test_batch.bin":  # one black image each, in place of the real files
        ...     np.zeros(1 + 3 * 32 * 32, np.uint8).tofile(f"data/{name}")
        >>> convert_cifar10("data", "cifar")
        {'train': ['cifar/train-00000-of-00001'], 'test': ['cifar/test-00000-of-00001']}
    """
    folder = source_folder(source)
    if os.path.isdir(os.path.join(folder, _CIFAR_FOLDER)):
        folder = os.path.join(folder, _CIFAR_FOLDER)
    files = {split: _files_named(folder, pattern) for split, (pattern, _) in _CIFAR_SPLITS.items()}
    for split, (_, example) in _CIFAR_SPLITS.items():
        if not files[split]:
            raise missing_from(folder, example, "Unpack CIFAR-10's binary version, cifar-10-binary.tar.gz, there.")
    numbers = {int(path.rpartition("_")[2].removesuffix(".bin")) for path in files["train"]}
    if absent := next((number for number in range(1, max(numbers)) if number not in numbers), None):
        raise missing_from(folder, f"data_batch_{absent}.bin", "Unpack cifar-10-binary.tar.gz there again.")
    return {
        split: write_shards(
            os.path.join(out, split),
            _cifar_columns(paths),
            records_per_shard=records_per_shard,
            features={"image": _CIFAR_IMAGE, "label": "int64"},
            compression=compression,
            batched=True,
            storage_options=storage_options,
        )
        for split, paths in files.items()
    }


def _cifar_columns(paths: list[str]) -> Iterator[dict[str, Any]]:
    features = {"label": Raw("uint8"), "image": _CIFAR_IMAGE}
    format = _fixed_length_format(find_shards(paths), features, header_bytes=0)
    format.count(scan=False)
    for records, columns in read_columns(format):
        labels = np.asarray(columns["label"])
        if labels.max(initial=0) >= _CIFAR_CLASSES:
            row = int((labels >= _CIFAR_CLASSES).argmax())
            cause = f"the label is {labels[row]}, and CIFAR-10's go up to 9. Check that this is its binary version."
            raise format.locate(records, BadRow(row, cause))
        yield columns


def convert_mnist(
    source: Path,
    out: Path,
    *,
    records_per_shard: int = 5000,
    compression: str | None = None,
    storage_options: dict[str, Any] | None = None,
) -> dict[str, list[str]]:
    """Convert MNIST, or one of EMNIST's sets, to `out/train-*` and `out/test-*`, and return each split's shards.

    Samples have a uint8 `image_raw` of shape (height, width, depth), and `label`, `height`, `width` and `depth`.

    Args:
        source: A local folder of idx files, plain or gzipped. A split whose files are both absent is left out.
        out: The folder or fsspec URL to write to.
        records_per_shard: So many records go in each shard but the last.
        compression: `"gzip"`, `"zlib"` or None.
        storage_options: Passed to fsspec, if `out` is a URL.

    Examples:
        >>> from torch_tfrecord.writing.converters import convert_mnist
        >>> # One blank digit and its label, in place of the real files.
        >>> np.array([0x803, 1, 28, 28] + [0] * 196, ">u4").tofile("data/t10k-images-idx3-ubyte")
        >>> np.frombuffer(bytes.fromhex("00000801 00000001 07"), np.uint8).tofile("data/t10k-labels-idx1-ubyte")
        >>> convert_mnist("data", "mnist")
        {'test': ['mnist/test-00000-of-00001']}
    """
    folder = source_folder(source)
    pairs = {split: pair for split, stem in _MNIST_SPLITS.items() if (pair := _mnist_files(folder, stem))}
    if not pairs:
        raise missing_from(folder, "train-images-idx3-ubyte or t10k-images-idx3-ubyte", "Put MNIST's idx files there.")
    return {
        split: write_shards(
            os.path.join(out, split),
            _mnist_samples(*pair),
            records_per_shard=records_per_shard,
            features=_MNIST_FEATURES,
            compression=compression,
            storage_options=storage_options,
        )
        for split, pair in pairs.items()
    }


class _IdxFile:
    """One of MNIST's files: a header with an array's shape, then its bytes. Each image or label is a record."""

    def __init__(self, path: str, axes: int) -> None:
        shards = find_shards(path)
        header_bytes = 4 + 4 * axes  # a magic number, then the size of each axis
        try:
            header, _ = Opener().read_head(shards[0], 64)
        except Damage as damage:
            raise CorruptRecordError(damage.cause, path=path) from None
        if len(header) < header_bytes or header[:4] != bytes([0, 0, 8, axes]):
            fix = foreign_file(header) or "Download it again."
            raise DataError(f"it is not an idx{axes} file of bytes. {fix}", path=path)
        self.path = path
        self.count, *self.shape = struct.unpack_from(f">{axes}I", header, 4)
        if not 0 < math.prod(self.shape) <= MAX_RECORD_BYTES:
            raise DataError(f"its header gives images of shape {self.shape}. Download it again.", path=path)
        self.format = _fixed_length_format(shards, {"value": Raw("uint8", self.shape)}, header_bytes)
        self.format.count(scan=True)
        if shards[0].count != self.count:
            cause = f"its header gives {self.count} records, and it holds {shards[0].count}. Download it again."
            raise CorruptRecordError(cause, path=path)


def _mnist_files(folder: str, stem: str) -> tuple[_IdxFile, _IdxFile] | None:
    """Open the images and the labels of the split whose files' names start with `stem`. None if both are absent."""
    names = rf"({stem}|emnist-\w+-{stem.replace('t10k', 'test')})"
    image_files, label_files = (
        _files_named(folder, rf"{names}-{kind}[-.]idx\d-ubyte(\.gz)?") for kind in ("images", "labels")
    )
    if len({re.split("-images|-labels", os.path.basename(path))[0] for path in image_files + label_files}) > 1:
        raise DataError("it holds the files of several datasets. Put one in a folder of its own.", path=folder)
    if not image_files and not label_files:
        return None
    if not image_files or not label_files:
        absent = f"{stem}-labels-idx1-ubyte" if image_files else f"{stem}-images-idx3-ubyte"
        raise missing_from(folder, absent, "Put it there, plain or as .gz.")
    images, labels = _IdxFile(image_files[0], 3), _IdxFile(label_files[0], 1)
    if images.count != labels.count:
        cause = f"it has {labels.count} labels for the {images.count} images of {printable(images.path)}."
        raise DataError(f"{cause} Download both again.", path=labels.path)
    return images, labels


def _mnist_samples(images: _IdxFile, labels: _IdxFile) -> Iterator[dict[str, Any]]:
    height, width = images.shape
    label_columns = map(labels.format.decode_or_raise, labels.format.walk())
    numbers = (label for columns in label_columns for label in np.asarray(columns["value"]).tolist())
    pixels = (image for _, columns in read_columns(images.format) for image in np.asarray(columns["value"]))
    for image, label in zip(pixels, numbers, strict=True):
        yield {"image_raw": image.tobytes(), "label": label, "height": height, "width": width, "depth": 1}


def _files_named(folder: str, pattern: str) -> list[str]:
    """Return the sorted paths of a folder's files whose whole names match a regular expression."""
    paths = (os.path.join(folder, base) for base in sorted(os.listdir(folder)) if re.fullmatch(pattern, base))
    return [path for path in paths if not os.path.isdir(path)]


def _fixed_length_format(shards: list[Shard], features: Mapping[str, Raw], header_bytes: int) -> FixedLengthFormat:
    """Return the format of files that hold a header, and then records that are just as long as their features."""
    return FixedLengthFormat(shards, features, None, header_bytes, 0, None, MAX_RECORD_BYTES)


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
    """Convert CSV files to `out/<name>-*`, and return `{name: shards}`.

    `TFRecordDataset` reads the shards as `CSVDataset` reads `source`, with a feature for each column. A missing number
    is NaN, and missing text is empty.

    Args:
        source: The CSV files: a path, a glob, a folder, an fsspec URL, or a list of them.
        out: The folder or fsspec URL to write to.
        name: How the shards' names start, so that one folder can hold several splits.
        dtypes: Overrules the inferred types of some columns, with `"str"`, `"bool"`, `"int64"`, `"float32"` or
            `"float64"`.
        records_per_shard: So many records go in each shard but the last. By default a shard holds about 256 MiB.
        compression: `"gzip"`, `"zlib"` or None.
        storage_options: Passed to fsspec, for both `source` and `out`.
        **dialect: `CSVDataset`'s `header`, `names`, `delimiter`, `decimal`, `quote`, `escape`, `short_rows`,
            `skip_rows`, `skip_footer`, `na_values` and `encoding`.

    Examples:
        >>> from torch_tfrecord.writing.converters import convert_csv
        >>> convert_csv("data/cities.csv", "cities", name="train", dtypes={"area": "float64"})
        {'train': ['cities/train-00000-of-00001']}
        >>> [sample["city"] for sample in tfr.TFRecordDataset("cities")]
        ['Oslo', 'Bergen', 'Bodø']
    """
    format = all_columns_format(find_shards(source, storage_options), CsvOptions(**dialect), dtypes or {})
    specs: dict[str, Any] = format.features
    if not specs:
        raise FeatureError("there are no columns to convert. Check the file.", path=format.shards[0].path)
    # A float list would round a float64, so that is stored raw.
    features = {column: Raw("float64") if spec.dtype == "float64" else spec.dtype for column, spec in specs.items()}
    shards = write_shards(
        os.path.join(out, name),
        (columns for _, columns in read_columns(format)),
        records_per_shard=records_per_shard,
        features=features,
        compression=compression,
        batched=True,
        storage_options=storage_options,
    )
    return {name: shards}


def all_columns_format(
    shards: list[Shard],
    options: CsvOptions,
    dtypes: Mapping[str, str],
    skip_errors: bool = False,
    limit: int = MAX_LINE_BYTES,
) -> CsvFormat:
    """Return a CSV format that reads every column, with the type that `dtypes` gives it or else the inferred one."""
    for column, dtype in dtypes.items():
        if dtype not in _COLUMN_TYPES:
            raise ValueError(f"column {quote(column)}: its type must be one of {quote_some(_COLUMN_TYPES)}.")
    chosen: Features = {column: Fixed(dtype, default=_COLUMN_TYPES[dtype]) for column, dtype in dtypes.items()}
    format = CsvFormat(shards, None, None, options, limit, skip_errors, chosen)
    if unknown := [column for column in dtypes if column not in format.features]:
        cause = f"no column is called {quote(unknown[0])}. The columns are: {quote_some(format.features)}."
        raise FeatureError(cause, path=shards[0].path)
    return format
