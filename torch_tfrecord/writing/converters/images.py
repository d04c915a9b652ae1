"""A folder of images for each class."""

from __future__ import annotations

import io
import os
import pathlib
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, CorruptRecordError, DataError, printable, quote_some
from torch_tfrecord.features import Image, Raw, as_features
from torch_tfrecord.features.image_decoding import MAX_PIXELS, decode_one
from torch_tfrecord.features.image_files import JPEG, PNG
from torch_tfrecord.index.scan import progress
from torch_tfrecord.order.shuffle import shuffle
from torch_tfrecord.storage.damage import foreign_file
from torch_tfrecord.storage.patterns import Path
from torch_tfrecord.threads import Workers, result
from torch_tfrecord.writing.converters.classes import choose_classes, class_name
from torch_tfrecord.writing.converters.sources import lacking, source_folder, visible
from torch_tfrecord.writing.encoding import Encoder
from torch_tfrecord.writing.series import Series
from torch_tfrecord.writing.targets import open_target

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
