"""What the subcommands share: their flags, opening the files that those name, and printing.

Control characters are escaped in all that is printed, since names and values come from the data.
"""

from __future__ import annotations

import argparse
import codecs
import json
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any

from torch_tfrecord.errors import DataError, MissingShardError, printable, quote
from torch_tfrecord.features import Feature, Features, Raw
from torch_tfrecord.formats.base import BaseFormat
from torch_tfrecord.formats.csv.dialect import CsvOptions
from torch_tfrecord.formats.fixed import FixedLengthFormat
from torch_tfrecord.formats.text import MAX_LINE_BYTES, TextFormat
from torch_tfrecord.formats.tfrecord import MAX_RECORD_BYTES, TFRecordFormat, starts_with_header
from torch_tfrecord.index.lookup import Indexes, read_indexes
from torch_tfrecord.index.shards import shard_problems, tfrecord_shards
from torch_tfrecord.statistics import table_lines
from torch_tfrecord.storage.patterns import assume_shell_globs, find_shards, is_tfrecord_metadata
from torch_tfrecord.storage.stores import Shard
from torch_tfrecord.storage.streams import COMPRESSIONS, Opener
from torch_tfrecord.writing.converters import all_columns_format

# The suffixes that suggest a format, and those that may follow them.
_FORMAT_SUFFIXES = {"csv": r"\.(csv|tsv|data)", "text": r"\.(txt|jsonl)"}
_COMPRESSION_SUFFIX = r"(\.(gz|bz2|xz|zst))?$"
_DIALECT = [field.name for field in fields(CsvOptions)]  # the flags that are keyword arguments of `CSVDataset`
# The formats that each flag is for. With another format it is refused, since it would do nothing.
_FLAG_FORMATS = {
    **dict.fromkeys((*_DIALECT, "dtype", "no_quote"), ("csv",)),
    **dict.fromkeys(("encoding", "skip_rows"), ("csv", "text")),
    **dict.fromkeys(("record_bytes", "header_bytes", "footer_bytes", "drop_partial"), ("fixed",)),
    **dict.fromkeys(("split", "images"), ("tfrecord",)),
    "index": ("tfrecord", "csv", "text"),
}

PROGRAM = "torch-tfrecord"


def at_least(least: int) -> Callable[[str], int]:
    """Return an argparse `type` for a whole number of `least` or more."""

    def number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return int(text)

    return number


def _json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("must be a JSON object, such as '{\"anon\": true}'")


def _encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _delimiter(text: str) -> str:
    return text.replace("\\t", "\t")


def _column_type(text: str) -> tuple[str, str]:
    column, equals, dtype = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError("must be COLUMN=TYPE, such as zip=str")
    return column, dtype


def add_files(parser: argparse.ArgumentParser, more: str = "") -> None:
    """Add FILES, and the flags that every subcommand has which reads files of any format."""
    parser.add_argument("files", nargs="+", metavar="FILES", help=f"paths, globs, folders, name@N or fsspec URLs{more}")
    parser.add_argument("--split", help='of a TFDS folder, such as train or "train[:10%%]+test"')
    parser.add_argument("--compression", choices=COMPRESSIONS, type=str.lower, help="told by content by default")
    parser.add_argument("--max-record-bytes", type=at_least(1), metavar="N", help="refuse longer records")
    add_storage_options(parser)
    add_json(parser)


def add_storage_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--storage-options", type=_json_object, metavar="JSON", help="passed to fsspec")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_allow_missing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--allow-missing", action="store_true", help="go on though a series or an index lacks shards")


def add_formats(parser: argparse.ArgumentParser) -> None:
    """Add --index, --format and the flags of every format."""
    parser.add_argument("--index", action="append", metavar="FILE", help="an index that is not beside the shards")
    add_text_formats(parser, "fixed")
    group = parser.add_argument_group("fixed-length records", "--record-bytes implies --format fixed.")
    group.add_argument("--record-bytes", type=at_least(1), metavar="N")
    group.add_argument("--header-bytes", type=at_least(0), metavar="N", help="at the start of each file")
    group.add_argument("--footer-bytes", type=at_least(0), metavar="N", help="at the end of each file")
    group.add_argument("--drop-partial", action="store_true", default=None, help="leave out a partial last record")


def add_text_formats(parser: argparse.ArgumentParser, *other_formats: str) -> None:
    """Add --format, and the flags for CSV and text. --format also accepts `other_formats`."""
    default = "default: csv for .csv, .tsv and .data; text for .txt and .jsonl; otherwise tfrecord"
    parser.add_argument("--format", choices=("tfrecord", "csv", "text", *other_formats), help=default)
    add_dialect(parser)


def add_dialect(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("CSV", "What is not given is found from the file.")
    group.add_argument("--header", action=argparse.BooleanOptionalAction, help="whether the first row holds names")
    group.add_argument("--names", type=lambda text: text.split(","), metavar="A,B,C", help="the columns' names")
    group.add_argument("--delimiter", type=_delimiter, metavar="C", help='\\t is a tab, and "whitespace" any blanks')
    quotes = group.add_mutually_exclusive_group()
    quotes.add_argument("--quote", metavar="C", help='" by default')
    quotes.add_argument("--no-quote", action="store_true", default=None, help="quotes are text")
    group.add_argument("--escape", metavar="C", help="makes the next character text")
    group.add_argument("--short-rows", action="store_true", default=None, help="absent last cells are missing")
    group.add_argument("--decimal", metavar="C", help="the decimal mark")
    group.add_argument("--skip-rows", type=at_least(0), metavar="N", help="lines to pass over; also for text")
    group.add_argument(
        "--skip-footer", type=at_least(0), metavar="N", help="last lines to leave out; 0 if all are data"
    )
    group.add_argument("--na-values", action="append", metavar="TEXT", help='one more spelling of "missing"')
    group.add_argument("--encoding", type=_encoding, help="UTF-8 by default; also for text")
    group.add_argument("--dtype", action="append", type=_column_type, metavar="COLUMN=TYPE", help="such as zip=str")


def dialect_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the CSV flags that were given, as keyword arguments of `CSVDataset`."""
    given = {name: value for name in _DIALECT if (value := getattr(arguments, name)) is not None}
    return given | {"quote": None} if arguments.no_quote else given


def open_format(arguments: argparse.Namespace, skip_errors: bool, whole: bool = False) -> BaseFormat:
    """Find the shards that the arguments name, and return their format. Its name is left in `arguments.format`.

    A TFRecord format gives each record's bytes, and does not parse them.

    `whole` is for `index` and `verify`, which work on whole files. A slice of a TFDS split then stands for all of each
    shard that it touches, and a missing shard does not raise here: ask `series_errors` about those.
    """
    name = arguments.format or ("fixed" if arguments.record_bytes else None)
    options = arguments.storage_options
    if name in (None, "tfrecord"):
        shards = tfrecord_shards(arguments.files, arguments.split, options, arguments.compression, complete=not whole)
        if whole:  # each file once, however many slices lie in it
            files = {shard.path: shard for shard in shards}
            shards = [replace(shard, number=number, part=None) for number, shard in enumerate(files.values())]
    else:
        shards = find_shards(arguments.files, options, compression=arguments.compression, complete=not whole)
    if whole and not arguments.split:
        assume_shell_globs(shards, is_tfrecord_metadata)
    arguments.format = name = name or _guess_format(shards)
    for flag, formats in _FLAG_FORMATS.items():
        if name not in formats and getattr(arguments, flag, None) is not None:
            cause = f"--{flag.replace('_', '-')} is for --format {' or '.join(formats)}"
            raise ValueError(f"{cause}, and {printable(shards[0].entry.base)} is read as {name}.")
    limit = arguments.max_record_bytes or (MAX_LINE_BYTES if name in ("csv", "text") else MAX_RECORD_BYTES)
    limit = min(limit, 2**60)
    if name == "csv":
        dialect, dtypes = CsvOptions(**dialect_of(arguments)), dict(arguments.dtype or ())
        return all_columns_format(shards, dialect, dtypes, skip_errors, limit)
    if name == "text":
        return TextFormat(shards, arguments.skip_rows or 0, arguments.encoding or "utf-8", limit)
    if name == "tfrecord":
        return TFRecordFormat(shards, limit)
    if not arguments.record_bytes:
        raise ValueError("--format fixed needs --record-bytes.")
    features = {"record": Raw("uint8", arguments.record_bytes)}
    header, footer = arguments.header_bytes or 0, arguments.footer_bytes or 0
    fixed = FixedLengthFormat(shards, features, None, header, footer, None, limit, bool(arguments.drop_partial))
    if not skip_errors:  # check the files' sizes first, or a wrong record size would show misaligned records
        fixed.count(scan=None)
        fixed.refuse_early(skip_errors)
    return fixed


def _guess_format(shards: list[Shard]) -> str:
    """Guess from the shards' names. A TFRecord file may have any name, so the first shard's content overrules them."""
    for name, suffix in _FORMAT_SUFFIXES.items():
        if all(re.search(suffix + _COMPRESSION_SUFFIX, shard.entry.base, re.IGNORECASE) for shard in shards):
            head, _ = Opener(starts_with_header).read_head(shards[0].uncounted(), 12)
            return "tfrecord" if starts_with_header(head) else name
    return "tfrecord"


def indexes_of(format: BaseFormat, arguments: argparse.Namespace) -> Indexes:
    """Read and return the indexes of a format from `open_format`. Its shards get their counts from them."""
    if arguments.format == "fixed":
        return Indexes()
    text_options = None if arguments.format == "tfrecord" else format.text_options
    return read_indexes(format.shards, arguments.index, arguments.storage_options, text_options)


def series_errors(shards: list[Shard], indexes: Indexes, arguments: argparse.Namespace) -> list[DataError]:
    """Return the errors for a second series under one prefix and, without --allow-missing, for missing shards."""
    errors = shard_problems(shards, indexes)
    return [error for error in errors if not (arguments.allow_missing and isinstance(error, MissingShardError))]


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
