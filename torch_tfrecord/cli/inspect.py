"""`torch-tfrecord inspect`, which describes the shards and their features, and prints a `features = {...}` to paste.

`run` gathers statistics of the records and makes one dict of them, which it prints as JSON or as tables. The last
functions draw the contact sheet for `--images`.
"""

from __future__ import annotations

import argparse
import dataclasses
import io
import itertools
import math
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import PIL.Image

from torch_tfrecord.cli.common import (
    add_files,
    add_formats,
    bytes_text,
    counted,
    features_code,
    indexes_of,
    open_format,
    range_text,
    say,
    say_json,
    say_table,
    size_text,
)
from torch_tfrecord.cli.head import image_format, samples
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError, FeatureError
from torch_tfrecord.features import (
    Feature,
    Features,
    Fixed,
    Image,
    Mask,
    Raw,
    Sequence,
    Serialized,
    VarLen,
    image_files,
)
from torch_tfrecord.features.base import Parsed, StoredForm, Values
from torch_tfrecord.features.raw import parse_tensor
from torch_tfrecord.formats.base import BaseFormat, is_small_and_local
from torch_tfrecord.formats.inference import ColumnStatistics, ExampleStatistics, Statistics, StoredSpecs
from torch_tfrecord.formats.tfrecord import MAX_RECORD_BYTES, ExampleFormat
from torch_tfrecord.index.lookup import Indexes
from torch_tfrecord.index.scan import progress
from torch_tfrecord.native import codes, core
from torch_tfrecord.records import NUMBER, SHARD, Records
from torch_tfrecord.statistics import Accumulator, FeatureStatistics, figure_text, top_text
from torch_tfrecord.storage.stores import Shard
from torch_tfrecord.threads import map_in_threads
from torch_tfrecord.writing.writer import write_file

_SHARDS_LISTED = 8
_TOP = 10
_BINARY = re.compile("[\0-\x08\ufffd]")
_REMOTE_SHARDS_OPENED = 1024  # to find out their compression, which costs a request each
_CHANNEL_FEATURES = ("channels", "depth", "num_channels")
_CONTENT_NAMES = {"csv": "CSV rows", "text": "lines", "fixed": "fixed-length"}
_MAX_IMAGES = 64  # on a contact sheet
_MAX_RECORDS = 1000  # that are searched for those images
_TILE, _CAPTION, _GAP = 128, 14, 4  # in pixels: an image's side, the height of its caption, and the gap around both
_CHANNELS = (1, 3, 4)


@dataclass
class _FeatureRow:
    """One row of the table of features. The fields' names are keys of the JSON output.

    Each pair is the least and the most, over the records in which the feature is neither missing nor empty.
    """

    name: str
    type: str | None  # None if no record has a value
    missing: float  # the fraction of records that have no value
    values: tuple[int, int] | None = (1, 1)  # in a record, or in a step
    steps: tuple[int, int] | None = None  # of a feature list
    bytes: tuple[int, int] | None = None  # in a value
    images: str | None = None  # their file formats, if all values are images
    # Of numbers. JSON has no infinity, so that is None too.
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    top: list[tuple[int | str, int]] = field(default_factory=list)  # the commonest values, with their counts

    def with_figures(self, values: Accumulator) -> _FeatureRow:
        found = FeatureStatistics(values, values.count)
        figures = {"min": _finite(found.min), "max": _finite(found.max), "mean": _finite(found.mean)}
        return dataclasses.replace(self, **figures, top=_as_text(found.top[:_TOP]))


def _finite(number: Any) -> Any:
    return number if number is not None and math.isfinite(number) else None


def _as_text(top: list[tuple[Any, int]]) -> list[tuple[int | str, int]]:
    """Decode the commonest values if they are bytes. If they are no text, such as small images, give none."""
    if not top or not isinstance(top[0][0], bytes):
        return top
    words = [(value.decode(errors="replace"), count) for value, count in top]
    return [] if any(_BINARY.search(word) for word, _ in words) else words


class _Findings(NamedTuple):
    """What reading the records has shown."""

    content: str  # such as "TFRecord, Example"
    statistics: Statistics
    rows: list[_FeatureRow]
    specs: Features  # to print as code


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files(parser)
    parser.add_argument("--all", action="store_true", help="read every record, however large the data")
    parser.add_argument("--images", metavar="SHEET.png", help="draw a contact sheet of the first images")
    add_formats(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.images is not None and not arguments.images.lower().endswith(".png"):
        raise ValueError("--images takes the PNG file to write, such as sheet.png.")
    format = open_format(arguments, skip_errors=False)
    indexes = indexes_of(format, arguments)
    indexes.check(skip_errors=True)
    if format.counts_itself:
        format.count(scan=None)
    read_all = arguments.all or is_small_and_local(format.shards)
    if arguments.format == "tfrecord":
        container = "ArrayRecord" if format.counts_itself else "TFRecord"
        try:
            findings = _examine_examples(format, read_all, container, StoredSpecs(format, indexes).features())
        except FeatureError as error:
            warnings.warn(str(error), stacklevel=1)
            findings = _examine_columns(format, read_all, f"{container}, other payloads", is_csv=False)
    else:
        findings = _examine_columns(format, read_all, _CONTENT_NAMES[arguments.format], arguments.format == "csv")
    _complain_of_bad_records(format, findings.statistics)
    if not read_all:
        format.count(scan=None)
    summary = _summary(format, findings)
    if arguments.images:
        limit = arguments.max_record_bytes or MAX_RECORD_BYTES
        shown = _write_contact_sheet(format.shards, findings.specs, limit, arguments.images)
        summary["sheet"] = {"path": arguments.images, "images": shown}
    if arguments.json:
        say_json(summary)
    else:
        _print(summary)
    return 0


def _examine_examples(format: BaseFormat, read_all: bool, container: str, stored: Features | None) -> _Findings:
    """The specs are the `stored` ones if there are any, and else the best guess. Raises for other payloads."""
    contents: dict[str, _BytesContents] = defaultdict(_BytesContents)

    def add_contents(parsed: Parsed) -> None:
        for key, (_, kind) in parsed.places.items():
            values = parsed.values(*key)
            if kind != codes.BYTES:
                statistics.stored[key].add_values(values.flat)
            elif stored := core.slices(values.data, values.flat):
                statistics.stored[key].add_values(stored)
                contents[values.name].add(values, stored)

    statistics = ExampleStatistics()
    statistics.on_parsed = add_contents
    statistics.read(format, _all_records(format) if read_all else None)
    specs = stored or {name: contents[name].best_spec(spec) for name, spec in statistics.checked_specs().items()}
    rows = []
    for (name, in_lists), feature in sorted(statistics.stored.items()):
        row = _FeatureRow(
            name,
            type=codes.KIND_NAMES[feature.kind] if feature.kind else None,
            missing=1 - feature.lengths.count / statistics.records,
            values=feature.step_lengths.bounds if in_lists else feature.lengths.bounds,
            steps=feature.lengths.bounds if in_lists else None,
            bytes=feature.sizes.bounds,
            images=contents[name].images,
        )
        rows.append(row.with_figures(feature))
    message = "SequenceExample" if any(in_lists for _, in_lists in statistics.stored) else "Example"
    return _Findings(f"{container}, {message}" if rows else container, statistics, rows, specs)


def _examine_columns(format: BaseFormat, read_all: bool, content: str, is_csv: bool) -> _Findings:
    """Examine records whose specs the format knows. Except in CSV, the one feature is the whole record."""
    specs: dict[str, Any] = format.features
    statistics = ColumnStatistics(format, specs if is_csv else {})
    statistics.read(format, _all_records(format) if read_all else None)
    if is_csv:
        records, rows = statistics.records, []
        for name, values in statistics.features.items():
            missing = (records - values.count) / max(records, 1)
            rows.append(_FeatureRow(name, specs[name].dtype, missing).with_figures(values))
        return _Findings(content, statistics, rows, specs)
    sizes = statistics.record_bytes.bounds
    rows = [
        _FeatureRow(name, "str" if spec.dtype == "str" else "bytes", 0, bytes=sizes) for name, spec in specs.items()
    ]
    return _Findings(content, statistics, rows, {})


def _all_records(format: BaseFormat) -> Iterator[Records]:
    """Yield every record, damaged ones included, with a progress bar. At the end, give the shards their counts."""
    counts = [0] * len(format.shards)
    with progress(None, "Reading", " records") as advance:
        for records in format.walk(skip_errors=True):
            counts[records.table[-1, SHARD]] = int(records.table[-1, NUMBER]) + 1
            yield records
            advance(records.size)
    for shard, count in zip(format.shards, counts, strict=True):
        if not shard.part:
            shard.count = count


def _complain_of_bad_records(format: BaseFormat, statistics: Statistics) -> None:
    """Warn of one bad record, and say how many more there are. Raise if no record at all could be read."""
    if not statistics.record_bytes.count and not statistics.first_error:
        # `records_to_examine` leaves damaged records out, so look whether the files start with one.
        for records in _all_records(format):
            statistics.without_damaged(format, records)
            break
    error: DataError | None = statistics.first_error
    if isinstance(statistics, ExampleStatistics):
        error = statistics.first_damage or error
    if error and not statistics.records:
        raise error
    if error:
        others = statistics.damaged + statistics.refused - 1
        warnings.warn(f"{error} ({others:,} more like this.)" if others else str(error), stacklevel=1)


@dataclass
class _BytesContents:
    """What all the values of one bytes feature hold. In each set, None stands for a value that is no such thing."""

    image_formats: set[str | None] = field(default_factory=set)
    tensor_dtypes: set[str | None] = field(default_factory=set)  # of values from tf.io.serialize_tensor
    mask_dtypes: set[str | None] = field(default_factory=set)  # see `_mask_dtype`
    pixel_shapes: set[tuple[Any, ...]] | None = None  # the shapes that have suited every value as uint8 pixels

    @property
    def images(self) -> str | None:
        """Such as "JPEG or PNG", if every value is an image."""
        formats = self.image_formats
        return " or ".join(sorted(map(str, formats))) if formats and None not in formats else None

    def add(self, values: Values, stored: list[bytes]) -> None:
        """`stored` has the bytes of each of the `values`."""
        if self.pixel_shapes is None:
            self.pixel_shapes = _pixel_shapes(values)
        elif self.pixel_shapes:
            self.pixel_shapes &= _pixel_shapes(values)
        if None in self.image_formats and None in self.tensor_dtypes:
            return
        for value in stored:
            self.image_formats.add(image_format(value))
            self.mask_dtypes.add(_mask_dtype(value))
            if None not in self.tensor_dtypes:
                tensor = parse_tensor(value)
                self.tensor_dtypes.add(tensor[1] if tensor else None)

    def best_spec(self, inferred: Feature) -> Feature:
        """A spec that decodes these values, or else the `inferred` one, which leaves them as they are stored."""
        if None not in self.mask_dtypes and self.mask_dtypes - {"grey"}:
            return _with_item_spec(inferred.storage, Mask("uint16" if "uint16" in self.mask_dtypes else "uint8"))
        if self.images:
            return _with_item_spec(inferred.storage, Image())
        if len(self.tensor_dtypes) == 1 and None not in self.tensor_dtypes:
            return _with_item_spec(inferred.storage, Serialized(*self.tensor_dtypes))
        if self.pixel_shapes and inferred == Fixed("bytes"):
            return Raw("uint8", min(self.pixel_shapes, key=str))
        return inferred


def _mask_dtype(value: bytes) -> str | None:
    """The dtype of a PNG whose values only `Mask` would keep, or "grey" for one that suits `Image` as well."""
    depth_and_colour = value[24:26] if value.startswith(image_files.PNG) else b""
    if image_files.is_mask(value):
        return "uint16" if depth_and_colour[0] == 16 else "uint8"
    return "grey" if depth_and_colour[1:] == b"\0" else None


def _pixel_shapes(values: Values) -> set[tuple[Any, ...]]:
    """The shapes, made of other features' names, that account for the size of each value as uint8 pixels.

    For "image/raw", one may be ("image/height", "image/width", 3).
    """
    parsed, shapes = values.parsed, set[tuple[Any, ...]]()
    if len(values.flat) != parsed.rows:
        return shapes
    for prefix in {"", values.name[: values.name.rfind("/") + 1]}:
        sizes: dict[Any, Any] = {}
        for name in (prefix + size for size in ("height", "width", *_CHANNEL_FEATURES)):
            _, kind = parsed.places.get((name, False), (0, codes.UNSET))
            if kind == codes.INT64 and np.all(parsed.values(name).counts == 1):
                sizes[name] = parsed.values(name).flat
        names = list(sizes)
        if names[:2] == [f"{prefix}height", f"{prefix}width"]:
            for shape in ((*names[:2], channels) for channels in names[2:] or (1, 3, 4)):
                if np.all(math.prod(sizes.get(size, size) for size in shape) == values.flat[:, 1]):
                    shapes.add(shape)
    return shapes


def _summary(format: BaseFormat, findings: _Findings) -> dict[str, Any]:
    """The dict that --json prints, and that the tables are made from."""
    shards, statistics = format.shards, findings.statistics
    counts = [shard.part[1] - shard.part[0] if shard.part else shard.count for shard in shards]
    known = [
        shard for shard in shards if shard.compression or not shard.store.remote or shard.number < _REMOTE_SHARDS_OPENED
    ]
    found = map_in_threads(format.opener.compression, known)
    compressions = {shard.number: compression for shard, compression in zip(known, found, strict=True)}
    return {
        "format": findings.content,
        "records": None if None in counts else sum(filter(None, counts)),
        "bytes": sum(shard.size for shard in shards),
        "record_bytes": statistics.record_bytes.bounds,
        "examined": statistics.record_bytes.count,
        "bad": statistics.damaged + statistics.refused,
        "shards": [
            {
                "path": shard.path,
                "bytes": shard.size,
                "records": count,
                "compression": compressions.get(shard.number),
                "index": shard.counted_by,
            }
            for shard, count in zip(shards, counts, strict=True)
        ],
        "features": [dataclasses.asdict(row) for row in findings.rows],
        "code": features_code(findings.specs) if findings.specs else None,
    }


def _print(summary: dict[str, Any]) -> None:
    say_table(_totals(summary))
    say()
    shards = summary["shards"]
    say_table([("shard", "records", "size"), *map(_shard_row, shards[:_SHARDS_LISTED])])
    if len(shards) > _SHARDS_LISTED:
        say(f"and {len(shards) - _SHARDS_LISTED:,} more")
    if summary["features"]:
        say()
        heading = "feature", "type", "length", "missing", "each value", "mean", "commonest"
        say_table([heading, *map(_feature_row, summary["features"])])
    if summary["code"]:
        say()
        for line in summary["code"].split("\n"):
            say(line)


def _totals(summary: dict[str, Any]) -> list[tuple[str, str]]:
    """The first table, without the rows that have nothing to say."""
    shards, records, examined = summary["shards"], summary["records"], summary["examined"]
    compressions = Counter(shard["compression"] for shard in shards if shard["compression"] and shard["bytes"])
    indexes = sorted({shard["index"] for shard in shards if shard["index"]})
    indexed = sum(bool(shard["index"]) for shard in shards)
    rows = {
        "format": summary["format"],
        "shards": f"{len(shards):,}",
        "records": "not counted: --all reads them all" if records is None else f"{records:,}",
        "size": size_text(summary["bytes"]),
        "record size": summary["record_bytes"] and bytes_text(*summary["record_bytes"]),
        "compression": ", ".join(
            f"{name} ({n:,})" if len(compressions) > 1 else name for name, n in compressions.items()
        ),
        "index": ", ".join(indexes if len(indexes) <= 3 else [*indexes[:3], "..."])
        + (f" (for {counted(indexed, 'shard')})" if 0 < indexed < len(shards) else ""),
        "examined": examined != records and counted(examined, "record") + ("" if summary["bad"] else ", a sample"),
        "bad": summary["bad"] and counted(summary["bad"], "record"),
        "sheet": "sheet" in summary and f"{summary['sheet']['path']}, {counted(summary['sheet']['images'], 'image')}",
    }
    return [(label, text) for label, text in rows.items() if text]


def _shard_row(shard: dict[str, Any]) -> tuple[str, ...]:
    return shard["path"], "?" if shard["records"] is None else f"{shard['records']:,}", size_text(shard["bytes"])


def _feature_row(feature: dict[str, Any]) -> tuple[str, ...]:
    length = range_text(*feature["values"] or (0, 0))
    if feature["steps"]:
        length = f"{range_text(*feature['steps'])} steps of {length}"
    fraction = feature["missing"]
    # A feature that is rarely missing, or rarely there, must not be rounded to 0% or 100%.
    missing = f"{fraction:.0%}" if fraction in (0, 1) else f"{min(max(fraction, 0.001), 0.999):.1%}"
    details = [feature["images"], feature["bytes"] and bytes_text(*feature["bytes"])]
    if feature["min"] is not None and feature["max"] is not None:
        details.append(" to ".join(dict.fromkeys([figure_text(feature["min"]), figure_text(feature["max"])])))
    figures = ", ".join(filter(None, details)), figure_text(feature["mean"]), top_text(feature["top"])
    return feature["name"], feature["type"] or "unset", length, missing, *figures


def _with_item_spec(storage: StoredForm, item: Feature) -> Feature:
    """A spec for a feature that is stored as `storage` says, which reads each of its values with `item`."""
    spec = VarLen(item) if storage.many or storage.shape else item
    return Sequence(spec) if storage.steps else spec


def _write_contact_sheet(shards: list[Shard], features: Features, limit: int, path: str) -> int:
    """Write a PNG with the first image of each image feature of the first records. Returns how many it shows."""
    from PIL import ImageDraw  # which is slow to import, with its fonts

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
        ImageDraw.Draw(strip).text((0, 1), caption, fill="black")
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
    is_image = storage.element.encoding == "image" and not storage.element.private
    return _with_item_spec(storage, Image()) if is_image else spec


def _may_be_image(storage: StoredForm) -> bool:
    dtype, shape = storage.decoded
    may_be_pixels = dtype == "uint8" and (shape is None or len(shape) > 1 or storage.with_shape)
    return storage.element.encoding == "image" or may_be_pixels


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
    picture = PIL.Image.fromarray(np.ascontiguousarray(pixels[..., :3] if pixels.shape[2] > 2 else pixels[..., 0]))
    scale = _TILE / max(picture.size)
    size = max(round(picture.width * scale), 1), max(round(picture.height * scale), 1)
    return picture.resize(size, PIL.Image.Resampling.NEAREST if scale > 1 else PIL.Image.Resampling.LANCZOS)
