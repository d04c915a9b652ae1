"""The dataset that all others extend."""

from __future__ import annotations

import copy
import inspect
from typing import Any, Self, Unpack

from torch.utils.data import Dataset, IterableDataset

from torch_tfrecord.datasets.clock import Clock
from torch_tfrecord.datasets.indexed import IndexedView
from torch_tfrecord.datasets.iterator import Recipe, RecordIterator
from torch_tfrecord.datasets.surroundings import Courier, find_seat
from torch_tfrecord.features import Features, padding
from torch_tfrecord.formats.codec import Codec
from torch_tfrecord.formats.custom import CustomCodec, Format
from torch_tfrecord.formats.tfrecord import MAX_RECORD_BYTES
from torch_tfrecord.order.shares import Seat, share_of
from torch_tfrecord.pipeline.assignment import epoch_records
from torch_tfrecord.pipeline.options import OptionArguments, Options
from torch_tfrecord.pipeline.source import HOW_TO_COUNT, Source
from torch_tfrecord.storage.patterns import Files, find_shards
from torch_tfrecord.storage.shard import Shard


class RecordDataset(IterableDataset[Any]):
    """Records in a `Format` of your own, and the base of the other datasets.

    `files` is a path, glob, folder, `name@N`, fsspec URL, or a list of them. Every dataset takes:

    - `min_after_dequeue=0`: shuffle through a buffer of this many records, in each worker of each rank.
    - `shuffle_files`: permute shards and blocks every epoch. On if `min_after_dequeue` is.
    - `seed=0`; `num_epochs=1`: passes in one iteration, or None for no end.
    - `batch_size`, `drop_last`: yield batches. Use `DataLoader(dataset, batch_size=None)`.
    - `transform`, `batch_transform`, `filter`: functions of a sample, a batch, and a sample.
    - `threads=0`: read, decode and transform ahead. The order stays the same.
    - `rank`, `world_size`: from torch.distributed by default.
    - `remainder="pad"`, `"mask"`, `"drop"` or `"keep"`: for records that do not divide by ranks.
    - `epoch_size`: records per epoch over all ranks, met by cycling.
    - `index`, `scan`: index files kept elsewhere; force or forbid counting by a scan.
    - `compression`: `"gzip"`, `"zlib"` or `"none"`. Told by content by default.
    - `on_error="raise"` or `"skip"`; `with_keys`: add `"_key"`; `max_record_bytes`; `storage_options`.
    """

    def __init__(self, files: Files, format: Format, **options: Unpack[OptionArguments]) -> None:
        chosen = self._check(options)
        self._adopt(CustomCodec(self._find(files, chosen), format, chosen.limit(MAX_RECORD_BYTES)), chosen)

    def _check(self, options: OptionArguments) -> Options:
        for name in sorted(options.keys() - OptionArguments.__optional_keys__):
            ours = next(cls for cls in type(self).__mro__ if cls.__module__.startswith(f"{__package__}."))
            known = ", ".join([*list(inspect.signature(ours).parameters)[:-1], *OptionArguments.__annotations__])
            fix = " To shuffle, pass min_after_dequeue=." * name.startswith("shuffle")
            raise TypeError(f"{type(self).__name__} has no argument {name!r}.{fix} Its options are: {known}.")
        return Options(**options)

    @staticmethod
    def _find(files: Files, options: Options) -> list[Shard]:
        if options.index is not None:
            raise ValueError("index= is for TFRecord files. To count other records, pass scan=True.")
        return find_shards(files, options.storage_options, compression=options.compression)

    def _adopt(self, codec: Codec, options: Options) -> None:
        codec.count(options.scan)
        self._recipe = Recipe(Source.of(codec), options, padding(codec.features), Clock())
        self._courier = Courier()

    def __setattr__(self, name: str, value: Any) -> None:
        """A subclass may have attributes of any name."""
        if name in OptionArguments.__optional_keys__ and type(self).__module__.startswith(f"{__package__}."):
            raise AttributeError(f"A dataset's options do not change. Make another dataset with {name}=.")
        super().__setattr__(name, value)

    def __copy__(self) -> Self:
        return self._with(self._recipe.source, copy.deepcopy(self._recipe.clock))

    def _with(self, source: Source, clock: Clock) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _recipe=self._recipe._replace(source=source, clock=clock))
        return twin

    def __iter__(self) -> RecordIterator:
        return RecordIterator(self._recipe)

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError("A dataset is a stream. Use indexed() to pick records, or subset() for a part.")

    def __len__(self) -> int:
        """This rank's samples, or its batches if `batch_size` is set. `TypeError` where that is not known."""
        source, options = self._recipe.source, self._recipe.options
        if options.num_epochs is None:
            raise TypeError("A dataset with num_epochs=None has no length. For one, pass epoch_size= instead.")
        if options.filter is not None and not options.epoch_size:
            raise TypeError("A dataset with filter= has no known length. Pass epoch_size= to give it one.")
        total = epoch_records(source, options)
        if total is None:
            raise TypeError(f"The records are not counted, so there is no length. {HOW_TO_COUNT} Or pass epoch_size=.")
        seat, size = find_seat(options), options.batch_size or 1
        samples = share_of(total, Seat(seat.rank, seat.world_size), options.remainder).quota
        return samples // size if options.drop_last else -(-samples // size)

    @property
    def features(self) -> Features:
        """The specs in use, whether given, stored or inferred."""
        return dict(self._recipe.source.codec.features)

    @property
    def skipped(self) -> int:
        """Records that `on_error="skip"` left out in the latest iteration, over this rank's workers."""
        return self._recipe.clock.skipped

    def set_epoch(self, epoch: int) -> None:
        """Make iterations from now on epoch `epoch`, exactly. Call it on every rank, before iterating.

        Until it is first called, each iteration takes a new order by itself.
        """
        find_seat(self._recipe.options)  # Accelerate calls this on every rank
        self._recipe.clock.set_epoch(epoch)

    def subset(self, start: float, stop: float) -> Self:
        """The records between two fractions of the way through the files, with the same options.

        `dataset.subset(0, 0.9)` and `dataset.subset(0.9, 1)` are disjoint, and together hold every record.
        """
        if not 0 <= start <= stop <= 1:
            raise ValueError(f"subset takes fractions with 0 <= start <= stop <= 1, not {start} and {stop}.")
        records = self._count("subset()")
        return self._with(self._recipe.source.part(round(start * records), round(stop * records)), Clock())

    def indexed(self) -> Dataset[Any]:
        """A map-style view of all records, for samplers and global shuffles. It seeks for each record."""
        return IndexedView(self._recipe, self._count("indexed()"))

    def _count(self, asker: str) -> int:
        if self._recipe.source.records is None:
            raise TypeError(f"{asker} needs to know how many records there are. {HOW_TO_COUNT}")
        return self._recipe.source.records
