"""A dataset for each built-in format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from torch_tfrecord.datasets.base import RecordDataset
from torch_tfrecord.datasets.options import OptionArguments
from torch_tfrecord.formats.csv.dialect import USUAL_QUOTE, CsvOptions
from torch_tfrecord.formats.csv.format import CsvCodec
from torch_tfrecord.formats.fixed import FixedCodec
from torch_tfrecord.formats.text import MAX_LINE_BYTES, TextCodec
from torch_tfrecord.formats.tfrecord import MAX_RECORD_BYTES, ExampleCodec, PayloadCodec
from torch_tfrecord.index.lookup import read_sidecars
from torch_tfrecord.index.shards import class_names, tfrecord_shards
from torch_tfrecord.storage.patterns import Files, find_shards


class TFRecordDataset(RecordDataset):
    """Examples or SequenceExamples in TFRecord or ArrayRecord files. See `RecordDataset` for the options.

        dataset = TFRecordDataset("train-*", {"image": Image(), "label": "int64"}, min_after_dequeue=10_000)

    With no `features`, or a list of names, the specs come from our index, TFDS's metadata, or the records.
    `parse=False` gives `{"record": bytes}`. `split` picks from a TFDS folder, as in `"train[:80%]+test"`.
    """

    def __init__(
        self,
        files: Files,
        features: Mapping[str, Any] | Sequence[str] | None = None,
        *,
        parse: bool = True,
        split: str | Sequence[str] | None = None,
        **options: Unpack[OptionArguments],
    ) -> None:
        chosen = self._check(options)
        if not isinstance(parse, bool):
            raise TypeError(f"parse must be True or False, not {parse!r}.")
        if not parse and features is not None:
            raise ValueError("parse=False gives each payload as it is, so it takes no features.")
        shards = tfrecord_shards(files, split, chosen.storage_options, chosen.compression, index=chosen.index)
        sidecars = read_sidecars(shards, chosen.index, chosen.storage_options)
        sidecars.check(chosen.tolerant, needs_features=parse and not isinstance(features, Mapping))
        limit = chosen.limit(MAX_RECORD_BYTES)
        codec = (
            ExampleCodec(shards, features, sidecars, limit, chosen.tolerant) if parse else PayloadCodec(shards, limit)
        )
        codec.class_names = class_names(sidecars)
        self._adopt(codec, chosen)


class FixedLengthDataset(RecordDataset):
    """Binary records of one length: `Raw` features laid end to end. See `RecordDataset` for the options.

        dataset = FixedLengthDataset("*.bin", {"label": Raw("uint8", to="int64"), "image": Raw("uint8", (3, 32, 32))})

    `record_bytes` is the features' size by default; bytes after them are passed over. `header_bytes` and
    `footer_bytes` are per file. Records start `hop_bytes` apart, by default `record_bytes`. A file that ends
    with a partial record is refused, unless `drop_partial` says to leave that record out.
    """

    def __init__(
        self,
        files: Files,
        features: Mapping[str, Any],
        *,
        record_bytes: int | None = None,
        header_bytes: int = 0,
        footer_bytes: int = 0,
        hop_bytes: int | None = None,
        drop_partial: bool = False,
        **options: Unpack[OptionArguments],
    ) -> None:
        chosen = self._check(options)
        sizes = record_bytes, header_bytes, footer_bytes, hop_bytes, chosen.limit(MAX_RECORD_BYTES)
        self._adopt(FixedCodec(self._find(files, chosen), features, *sizes, drop_partial), chosen)


class CSVDataset(RecordDataset):
    """Rows of CSV files. See `RecordDataset` for the options.

        dataset = CSVDataset("iris.csv", {"x": Stack(["length", "width"], "float32"), "species": "str"})

    `features` pick columns by name where the file has a header or `names` is given, and otherwise take them
    in order. A list of names picks columns and infers their types. `record_defaults` is TensorFlow's list, with
    an entry for each column. With neither, each column is a feature. `header`, `delimiter` and `decimal` are found
    from the file unless given. `skip_rows` and `skip_footer` count lines to leave out at the top and the end of each
    file. `skip_footer=0` says that the last lines are data, whatever they look like. `na_values` adds spellings of
    "missing".

    `quote=None` makes quotes text, and a `quote` that is given is trusted over any lines that it joins. `escape`
    makes the next mark text. `delimiter="whitespace"` is any run of blanks. `short_rows` lets last cells be absent.
    """

    def __init__(
        self,
        files: Files,
        features: Mapping[str, Any] | Sequence[str] | None = None,
        *,
        record_defaults: Sequence[Any] | None = None,
        header: bool | None = None,
        names: Sequence[str] | None = None,
        delimiter: str | None = None,
        quote: str | None = USUAL_QUOTE,
        escape: str | None = None,
        short_rows: bool = False,
        decimal: str | None = None,
        skip_rows: int = 0,
        skip_footer: int | None = None,
        na_values: str | float | Sequence[str | float] | None = None,
        encoding: str = "utf-8",
        **options: Unpack[OptionArguments],
    ) -> None:
        chosen = self._check(options)
        dialect = CsvOptions(
            header, names, delimiter, decimal, skip_rows, na_values, encoding, quote, escape, short_rows, skip_footer
        )
        shards = find_shards(files, chosen.storage_options, compression=chosen.compression)
        codec = CsvCodec(shards, features, record_defaults, dialect, chosen.limit(MAX_LINE_BYTES), chosen.tolerant)
        read_sidecars(shards, chosen.index, chosen.storage_options, codec.layout).check(chosen.tolerant)
        self._adopt(codec, chosen)


class TextLineDataset(RecordDataset):
    """Each line of text files, without its line end, as `{"line": str}`. See `RecordDataset` for the options."""

    def __init__(
        self,
        files: Files,
        *,
        skip_header_lines: int = 0,
        encoding: str = "utf-8",
        **options: Unpack[OptionArguments],
    ) -> None:
        chosen = self._check(options)
        shards = find_shards(files, chosen.storage_options, compression=chosen.compression)
        codec = TextCodec(shards, skip_header_lines, encoding, chosen.limit(MAX_LINE_BYTES))
        read_sidecars(shards, chosen.index, chosen.storage_options, codec.layout).check(chosen.tolerant)
        self._adopt(codec, chosen)
