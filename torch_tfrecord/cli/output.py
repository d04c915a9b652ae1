"""Printing the subcommands' results. Control characters are escaped here, since names and values come from the data."""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from typing import Any

from torch_tfrecord.errors import printable, quote
from torch_tfrecord.features import Feature, Features
from torch_tfrecord.statistics.results import table_lines

PROGRAM = "torch-tfrecord"


def say(line: str = "") -> None:
    print(printable(line))


def say_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False))


def say_table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    """Print rows of cells, with the columns lined up."""
    for line in table_lines(rows):
        print(indent + line)


def complain(kind: str, message: str) -> None:
    """Print one line to standard error. `kind` is "error" or "warning"."""
    clear = "\r\x1b[K" if sys.stderr.isatty() else ""  # a progress bar may be on the line
    print(f"{clear}{PROGRAM}: {kind}: {printable(message)}", file=sys.stderr)


def counted(count: int, noun: str) -> str:
    """Return text such as "1 shard" or "1,024 shards"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_text(size: float) -> str:
    """Return a number of bytes as text such as "900 bytes" or "1.5 MiB"."""
    if size < 1024:
        return counted(round(size), "byte")
    power = min((int(size).bit_length() - 1) // 10, 5)
    return f"{size / 1024**power:.1f} {' KMGTP'[power]}iB"


def range_text(least: int, most: int) -> str:
    """Return text such as "1 to 32", or one number if both are equal."""
    return f"{least:,}" if least == most else f"{least:,} to {most:,}"


def bytes_text(least: int, most: int) -> str:
    """Return a range of sizes as text such as "22,108 to 31,367 bytes"."""
    return counted(most, "byte") if least == most else f"{range_text(least, most)} bytes"


def features_code(features: Features) -> str:
    """Return the Python code `features = {...}`, for a user to paste."""
    lines = [f"    {_feature_line(name, spec)}" for name, spec in features.items()]
    return "\n".join(["features = {", *lines, "}"])


def _feature_line(name: str, spec: Feature) -> str:
    """Return one entry of the dict. A spec that users cannot build gets a comment that says so."""
    if private := spec.private or spec.storage.element.private:
        return f"# {quote(name)} {private}."
    return f"{quote(name)}: {spec.short_code()},"
