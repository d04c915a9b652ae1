"""The dataset classes, one for each format, and the map-style view that `indexed()` returns.

A constructor finds the shards, counts their records and binds a format to them. The result is a `Chain` with only the
stages that its options ask for. Reading starts when that is iterated.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self, Unpack

import numpy as np
import torch
from torch.utils.data import Dataset, get_worker_info

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import quote
from torch_tfrecord.features import Features
from torch_tfrecord.formats.base import HOW_TO_COUNT, BaseFormat, Request, Source, decode_records
from torch_tfrecord.formats.csv import CsvFormat
from torch_tfrecord.formats.csv.dialect import USUAL_QUOTE, CsvOptions
from torch_tfrecord.formats.custom import CustomFormat, Format
from torch_tfrecord.formats.fixed import FixedLengthFormat
from torch_tfrecord.formats.text import MAX_LINE_BYTES, TextFormat
from torch_tfrecord.formats.tfrecord import MAX_RECORD_BYTES, ExampleFormat, TFRecordFormat
from torch_tfrecord.index.lookup import read_indexes
from torch_tfrecord.index.scan import RandomAccess
from torch_tfrecord.index.shards import class_names, shards_and_indexes
from torch_tfrecord.order.hashing import hashes
from torch_tfrecord.pytorch.chain import Chain
from torch_tfrecord.pytorch.options import (
    OPTIONS,
    Options,
    as_arguments,
    explains_options,
    make_pipeline,
    record_limit,
    skips_errors,
    with_defaults,
)
from torch_tfrecord.pytorch.reader import Placement
from torch_tfrecord.pytorch.shared_epoch import SharedEpoch
from torch_tfrecord.records import Records
from torch_tfrecord.stages.read import Read
from torch_tfrecord.storage.patterns import Files, find_shards
from torch_tfrecord.storage.stores import Shard
from torch_tfrecord.tensors.sample import SampleColumns, transformed


@explains_options
class RecordDataset(Chain):
    """Records in a format of your own. This is also the base class of the other datasets.

    Args:
        files: A path, glob, folder, `name@N`, fsspec URL, or a list of them.
        format: A `Format`, which says how to split a file into records and how to decode them.
        **options: The options that every dataset takes.

    Examples:
        >>> class Pairs(tfr.Format):  # each record is two bytes
        ...     def split(self, data, final):
        ...         return [(at, at + 2, at + 2) for at in range(0, len(data) - 1, 2)]
        ...
        ...     def decode(self, records):
        ...         return {"sum": np.array([sum(record) for record in records])}
        >>> next(iter(tfr.RecordDataset("data/rows.bin", Pairs(), batch_size=3)))
        {'sum': tensor([1, 5, 9])}
    """

    def __init__(self, files: Files, format: Format, **options: Unpack[Options]) -> None:
        options = _checked_options(type(self), options)
        shards = _shards_without_index(files, options)
        self._tfr_init(CustomFormat(shards, format, record_limit(options, MAX_RECORD_BYTES)), options)

    def _tfr_init(self, format: BaseFormat, options: Options) -> None:
        """The last step of every constructor: count the records, and become the chain that the options describe."""
        format.count(options["scan"])
        format.refuse_early(skips_errors(options))
        self._tfr_options = options
        more = f" and {len(format.shards) - 1} more" if len(format.shards) > 1 else ""
        arguments = ", ".join([quote(format.shards[0].path) + more, *as_arguments(options)])
        self._tfr_begin_chain(Source.of(format), f"{type(self).__name__}({arguments})", SharedEpoch())

    def _tfr_begin_chain(self, source: Source, text: str, shared: SharedEpoch) -> None:
        options = self._tfr_options
        placement = Placement(options["rank"], options["world_size"], options["split_workers"], bool(get_worker_info()))
        Chain.__init__(self, make_pipeline(source, options), placement, text, shared)

    @property
    def _tfr_read(self) -> Read:
        read = self._tfr_pipeline.head
        assert isinstance(read, Read)
        return read

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse to assign to an option, which would have no effect. A user's subclass may use any name."""
        if name in OPTIONS and _is_ours(type(self)):
            raise AttributeError(f"A dataset's options do not change. Make another dataset with {name}=.")
        super().__setattr__(name, value)

    @property
    def features(self) -> Features:
        """The spec of each feature, whether it was given, stored with the files or inferred."""
        return dict(self._tfr_read.source.format.features)

    def subset(self, start: float, stop: float) -> Self:
        """Return a dataset of some neighbouring records, with the same options. The records must be counted.

        It goes by the order of the files, so for sorted data use `split` instead.

        Args:
            start: Where the subset begins, as a fraction of the way through all records.
            stop: Where it ends. Subsets that meet at a fraction share no record and miss none.

        Examples:
            >>> dataset = tfr.TFRecordDataset("data/train-*")
            >>> len(dataset.subset(0, 0.9)), len(dataset.subset(0.9, 1))
            (90, 10)
        """
        if not 0 <= start <= stop <= 1:
            raise ValueError(f"subset takes fractions with 0 <= start <= stop <= 1, not {start} and {stop}.")
        records = _count(self._tfr_read, "subset()")
        source = self._tfr_read.source.part(round(start * records), round(stop * records))
        part = object.__new__(type(self))
        vars(part).update(vars(self))
        part._tfr_begin_chain(source, f"{self._tfr_text}.subset({start}, {stop})", SharedEpoch([self._shared_epoch]))
        return part

    def indexed(self) -> Dataset[Any]:
        """Return a map-style view, in which sample i is record i of the files, for samplers and global shuffles.

        It needs counted, uncompressed shards, and seeks for each record, which is slower than iterating. It applies
        `transform` and `with_keys`, and leaves order, batches and ranks to the DataLoader and its sampler.

        Examples:
            >>> int(tfr.TFRecordDataset("data/train-*").indexed()[42]["id"])
            42
        """
        return IndexedView(self._tfr_read, self._tfr_options, self._shared_epoch)


@explains_options
class TFRecordDataset(RecordDataset):
    """Examples or SequenceExamples in TFRecord or ArrayRecord files.

    Each sample is a dict of features, in which numbers are tensors and undecoded text is bytes.

    Args:
        files: A path, glob, folder, fsspec URL, or a list of them. The folder may be one of TFDS's. `"train@8"` stands
            for the eight shards from `train-00000-of-00008` on.
        features: How to read each feature, as in `{"label": "int64", "image": tfr.Image(), "x": tfr.VarLen("int64")}`.
            With a list of names, or with None for all features, that is taken from the index file that `write_shards`
            leaves beside the shards, from TFDS's metadata, or from the records.
        parse: False gives each record undecoded, as `{"record": bytes}`.
        split: Which records of a TFDS folder to read, as in `"train[:80%]+test"`.
        **options: The options that every dataset takes.

    Examples:
        >>> dataset = tfr.TFRecordDataset("data/train-*", {"label": "int64"}, batch_size=4)
        >>> len(dataset), next(iter(dataset))
        (25, {'label': tensor([0, 1, 2, 0])})
    """

    def __init__(
        self,
        files: Files,
        features: Mapping[str, Any] | Sequence[str] | None = None,
        *,
        parse: bool = True,
        split: str | Sequence[str] | None = None,
        **options: Unpack[Options],
    ) -> None:
        options = _checked_options(type(self), options)
        if not isinstance(parse, bool):
            raise TypeError(f"parse must be True or False, not {parse!r}.")
        if not parse and features is not None:
            raise ValueError("parse=False gives each payload as it is, so it takes no features.")
        index, storage_options, skips = options["index"], options["storage_options"], skips_errors(options)
        shards, indexes = shards_and_indexes(files, split, storage_options, options["compression"], index)
        indexes.check(skips, needs_features=parse and not isinstance(features, Mapping))
        limit = record_limit(options, MAX_RECORD_BYTES)
        format = ExampleFormat(shards, features, indexes, limit, skips) if parse else TFRecordFormat(shards, limit)
        format.class_names = class_names(indexes)
        self._tfr_init(format, options)


@explains_options
class FixedLengthDataset(RecordDataset):
    """Binary records that all have the same length, as in CIFAR's and MNIST's files.

    Args:
        files: A path, glob, folder, `name@N`, fsspec URL, or a list of them.
        features: A `Raw` spec of known shape for each feature. They lie end to end in a record, in this order.
        record_bytes: A record's length. By default it is the features' size; bytes after them are passed over.
        header_bytes: Bytes to pass over at the start of each file, counted after any decompression.
        footer_bytes: The same at its end.
        hop_bytes: The distance from one record's start to the next, by default `record_bytes`. Less makes records
            overlap, and more leaves gaps.
        drop_partial: Leave out a partial record at the end of a file. Otherwise such a file is refused.
        **options: The options that every dataset takes.

    Examples:
        >>> features = {"label": tfr.Raw("uint8", to="int64"), "pixels": tfr.Raw("uint8", (3,))}
        >>> batch = next(iter(tfr.FixedLengthDataset("data/rows.bin", features, batch_size=2)))
        >>> batch["label"].tolist(), batch["pixels"].tolist()
        ([0, 4], [[1, 2, 3], [5, 6, 7]])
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
        **options: Unpack[Options],
    ) -> None:
        options = _checked_options(type(self), options)
        shards = _shards_without_index(files, options)
        sizes = record_bytes, header_bytes, footer_bytes, hop_bytes, record_limit(options, MAX_RECORD_BYTES)
        self._tfr_init(FixedLengthFormat(shards, features, *sizes, drop_partial), options)


@explains_options
class CSVDataset(RecordDataset):
    """The rows of CSV files of any size, plain or compressed.

    Args:
        files: A path, glob, folder, `name@N`, fsspec URL, or a list of them.
        features: A dtype or a spec for each feature. Features take the columns of their names where there is a header
            or `names`, and otherwise all columns in order. A list of names picks columns and infers their types. By
            default, each column is a feature.
        record_defaults: TensorFlow's list, with an entry for each column, instead of `features`.
        header: Whether the first row names the columns. By default the file tells.
        names: A name for each column. They replace the header's.
        delimiter: One ASCII character, or `"whitespace"` for any run of spaces and tabs. By default the file tells.
        quote: The character that encloses cells, or None to read quotes as text. One that you pass is trusted, however
            many lines it joins into a cell.
        escape: A character that turns the next quote, delimiter, line end or escape into text.
        short_rows: Whether a row may lack its last cells, which are then missing.
        decimal: `"."` or `","`. The other mark then separates thousands. By default the file tells.
        skip_rows: Lines to pass over at the top of each file, above any header.
        skip_footer: Lines to leave out at the end of each file. 0 says that all are data, whatever they look like.
        na_values: More spellings of "missing", for every column.
        encoding: The name of any of Python's codecs. It is never guessed.
        **options: The options that every dataset takes.

    Examples:
        >>> dataset = tfr.CSVDataset("data/cities.csv", {"city": "str", "people": "int64"}, batch_size=2)
        >>> next(iter(dataset))
        {'city': ['Oslo', 'Bergen'], 'people': tensor([717710, 291940])}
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
        **options: Unpack[Options],
    ) -> None:
        options = _checked_options(type(self), options)
        dialect = CsvOptions(
            header, names, delimiter, decimal, skip_rows, na_values, encoding, quote, escape, short_rows, skip_footer
        )
        shards, skips = _shards(files, options), skips_errors(options)
        format = CsvFormat(shards, features, record_defaults, dialect, record_limit(options, MAX_LINE_BYTES), skips)
        read_indexes(shards, options["index"], options["storage_options"], format.text_options).check(skips)
        self._tfr_init(format, options)


@explains_options
class TextLineDataset(RecordDataset):
    """The lines of text files, each as `{"line": str}` without its line end. Empty lines are records too.

    Args:
        files: A path, glob, folder, `name@N`, fsspec URL, or a list of them.
        skip_header_lines: Lines to pass over at the top of each file.
        encoding: The name of any of Python's codecs. It is never guessed.
        **options: The options that every dataset takes.

    Examples:
        >>> [sample["line"] for sample in tfr.TextLineDataset("data/lines.txt", skip_header_lines=2)]
        ['red fish', 'blue fish']
    """

    def __init__(
        self, files: Files, *, skip_header_lines: int = 0, encoding: str = "utf-8", **options: Unpack[Options]
    ) -> None:
        options = _checked_options(type(self), options)
        shards = _shards(files, options)
        format = TextFormat(shards, skip_header_lines, encoding, record_limit(options, MAX_LINE_BYTES))
        read_indexes(shards, options["index"], options["storage_options"], format.text_options).check(
            skips_errors(options)
        )
        self._tfr_init(format, options)


class IndexedView(Dataset[Any]):
    """What `indexed()` returns. Sample i is record i of the files, and a damaged record is always an error."""

    def __init__(self, read: Read, options: Options, shared: SharedEpoch) -> None:
        self._size = _count(read, "indexed()")
        if options["filter"] is not None or options["batch_transform"] is not None:
            cause = "indexed() gives single records by number"
            raise ValueError(f"{cause}, so it cannot apply filter= or batch_transform=.")
        self._read, self._transform, self._shared = read, options["transform"], shared
        self._places = RandomAccess(read.source)

    def set_epoch(self, epoch: int) -> None:
        """Make random specs, such as crops, give a record the same result throughout this epoch.

        Until it is first called, they take new random numbers each time, from torch's generator.
        """
        self._shared.set_epoch(epoch)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        numbers = [operator.index(index) for index in indices]
        for number in numbers:
            if not -self._size <= number < self._size:
                raise IndexError(f"There is no record {number}: the dataset has {self._size}.")
        if not numbers:
            return []
        read, epoch = self._read, self._shared.parents_epoch
        records = self._places.fetch([number % self._size for number in numbers])
        request = _FreshRandomness() if epoch is None else Request(read.decoder_key(epoch))
        decoded = decode_records(records, read.source.format, False, read.with_keys, request)
        if decoded.bad:
            raise read.source.format.locate(records, decoded.bad[0])
        samples = SampleColumns(decoded.columns, read.padding).samples(records.size)
        return samples if self._transform is None else [transformed(self._transform, sample) for sample in samples]


class _FreshRandomness(Request):
    """A request to decode whose random numbers come from torch's generator, which is used only if a spec asks."""

    @cached_property
    def _seed(self) -> int:
        return int(torch.randint(2**62, (), device="cpu"))

    def keys(self, records: Records) -> Array:
        return hashes(self._seed, np.arange(records.size))


def _is_ours(dataset_class: type) -> bool:
    return dataset_class.__module__.startswith(f"{__package__}.")


def _checked_options(dataset_class: type, given: Options) -> Options:
    """Return all options, with their defaults. An unknown name is an error that lists the class's arguments."""
    if unknown := given.keys() - OPTIONS.keys():
        name = min(unknown)
        *arguments, _ = inspect.signature(next(filter(_is_ours, dataset_class.__mro__))).parameters
        fix = " To shuffle, pass min_after_dequeue=." if name.startswith("shuffle") else ""
        known = ", ".join([*arguments, *OPTIONS])
        raise TypeError(f"{dataset_class.__name__} has no argument {name!r}.{fix} Its options are: {known}.")
    return with_defaults(given)


def _shards(files: Files, options: Options) -> list[Shard]:
    return find_shards(files, options["storage_options"], compression=options["compression"])


def _shards_without_index(files: Files, options: Options) -> list[Shard]:
    if options["index"] is not None:
        raise ValueError("index= is for TFRecord, CSV and text files. To count other records, pass scan=True.")
    return _shards(files, options)


def _count(read: Read, asker: str) -> int:
    if read.source.records is None:
        raise TypeError(f"{asker} needs to know how many records there are. {HOW_TO_COUNT}")
    return read.source.records
