"""The C core's twin on protobuf, crcmod and the standard library: the fallback, and the core's oracle."""

from torch_tfrecord.native.reference.copies import Slots, gather, pad_rows, slices, to_planes
from torch_tfrecord.native.reference.csv import parse_csv, split_csv
from torch_tfrecord.native.reference.example import Parser
from torch_tfrecord.native.reference.framing import crc32c, find_header, split_lines, split_tfrecords

__all__ = [
    "Parser",
    "Slots",
    "crc32c",
    "find_header",
    "gather",
    "pad_rows",
    "parse_csv",
    "slices",
    "split_csv",
    "split_lines",
    "split_tfrecords",
    "to_planes",
]
