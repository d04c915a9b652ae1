"""CSV files, with a feature for each column."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from torch_tfrecord import proto
from torch_tfrecord.errors import FeatureError, quote, quote_some
from torch_tfrecord.features import Fixed, Raw
from torch_tfrecord.formats.csv.codec import CsvCodec
from torch_tfrecord.formats.csv.layouts import CsvOptions
from torch_tfrecord.formats.text import MAX_LINE_BYTES
from torch_tfrecord.storage.patterns import Files, Path, find_shards
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.writing.converters.sources import decoded_with_progress
from torch_tfrecord.writing.shards import write_shards

# For each dtype that a column can have: the list that stores it, and what stands in for a missing cell.
_COLUMN_TYPES: dict[str, tuple[str, Any]] = {
    "bool": ("int64_list", None),
    "int64": ("int64_list", None),
    "float32": ("float_list", math.nan),
    "float64": ("bytes_list", math.nan),  # a float_list would round it
    "str": ("bytes_list", ""),
}


def convert_csv(
    source: Files,
    out: Path,
    *,
    name: str = "data",
    dtypes: Mapping[str, str] | None = None,
    records_per_shard: int | None = None,
    compression: str | None = None,
    storage_options: dict[str, Any] | None = None,
    **dialect: Any,
) -> dict[str, list[str]]:
    """Write `out/<name>-*`, which `TFRecordDataset` reads as `CSVDataset` reads `source`. Returns `{name: shards}`.

    `dtypes` overrules the inferred type of some columns. `dialect` takes `CSVDataset`'s `header`, `names`,
    `delimiter`, `decimal`, `skip_rows`, `na_values` and `encoding`.
    """
    codec = column_codec(find_shards(source, storage_options), CsvOptions(**dialect), dtypes or {})
    specs: dict[str, Any] = codec.features
    if not specs:
        raise FeatureError("there are no columns to convert. Check the file.", path=codec.shards[0].path)
    found = {column: spec.dtype for column, spec in specs.items()}
    shards = write_shards(
        os.path.join(out, name),
        _examples(codec, found),
        records_per_shard=records_per_shard,
        features={column: Raw(dtype) if dtype == "float64" else dtype for column, dtype in found.items()},
        compression=compression,
    )
    return {name: shards}


def column_codec(
    shards: list[Shard],
    options: CsvOptions,
    dtypes: Mapping[str, str],
    tolerant: bool = False,
    limit: int = MAX_LINE_BYTES,
) -> CsvCodec:
    """Reads every column, as its type in `dtypes` or else as inferred."""
    for column, dtype in dtypes.items():
        if dtype not in _COLUMN_TYPES:
            raise ValueError(f"column {quote(column)}: its type must be one of {quote_some(_COLUMN_TYPES)}.")
    inferred = CsvCodec(shards, None, None, options, limit, tolerant or bool(dtypes))
    if not dtypes:
        return inferred
    if unknown := [column for column in dtypes if column not in inferred.features]:
        cause = f"no column is called {quote(unknown[0])}. The columns are: {quote_some(inferred.features)}."
        raise FeatureError(cause, path=shards[0].path)
    chosen = {column: Fixed(dtype, default=_COLUMN_TYPES[dtype][1]) for column, dtype in dtypes.items()}
    return CsvCodec(shards, inferred.features | chosen, None, options, limit, tolerant)


def _examples(codec: CsvCodec, dtypes: dict[str, str]) -> Iterator[Any]:
    """Filled straight from the columns: the general encoder would check each cell's type and shape again."""
    for records, columns in decoded_with_progress(codec):
        example = proto.Example()  # a message frees its memory only when it goes
        cells = [
            (getattr(example.features.feature[column], _COLUMN_TYPES[dtype][0]).value, _stored(columns[column], dtype))
            for column, dtype in dtypes.items()
        ]
        for slot, values in cells:
            slot.append(values[0])
        for row in range(records.size):
            for slot, values in cells:
                slot[0] = values[row]
            yield example.SerializeToString(deterministic=True)


def _stored(column: Any, dtype: str) -> list[Any]:
    if dtype == "str":
        return [text.encode() for text in column]
    if dtype == "float64":
        return list(np.ascontiguousarray(column, "<f8").view("V8").tolist())
    return list(column.astype(np.int64 if dtype == "bool" else dtype).tolist())
