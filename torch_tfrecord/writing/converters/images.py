"""A folder of images for each class."""

from __future__ import annotations

import io
import os
import pathlib
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from torch_tfrecord.catalog.scan import progress
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, CorruptRecordError, DataError, printable, quote_some
from torch_tfrecord.features import Image, Raw
from torch_tfrecord.features.images.decode import MAX_PIXELS, decode_one
from torch_tfrecord.features.images.pictures import JPEG, PNG
from torch_tfrecord.order.shuffle import shuffle
from torch_tfrecord.storage.diagnosis import foreign_file
from torch_tfrecord.storage.patterns import Path
from torch_tfrecord.writing.converters.sources import lacking, source_folder
from torch_tfrecord.writing.shards import write_shards
from torch_tfrecord.writing.targets import open_target

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".pgm", ".ppm", ".tif", ".tiff", ".webp")
_OTHER_FORMATS = ("BMP", "GIF", "PPM", "TIFF", "WEBP")
_SIZES = ("height", "width", "channels")
_GROUP = 32  # images in memory at once
_FIX = "Replace the file or remove it."


def convert_images(
    source: Path,
    out: Path,
    *,
    name: str = "data",
    raw: bool = False,
    records_per_shard: int | None = None,
    compression: str | None = None,
    storage_options: dict[str, Any] | None = None,
) -> dict[str, list[str]]:
    """Write `out/<name>-*` from `source/<class>/**/*.jpg` and the like, in a shuffled order that is always the same.

    Samples have `image`, `label` (the class's place among the sorted names), `class_name`, `filename`, `height`,
    `width` and `channels`. `image` is the JPEG or PNG as it was, or with `raw` its RGB pixels, in the shape
    (height, width, channels). Returns `{name: shards}`.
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
    files = _labelled_files(folder)
    samples = _samples(folder, list(shuffle(files, len(files))), raw)
    shards = write_shards(
        os.path.join(out, name),
        samples,
        records_per_shard=records_per_shard,
        features=features,
        compression=compression,
        storage_options=storage_options,
    )
    return {name: shards}


def _labelled_files(folder: str) -> list[tuple[str, int]]:
    """Each image's path within the folder, and its label."""
    entries = _visible(folder)
    classes = [entry for entry in entries if os.path.isdir(os.path.join(folder, entry))]
    files, others = [], sorted(set(entries) - set(classes))
    for label, class_name in enumerate(classes):
        for path in _files_under(folder, class_name):
            if path.lower().endswith(_SUFFIXES):
                files.append((path, label))
            else:
                others.append(path)
    if not files:
        raise lacking(folder, "folders of images", "Give each class a folder, as in cat/1.jpg and dog/1.jpg.")
    if others:
        warnings.warn(f"Left out, as they are not images in a class's folder: {quote_some(others, 5)}.", stacklevel=3)
    used = {label for _, label in files}
    if empty := [class_name for label, class_name in enumerate(classes) if label not in used]:
        warnings.warn(f"These classes take a label but have no images: {quote_some(empty, 5)}.", stacklevel=3)
    return files


def _visible(folder: str) -> list[str]:
    return sorted(base for base in os.listdir(folder) if not base.startswith(".") and base != "__MACOSX")


def _files_under(folder: str, path: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    real = os.path.realpath(os.path.join(folder, path))
    if not os.path.isdir(real):
        yield path
    elif real not in above:  # a link may lead back up
        for base in _visible(real):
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
