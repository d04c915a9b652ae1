"""The arguments that say which files to read and how, and the codecs that they lead to."""

from __future__ import annotations

import argparse
import codecs
import json
import re
from collections.abc import Callable
from typing import Any

from torch_tfrecord.errors import DataError, MissingShardError, printable
from torch_tfrecord.features import Raw
from torch_tfrecord.formats.base import BaseFormat
from torch_tfrecord.formats.csv.dialect import CsvOptions
from torch_tfrecord.formats.fixed import FixedLengthFormat
from torch_tfrecord.formats.text import MAX_LINE_BYTES, TextFormat
from torch_tfrecord.formats.tfrecord import MAX_RECORD_BYTES, TFRecordFormat, starts_with_header
from torch_tfrecord.index.lookup import Indexes, read_indexes
from torch_tfrecord.index.shards import shard_problems, tfrecord_shards, whole_files
from torch_tfrecord.storage import compression
from torch_tfrecord.storage.patterns import find_shards, is_tfrecord_metadata, suspect_a_shell
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.streams import Opener
from torch_tfrecord.writing.converters import column_format

COMPRESSIONS = ("gzip", "zlib", "none")  # that shards are written with
_BY_SUFFIX = {"csv": r"\.(csv|tsv|data)", "text": r"\.(txt|jsonl)"}
_COMPRESSED = r"(\.(gz|bz2|xz|zst))?$"
_DIALECT = (
    "header",
    "names",
    "delimiter",
    "decimal",
    "skip_rows",
    "skip_footer",
    "na_values",
    "encoding",
    "quote",
    "escape",
    "short_rows",
)
# The formats that each flag is for. With another format it is refused, since it would do nothing.
_FLAG_FORMATS = {
    **dict.fromkeys((*_DIALECT, "dtype", "no_quote"), ("csv",)),
    **dict.fromkeys(("encoding", "skip_rows"), ("csv", "text")),
    **dict.fromkeys(("record_bytes", "header_bytes", "footer_bytes", "drop_partial"), ("fixed",)),
    **dict.fromkeys(("split", "images"), ("tfrecord",)),
    "index": ("tfrecord", "csv", "text"),
}


def at_least(least: int) -> Callable[[str], int]:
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


def add_files(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILES", help="paths, globs, folders, name@N or fsspec URLs")
    parser.add_argument("--split", help='of a TFDS folder, such as train or "train[:10%%]+test"')
    parser.add_argument(
        "--compression", choices=compression.COMPRESSIONS, type=str.lower, help="told by content by default"
    )
    parser.add_argument("--max-record-bytes", type=at_least(1), metavar="N", help="refuse longer records")
    add_storage_options(parser)
    add_json(parser)


def add_storage_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--storage-options", type=_json_object, metavar="JSON", help="passed to fsspec")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_allow_missing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--allow-missing", action="store_true", help="go on though a series or an index lacks shards")


def unmeant(shards: list[Shard], indexes: Indexes, arguments: argparse.Namespace) -> list[DataError]:
    """Two series under one prefix, and missing shards unless they are allowed."""
    problems = shard_problems(shards, indexes)
    return [one for one in problems if not (arguments.allow_missing and isinstance(one, MissingShardError))]


def add_formats(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--index", action="append", metavar="FILE", help="an index that is not beside the shards")
    add_text_formats(parser, "fixed")
    group = parser.add_argument_group("fixed-length records", "--record-bytes implies --format fixed.")
    group.add_argument("--record-bytes", type=at_least(1), metavar="N")
    group.add_argument("--header-bytes", type=at_least(0), metavar="N", help="at the start of each file")
    group.add_argument("--footer-bytes", type=at_least(0), metavar="N", help="at the end of each file")
    group.add_argument("--drop-partial", action="store_true", default=None, help="leave out a partial last record")


def add_text_formats(parser: argparse.ArgumentParser, *others: str) -> None:
    told = "default: csv for .csv, .tsv and .data; text for .txt and .jsonl; otherwise tfrecord"
    parser.add_argument("--format", choices=("tfrecord", "csv", "text", *others), help=told)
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
    """The keyword arguments of `CSVDataset` that were given."""
    given = {name: value for name in _DIALECT if (value := getattr(arguments, name)) is not None}
    return given | {"quote": None} if arguments.no_quote else given


def format_by_name(shards: list[Shard]) -> str:
    """TFRecord files have any name, so a name counts only where the content does not say otherwise."""
    for format, suffix in _BY_SUFFIX.items():
        if all(re.search(suffix + _COMPRESSED, shard.entry.base, re.IGNORECASE) for shard in shards):
            head, _ = Opener(starts_with_header).read_head(shards[0].uncounted(), 12)
            return "tfrecord" if starts_with_header(head) else format
    return "tfrecord"


def indexes_of(format: BaseFormat, arguments: argparse.Namespace) -> Indexes:
    """Give the shards of a codec from `open_format` what their indexes say."""
    if arguments.format == "fixed":
        return Indexes()
    layout = None if arguments.format == "tfrecord" else format.layout
    return read_indexes(format.shards, arguments.index, arguments.storage_options, layout)


def open_format(arguments: argparse.Namespace, tolerant: bool, whole: bool = False) -> BaseFormat:
    """For TFRecord, a codec of payloads. Sets `arguments.format` to the format that was chosen.

    With `whole`, a slice of a split stands for all of each file that it touches, and gaps are left to `unmeant`.
    """
    format = arguments.format or ("fixed" if arguments.record_bytes else None)
    options = arguments.storage_options
    if format in (None, "tfrecord"):
        shards = tfrecord_shards(arguments.files, arguments.split, options, arguments.compression, complete=not whole)
        shards = whole_files(shards) if whole else shards
    else:
        shards = find_shards(arguments.files, options, compression=arguments.compression, complete=not whole)
    if whole and not arguments.split:
        suspect_a_shell(shards, is_tfrecord_metadata)
    arguments.format = format = format or format_by_name(shards)
    for name, formats in _FLAG_FORMATS.items():
        if format not in formats and getattr(arguments, name, None) is not None:
            cause = f"--{name.replace('_', '-')} is for --format {' or '.join(formats)}"
            raise ValueError(f"{cause}, and {printable(shards[0].entry.base)} is read as {format}.")
    limit = arguments.max_record_bytes or (MAX_LINE_BYTES if format in ("csv", "text") else MAX_RECORD_BYTES)
    limit = min(limit, 2**60)
    if format == "csv":
        return column_format(shards, CsvOptions(**dialect_of(arguments)), dict(arguments.dtype or ()), tolerant, limit)
    if format == "text":
        return TextFormat(shards, arguments.skip_rows or 0, arguments.encoding or "utf-8", limit)
    if format == "tfrecord":
        return TFRecordFormat(shards, limit)
    if not arguments.record_bytes:
        raise ValueError("--format fixed needs --record-bytes.")
    features = {"record": Raw("uint8", arguments.record_bytes)}
    sizes = arguments.header_bytes or 0, arguments.footer_bytes or 0, None, limit
    fixed = FixedLengthFormat(shards, features, None, *sizes, bool(arguments.drop_partial))
    if not tolerant:  # or the first records would be shown misaligned
        fixed.count(scan=None)
        fixed.refuse_early(tolerant)
    return fixed
