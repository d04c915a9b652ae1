"""A folder of images for each class.

Which label each class of images gets, so that it is the same in every split.
"""

from __future__ import annotations

import io
import os
import pathlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, CorruptRecordError, DataError, printable, quote, quote_some
from torch_tfrecord.features import Image, Raw, as_features
from torch_tfrecord.features.image_decoding import MAX_PIXELS, decode_one
from torch_tfrecord.features.image_files import JPEG, PNG
from torch_tfrecord.formats.tfrecord import ExampleFormat
from torch_tfrecord.index.folders import load_index
from torch_tfrecord.index.lookup import Indexes
from torch_tfrecord.index.scan import progress
from torch_tfrecord.order.shuffle import shuffle
from torch_tfrecord.storage.damage import foreign_file
from torch_tfrecord.storage.patterns import INDEX_SUFFIX, Path
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.threads import Workers, result
from torch_tfrecord.writing.encoding import Encoder
from torch_tfrecord.writing.files import open_target
from torch_tfrecord.writing.series import Series
from torch_tfrecord.writing.sources import decoded_with_progress, lacking, source_folder, visible

Labels: TypeAlias = dict[str, int]  # by the class's name
_SPLIT = re.compile(r"(?<![a-z])(train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval(uation)?)(?![a-z])", re.IGNORECASE)


def choose_classes(
    folder: str, used: set[str], given: Sequence[str] | None, series: Series, has_images: Callable[[str], bool]
) -> list[str]:
    """The classes in the order of their labels. `used` are those of which `folder` has images."""
    written = {path: labels for path, labels in _written_splits(series) if not used.isdisjoint(labels)}
    fullest = max(written.values(), key=len, default={})
    if given is not None:
        classes = _checked(given, used, folder)
    elif used <= fullest.keys():
        names = {label: name for name, label in fullest.items()}
        classes = [names.get(label, str(label)) for label in range(max(names) + 1)]
    else:
        classes = _classes_of_splits(folder, has_images)
    ours = {name: label for label, name in enumerate(classes)}
    for path, labels in written.items():
        for name, label in labels.items():
            if ours.get(name) != label and (name in ours or label < len(classes)):
                own = quote(classes[label]) if label < len(classes) else "no class"
                cause = f"label {label} is {quote(name)} in this split, and would be {own} in the new one."
                fix = "Pass --classes (classes=) with this split's classes first and the new ones after them"
                raise DataError(f"{cause} {fix}, or delete this split and convert it after the new one.", path=path)
    return classes


def class_name(base: str) -> str:
    """A folder's name need not be UTF-8."""
    return base.encode(errors="backslashreplace").decode()


def _checked(given: Sequence[str], used: set[str], folder: str) -> list[str]:
    if isinstance(given, str) or not all(isinstance(name, str) for name in given):
        raise TypeError('classes must be a list of names, such as ["cat", "dog"].')
    if twice := [name for name, count in Counter(given).items() if count > 1]:
        raise ValueError(f"--classes (classes=) has {quote(twice[0])} twice. Name each class once.")
    if unknown := sorted(used.difference(given)):
        cause = f"--classes (classes=) lacks {quote_some(unknown, 5)}, of which there are images."
        raise DataError(f"{cause} Name every class.", path=folder)
    return list(given)


def _classes_of_splits(folder: str, has_images: Callable[[str], bool]) -> list[str]:
    """The folder's own, and those of the splits beside it that are named as `train` and `val` are, and share some.

    Any other folder of images that has half of all their classes in common with it may be a split too, or may not.
    """
    parent, own = os.path.split(os.path.abspath(folder))
    classes, beside = (
        _subfolders(folder),
        {base: _subfolders(os.path.join(parent, base)) for base in _subfolders(parent)},
    )

    def is_named_alike(base: str) -> bool:
        return _SPLIT.sub("/", base) == _SPLIT.sub("/", own) and bool(beside[base] & classes)

    def overlaps(base: str) -> bool:
        shared = beside[base] & classes
        is_close = 2 * len(shared) >= len(beside[base] | classes)
        return is_close and any(has_images(os.path.join(parent, base, name)) for name in shared)

    for _ in beside:  # two splits may be linked only through a third
        if not (splits := [base for base in beside if not beside[base] <= classes and is_named_alike(base)]):
            break
        classes = classes.union(*(beside[base] for base in splits))
    for base in sorted(beside):
        if sorted(classes | beside[base])[: len(classes)] != sorted(classes) and overlaps(base):
            cause = f"{quote(base)} beside it has more classes: {quote_some(sorted(beside[base] - classes), 5)}."
            fix = "Pass --classes (classes=) with those of both if they are splits of one dataset, or its own."
            raise DataError(f"{cause} {fix}", path=folder)
    return list(map(class_name, sorted(classes)))


def _subfolders(folder: str) -> set[str]:
    with suppress(OSError), os.scandir(folder) as entries:  # a folder beside the source may be somebody else's
        return {entry.name for entry in entries if entry.is_dir()}.intersection(visible(folder))
    return set()


def _written_splits(series: Series) -> Iterator[tuple[str, Labels]]:
    """The other series of images in the output folder: each one's index, and its labels."""
    store = series.target.store

    def file(base: str) -> Shard | None:
        entry = store.entry(series.index.removesuffix(os.path.basename(series.index)) + base)
        return entry and Shard(store, entry, store.path(entry.name))

    for base in series.target.names(series.folder):
        is_other = base.endswith(INDEX_SUFFIX) and base != os.path.basename(series.index)
        if not (is_other and (found := file(base)) and (index := load_index(found).content)):
            continue
        of_images = {"class_name", "label", "filename"} <= (index.features or {}).keys()
        if of_images and (shards := list(filter(None, (file(listing.name) for listing in index.listings)))):
            names = (index.class_names or {}).get("label")
            yield found.path, {name: label for label, name in enumerate(names)} if names else _labels_in(shards)


def _labels_in(shards: list[Shard]) -> Labels:
    """For an index that does not list them."""
    for number, shard in enumerate(shards):
        shard.number = number
    format = ExampleFormat(shards, {"class_name": "str", "label": "int64"}, Indexes())
    labels: Labels = {}
    for _, columns in decoded_with_progress(format, "Reading classes"):
        names: Any = columns["class_name"]
        labels.update(zip(names, np.asarray(columns["label"]).tolist(), strict=True))
    return labels


_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".pbm", ".pgm", ".pnm", ".ppm", ".tif", ".tiff", ".webp")
_UNSUPPORTED = (".avif", ".dcm", ".exr", ".heic", ".heif", ".j2k", ".jp2", ".jxl", ".pcx", ".psd", ".qoi", ".tga")
_OTHER_FORMATS = ("BMP", "GIF", "PPM", "TIFF", "WEBP")
_OTHER_STARTS = re.compile(rb"BM.{4}\0{4}|GIF8[79]a|II\*\0|MM\0\*|RIFF.{4}WEBP", re.DOTALL)
_SIZES = ("height", "width", "channels")
_GROUP = 32  # images in memory at once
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
    """Write `out/<name>-*` from `source/<class>/**/*.jpg` and the like, in a shuffled order that is always the same.

    Samples have `image`, `label`, `class_name`, `filename`, `height`, `width` and `channels`. `image` is the JPEG or
    PNG as it was, or with `raw` its RGB pixels, in the shape (height, width, channels). Returns `{name: shards}`.

    A label is a place in `classes`, which come back as the dataset's `class_names`. By default they are those of the
    other splits in `out`, or else the sorted names of the folders in `source` and in the splits beside it.
    """
    folder = source_folder(source)
    target, place = open_target(out, storage_options)
    if not target.store.remote and pathlib.Path(place).resolve().is_relative_to(pathlib.Path(folder).resolve()):
        raise DataError("the output would pass for a class. Choose a folder outside the images' own.", path=str(out))
    features = {
        "image": Raw("uint8", _SIZES) if raw else Image(),
        "label": "int64",
        "class_name": "str",
        "filename": "str",
        **dict.fromkeys(_SIZES, "int64"),
    }
    series = Series(os.path.join(out, name), None, records_per_shard, compression, storage_options)
    images = _images(folder, classes is not None)
    owners = [class_name(path.partition("/")[0]) for path in images]
    classes = choose_classes(folder, set(owners), classes, series, _has_images)
    labels = {one: label for label, one in enumerate(classes)}
    files = [(path, labels[owner]) for path, owner in zip(images, owners, strict=True)]
    encoder = Encoder(as_features(features))
    payloads = map(result, map(encoder.encode, _samples(folder, list(shuffle(files, len(files))), raw)))
    with series:
        return {name: series.write(payloads, lambda: None, encoder.features, Workers(), {"label": classes})}


def _images(folder: str, classes_given: bool) -> list[str]:
    """The path within the folder of each image that has a class."""
    found = [path for base in visible(folder) for path in _files_under(folder, base) if _is_image(folder, path)]
    images, strays = [path for path in found if "/" in path], [path for path in found if "/" not in path]
    if not images:
        raise lacking(folder, "folders of images", "Give each class a folder, as in cat/1.jpg and dog/1.jpg.")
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
    """By its name, or else by its first bytes."""
    path = os.path.join(folder, relative)
    if relative.lower().endswith(_SUFFIXES + _UNSUPPORTED):
        return True
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        head = file.read(32)
    return head.startswith((JPEG, PNG)) or bool(_OTHER_STARTS.match(head))


def _files_under(folder: str, path: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    real = os.path.realpath(os.path.join(folder, path))
    if not os.path.isdir(real):
        yield path
    elif real not in above:  # a link may lead back up
        for base in visible(real):
            yield from _files_under(folder, f"{path}/{base}", (*above, real))


def _samples(folder: str, files: list[tuple[str, int]], raw: bool) -> Iterator[dict[str, Any]]:
    with progress(len(files), "Converting", " images") as advance, ThreadPoolExecutor(os.cpu_count()) as pool:
        for start in range(0, len(files), _GROUP):
            for sample in pool.map(partial(_sample, folder, raw), files[start : start + _GROUP]):
                yield sample
                advance(1)


def _sample(folder: str, raw: bool, file: tuple[str, int]) -> dict[str, Any]:
    relative, label = file
    path = os.path.join(folder, relative)
    encoded = pathlib.Path(path).read_bytes()
    if not encoded.startswith((JPEG, PNG)):
        encoded = _as_png(encoded, path)
    pixels = _pixels(encoded, path)
    filename = relative.encode(errors="backslashreplace").decode()
    return {
        "image": pixels.tobytes() if raw else encoded,
        "label": label,
        "class_name": filename.partition("/")[0],
        "filename": filename,
        **dict(zip(_SIZES, pixels.shape, strict=True)),
    }


def _pixels(encoded: bytes, path: str) -> Array:
    """Decoding as a reader will finds a damaged image now, and not hours into training."""
    try:
        return decode_one(encoded).transpose(1, 2, 0)
    except BadRow as bad:
        raise bad.kind(f"{bad.cause.partition(' Declare ')[0]} {_FIX}", path=path) from None


def _as_png(encoded: bytes, path: str) -> bytes:
    import PIL.Image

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
