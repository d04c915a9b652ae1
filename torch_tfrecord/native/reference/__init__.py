"""The C core's functions in Python, on protobuf, crcmod and the standard library. `_core.pyi` documents them.

They run where the C core could not be built, and the tests and the fuzzer compare the C core with them.
"""

# ruff: noqa: F401
from torch_tfrecord.native.reference.copies import (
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
from torch_tfrecord.native.reference.pipeline import (
    BuiltBatch,
    Items,
    Pipeline,
    crc32c,
    find_header,
    split_lines,
    split_tfrecords,
)
