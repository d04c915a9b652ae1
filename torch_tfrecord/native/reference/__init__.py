"""The C core's twin on protobuf, crcmod and the standard library: the fallback, and the core's oracle."""

from torch_tfrecord.native.reference.copies import (
    Slots,
    Vocabulary,
    best_fit,
    gather,
    hash_buckets,
    number_segments,
    pad_rows,
    slices,
    to_planes,
)
from torch_tfrecord.native.reference.csv import parse_csv, split_csv
from torch_tfrecord.native.reference.example import Parser, Rule, encode_columns, encode_example, first_foreign, frame
from torch_tfrecord.native.reference.framing import crc32c, find_header, split_lines, split_tfrecords

__all__ = [
    "Parser",
    "Rule",
    "Slots",
    "Vocabulary",
    "best_fit",
    "crc32c",
    "encode_columns",
    "encode_example",
    "find_header",
    "first_foreign",
    "frame",
    "gather",
    "hash_buckets",
    "number_segments",
    "pad_rows",
    "parse_csv",
    "slices",
    "split_csv",
    "split_lines",
    "split_tfrecords",
    "to_planes",
]
