"""The class of all datasets, mixes and chains, and the methods that lengthen a chain.

Several datasets as one.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeGuard

from torch.utils.data import ChainDataset, Dataset, IterableDataset

from torch_tfrecord.errors import require_int
from torch_tfrecord.features import Features
from torch_tfrecord.formats.base import HOW_TO_COUNT
from torch_tfrecord.pytorch.iterator import ChainIterator
from torch_tfrecord.pytorch.placement import ParentsRanks, Placement
from torch_tfrecord.pytorch.shared_epoch import SharedEpoch
from torch_tfrecord.stages.base import Stage
from torch_tfrecord.stages.batch import Batch
from torch_tfrecord.stages.bucket import Bucket
from torch_tfrecord.stages.even_mix import EvenMix
from torch_tfrecord.stages.filter import Filter
from torch_tfrecord.stages.flat_map import FlatMap
from torch_tfrecord.stages.functions import Function
from torch_tfrecord.stages.map import Map
from torch_tfrecord.stages.mix import Mix, require_same_dtypes, require_same_pads
from torch_tfrecord.stages.pack import Pack
from torch_tfrecord.stages.pipeline import Pipeline, require_chosen_remainder, require_true_mask
from torch_tfrecord.stages.read import Read
from torch_tfrecord.stages.shuffle import Shuffle


class Chain(IterableDataset[Any]):
    """A dataset or a mix, with any stages after it. Each method returns a new chain, and leaves this one as it is.

        rows = dataset.map(tokenize).pack(2048).batch(8)

    With `rng=True`, a function gets a `numpy.random.Generator` as its second argument. Its numbers depend on the
    seed, the epoch and the record alone, so they repeat after a resume.
    """

    def __init__(self, pipeline: Pipeline, placement: Placement, text: str, shared: SharedEpoch) -> None:
        """Chains come from datasets and from `mix`."""
        require_true_mask(pipeline)
        if pipeline.seeds_globals and pipeline.head.threads:
            raise ValueError("Threads share the global generators. Leave out threads=, or use rng= for seed_globals=.")
        # The prefix keeps these from the names that users give their subclasses' own attributes.
        self._tfr_pipeline, self._tfr_placement, self._tfr_text = pipeline, placement, text
        self._shared_epoch, self._parents_ranks = shared, ParentsRanks()

    def map(self, fn: Callable[..., Any], *, rng: bool = False, seed_globals: bool = False) -> Chain:
        """`fn(item)` in place of each sample or batch.

        `seed_globals` seeds the global generators of torch, NumPy and `random` for each call, as `rng` is seeded.
        """
        return self._then(Map(Function(fn, "map()", rng, seed_globals)))

    def filter(self, fn: Callable[..., Any], *, rng: bool = False) -> Chain:
        """The items for which `fn(item)` is true."""
        return self._then(Filter(Function(fn, "filter()", rng)))

    def flat_map(self, fn: Callable[..., Iterable[Any]], *, rng: bool = False) -> Chain:
        """The items that `fn(item)` yields, such as the steps of an episode. They are drawn as they are needed."""
        return self._then(FlatMap(Function(fn, "flat_map()", rng)))

    def shuffle(self, min_after_dequeue: int) -> Chain:
        """Through a buffer of this many items, in each worker of each rank.

        It turns the dataset's `shuffle_files` on, unless that was given.
        """
        return self._then(Shuffle(min_after_dequeue))

    def pack(
        self,
        length: int,
        keys: Sequence[str] | None = None,
        *,
        split: bool = True,
        pad: Mapping[str, Any] | None = None,
    ) -> Chain:
        """Rows of exactly `length`, joined from the samples' `keys`, with "segment_ids" and "positions".

        With `split`, a sample runs on into the next row. Without, none is cut, and rows are filled by best fit.
        `pad` says what fills the rest of a row, such as `{"input_ids": 0, "labels": -100}`.
        """
        names = (keys,) if isinstance(keys, str) else keys
        return self._then(Pack(length, None if names is None else tuple(names), split, pad))

    def batch(
        self,
        size: int,
        *,
        drop_last: bool = False,
        pad: Mapping[str, Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> Chain:
        """Batches of `size` samples. Use `DataLoader(chain, batch_size=None)`."""
        collate = None if collate_fn is None else Function(collate_fn, "collate_fn=")
        return self._then(Batch(size, drop_last, pad, collate))

    def bucket(
        self,
        key: str,
        *,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        window: int = 1024,
        pad: Mapping[str, Any] | None = None,
    ) -> Chain:
        """Batches in which `key` has similar lengths, from each `window` samples, in random order.

        `max_tokens` bounds a batch's rows times their padded length.
        """
        return self._then(Bucket(key, batch_size, max_tokens, window, pad))

    def with_epoch_size(self, n: int) -> Chain:
        """`n` items over all ranks, rounded up to equal steps. Readers cycle or stop early to meet that.

        An epoch that stops early starts at another place each time, so every record gets its turn.
        """
        require_int("with_epoch_size()'s n", n, 1)
        return self._lengthened(self._tfr_pipeline.sized(int(n)), f"with_epoch_size({n})")

    def _then(self, stage: Stage) -> Chain:
        return self._lengthened(self._tfr_pipeline.then(stage), repr(stage))

    def _lengthened(self, pipeline: Pipeline, call: str) -> Chain:
        self._require_own_items("A chain")
        shared = SharedEpoch([self._shared_epoch], follows=True)
        return Chain(pipeline, self._tfr_placement, f"{self._tfr_text}.{call}", shared)

    def _require_own_items(self, asker: str) -> None:
        if not is_plain(self):
            cause = f"{asker} would pass over {type(self).__name__}'s own __iter__."
            raise TypeError(f"{cause} Do its work in map(), filter() or flat_map().")

    def __iter__(self) -> ChainIterator:
        return ChainIterator(self._tfr_pipeline, self._tfr_placement, self._shared_epoch)

    def __len__(self) -> int:
        """How many items this rank gets. `TypeError` where that is not known."""
        reader_id = self._tfr_placement.rank_id()
        require_chosen_remainder(self._tfr_pipeline, reader_id.world_size)
        return self._tfr_pipeline.length(reader_id)

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError("A dataset is a stream. Use indexed() to pick records, or subset() for a part.")

    def __add__(self, other: Dataset[Any]) -> Any:
        return Concatenation([self, other])

    def __repr__(self) -> str:
        return self._tfr_text

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _shared_epoch=copy.deepcopy(self._shared_epoch))
        return twin

    @property
    def skipped(self) -> int:
        """Records that `on_error="skip"` left out in the latest iteration, over this rank's workers."""
        return self._shared_epoch.skipped

    def set_epoch(self, epoch: int) -> None:
        """Make iterations from now on epoch `epoch`, exactly. Call it on every rank, before iterating.

        Until it is first called, each iteration takes a new order by itself.
        """
        self._tfr_placement.rank_id()  # Accelerate calls this on every rank
        self._shared_epoch.set_epoch(epoch)

    def _head_features(self) -> Features:
        """The specs of the records that the chain starts from, unless it is a mix."""
        first, *others = self._tfr_pipeline.sources
        return {} if others else dict(first.format.features)

    def _makes_batches(self) -> bool:
        return self._tfr_pipeline.ends_with_stacking

    def _tfr_world_size(self) -> int:
        return self._tfr_placement.rank_id().world_size


def is_plain(dataset: Any) -> TypeGuard[Chain]:
    """Whether its items are those of its stages, which a subclass's `__iter__` may change."""
    return type(dataset).__iter__ is Chain.__iter__


class Concatenation(ChainDataset):
    """`a + b`. Workers go on with their turns where the dataset before left them, so `len(loader)` is exact."""

    def __add__(self, other: Dataset[Any]) -> Any:
        return Concatenation([*self.datasets, other])

    def __iter__(self) -> Iterator[Any]:
        preceding = 0
        dataset: Any
        for dataset in self.datasets:
            if is_plain(dataset) and dataset._tfr_pipeline.has_length and not dataset._tfr_pipeline.batched:
                yield from ChainIterator(
                    dataset._tfr_pipeline, dataset._tfr_placement, dataset._shared_epoch, preceding
                )
                preceding += len(dataset)
            else:
                yield from dataset

    def set_epoch(self, epoch: int) -> None:
        for dataset in self.datasets:
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(epoch)


def mix(
    datasets: Sequence[Chain],
    weights: Sequence[float] | None = None,
    *,
    epoch_size: int | None = None,
    seed: int = 0,
    by_rank: bool | None = None,
) -> Chain:
    """Mix the items of some datasets, chains or mixes.

        everything = mix([web, books])
        weighted = mix([web, books], [3, 1], epoch_size=1_000_000)

    Without `weights`, an epoch has every item of every part once, evenly mixed. With them, each item is drawn from a
    part by its weight, and the parts cycle as needed. An epoch then has `epoch_size` samples over all ranks, rounded
    up to whole steps: by default as many as the datasets hold, or no end if one of them is endless.

    With `by_rank` each rank draws for itself, which is the default for samples. Without, all ranks draw from the
    same part at each step, which is the default for batches.
    """
    datasets = list(datasets)
    if not datasets or not all(isinstance(dataset, Chain) for dataset in datasets):
        raise TypeError("mix takes a list of this package's datasets, chains and mixes.")
    if weights is not None:
        weights = [float(weight) for weight in weights]
        if len(weights) != len(datasets) or min(weights) < 0 or not 0 < sum(weights) < math.inf:
            raise ValueError(f"weights must hold {len(datasets)} numbers from 0 up, not all 0, but is {weights}.")
    for dataset in datasets:
        dataset._require_own_items("A mix")
    pipelines = tuple(dataset._tfr_pipeline for dataset in datasets)
    in_worker = any(dataset._tfr_placement.made_in_worker for dataset in datasets)
    placement = datasets[0]._tfr_placement._replace(made_in_worker=in_worker)
    if len({(one._tfr_pipeline.batched, one._tfr_pipeline.item_size, *one._tfr_placement[:3]) for one in datasets}) > 1:
        raise ValueError("Mixed datasets must have the same batch_size=, rank=, world_size= and split_workers=.")
    require_int("seed", seed, -(2**63))
    if not isinstance(by_rank, bool | None):
        raise TypeError(f"by_rank must be True or False, not {by_rank!r}.")
    if epoch_size is not None:
        require_int("epoch_size", epoch_size, 1)
        epoch_size = int(epoch_size)
    head: Mix
    if weights is None:
        _require_whole_epochs(pipelines)
        head = EvenMix(pipelines, (0.0,) * len(pipelines), epoch_size, False, int(seed), by_rank)
    else:
        endless = epoch_size is None and any(pipeline.head.endless for pipeline in pipelines)
        size = epoch_size or (None if endless else _own_size(pipelines))
        head = Mix(pipelines, tuple(weight / sum(weights) for weight in weights), size, endless, int(seed), by_rank)
    _require_alike_features(pipelines)
    text = f"mix({datasets!r})" if weights is None else f"mix({datasets!r}, {weights!r})"
    return Chain(Pipeline(head), placement, text, SharedEpoch([dataset._shared_epoch for dataset in datasets]))


def _require_whole_epochs(pipelines: Sequence[Pipeline]) -> None:
    for head in (pipeline.head for pipeline in pipelines):
        if head.endless or (isinstance(head, Mix) and head.cycles and head.total is None):
            cause = "A mix without weights gives every item of every part once, but one part has no end."
            raise ValueError(f"{cause} Pass weights, or give that part an end.")
    unsized = {read.rules.remainder for one in pipelines if not one.head.epoch_size for read in one.head.reads}
    if len(unsized) > 1 or len({pipeline.masks for pipeline in pipelines}) > 1:
        raise ValueError("The datasets of a mix without weights must have the same remainder=.")


def _require_alike_features(pipelines: Sequence[Pipeline]) -> None:
    parts = [(read.source.format.features, read.padding) for pipeline in pipelines for read in _as_stored(pipeline)]
    require_same_dtypes({name: spec.storage.item.item_dtype for name, spec in specs.items()} for specs, _ in parts)
    require_same_pads({name: padding.get(name) for name in specs} for specs, padding in parts)


def _as_stored(pipeline: Pipeline) -> list[Read]:
    """The datasets whose samples leave the chain one by one, as their specs describe them."""
    if any(stage.makes_batches or isinstance(stage, Pack | Map | FlatMap) for stage in pipeline.stages):
        return []
    head = pipeline.head
    return [head] if isinstance(head, Read) else [read for part in head.pipelines for read in _as_stored(part)]


def _own_size(pipelines: Sequence[Pipeline]) -> int | None:
    """None where it is still to be given, by `with_epoch_size`."""
    sizes = [pipeline.samples for pipeline in pipelines]
    if None not in sizes:
        return sum(size or 0 for size in sizes)
    if all(isinstance(one.head, Read) and one.least_inputs for one in pipelines):
        raise ValueError(f"Some records are not counted, so mix needs epoch_size=. {HOW_TO_COUNT}")
    return None
