"""`convert_images`: from a folder of images for each class to shards.

The first half finds and reads the images. The second chooses the labels, so that a class has the same one in every
split, even in a split that lacks some classes.
"""

from __future__ import annotations

import io
import os
import pathlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import PIL.Image

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, CorruptRecordError, DataError, MissingShardError, printable, quote, quote_some
from torch_tfrecord.features import Image, Raw, as_features
from torch_tfrecord.features.image_files import JPEG, PNG
from torch_tfrecord.features.images import MAX_PIXELS, decode_one
from torch_tfrecord.formats.tfrecord import ExampleFormat
from torch_tfrecord.index.files import load_index
from torch_tfrecord.index.lookup import Indexes
from torch_tfrecord.index.scan import progress
from torch_tfrecord.order.shuffle import shuffle
from torch_tfrecord.storage.damage import foreign_file
from torch_tfrecord.storage.patterns import INDEX_SUFFIX, Path
from torch_tfrecord.storage.stores import Shard
from torch_tfrecord.threads import ThreadPool, result
from torch_tfrecord.writing.encoding import Encoder
from torch_tfrecord.writing.reshard import read_columns
from torch_tfrecord.writing.shards import Series
from torch_tfrecord.writing.writer import list_folder, open_output

Labels: TypeAlias = dict[str, int]  # each class's label, by its name

# A word for a split in a folder's name.
_SPLIT = re.compile(r"(?<![a-z])(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval(uation)?)(?![a-z])", re.IGNORECASE)

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".pbm", ".pgm", ".pnm", ".ppm", ".tif", ".tiff", ".webp")
_UNSUPPORTED = (".avif", ".dcm", ".exr", ".heic", ".heif", ".j2k", ".jp2", ".jxl", ".pcx", ".psd", ".qoi", ".tga")
# Pillow's names for the formats that are converted to PNG, and the first bytes of all but PPM.
_OTHER_FORMATS = ("BMP", "GIF", "PPM", "TIFF", "WEBP")
_OTHER_STARTS = re.compile(rb"BM.{4}\0{4}|GIF8[79]a|II\*\0|MM\0\*|RIFF.{4}WEBP", re.DOTALL)
_SIZES = ("height", "width", "channels")
_IMAGES_AT_ONCE = 32  # in memory
_FIX = "Replace the file or remove it."


def convert_images(
    source: Path,
    out: Path,
    *,
    name: str = "data",
    classes: Sequence[str] | None = None,
    raw: bool = False,
    records_per_shard: int | None = None,
    compression: str | None = None,
    storage_options: dict[str, Any] | None = None,
) -> dict[str, list[str]]:
    """Convert `source/<class>/**/*.jpg` and the like to `out/<name>-*`, and return `{name: shards}`.

    Samples have `image`, `label`, `class_name`, `filename`, `height`, `width` and `channels`, and are stored in a
    shuffled order that is always the same. JPEG and PNG files are stored as they are. BMP, GIF, PGM, PPM, TIFF and WebP
    become PNG. Every image is decoded once, and a damaged one is an error.

    Args:
        source: A local folder that holds a folder of images for each class.
        out: The folder or fsspec URL to write to. It must lie outside `source`.
        name: How the shards' names start, so that one folder can hold several splits.
        classes: The classes in the order of their labels, which come back as the dataset's `class_names["label"]`. By
            default they are those of the other splits in `out`, or else the sorted names of the folders in `source`
            and in the splits beside it.
        raw: Store RGB pixels of shape (height, width, channels), in place of the encoded file.
        records_per_shard: So many records go in each shard but the last. By default a shard holds about 256 MiB.
        compression: `"gzip"`, `"zlib"` or None.
        storage_options: Passed to fsspec, if `out` is a URL.

    Examples:
        >>> from torch_tfrecord.writing.converters import convert_images
        >>> convert_images("data/photos", "pets", name="train")
        {'train': ['pets/train-00000-of-00001']}
        >>> tfr.TFRecordDataset("pets").class_names
        {'label': ['bird', 'cat', 'dog']}
    """
    folder = source_folder(source)
    store, out_folder = open_output(out, storage_options)
    if not store.remote and pathlib.Path(out_folder).resolve().is_relative_to(pathlib.Path(folder).resolve()):
        raise DataError("the output would pass for a class. Choose a folder outside the images' own.", path=str(out))
    features = {
        "image": Raw("uint8", _SIZES) if raw else Image(),
        "label": "int64",
        "class_name": "str",
        "filename": "str",
        **dict.fromkeys(_SIZES, "int64"),
    }
    series = Series(os.path.join(out, name), None, records_per_shard, compression, storage_options)
    images = _find_images(folder, classes_given=classes is not None)
    image_classes = [_as_utf8(path.partition("/")[0]) for path in images]
    classes = _choose_classes(folder, set(image_classes), classes, series)
    labels = {class_name: label for label, class_name in enumerate(classes)}
    files = [(path, labels[class_name]) for path, class_name in zip(images, image_classes, strict=True)]
    samples = _samples(folder, list(shuffle(files, len(files))), raw)
    encoder = Encoder(as_features(features))
    records = map(result, map(encoder.encode, samples))
    with series:
        return {name: series.write(records, lambda: None, encoder.features, ThreadPool(), {"label": classes})}


def source_folder(source: Path) -> str:
    """Return a converter's `source` as the path of a local folder, which must exist."""
    folder = os.path.expanduser(source)
    if not os.path.isdir(folder):
        raise MissingShardError("there is no such folder. Pass the local folder that holds the files.", path=folder)
    return folder


def missing_from(folder: str, wanted: str, fix: str) -> MissingShardError:
    """Return the error for a source folder that lacks `wanted`. It says what the folder holds instead."""
    held = quote_some(sorted(os.listdir(folder)), 8)
    return MissingShardError(f"the folder has no {wanted}. It holds: {held}. {fix}", path=folder)


def _visible(folder: str) -> list[str]:
    return sorted(base for base in os.listdir(folder) if not base.startswith(".") and base != "__MACOSX")


def _as_utf8(name: str) -> str:
    """Escape the bytes of a file's name that are not UTF-8, so that it can be stored as a str."""
    return name.encode(errors="backslashreplace").decode()


def _find_images(folder: str, classes_given: bool) -> list[str]:
    """Return the path, within `folder`, of each image that lies in a class's folder."""
    found = [path for base in _visible(folder) for path in _files_under(folder, base) if _is_image(folder, path)]
    images = [path for path in found if "/" in path]
    strays = [path for path in found if "/" not in path]
    if not images:
        raise missing_from(folder, "folders of images", "Give each class a folder, as in cat/1.jpg and dog/1.jpg.")
    if strays and not classes_given:
        fix = "Move them into one or, to leave them out, name the classes with --classes (classes=)."
        raise DataError(f"some images are in no class's folder: {quote_some(strays, 5)}. {fix}", path=folder)
    if others := [path for path in images if path.lower().endswith(_UNSUPPORTED)]:
        cause = f"some images have a format that cannot be converted: {quote_some(others, 5)}."
        raise DataError(f"{cause} Save them as PNG or JPEG, or remove them.", path=folder)
    return images


def _has_images(folder: str) -> bool:
    with suppress(PermissionError):
        return any(_is_image(folder, path) for path in _files_under(folder, "."))
    return False


def _is_image(folder: str, relative: str) -> bool:
    """Whether a file is an image, by its name or else by its first bytes."""
    path = os.path.join(folder, relative)
    if relative.lower().endswith(_SUFFIXES + _UNSUPPORTED):
        return True
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        head = file.read(32)
    return head.startswith((JPEG, PNG)) or bool(_OTHER_STARTS.match(head))


def _files_under(folder: str, path: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yield the files at or below `path`, relative to `folder`. `above` has the real paths of the folders above."""
    real = os.path.realpath(os.path.join(folder, path))
    if not os.path.isdir(real):
        yield path
    elif real not in above:  # a link may lead back up
        for base in _visible(real):
            yield from _files_under(folder, f"{path}/{base}", (*above, real))


def _samples(folder: str, files: list[tuple[str, int]], raw: bool) -> Iterator[dict[str, Any]]:
    with progress(len(files), "Converting", " images") as advance, ThreadPoolExecutor(os.cpu_count()) as pool:
        for start in range(0, len(files), _IMAGES_AT_ONCE):
            for sample in pool.map(partial(_sample, folder, raw), files[start : start + _IMAGES_AT_ONCE]):
                yield sample
                advance(1)


def _sample(folder: str, raw: bool, file: tuple[str, int]) -> dict[str, Any]:
    relative, label = file
    path = os.path.join(folder, relative)
    encoded = pathlib.Path(path).read_bytes()
    if not encoded.startswith((JPEG, PNG)):
        encoded = _as_png(encoded, path)
    pixels = _pixels(encoded, path)
    filename = _as_utf8(relative)
    return {
        "image": pixels.tobytes() if raw else encoded,
        "label": label,
        "class_name": filename.partition("/")[0],
        "filename": filename,
        **dict(zip(_SIZES, pixels.shape, strict=True)),
    }


def _pixels(encoded: bytes, path: str) -> Array:
    """Decode an image as a dataset will, to (height, width, 3). So damage shows here, not hours into training."""
    try:
        return decode_one(encoded).transpose(1, 2, 0)
    except BadRow as bad:
        raise bad.kind(f"{bad.cause.partition(' Declare ')[0]} {_FIX}", path=path) from None


def _as_png(encoded: bytes, path: str) -> bytes:
    png = io.BytesIO()
    try:
        with PIL.Image.open(io.BytesIO(encoded), formats=_OTHER_FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise ValueError(f"it is {picture.height} by {picture.width}, over the limit of {MAX_PIXELS} pixels")
            if picture.mode == "F" or (picture.mode == "I" and picture.format == "TIFF"):
                raise ValueError("its pixels have 32 bits, which have no agreed range")
            if picture.mode.startswith("I"):
                PIL.Image.fromarray(np.asarray(picture).astype(np.uint16)).save(png, "PNG")
            else:
                picture.convert("RGBA" if picture.has_transparency_data else "RGB").save(png, "PNG")
    except PIL.UnidentifiedImageError:
        raise DataError(f"it is not an image. {foreign_file(encoded[:64]) or _FIX}", path=path) from None
    except (OSError, ValueError, SyntaxError, EOFError, PIL.Image.DecompressionBombError) as error:
        raise CorruptRecordError(f"the image cannot be read ({printable(str(error))}). {_FIX}", path=path) from None
    return png.getvalue()


def _choose_classes(folder: str, used: set[str], given: Sequence[str] | None, series: Series) -> list[str]:
    """Return the classes in the order of their labels. `used` are those of which `folder` has images.

    Raises if a label would contradict that of a split which is in the output folder already.
    """
    written = {path: labels for path, labels in _written_splits(series) if not used.isdisjoint(labels)}
    fullest = max(written.values(), key=len, default={})
    if given is not None:
        classes = _checked_classes(given, used, folder)
    elif used <= fullest.keys():
        names = {label: name for name, label in fullest.items()}
        classes = [names.get(label, str(label)) for label in range(max(names) + 1)]
    else:
        classes = _classes_of_splits(folder)
    new_labels = {name: label for label, name in enumerate(classes)}
    for path, labels in written.items():
        for name, label in labels.items():
            if new_labels.get(name) != label and (name in new_labels or label < len(classes)):
                new_class = quote(classes[label]) if label < len(classes) else "no class"
                cause = f"label {label} is {quote(name)} in this split, and would be {new_class} in the new one."
                fix = "Pass --classes (classes=) with this split's classes first and the new ones after them"
                raise DataError(f"{cause} {fix}, or delete this split and convert it after the new one.", path=path)
    return classes


def _checked_classes(given: Sequence[str], used: set[str], folder: str) -> list[str]:
    if isinstance(given, str) or not all(isinstance(name, str) for name in given):
        raise TypeError('classes must be a list of names, such as ["cat", "dog"].')
    if twice := [name for name, count in Counter(given).items() if count > 1]:
        raise ValueError(f"--classes (classes=) has {quote(twice[0])} twice. Name each class once.")
    if unknown := sorted(used.difference(given)):
        cause = f"--classes (classes=) lacks {quote_some(unknown, 5)}, of which there are images."
        raise DataError(f"{cause} Name every class.", path=folder)
    return list(given)


def _classes_of_splits(folder: str) -> list[str]:
    """Return the sorted classes of `folder` and of the other splits beside it.

    A folder beside it is a split if the two share a class, and their names differ only in a word such as "train" or
    "val". Any other folder of images that shares half of all their classes may be a split too, or may not. If its
    classes would shift a label, the user is asked to name the classes.
    """
    parent, folder_name = os.path.split(os.path.abspath(folder))
    classes = _subfolders(folder)
    beside = {base: _subfolders(os.path.join(parent, base)) for base in _subfolders(parent)}

    def is_split(base: str) -> bool:
        return _SPLIT.sub("/", base) == _SPLIT.sub("/", folder_name) and bool(beside[base] & classes)

    def may_be_split(base: str) -> bool:
        shared = beside[base] & classes
        shares_half = 2 * len(shared) >= len(beside[base] | classes)
        return shares_half and any(_has_images(os.path.join(parent, base, name)) for name in shared)

    for _ in beside:  # two splits may be linked only through a third
        splits = [base for base in beside if not beside[base] <= classes and is_split(base)]
        if not splits:
            break
        classes = classes.union(*(beside[base] for base in splits))
    for base in sorted(beside):
        shifts_labels = sorted(classes | beside[base])[: len(classes)] != sorted(classes)
        if shifts_labels and may_be_split(base):
            cause = f"{quote(base)} beside it has more classes: {quote_some(sorted(beside[base] - classes), 5)}."
            fix = "Pass --classes (classes=) with those of both if they are splits of one dataset, or its own."
            raise DataError(f"{cause} {fix}", path=folder)
    return list(map(_as_utf8, sorted(classes)))


def _subfolders(folder: str) -> set[str]:
    with suppress(OSError), os.scandir(folder) as entries:  # a folder beside the source may be somebody else's
        return {entry.name for entry in entries if entry.is_dir()}.intersection(_visible(folder))
    return set()


def _written_splits(series: Series) -> Iterator[tuple[str, Labels]]:
    """Yield the path of the index, and the labels, of each other series of images in the output folder."""
    store, new_index = series.store, os.path.basename(series.index)

    def find(base: str) -> Shard | None:
        entry = store.entry(series.index.removesuffix(new_index) + base)
        return Shard(store, entry, store.path(entry.name)) if entry else None

    for base in list_folder(store, series.folder):
        file = find(base) if base.endswith(INDEX_SUFFIX) and base != new_index else None
        if not (file and (index := load_index(file).content)):
            continue
        of_images = {"class_name", "label", "filename"} <= (index.features or {}).keys()
        if of_images and (shards := list(filter(None, (find(listing.name) for listing in index.listings)))):
            names = (index.class_names or {}).get("label")
            yield file.path, {name: label for label, name in enumerate(names)} if names else _labels_in(shards)


def _labels_in(shards: list[Shard]) -> Labels:
    """Read the labels from the records themselves, for a series whose index has no class names."""
    for number, shard in enumerate(shards):
        shard.number = number
    format = ExampleFormat(shards, {"class_name": "str", "label": "int64"}, Indexes())
    labels: Labels = {}
    for _, columns in read_columns(format, "Reading classes"):
        names: Any = columns["class_name"]
        labels.update(zip(names, np.asarray(columns["label"]).tolist(), strict=True))
    return labels
