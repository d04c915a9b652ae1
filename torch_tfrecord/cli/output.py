"""Writing to a terminal or a script. Whatever comes from the data is escaped here.

Features as Python code to paste.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from typing import Any

from torch_tfrecord.errors import printable, quote
from torch_tfrecord.features import Feature, Features

PROGRAM = "torch-tfrecord"


def say(line: str = "") -> None:
    print(printable(line))


def say_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False))


def say_table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def complain(kind: str, message: str) -> None:
    clear = "\r\x1b[K" if sys.stderr.isatty() else ""  # a progress bar may be on the line
    print(f"{clear}{PROGRAM}: {kind}: {printable(message)}", file=sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size_text(size: float) -> str:
    if size < 1024:
        return counted(round(size), "byte")
    power = min((int(size).bit_length() - 1) // 10, 5)
    return f"{size / 1024**power:.1f} {' KMGTP'[power]}iB"


def span_text(least: int, most: int) -> str:
    return f"{least:,}" if least == most else f"{least:,} to {most:,}"


def bytes_text(least: int, most: int) -> str:
    return counted(most, "byte") if least == most else f"{span_text(least, most)} bytes"


def features_code(features: Features) -> str:
    return "\n".join(["features = {", *(f"    {_entry(*item)}" for item in features.items()), "}"])


def _entry(name: str, spec: Feature) -> str:
    if private := spec.private or spec.storage.item.private:
        return f"# {quote(name)} {private}."
    return f"{quote(name)}: {spec.short_code()},"
