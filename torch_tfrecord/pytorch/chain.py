"""`Chain`, the class of every dataset, whose methods add stages; and `mix`, which makes one chain of several.

A chain only describes its stages, as a `Pipeline`. Iterating it hands them to a reader (reader.py).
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
from torch_tfrecord.pytorch.placement import ParentsRanks, Placement
from torch_tfrecord.pytorch.reader import ChainIterator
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
from torch_tfrecord.stages.shuffle import Shuffle


class Chain(IterableDataset[Any]):
    """A dataset or a mix, with any stages after it. Each method returns a new chain, and leaves this one as it is.

    Each item comes once across workers and ranks, and a chain resumes exactly at any item. Chains come from datasets
    and from `mix`: the constructor's `pipeline`, `placement`, `text` and `shared` are private.

    Example:
        >>> documents = tfr.TFRecordDataset("data/train-*", {"tokens": tfr.VarLen("int64")})
        >>> rows = documents.filter(lambda sample: len(sample["tokens"]) > 1).pack(16).batch(4)
        >>> next(iter(rows))["tokens"].shape
        torch.Size([4, 16])
    """

    def __init__(self, pipeline: Pipeline, placement: Placement, text: str, shared: SharedEpoch) -> None:
        require_true_mask(pipeline)
        if pipeline.seeds_globals and pipeline.head.threads:
            raise ValueError("Threads share the global generators. Leave out threads=, or use rng= for seed_globals=.")
        # The prefix keeps these apart from the attributes that users give their subclasses.
        self._tfr_pipeline, self._tfr_placement, self._tfr_text = pipeline, placement, text
        self._shared_epoch, self._parents_ranks = shared, ParentsRanks()

    def map(self, fn: Callable[..., Any], *, rng: bool = False, seed_globals: bool = False) -> Chain:
        """Replace each sample, or after batching each batch, with `fn(item)`.

        Args:
            fn: The function. Spawned workers must be able to pickle it.
            rng: Pass a `numpy.random.Generator` as the second argument. Its numbers follow from the seed, the epoch
                and the record, so they differ between epochs and repeat after a resume.
            seed_globals: Seed the global generators of torch, NumPy and `random` in the same way for each call, as
                torchvision's transforms need. Threads share those, so this is refused with `threads=`.

        Example:
            >>> next(iter(tfr.TextLineDataset("data/lines.txt").map(lambda sample: sample["line"].upper())))
            'ONE FISH'
        """
        return self._then(Map(Function(fn, "map()", rng, seed_globals)))

    def filter(self, fn: Callable[..., Any], *, rng: bool = False) -> Chain:
        """Keep the items for which `fn(item)` is true. The chain then has no `len()`.

        Args:
            fn: The function. It is called again on resuming, so any random numbers must come from `rng`.
            rng: Pass a `numpy.random.Generator` as the second argument, as `map` does.

        Example:
            >>> len(list(tfr.TFRecordDataset("data/train-*").filter(lambda sample: sample["word"] == "cat")))
            34
        """
        return self._then(Filter(Function(fn, "filter()", rng)))

    def flat_map(self, fn: Callable[..., Iterable[Any]], *, rng: bool = False) -> Chain:
        """Replace each item with any number of samples, such as the steps of an episode.

        Args:
            fn: Yields the samples for one item, or returns a list of them. A generator runs only as far as needed.
            rng: Pass a `numpy.random.Generator` as the second argument, as `map` does.

        Example:
            >>> list(tfr.TextLineDataset("data/lines.txt").flat_map(lambda sample: sample["line"].split()))[:3]
            ['one', 'fish', 'two']
        """
        return self._then(FlatMap(Function(fn, "flat_map()", rng)))

    def shuffle(self, min_after_dequeue: int) -> Chain:
        """Shuffle the items through a buffer. This turns the dataset's `shuffle_files` on, unless that was given.

        Args:
            min_after_dequeue: How many items the buffer holds, in each worker of each rank. It holds them as they are,
                so shuffle before decoding images.

        Example:
            >>> ids = [int(sample["id"]) for sample in tfr.TFRecordDataset("data/train-*").shuffle(50)]
            >>> ids != sorted(ids) == list(range(100))
            True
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
        """Join the lists of many samples into rows of exactly `length`, and drop the other keys.

        A row also gets `"segment_ids"`, which number its samples from 1 and are 0 in padding, and `"positions"`, which
        count from 0 in each segment.

        Args:
            length: The length of a row.
            keys: The keys to join. By default, all lists of numbers whose length varies.
            split: True lets a sample run on into the next row. False cuts no sample, and fills rows by best fit.
            pad: What fills the rest of a row, such as `{"input_ids": 0, "labels": -100}`.

        Example:
            >>> row = next(iter(tfr.TFRecordDataset("data/train-*").pack(5, ["tokens"])))
            >>> row["tokens"], row["segment_ids"]
            (tensor([1, 1, 2, 1, 2]), tensor([1, 2, 2, 3, 3]))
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
        """Stack samples into batches. Use `DataLoader(chain, batch_size=None)` on the result.

        Args:
            size: How many samples a batch has.
            drop_last: Leave out a short batch at the end.
            pad: How to pad some keys whose length varies, such as `{"labels": -100}`.
            collate_fn: A function that makes a batch of a list of samples, instead of stacking them.

        Example:
            >>> next(iter(tfr.TFRecordDataset("data/train-*").batch(2, pad={"tokens": -1})))["tokens"].tolist()
            [[1, -1], [1, 2]]
        """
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
        """Make batches of samples that have similar lengths, so that little is padding. They come in random order.

        Args:
            key: The feature whose length counts.
            batch_size: The most samples in a batch.
            max_tokens: The most that a batch's rows times their padded length may come to.
            window: How many samples are sorted by length at a time.
            pad: How to pad some keys, as for `batch`.

        Example:
            >>> batches = tfr.TFRecordDataset("data/train-*").bucket("tokens", batch_size=25)
            >>> sorted(tuple(batch["tokens"].shape) for batch in batches)
            [(25, 1), (25, 2), (25, 3), (25, 4)]
        """
        return self._then(Bucket(key, batch_size, max_tokens, window, pad))

    def with_epoch_size(self, n: int) -> Chain:
        """Give every epoch a set length, which readers meet by cycling or by stopping early.

        An epoch that stops early starts at another place each time, so every record gets its turn.

        Args:
            n: How many items an epoch has over all ranks, rounded up to equal steps. After `batch` or `bucket`, those
                are batches. It replaces any earlier size, and `num_epochs`.

        Example:
            >>> len(tfr.TFRecordDataset("data/train-*").filter(lambda sample: sample["label"]).with_epoch_size(250))
            250
        """
        require_int("with_epoch_size()'s n", n, 1)
        return self._lengthened(self._tfr_pipeline.sized(int(n)), f"with_epoch_size({n})")

    def set_epoch(self, epoch: int) -> None:
        """Make iterations from now on exactly this epoch. Call it before each epoch of a distributed job.

        Until it is first called, each iteration takes a new order by itself, but each rank keeps the same records.
        It also reaches the chains that were made from this one, but not a mix or a `subset`.

        Args:
            epoch: The epoch's number, from 0. Pass the same on every rank, before iterating.

        Example:
            >>> dataset = tfr.TFRecordDataset("data/train-*", min_after_dequeue=50)
            >>> dataset.set_epoch(3)
            >>> [sample["id"] for sample in dataset] == [sample["id"] for sample in dataset]
            True
        """
        self._tfr_placement.rank_id()  # Accelerate calls this method on every rank, so all of them can refuse it here
        self._shared_epoch.set_epoch(epoch)

    @property
    def skipped(self) -> int:
        """How many records `on_error="skip"` left out in the latest iteration, over this rank's workers."""
        return self._shared_epoch.skipped

    def __iter__(self) -> ChainIterator:
        """Return this reader's items. The iterator has `state_dict()`, `load_state_dict(state)` and `close()`."""
        return ChainIterator(self._tfr_pipeline, self._tfr_placement, self._shared_epoch)

    def __len__(self) -> int:
        """Return how many items this rank gets. Where that is not known, a `TypeError` says how to make it so."""
        reader_id = self._tfr_placement.rank_id()
        require_chosen_remainder(self._tfr_pipeline, reader_id.world_size)
        return self._tfr_pipeline.length(reader_id)

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError("A dataset is iterable. Use indexed() to pick records, or subset() for a part.")

    def __add__(self, other: Dataset[Any]) -> Any:
        return Concatenation([self, other])

    def __repr__(self) -> str:
        return self._tfr_text

    def __copy__(self) -> Self:
        copied = object.__new__(type(self))
        vars(copied).update(vars(self), _shared_epoch=copy.deepcopy(self._shared_epoch))
        return copied

    def _then(self, stage: Stage) -> Chain:
        return self._lengthened(self._tfr_pipeline.then(stage), repr(stage))

    def _lengthened(self, pipeline: Pipeline, call: str) -> Chain:
        require_plain(self, "A chain")
        shared = SharedEpoch([self._shared_epoch], follows=True)
        return Chain(pipeline, self._tfr_placement, f"{self._tfr_text}.{call}", shared)

    # The writers call the next three, since they may not import this module.
    def _head_features(self) -> Features:
        """Return the specs of the records that the chain starts from, or none for a mix of several datasets."""
        first, *others = self._tfr_pipeline.sources
        return {} if others else dict(first.format.features)

    def _makes_batches(self) -> bool:
        return self._tfr_pipeline.ends_with_stacking

    def _tfr_world_size(self) -> int:
        return self._tfr_placement.rank_id().world_size


def is_plain(dataset: Any) -> TypeGuard[Chain]:
    """Return whether `dataset` is a chain with no `__iter__` of a subclass, so that its stages decide its items."""
    return type(dataset).__iter__ is Chain.__iter__


def require_plain(dataset: Chain, asker: str) -> None:
    """Refuse a subclass with an `__iter__`, on behalf of something that would run only its stages."""
    if not is_plain(dataset):
        cause = f"{asker} would pass over {type(dataset).__name__}'s own __iter__."
        raise TypeError(f"{cause} Do its work in map(), filter() or flat_map().")


class Concatenation(ChainDataset):
    """What `a + b` returns. Workers keep their turns from one dataset to the next, so `len(loader)` is exact."""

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
    """Return one chain that mixes the items of several.

    Args:
        datasets: The parts: datasets, chains or mixes. Each keeps its options, but they must agree in batch size,
            `rank` and `world_size`.
        weights: Without them, an epoch has every item of every part once, evenly mixed. With them, each item comes from
            a random part, with a chance in proportion to its weight, and the parts cycle as needed.
        epoch_size: How many samples an epoch has over all ranks, rounded up to whole steps. By default it has as many
            as the datasets hold, or no end if one of them is endless.
        seed: Decides the order in which the parts take turns.
        by_rank: True lets each rank pick parts for itself, which is the default for samples. With False, all ranks take
            from the same part at each step, which is the default for batches.

    Example:
        >>> dataset = tfr.TFRecordDataset("data/train-*")
        >>> web, books = dataset.subset(0, 0.9), dataset.subset(0.9, 1)
        >>> len(tfr.mix([web, books])), len(tfr.mix([web, books], [3, 1], epoch_size=1000))
        (100, 1000)
    """
    datasets = list(datasets)
    if not datasets or not all(isinstance(dataset, Chain) for dataset in datasets):
        raise TypeError("mix takes a list of this package's datasets, chains and mixes.")
    if weights is not None:
        weights = [float(weight) for weight in weights]
        if len(weights) != len(datasets) or min(weights) < 0 or not 0 < sum(weights) < math.inf:
            raise ValueError(f"weights must hold {len(datasets)} numbers from 0 up, not all 0, but is {weights}.")
    for dataset in datasets:
        require_plain(dataset, "A mix")
    pipelines = tuple(dataset._tfr_pipeline for dataset in datasets)
    placement = _common_placement(datasets)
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
        size = epoch_size or (None if endless else _default_size(pipelines))
        head = Mix(pipelines, tuple(weight / sum(weights) for weight in weights), size, endless, int(seed), by_rank)
    _require_alike_features(pipelines)
    text = f"mix({datasets!r})" if weights is None else f"mix({datasets!r}, {weights!r})"
    return Chain(Pipeline(head), placement, text, SharedEpoch([dataset._shared_epoch for dataset in datasets]))


def _common_placement(datasets: Sequence[Chain]) -> Placement:
    """Return the placement of a mix, whose parts must be split and batched alike."""
    made_in_worker = any(dataset._tfr_placement.made_in_worker for dataset in datasets)
    placements = {dataset._tfr_placement._replace(made_in_worker=made_in_worker) for dataset in datasets}
    batching = {(dataset._tfr_pipeline.batched, dataset._tfr_pipeline.item_size) for dataset in datasets}
    if len(placements) > 1 or len(batching) > 1:
        raise ValueError("Mixed datasets must have the same batch_size=, rank=, world_size= and split_workers=.")
    return placements.pop()


def _require_whole_epochs(pipelines: Sequence[Pipeline]) -> None:
    """Check the parts of a mix without weights, which gives one whole epoch of each."""
    for head in (pipeline.head for pipeline in pipelines):
        if head.endless or (head.cycles and head.total is None):
            cause = "A mix without weights gives every item of every part once, but one part has no end."
            raise ValueError(f"{cause} Pass weights, or give that part an end.")
    remainders = {read.rules.remainder for part in pipelines if not part.head.epoch_size for read in part.head.reads}
    if len(remainders) > 1 or len({pipeline.masks for pipeline in pipelines}) > 1:
        raise ValueError("The datasets of a mix without weights must have the same remainder=.")


def _require_alike_features(pipelines: Sequence[Pipeline]) -> None:
    """Check that the parts' samples can be stacked together, as far as their specs tell."""
    parts = [(read.source.format.features, read.padding) for pipeline in pipelines for read in pipeline.unchanged_reads]
    require_same_dtypes(
        {name: spec.storage.element.element_dtype for name, spec in specs.items()} for specs, _ in parts
    )
    require_same_pads({name: padding.get(name) for name in specs} for specs, padding in parts)


def _default_size(pipelines: Sequence[Pipeline]) -> int | None:
    """Return how many samples the parts hold, or None if `with_epoch_size` must still give the mix a size."""
    sizes = [pipeline.samples for pipeline in pipelines]
    if None not in sizes:
        return sum(size or 0 for size in sizes)
    if all(part.head.gives_records and part.least_inputs for part in pipelines):
        raise ValueError(f"Some records are not counted, so mix needs epoch_size=. {HOW_TO_COUNT}")
    return None
