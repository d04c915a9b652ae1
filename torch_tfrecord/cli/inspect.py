"""Describe the shards and their features, and print a `features = {...}` to paste."""

from __future__ import annotations

import argparse
import dataclasses
import warnings
from collections import Counter
from typing import Any

from torch_tfrecord.cli.census import Census, Column
from torch_tfrecord.cli.inputs import add_files, add_formats, open_codec, sidecars_of
from torch_tfrecord.cli.output import bytes_text, counted, say, say_json, say_table, size_text, span_text
from torch_tfrecord.cli.sheet import draw_sheet
from torch_tfrecord.cli.snippet import features_code
from torch_tfrecord.errors import FeatureError
from torch_tfrecord.features import Features
from torch_tfrecord.formats.base import Codec
from torch_tfrecord.formats.inference import StoredSpecs
from torch_tfrecord.formats.tfrecord import MAX_RECORD_BYTES
from torch_tfrecord.threads import side_by_side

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
    codec = open_codec(arguments, tolerant=False)
    sidecars, limit = sidecars_of(codec, arguments), arguments.max_record_bytes or MAX_RECORD_BYTES
    sidecars.check(tolerant=True)
    if codec.counts_itself:
        codec.count(scan=None)
    census = Census(codec, arguments.all)
    if arguments.format == "tfrecord":
        kind = "ArrayRecord" if codec.counts_itself else "TFRecord"
        try:
            columns, features = census.of_examples(StoredSpecs(codec, sidecars).features())
            if columns:
                kind += ", SequenceExample" if census.has_lists else ", Example"
        except FeatureError as error:
            warnings.warn(str(error), stacklevel=1)
            census = Census(codec, arguments.all)
            kind, columns, features = f"{kind}, other payloads", census.of_sizes(), {}
    elif arguments.format == "csv":
        kind, columns, features = "CSV rows", census.of_cells(), codec.features
    else:
        kind, columns, features = "lines" if arguments.format == "text" else "fixed-length", census.of_sizes(), {}
    census.report_damage()
    if not census.whole:
        codec.count(scan=None)
    report = _report(codec, census, kind, columns, features)
    if arguments.images:
        report["sheet"] = {
            "path": arguments.images,
            "images": draw_sheet(codec.shards, features, limit, arguments.images),
        }
    if arguments.json:
        say_json(report)
    else:
        _print(report)
    return 0


def _report(codec: Codec, census: Census, kind: str, columns: list[Column], features: Features) -> dict[str, Any]:
    shards = codec.shards
    counts = [shard.part[1] - shard.part[0] if shard.part else shard.count for shard in shards]
    known = [shard for shard in shards if shard.compression or not shard.store.remote or shard.number < _MOST_ASKED]
    found = side_by_side(codec.opener.compression, known)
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
