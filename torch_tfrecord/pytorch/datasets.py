"""A dataset for each built-in format.

The dataset that all others extend.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self, Unpack

from torch.utils.data import Dataset, get_worker_info

from torch_tfrecord.errors import quote
from torch_tfrecord.features import Features
from torch_tfrecord.formats.base import HOW_TO_COUNT, BaseFormat, Source
from torch_tfrecord.formats.csv.dialect import USUAL_QUOTE, CsvOptions
from torch_tfrecord.formats.csv.format import CsvFormat
from torch_tfrecord.formats.custom import CustomFormat, Format
from torch_tfrecord.formats.fixed import FixedLengthFormat
from torch_tfrecord.formats.text import MAX_LINE_BYTES, TextFormat
from torch_tfrecord.formats.tfrecord import MAX_RECORD_BYTES, ExampleFormat, TFRecordFormat
from torch_tfrecord.index.lookup import read_indexes
from torch_tfrecord.index.shards import class_names, tfrecord_shards
from torch_tfrecord.pytorch.chain import Chain
from torch_tfrecord.pytorch.indexed import IndexedView
from torch_tfrecord.pytorch.options import OptionArguments, Options
from torch_tfrecord.pytorch.placement import Placement
from torch_tfrecord.pytorch.shared_epoch import SharedEpoch
from torch_tfrecord.stages.read import Read
from torch_tfrecord.storage.patterns import Files, find_shards
from torch_tfrecord.storage.shard import Shard


class RecordDataset(Chain):
    """Records in a `Format` of your own, and the base of the other datasets.

    `files` is a path, glob, folder, `name@N`, fsspec URL, or a list of them. Every dataset takes:

    - `min_after_dequeue=0`: shuffle through a buffer of this many records, in each worker of each rank.
    - `shuffle_files`: permute shards and blocks every epoch. On with `min_after_dequeue` or `shuffle()`.
    - `seed=0`; `num_epochs=1`: passes in one iteration, or None for no end.
    - `batch_size`, `drop_last`: yield batches. Use `DataLoader(dataset, batch_size=None)`.
    - `transform`, `batch_transform`, `filter`: functions of a sample, a batch, and a sample.
    - `pad`: how batches pad some keys, such as `{"labels": -100}`.
    - `threads=0`: read, decode and transform ahead. The order stays the same.
    - `rank`, `world_size`: from torch.distributed by default. `split_workers=False`: each worker reads all.
    - `remainder="pad"`, `"mask"`, `"drop"` or `"keep"`: for records that do not divide by ranks. Shuffled ones are
      padded by default, and unshuffled ones need a choice.
    - `epoch_size`: records per epoch over all ranks, met by cycling.
    - `index`, `scan`: index files kept elsewhere; force or forbid counting by a scan.
    - `compression`: `"gzip"`, `"zlib"`, `"bzip2"`, `"xz"`, `"zstd"` or `"none"`. Told by content by default.
    - `on_error="raise"` or `"skip"`; `with_keys`: add `"_key"`; `max_record_bytes`; `storage_options`.
    """

    def __init__(self, files: Files, format: Format, **options: Unpack[OptionArguments]) -> None:
        chosen = self._check(options)
        self._adopt(CustomFormat(self._find(files, chosen), format, chosen.limit(MAX_RECORD_BYTES)), chosen)

    def _check(self, options: OptionArguments) -> Options:
        for name in sorted(options.keys() - OptionArguments.__optional_keys__):
            ours = next(cls for cls in type(self).__mro__ if cls.__module__.startswith(f"{__package__}."))
            known = ", ".join([*list(inspect.signature(ours).parameters)[:-1], *OptionArguments.__annotations__])
            fix = " To shuffle, pass min_after_dequeue=." if name.startswith("shuffle") else ""
            raise TypeError(f"{type(self).__name__} has no argument {name!r}.{fix} Its options are: {known}.")
        return Options(**options)

    @staticmethod
    def _find(files: Files, options: Options) -> list[Shard]:
        if options.index is not None:
            raise ValueError("index= is for TFRecord, CSV and text files. To count other records, pass scan=True.")
        return find_shards(files, options.storage_options, compression=options.compression)

    def _adopt(self, format: BaseFormat, options: Options) -> None:
        format.count(options.scan)
        format.refuse_early(options.tolerant)
        self._tfr_options = options
        self._begin_chain(Source.of(format), _call_text(type(self).__name__, format.shards, options), SharedEpoch())

    def _begin_chain(self, source: Source, text: str, shared: SharedEpoch) -> None:
        options = self._tfr_options
        placement = Placement(options.rank, options.world_size, options.split_workers, bool(get_worker_info()))
        Chain.__init__(self, options.pipeline(source), placement, text, shared)

    @property
    def _tfr_read(self) -> Read:
        return self._tfr_pipeline.head.reads[0]

    def __setattr__(self, name: str, value: Any) -> None:
        """A subclass may have attributes of any name."""
        if name in OptionArguments.__optional_keys__ and type(self).__module__.startswith(f"{__package__}."):
            raise AttributeError(f"A dataset's options do not change. Make another dataset with {name}=.")
        super().__setattr__(name, value)

    @property
    def features(self) -> Features:
        """The specs in use, whether given, stored or inferred."""
        return dict(self._tfr_read.source.format.features)

    @cached_property  # and not a property, which would keep a subclass from having an attribute of this name
    def class_names(self) -> dict[str, list[str]]:
        """For each feature whose classes TFDS or our index names, those names."""
        return dict(self._tfr_read.source.format.class_names)

    def subset(self, start: float, stop: float) -> Self:
        """The records between two fractions of the way through the files, with the same options.

        `dataset.subset(0, 0.9)` and `dataset.subset(0.9, 1)` are disjoint, and together hold every record.
        """
        if not 0 <= start <= stop <= 1:
            raise ValueError(f"subset takes fractions with 0 <= start <= stop <= 1, not {start} and {stop}.")
        records, part = self._count("subset()"), object.__new__(type(self))
        vars(part).update(vars(self))
        source = self._tfr_read.source.part(round(start * records), round(stop * records))
        part._begin_chain(source, f"{self._tfr_text}.subset({start}, {stop})", SharedEpoch([self._shared_epoch]))
        return part

    def indexed(self) -> Dataset[Any]:
        """A map-style view of all records, for samplers and global shuffles. It seeks for each record."""
        return IndexedView(self._tfr_read, self._tfr_options, self._shared_epoch, self._count("indexed()"))

    def _count(self, asker: str) -> int:
        if self._tfr_read.source.records is None:
            raise TypeError(f"{asker} needs to know how many records there are. {HOW_TO_COUNT}")
        return self._tfr_read.source.records


def _call_text(name: str, shards: list[Shard], options: Options) -> str:
    more = f" and {len(shards) - 1} more" if len(shards) > 1 else ""
    return f"{name}({', '.join([quote(shards[0].path) + more, *options.as_arguments()])})"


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
        indexes = read_indexes(shards, chosen.index, chosen.storage_options)
        indexes.check(chosen.tolerant, needs_features=parse and not isinstance(features, Mapping))
        limit = chosen.limit(MAX_RECORD_BYTES)
        format = (
            ExampleFormat(shards, features, indexes, limit, chosen.tolerant) if parse else TFRecordFormat(shards, limit)
        )
        format.class_names = class_names(indexes)
        self._adopt(format, chosen)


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
        self._adopt(FixedLengthFormat(self._find(files, chosen), features, *sizes, drop_partial), chosen)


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
        format = CsvFormat(shards, features, record_defaults, dialect, chosen.limit(MAX_LINE_BYTES), chosen.tolerant)
        read_indexes(shards, chosen.index, chosen.storage_options, format.layout).check(chosen.tolerant)
        self._adopt(format, chosen)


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
        format = TextFormat(shards, skip_header_lines, encoding, chosen.limit(MAX_LINE_BYTES))
        read_indexes(shards, chosen.index, chosen.storage_options, format.layout).check(chosen.tolerant)
        self._adopt(format, chosen)
