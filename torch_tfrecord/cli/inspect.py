"""Describe the shards and their features, and print a `features = {...}` to paste.

Each feature's type, lengths and share missing, from all records or from a sample.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_tfrecord.cli.contents import Contents, add_contents
from torch_tfrecord.cli.inputs import add_files, add_formats, indexes_of, open_format
from torch_tfrecord.cli.output import bytes_text, counted, features_code, say, say_json, say_table, size_text, span_text
from torch_tfrecord.cli.preview import draw_sheet
from torch_tfrecord.columns import Columns
from torch_tfrecord.errors import BadRow, DataError, FeatureError
from torch_tfrecord.features import Features
from torch_tfrecord.formats.base import INFER_ALL_BYTES, BaseFormat, decode_records
from torch_tfrecord.formats.inference import Inference, StoredSpecs
from torch_tfrecord.formats.tfrecord import MAX_RECORD_BYTES
from torch_tfrecord.index.scan import progress
from torch_tfrecord.native import codes
from torch_tfrecord.records import DAMAGE, LENGTH, NUMBER, SHARD, Records
from torch_tfrecord.threads import side_by_side

Span = tuple[int, int]  # the least and the most


@dataclass
class Column:
    """One line of the table. Lengths leave out the records in which the feature is missing or empty."""

    name: str
    type: str | None  # None if no record has a value
    missing: float
    values: Span | None = (1, 1)  # in a record, or in a step
    steps: Span | None = None  # of a feature list
    bytes: Span | None = None  # in a value
    images: str | None = None


class Census:
    """Reads every record if `everything` or if the data is small, and otherwise the sample that datasets infer from."""

    def __init__(self, format: BaseFormat, everything: bool) -> None:
        shards = format.shards
        small = sum(shard.size for shard in shards) <= INFER_ALL_BYTES and not any(s.store.remote for s in shards)
        self._format, self.whole = format, everything or small
        self.examined = self.bad = self._good = 0
        self.has_lists = False
        self.sizes: Span | None = None  # of the records
        self._first_bad: DataError | None = None

    def of_examples(self, stored: Features | None) -> tuple[list[Column], Features]:
        """With the specs to paste: those `stored`, or else the best. Raises if the payloads are not Examples."""
        survey, contents = Inference(), dict[str, Contents]()
        survey.watch = functools.partial(add_contents, contents)
        survey.read(self._format, True, self._intact())
        features = stored or {
            name: contents.get(name, Contents()).best_spec(spec) for name, spec in survey.checked_features().items()
        }
        self.bad, self._good = self.bad + survey.failures, survey.records
        self._first_bad = self._first_bad or survey.first_failure
        columns = []
        for (name, in_lists), seen in sorted(survey.seen.items()):
            lengths, widths = ((one.least, one.most) if one.filled else None for one in (seen.lengths, seen.widths))
            kind, missing = codes.KIND_NAMES[seen.kind] if seen.kind else None, 1 - seen.lengths.filled / survey.records
            columns.append(Column(name, kind, missing, *((widths, lengths) if in_lists else (lengths, None))))
            self.has_lists |= in_lists
            if found := contents.get(name):
                columns[-1].bytes, columns[-1].images = (found.least, found.most), found.images
        return columns, features

    def of_cells(self) -> list[Column]:
        """For CSV, where a missing cell reads as NaN or as the empty string."""
        specs: dict[str, Any] = self._format.features
        missing = dict.fromkeys(specs, 0)
        for columns in self._decoded():
            for name, cells in columns.items():
                missing[name] += cells.count("") if isinstance(cells, list) else int(np.isnan(np.asarray(cells)).sum())
        return [Column(name, spec.dtype, missing[name] / max(self._good, 1)) for name, spec in specs.items()]

    def of_sizes(self) -> list[Column]:
        """For records that have no parts."""
        for _ in self._decoded():
            pass
        specs: dict[str, Any] = self._format.features
        return [
            Column(name, spec.dtype if spec.dtype == "str" else "bytes", 0, bytes=self.sizes)
            for name, spec in specs.items()
        ]

    def report_damage(self) -> None:
        """An error where nothing at all could be read."""
        if not self.examined and not self._first_bad:  # a sample passes over damage in silence
            for records in self._everything():
                self._without_holes(records)
                break
        if self._first_bad and not self._good:
            raise self._first_bad
        if self._first_bad:
            more = f" ({self.bad - 1:,} more like this.)" if self.bad > 1 else ""
            warnings.warn(f"{self._first_bad}{more}", stacklevel=1)

    def _intact(self) -> Iterator[Records]:
        for chunk in self._everything() if self.whole else self._format.sample():
            records = self._without_holes(chunk)
            if records.size:
                lengths = records.table[:, LENGTH]
                known = [int(lengths.min()), int(lengths.max()), *(self.sizes or ())]
                self.examined, self.sizes = self.examined + records.size, (min(known), max(known))
                yield records

    def _decoded(self) -> Iterator[Columns]:
        for records in self._intact():
            decoded = decode_records(records, self._format, True, False)
            self._note(records, decoded.bad)
            self._good += len(decoded.rows)
            yield decoded.columns

    def _everything(self) -> Iterator[Records]:
        shards = self._format.shards
        counts = [0] * len(shards)
        with progress(None, "Reading", " records") as advance:
            for records in self._format.walk(tolerant=True):
                counts[records.table[-1, SHARD]] = int(records.table[-1, NUMBER]) + 1
                yield records
                advance(records.size)
        for shard, count in zip(shards, counts, strict=True):
            shard.count = shard.count if shard.part else count

    def _without_holes(self, records: Records) -> Records:
        self._note(records, records.holes())
        return records.take(records.table[:, DAMAGE] == 0)

    def _note(self, records: Records, bad: list[BadRow]) -> None:
        self.bad += len(bad)
        if bad and not self._first_bad:
            self._first_bad = self._format.locate(records, bad[0])


_SHARDS_LISTED = 8
_MOST_ASKED = 1024  # remote shards whose compression is looked up, at a request each


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files(parser)
    parser.add_argument("--all", action="store_true", help="read every record, however large the data")
    parser.add_argument("--images", metavar="SHEET.png", help="draw a contact sheet of the first images")
    add_formats(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.images is not None and not arguments.images.lower().endswith(".png"):
        raise ValueError("--images takes the PNG file to write, such as sheet.png.")
    format = open_format(arguments, tolerant=False)
    indexes, limit = indexes_of(format, arguments), arguments.max_record_bytes or MAX_RECORD_BYTES
    indexes.check(tolerant=True)
    if format.counts_itself:
        format.count(scan=None)
    census = Census(format, arguments.all)
    if arguments.format == "tfrecord":
        kind = "ArrayRecord" if format.counts_itself else "TFRecord"
        try:
            columns, features = census.of_examples(StoredSpecs(format, indexes).features())
            if columns:
                kind += ", SequenceExample" if census.has_lists else ", Example"
        except FeatureError as error:
            warnings.warn(str(error), stacklevel=1)
            census = Census(format, arguments.all)
            kind, columns, features = f"{kind}, other payloads", census.of_sizes(), {}
    elif arguments.format == "csv":
        kind, columns, features = "CSV rows", census.of_cells(), format.features
    else:
        kind, columns, features = "lines" if arguments.format == "text" else "fixed-length", census.of_sizes(), {}
    census.report_damage()
    if not census.whole:
        format.count(scan=None)
    report = _report(format, census, kind, columns, features)
    if arguments.images:
        report["sheet"] = {
            "path": arguments.images,
            "images": draw_sheet(format.shards, features, limit, arguments.images),
        }
    if arguments.json:
        say_json(report)
    else:
        _print(report)
    return 0


def _report(format: BaseFormat, census: Census, kind: str, columns: list[Column], features: Features) -> dict[str, Any]:
    shards = format.shards
    counts = [shard.part[1] - shard.part[0] if shard.part else shard.count for shard in shards]
    known = [shard for shard in shards if shard.compression or not shard.store.remote or shard.number < _MOST_ASKED]
    found = side_by_side(format.opener.compression, known)
    compressions = {shard.number: compression for shard, compression in zip(known, found, strict=True)}
    return {
        "format": kind,
        "records": None if None in counts else sum(filter(None, counts)),
        "bytes": sum(shard.size for shard in shards),
        "record_bytes": census.sizes,
        "examined": census.examined,
        "bad": census.bad,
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
        "features": [dataclasses.asdict(column) for column in columns],
        "code": features_code(features) if features else None,
    }


def _print(report: dict[str, Any]) -> None:
    say_table(_totals(report))
    say()
    shards = report["shards"]
    say_table([("shard", "records", "size"), *map(_shard_row, shards[:_SHARDS_LISTED])])
    if len(shards) > _SHARDS_LISTED:
        say(f"and {len(shards) - _SHARDS_LISTED:,} more")
    if report["features"]:
        say()
        say_table([("feature", "type", "length", "missing", "each value"), *map(_feature_row, report["features"])])
    if report["code"]:
        say()
        for line in report["code"].split("\n"):
            say(line)


def _totals(report: dict[str, Any]) -> list[tuple[str, str]]:
    shards, records, examined = report["shards"], report["records"], report["examined"]
    compressions = Counter(shard["compression"] for shard in shards if shard["compression"] and shard["bytes"])
    indexes = sorted({shard["index"] for shard in shards if shard["index"]})
    indexed = sum(bool(shard["index"]) for shard in shards)
    rows = {
        "format": report["format"],
        "shards": f"{len(shards):,}",
        "records": "not counted: --all reads them all" if records is None else f"{records:,}",
        "size": size_text(report["bytes"]),
        "record size": report["record_bytes"] and bytes_text(*report["record_bytes"]),
        "compression": ", ".join(
            f"{name} ({n:,})" if len(compressions) > 1 else name for name, n in compressions.items()
        ),
        "index": ", ".join(indexes if len(indexes) <= 3 else [*indexes[:3], "..."])
        + (f" (for {counted(indexed, 'shard')})" if 0 < indexed < len(shards) else ""),
        "examined": examined != records and counted(examined, "record") + ("" if report["bad"] else ", a sample"),
        "bad": report["bad"] and counted(report["bad"], "record"),
        "sheet": "sheet" in report and f"{report['sheet']['path']}, {counted(report['sheet']['images'], 'image')}",
    }
    return [(label, text) for label, text in rows.items() if text]


def _shard_row(shard: dict[str, Any]) -> tuple[str, ...]:
    return shard["path"], "?" if shard["records"] is None else f"{shard['records']:,}", size_text(shard["bytes"])


def _feature_row(column: dict[str, Any]) -> tuple[str, ...]:
    length = span_text(*column["values"] or (0, 0))
    if column["steps"]:
        length = f"{span_text(*column['steps'])} steps of {length}"
    share = column["missing"]
    missing = f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"
    each = [column["images"], column["bytes"] and bytes_text(*column["bytes"])]
    return column["name"], column["type"] or "unset", length, missing, ", ".join(filter(None, each))
