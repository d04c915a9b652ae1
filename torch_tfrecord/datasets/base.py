"""The dataset that all others extend."""

from __future__ import annotations

import inspect
from functools import cached_property
from typing import Any, Self, Unpack

from torch.utils.data import Dataset, get_worker_info

from torch_tfrecord.datasets.chain import Chain
from torch_tfrecord.datasets.indexed import IndexedView
from torch_tfrecord.datasets.options import OptionArguments, Options
from torch_tfrecord.datasets.seat import Placement
from torch_tfrecord.datasets.shared_epoch import SharedEpoch
from torch_tfrecord.errors import quote
from torch_tfrecord.features import Features
from torch_tfrecord.formats.base import HOW_TO_COUNT, Codec, Source
from torch_tfrecord.formats.custom import CustomCodec, Format
from torch_tfrecord.formats.tfrecord import MAX_RECORD_BYTES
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
        self._adopt(CustomCodec(self._find(files, chosen), format, chosen.limit(MAX_RECORD_BYTES)), chosen)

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

    def _adopt(self, codec: Codec, options: Options) -> None:
        codec.count(options.scan)
        codec.refuse_early(options.tolerant)
        self._tfr_options = options
        self._begin_chain(Source.of(codec), _call_text(type(self).__name__, codec.shards, options), SharedEpoch())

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
        return dict(self._tfr_read.source.codec.features)

    @cached_property  # and not a property, which would keep a subclass from having an attribute of this name
    def class_names(self) -> dict[str, list[str]]:
        """For each feature whose classes TFDS or our index names, those names."""
        return dict(self._tfr_read.source.codec.class_names)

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
