"""CSV files, with a feature for each column."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

from torch_tfrecord.errors import FeatureError, quote, quote_some
from torch_tfrecord.features import Features, Fixed, Raw
from torch_tfrecord.formats.csv.dialect import CsvOptions
from torch_tfrecord.formats.csv.format import CsvCodec
from torch_tfrecord.formats.text import MAX_LINE_BYTES
from torch_tfrecord.storage.patterns import Files, Path, find_shards
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.writing.converters.sources import decoded_with_progress
from torch_tfrecord.writing.shards import write_shards

# The dtypes that a column can have, and what stands in for a missing cell.
_COLUMN_TYPES: dict[str, Any] = {"bool": None, "int64": None, "float32": math.nan, "float64": math.nan, "str": ""}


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
    `delimiter`, `decimal`, `quote`, `escape`, `short_rows`, `skip_rows`, `skip_footer`, `na_values` and `encoding`.
    """
    codec = column_codec(find_shards(source, storage_options), CsvOptions(**dialect), dtypes or {})
    specs: dict[str, Any] = codec.features
    if not specs:
        raise FeatureError("there are no columns to convert. Check the file.", path=codec.shards[0].path)
    found = {column: spec.dtype for column, spec in specs.items()}
    shards = write_shards(
        os.path.join(out, name),
        (columns for _, columns in decoded_with_progress(codec)),
        records_per_shard=records_per_shard,
        # A float list would round a float64.
        features={column: Raw(dtype) if dtype == "float64" else dtype for column, dtype in found.items()},
        compression=compression,
        batched=True,
        storage_options=storage_options,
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
    chosen: Features = {column: Fixed(dtype, default=_COLUMN_TYPES[dtype]) for column, dtype in dtypes.items()}
    codec = CsvCodec(shards, None, None, options, limit, tolerant, chosen)
    if unknown := [column for column in dtypes if column not in codec.features]:
        cause = f"no column is called {quote(unknown[0])}. The columns are: {quote_some(codec.features)}."
        raise FeatureError(cause, path=shards[0].path)
    return codec
