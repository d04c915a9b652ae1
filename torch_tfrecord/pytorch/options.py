"""The options that every dataset takes, and the chain that they are short for.

An option is declared once, as a line of `Options`. Its check, its default and its place in `help()` follow from that.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    TypedDict,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

from torch_tfrecord.errors import require_int
from torch_tfrecord.features import padding
from torch_tfrecord.formats.base import Source
from torch_tfrecord.order.shares import Rules
from torch_tfrecord.padding import with_pads
from torch_tfrecord.stages.base import argument_repr
from torch_tfrecord.stages.batch import Batch
from torch_tfrecord.stages.filter import Filter
from torch_tfrecord.stages.functions import Function
from torch_tfrecord.stages.map import Map
from torch_tfrecord.stages.pipeline import Pipeline
from torch_tfrecord.stages.read import LateCounts, Read
from torch_tfrecord.storage.patterns import Files
from torch_tfrecord.storage.streams import compression_name

Class = TypeVar("Class", bound=type)


class Option(NamedTuple):
    """What an option's type does not say."""

    default: Any = None
    least: int = 0  # the smallest value of a whole number
    secret: bool = False  # it may hold credentials, as a URL may, so a `repr` leaves it out


# This is a TypedDict because `**options: Unpack[Options]` is how an editor comes to show them on every dataset.
class Options(TypedDict, total=False):
    """Every dataset takes these options, by keyword. A reader is one worker of one rank.

    Args:
        min_after_dequeue: Shuffle through a buffer of this many records in each reader. The default, 0, keeps the
            order.
        shuffle_files: Permute the shards, and blocks of records within them, every epoch. By default this is on with
            `min_after_dequeue` or `shuffle()`. Each rank keeps the same records until `set_epoch` is called.
        seed: Decides the order, and is 0 by default. It must be the same on all ranks.
        num_epochs: How many passes through the records one iteration makes: 1 by default, or None for no end.
        batch_size: Yield batches of this many samples. Use `DataLoader(dataset, batch_size=None)`.
        drop_last: Leave out a rank's short batch. Needs `batch_size`.
        transform: A function of a sample that returns what to yield: a dict, a tuple or anything else that collates.
        batch_transform: A function of a batch that returns what to yield. Needs `batch_size`.
        filter: A function of a sample that says whether to keep it. It runs before `transform`, and batches stay full.
        pad: How batches pad some keys, such as `{"labels": -100}`.
        threads: How many threads in each reader work ahead. By default, reading, inflating and decoding use the
            reader's fair share of the cores. With a number, your own functions run in those threads too, and 0
            starts none. The order is always the same.
        rank: This process's data-parallel rank. By default it comes from `torch.distributed` or from torchrun.
        world_size: How many ranks divide the records. `rank=0, world_size=1` turns that split off.
        split_workers: False gives every DataLoader worker all the records, for code that gives each worker other files.
        remainder: What to do when the records do not divide among the ranks. `"pad"` repeats a few. `"mask"` also adds
            the bool `"_valid"`, which is false for those repeats. `"drop"` leaves a few out. `"keep"` lets some ranks
            take a step more. Shuffled records are padded by default, and unshuffled ones need a choice.
        epoch_size: How many records a pass has over all ranks. Readers cycle or stop early to meet it. An
            iteration has `num_epochs` times as many.
        index: Index files that are not beside the shards: a path, glob or list. Not for fixed-length or custom formats.
        scan: True forces counting the records by a scan of the files, and False forbids it. By default, small local
            files with no index are scanned.
        compression: `"gzip"`, `"zlib"`, `"bzip2"`, `"xz"`, `"zstd"` or `"none"`. By default the content tells.
        on_error: `"raise"`, the default, or `"skip"` to leave out damaged records with a warning.
        with_keys: Add `"_key"` to each sample: the shard's path and the record's number in it, as `"path:12"`.
        max_record_bytes: A larger record is refused. The default is 1 GiB, or 16 MiB for CSV and text.
        storage_options: Passed to fsspec, for object stores.
    """

    min_after_dequeue: Annotated[int, Option(0)]
    shuffle_files: Annotated[bool | None, Option()]
    seed: Annotated[int, Option(0, least=-(2**63))]
    num_epochs: Annotated[int | None, Option(1, least=1)]
    batch_size: Annotated[int | None, Option(least=1)]
    drop_last: Annotated[bool, Option(False)]
    transform: Annotated[Callable[[Any], Any] | None, Option()]
    batch_transform: Annotated[Callable[[Any], Any] | None, Option()]
    filter: Annotated[Callable[[Any], Any] | None, Option()]
    pad: Annotated[Mapping[str, Any] | None, Option()]
    threads: Annotated[int | None, Option()]
    rank: Annotated[int | None, Option()]
    world_size: Annotated[int | None, Option(least=1)]
    split_workers: Annotated[bool | None, Option()]
    remainder: Annotated[Literal["pad", "mask", "drop", "keep"] | None, Option()]
    epoch_size: Annotated[int | None, Option(least=1)]
    index: Annotated[Files | None, Option(secret=True)]
    scan: Annotated[bool | None, Option()]
    compression: Annotated[str | None, Option()]
    on_error: Annotated[Literal["raise", "skip"], Option("raise")]
    with_keys: Annotated[bool, Option(False)]
    max_record_bytes: Annotated[int | None, Option(least=1)]
    storage_options: Annotated[dict[str, Any] | None, Option(secret=True)]


# For each option's name, its type and its `Option`.
OPTIONS = {name: get_args(hint) for name, hint in get_type_hints(Options, include_extras=True).items()}


def explains_options(dataset_class: Class) -> Class:
    """A class decorator that adds the docstring of `Options` to a dataset's, so that `help()` shows it."""
    if dataset_class.__doc__ and Options.__doc__:  # python -OO leaves docstrings out
        dataset_class.__doc__ = "\n\n".join(map(inspect.cleandoc, (dataset_class.__doc__, Options.__doc__)))
    return dataset_class


def with_defaults(given: Mapping[str, Any]) -> Options:
    """Check the options that were given, and return all options. The functions below take this result."""
    values = {name: _checked(name, given.get(name, option.default)) for name, (_, option) in OPTIONS.items()}
    options = cast(Options, values)
    if options["batch_size"] is None and (options["batch_transform"] is not None or options["drop_last"]):
        raise ValueError("batch_transform= and drop_last= need batch_size= on the dataset.")
    rank, world_size = options["rank"], options["world_size"]
    if (rank is None) != (world_size is None) and world_size != 1:
        raise ValueError("Pass both rank= and world_size=, or neither to take them from torch.distributed.")
    if world_size is not None:
        options["rank"] = rank = rank or 0
        if rank >= world_size:
            raise ValueError(f"rank={rank} must be below world_size={world_size}.")
    options["compression"] = compression_name(options["compression"])
    return options


def _checked(name: str, value: Any) -> Any:
    """Check a value against its option's type. Paths and mappings are checked where they are used."""
    hint, option = OPTIONS[name]
    kind, *others = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    if value is None and (NoneType in others or kind is bool):
        return None
    if kind is int:
        require_int(name, value, option.least)
        return operator.index(value)
    if kind is bool and not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    if get_origin(kind) is Literal and value not in get_args(kind):
        raise ValueError(f"{name} must be one of {get_args(kind)}, not {value!r}.")
    if get_origin(kind) is Callable and not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}.")
    return value


def skips_errors(options: Options) -> bool:
    return options["on_error"] == "skip"


def record_limit(options: Options, default: int) -> int:
    """Return the size in bytes above which a record is refused."""
    return min(options["max_record_bytes"] or default, 2**60)


def as_arguments(options: Mapping[str, Any]) -> list[str]:
    """Return `name=value` for each option that does not have its default, for a `repr`."""
    shown = [name for name, (_, option) in OPTIONS.items() if not option.secret and options[name] != option.default]
    return [f"{name}={argument_repr(options[name])}" for name in shown]


def make_pipeline(source: Source, options: Options) -> Pipeline:
    """Return the stages that the options are short for: read, filter, transform, batch, and transform the batch."""
    if options["with_keys"]:
        _require_free_name(source, "_key", "with_keys=True")
    if options["remainder"] == "mask":
        _require_free_name(source, "_valid", 'remainder="mask"')
    filters = () if options["filter"] is None else (Filter(Function(options["filter"], "filter=")),)
    uneven = bool(filters and options["epoch_size"])  # the size then counts the samples that get past the filter
    shuffled = options["min_after_dequeue"] > 0 if options["shuffle_files"] is None else options["shuffle_files"]
    rules = Rules(
        options["seed"],
        options["min_after_dequeue"],
        shuffled,
        options["num_epochs"],
        options["epoch_size"],
        options["remainder"] or "pad",
        uneven,
    )
    read = Read(
        source,
        rules,
        with_pads(padding(source.format.features), options["pad"]),
        skips_errors(options),
        options["with_keys"],
        options["threads"],
        shuffle_chosen=options["shuffle_files"] is not None,
        remainder_chosen=options["remainder"] is not None,
        scan=options["scan"],
        late_counts=LateCounts(len(source.format.shards)) if source.records is None else None,
    )
    pipeline = Pipeline(read, before=filters) if uneven else Pipeline(read, after=filters)
    if options["transform"] is not None:
        pipeline = pipeline.then(Map(Function(options["transform"], "transform=")))
    if options["batch_size"]:
        pipeline = pipeline.then(Batch(options["batch_size"], options["drop_last"]))
    if options["batch_transform"] is not None:
        pipeline = pipeline.then(Map(Function(options["batch_transform"], "batch_transform=")))
    return pipeline


def _require_free_name(source: Source, name: str, option: str) -> None:
    if name in source.format.features:
        cause = f'{option} adds "{name}", and would overwrite the feature of that name.'
        raise ValueError(f"{cause} Pass features= without it, or leave the option out.")
