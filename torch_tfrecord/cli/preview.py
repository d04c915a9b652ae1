"""A look at the first records: their samples, for `head`, and a contact sheet of their images, for `inspect`.

The samples hold NumPy arrays where a dataset gives tensors, because torch is slow to import.
"""

from __future__ import annotations

import io
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from torch_tfrecord.columns import Column, RaggedColumn, cut, stack_if_alike
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, DataError, FeatureError
from torch_tfrecord.features import Feature, Features, Fixed, Image, Sequence, VarLen, image_files
from torch_tfrecord.features.base import StoredForm
from torch_tfrecord.formats.base import BaseFormat, Request
from torch_tfrecord.formats.tfrecord import ExampleFormat
from torch_tfrecord.index.lookup import Indexes
from torch_tfrecord.records import NUMBER, SHARD, Records
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.writing.files import write_file

_SIGNATURE_BYTES = 16  # a value no longer than this is no image, even if it is a word such as "GIF89a"
_MAX_IMAGES = 64  # on a contact sheet
_MAX_RECORDS = 1000  # that are searched for those images
_TILE, _CAPTION, _GAP = 128, 14, 4  # in pixels: an image's side, the height of its caption, and the gap around both
_CHANNELS = (1, 3, 4)


def samples(format: BaseFormat) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each sample with its key, in the order of the files.

    Records are decoded one by one, so a bad record after the last one that the caller takes raises nothing.
    """
    for records in format.walk(ahead=False):
        yield from _decoded_singly(format, records)


def samples_from(format: BaseFormat, number: int) -> Iterator[tuple[str, dict[str, Any]]]:
    """Do what `samples` does, from record `number` of the first shard to that shard's end."""
    shard = format.shards[0]
    with format.cursor(shard, format.opener.for_pass()) as cursor:
        cursor.seek(number if shard.count is None else min(number, shard.count))
        if not (records := cursor.read(1)):
            cause = f"there is no record {number}: the shard has {cursor.number}, which count from 0."
            fix = "Check the key, and pass the flags that match the dataset's options."
            raise DataError(f"{cause} {fix}", path=shard.path)
        while records:
            yield from _decoded_singly(format, records)
            records = cursor.read(1)


def _decoded_singly(format: BaseFormat, records: Records) -> Iterator[tuple[str, dict[str, Any]]]:
    for row, (shard, number) in enumerate(records.table[:, [SHARD, NUMBER]].tolist()):
        record = records.take([row])
        try:
            columns = format.decode(record, Request())
        except BadRow as bad:
            raise format.locate(record, bad) from None
        yield f"{format.shards[shard].path}:{number}", {name: _rows(column)[0] for name, column in columns.items()}


def _rows(column: Column) -> Any:
    """The column as an array or a list, with an entry for each row."""
    if not isinstance(column, RaggedColumn):
        return column
    bounds = column.bounds()
    rows = [_rows(cut(column.items, bounds[row], bounds[row + 1])) for row in range(len(column))]
    return [
        stack_if_alike(row) if isinstance(row, list) and not isinstance(column.items, RaggedColumn) else row
        for row in rows
    ]


def image_format(value: bytes) -> str | None:
    """The name of the image file format that `value` is in, if it is in one."""
    return image_files.image_format(value) if len(value) > _SIGNATURE_BYTES else None


def with_item_spec(storage: StoredForm, item: Feature) -> Feature:
    """A spec for a feature that is stored as `storage` says, which reads each of its values with `item`."""
    spec = VarLen(item) if storage.many or storage.shape else item
    return Sequence(spec) if storage.steps else spec


def write_contact_sheet(shards: list[Shard], features: Features, limit: int, path: str) -> int:
    """Write a PNG with the first image of each image feature of the first records. Returns how many it shows."""
    import PIL.Image
    import PIL.ImageDraw

    tiles = list(itertools.islice(_tiles(shards, features, limit), _MAX_IMAGES))
    if not tiles:
        cause = "there are no images to draw: no feature holds encoded images, or uint8 pixels of a known shape."
        raise FeatureError(f"{cause} Leave out --images.", path=shards[0].path)
    columns, width, height = math.ceil(math.sqrt(len(tiles))), _TILE + _GAP, _TILE + _CAPTION + _GAP
    sheet = PIL.Image.new("RGB", (columns * width + _GAP, math.ceil(len(tiles) / columns) * height + _GAP), "white")
    for place, (tile, caption) in enumerate(tiles):
        left, top = _GAP + place % columns * width, _GAP + place // columns * height
        sheet.paste(tile, (left + (_TILE - tile.width) // 2, top + (_TILE - tile.height) // 2))
        strip = PIL.Image.new("RGB", (_TILE, _CAPTION), "white")
        PIL.ImageDraw.Draw(strip).text((0, 1), caption, fill="black")
        sheet.paste(strip, (left, top + _TILE))
    encoded = io.BytesIO()
    sheet.save(encoded, "PNG")
    write_file(path, encoded.getvalue())
    return len(tiles)


def _tiles(shards: list[Shard], features: Features, limit: int) -> Iterator[tuple[Any, str]]:
    """Yield a thumbnail and a caption for each image. A caption has the record's number, and its label if any."""
    pictured = {name: _in_colour(spec) for name, spec in features.items() if _may_be_image(spec.storage)}
    if not pictured:
        return
    labels = {name: spec for name, spec in features.items() if name.endswith("label") and spec == Fixed("int64")}
    format = ExampleFormat(shards, labels | pictured, Indexes(), limit)
    for number, (_, sample) in enumerate(itertools.islice(samples(format), _MAX_RECORDS)):
        caption = f"#{number}" + "".join(f"  label {sample[name]}" for name in list(labels)[:1])
        for name, spec in pictured.items():
            if (pixels := _first_image(sample[name], spec.storage)) is not None:
                yield _tile(pixels), caption


def _in_colour(spec: Feature) -> Feature:
    """The spec to show a feature with. A mask is read as an `Image`, since its class numbers would all look black."""
    storage = spec.storage
    return (
        with_item_spec(storage, Image())
        if storage.element.encoding == "image" and not storage.element.private
        else spec
    )


def _may_be_image(storage: StoredForm) -> bool:
    dtype, shape = storage.decoded
    return storage.element.encoding == "image" or (
        dtype == "uint8" and (shape is None or len(shape) > 1 or storage.with_shape)
    )


def _first_image(value: Any, storage: StoredForm) -> Array | None:
    """The first image in a sample's value as [height, width, channels], or None if it has none.

    Raw pixels may have their channels first or last, so the short axis is taken to be the channels.
    """
    for _ in range(0 if storage.with_shape else storage.steps + storage.many):
        if not len(value):
            return None
        value = value[0]
    pixels = np.asarray(value)
    if pixels.dtype != np.uint8 or not pixels.size or pixels.ndim not in (2, 3):
        return None
    if pixels.ndim == 3 and (storage.element.encoding == "image" or pixels.shape[2] not in _CHANNELS):
        return pixels.transpose(1, 2, 0) if len(pixels) <= 4 else None
    return np.atleast_3d(pixels)


def _tile(pixels: Array) -> Any:
    """The pixels as a Pillow image with no alpha, whose longer side is `_TILE`."""
    import PIL.Image

    picture = PIL.Image.fromarray(np.ascontiguousarray(pixels[..., :3] if pixels.shape[2] > 2 else pixels[..., 0]))
    scale = _TILE / max(picture.size)
    size = max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)
    return picture.resize(size, PIL.Image.Resampling.NEAREST if scale > 1 else PIL.Image.Resampling.LANCZOS)
