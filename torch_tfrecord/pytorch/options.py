"""The options that every dataset takes, and the chain that they are short for."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, TypeAlias, TypedDict

from torch_tfrecord.errors import require_int
from torch_tfrecord.features import padding
from torch_tfrecord.formats.base import Source
from torch_tfrecord.order.assignment import Rules
from torch_tfrecord.padding import with_pads
from torch_tfrecord.stages.base import spell
from torch_tfrecord.stages.batch import Batch
from torch_tfrecord.stages.filter import Filter
from torch_tfrecord.stages.functions import Function
from torch_tfrecord.stages.map import Map
from torch_tfrecord.stages.pipeline import Pipeline
from torch_tfrecord.stages.read import LateCounts, Read
from torch_tfrecord.storage.compression import compression_name
from torch_tfrecord.storage.patterns import Files

Remainder: TypeAlias = Literal["pad", "mask", "drop", "keep"]


class OptionArguments(TypedDict, total=False):
    """`Options` as keyword arguments, which is how an editor comes to show them on every dataset."""

    min_after_dequeue: int
    shuffle_files: bool | None
    seed: int
    num_epochs: int | None
    batch_size: int | None
    drop_last: bool
    transform: Callable[[Any], Any] | None
    batch_transform: Callable[[Any], Any] | None
    filter: Callable[[Any], Any] | None
    pad: Mapping[str, Any] | None
    threads: int
    rank: int | None
    world_size: int | None
    split_workers: bool | None
    remainder: Remainder | None
    epoch_size: int | None
    index: Files | None
    scan: bool | None
    compression: str | None
    on_error: Literal["raise", "skip"]
    with_keys: bool
    max_record_bytes: int | None
    storage_options: dict[str, Any] | None


_LEAST = {
    "min_after_dequeue": 0,
    "seed": -(2**63),
    "threads": 0,
    "num_epochs": 1,
    "batch_size": 1,
    "rank": 0,
    "world_size": 1,
    "epoch_size": 1,
    "max_record_bytes": 1,
}


@dataclass(kw_only=True)
class Options:
    min_after_dequeue: int = 0
    shuffle_files: bool | None = None
    seed: int = 0
    num_epochs: int | None = 1
    batch_size: int | None = None
    drop_last: bool = False
    transform: Callable[[Any], Any] | None = None
    batch_transform: Callable[[Any], Any] | None = None
    filter: Callable[[Any], Any] | None = None
    pad: Mapping[str, Any] | None = None
    threads: int = 0
    rank: int | None = None
    world_size: int | None = None
    split_workers: bool | None = None
    remainder: Remainder | None = None
    epoch_size: int | None = None
    index: Files | None = field(default=None, repr=False)
    scan: bool | None = None
    compression: str | None = None
    on_error: Literal["raise", "skip"] = "raise"
    with_keys: bool = False
    max_record_bytes: int | None = None
    storage_options: dict[str, Any] | None = field(default=None, repr=False)  # it may hold secrets, as a URL may

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            if (value := getattr(self, name)) is not None or name in ("min_after_dequeue", "seed", "threads"):
                require_int(name, value, least)
                setattr(self, name, operator.index(value))
        for name, choices in ("remainder", ("pad", "mask", "drop", "keep")), ("on_error", ("raise", "skip")):
            if getattr(self, name) not in choices and (name, getattr(self, name)) != ("remainder", None):
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}.")
        for name in "shuffle_files", "drop_last", "scan", "with_keys", "split_workers":
            if not isinstance(value := getattr(self, name), bool | None):
                raise TypeError(f"{name} must be True or False, not {value!r}.")
        for name in "transform", "batch_transform", "filter":
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise TypeError(f"{name} must be a function, not {getattr(self, name)!r}.")
        if self.batch_size is None and (self.batch_transform is not None or self.drop_last):
            raise ValueError("batch_transform= and drop_last= need batch_size= on the dataset.")
        if (self.rank is None) != (self.world_size is None) and self.world_size != 1:
            raise ValueError("Pass both rank= and world_size=, or neither to take them from torch.distributed.")
        if self.world_size is not None:
            self.rank = self.rank or 0
            if self.rank >= self.world_size:
                raise ValueError(f"rank={self.rank} must be below world_size={self.world_size}.")
        self.compression = compression_name(self.compression)

    @property
    def tolerant(self) -> bool:
        return self.on_error == "skip"

    def limit(self, default: int) -> int:
        return min(self.max_record_bytes or default, 2**60)

    def as_arguments(self) -> list[str]:
        """Those that are not the default, for a `repr`."""
        usual, shown = Options(), {one.name: getattr(self, one.name) for one in fields(self) if one.repr}
        return [f"{name}={spell(value)}" for name, value in shown.items() if value != getattr(usual, name)]

    def pipeline(self, source: Source) -> Pipeline:
        added = {"_key": self.with_keys and "with_keys=True", "_valid": self.remainder == "mask" and 'remainder="mask"'}
        for name, option in added.items():
            if option and name in source.format.features:
                cause = f'{option} adds "{name}", and would overwrite the feature of that name.'
                raise ValueError(f"{cause} Pass features= without it, or leave the option out.")
        filters = () if self.filter is None else (Filter(Function(self.filter, "filter=")),)
        uneven = bool(filters and self.epoch_size)
        shuffled = self.min_after_dequeue > 0 if self.shuffle_files is None else self.shuffle_files
        order = self.seed, self.min_after_dequeue, shuffled, self.num_epochs, self.epoch_size
        read = Read(
            source,
            Rules(*order, self.remainder or "pad", uneven),
            with_pads(padding(source.format.features), self.pad),
            self.tolerant,
            self.with_keys,
            self.threads,
            shuffle_chosen=self.shuffle_files is not None,
            remainder_chosen=self.remainder is not None,
            late_counts=LateCounts(len(source.format.shards)) if source.records is None else None,
        )
        pipeline = Pipeline(read, before=filters) if uneven else Pipeline(read, after=filters)
        if self.transform is not None:
            pipeline = pipeline.then(Map(Function(self.transform, "transform=")))
        if self.batch_size:
            pipeline = pipeline.then(Batch(self.batch_size, self.drop_last))
        if self.batch_transform is not None:
            pipeline = pipeline.then(Map(Function(self.batch_transform, "batch_transform=")))
        return pipeline
