"""`Chain`, the class of every dataset, whose methods add stages or look at the data.

A chain only describes its stages, as a `Pipeline`. Iterating it hands them to a reader (reader.py).
At the end is the advice for those who call a method of another library, such as tf.data's `prefetch`.
"""

from __future__ import annotations

import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeGuard

from torch.utils.data import Dataset, IterableDataset

from torch_tfrecord.errors import require_int
from torch_tfrecord.features import Features
from torch_tfrecord.pytorch.looking import Look
from torch_tfrecord.pytorch.reader import ChainIterator, ParentsRanks, Placement, is_first_process
from torch_tfrecord.pytorch.shared_epoch import SharedEpoch
from torch_tfrecord.stages.base import Stage
from torch_tfrecord.stages.batch import Batch, Bucket
from torch_tfrecord.stages.filter import Filter, split_parts
from torch_tfrecord.stages.functions import Function
from torch_tfrecord.stages.map import FlatMap, Map
from torch_tfrecord.stages.pack import Pack
from torch_tfrecord.stages.pipeline import Pipeline, require_chosen_remainder, require_true_mask
from torch_tfrecord.stages.shuffle import Shuffle
from torch_tfrecord.statistics import Statistics
from torch_tfrecord.tensors import internals


class Chain(IterableDataset[Any]):
    """A dataset or a mix, with any stages after it. Each method returns a new chain, and leaves this one as it is.

    Each item comes once across workers and ranks, and a chain resumes exactly at any item. Chains come from datasets,
    `mix` and `a + b`: the constructor's `pipeline`, `placement`, `text` and `shared` are private.

    Examples:
        >>> documents = tfr.TFRecordDataset("data/train-*", {"tokens": tfr.VarLen("int64")})
        >>> rows = documents.filter(lambda sample: len(sample["tokens"]) > 1).pack(16).batch(4)
        >>> next(iter(rows))["tokens"].shape
        torch.Size([4, 16])
    """

    _tfr_parts: tuple[Chain, ...] = ()  # of `a + b`, so that a long sum does not nest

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
                and the record, so they differ between epochs and repeat after a resume. After batching, they
                also depend on how the batches are cut.
            seed_globals: Seed the global generators of torch, NumPy and `random` in the same way for each call, as
                torchvision's transforms need. Threads share those, so this is refused with `threads=`.

        Examples:
            >>> next(iter(tfr.TextLineDataset("data/lines.txt").map(lambda sample: sample["line"].upper())))
            'ONE FISH'
        """
        return self._then(Map(Function(fn, "map()", rng, seed_globals)))

    def filter(
        self, fn: Callable[..., Any], *, keys: Sequence[str] | None = None, batched: bool = False, rng: bool = False
    ) -> Chain:
        """Keep the items for which `fn(item)` is true. The chain then has no `len()`.

        Args:
            fn: The function. It is called again on resuming, so any random numbers must come from `rng`.
            keys: Show `fn` only these. Straight after a dataset, other features such as images are then decoded only
                for the records that pass.
            batched: Give `fn` many samples at once, as a batch of any size, for which it returns a mask of bools. That
                is many times as fast. The chain's items are still samples.
            rng: Pass a `numpy.random.Generator` as the second argument, as `map` does.

        Examples:
            >>> dataset = tfr.TFRecordDataset("data/train-*")
            >>> len(list(dataset.filter(lambda sample: sample["word"] == "cat")))
            34
            >>> len(list(dataset.filter(lambda batch: batch["label"] == 0, keys=["label"], batched=True)))
            34
        """
        stage = Filter(Function(fn, "filter()", rng), _names(keys), batched)
        if batched and self._tfr_pipeline.batched:
            raise ValueError("filter(batched=True) picks samples, but these items are batches. Filter, and then batch.")
        self._tfr_pipeline.require_keys(stage.keys or (), "filter(keys=)")
        return self._then(stage)

    def split(self, fractions: Sequence[float], *, by: str | None = None, seed: int = 0) -> list[Chain]:
        """Divide the records at random into chains that share none, and together have all. They have no `len()`.

        A hash decides, so a record is in the same part on every rank, in every epoch and in any folder.

        Args:
            fractions: The share of each part. They add up to 1, and are met on average.
            by: A feature, such as a user's id. Samples that agree in it go to the same part, also in other files. By
                default, the shard's name and the record's number decide.
            seed: Another number gives another split. The dataset's own seed plays no part.

        Examples:
            >>> train, validation = tfr.TFRecordDataset("data/train-*").split([0.9, 0.1], by="id")
            >>> len(list(train)), len(list(validation))
            (84, 16)
        """
        parts = split_parts(self._tfr_pipeline, fractions, by, seed)
        return [self._lengthened(pipeline, repr(stage)) for pipeline, stage in parts]

    def flat_map(self, fn: Callable[..., Iterable[Any]], *, rng: bool = False) -> Chain:
        """Replace each item with any number of samples, such as the steps of an episode.

        Args:
            fn: Yields the samples for one item, or returns a list of them. A generator runs only as far as needed.
            rng: Pass a `numpy.random.Generator` as the second argument, as `map` does.

        Examples:
            >>> list(tfr.TextLineDataset("data/lines.txt").flat_map(lambda sample: sample["line"].split()))[:3]
            ['one', 'fish', 'two']
        """
        return self._then(FlatMap(Function(fn, "flat_map()", rng)))

    def shuffle(self, min_after_dequeue: int) -> Chain:
        """Shuffle the items through a buffer. This turns the dataset's `shuffle_files` on, unless that was given.

        Args:
            min_after_dequeue: How many items the buffer holds, in each worker of each rank. It holds them as they are,
                so shuffle before decoding images.

        Examples:
            >>> ids = [int(sample["id"]) for sample in tfr.TFRecordDataset("data/train-*").shuffle(50)]
            >>> ids != sorted(ids) == list(range(100))
            True
        """
        return self._then(Shuffle(min_after_dequeue))

    def pack(
        self,
        length: int | Mapping[str, int],
        keys: Sequence[str] | None = None,
        *,
        split: bool = True,
        pad: Mapping[str, Any] | None = None,
        max_segments: int | None = None,
    ) -> Chain:
        """Join the lists of many samples into rows of exactly `length`, and drop the other keys.

        A row also gets `"segment_ids"`, which number its samples from 1 and are 0 in padding, and `"positions"`, which
        count from 0 in each segment. A transformers model ignores those, and attends across documents: give it
        `tfr.causal_lm(batch)`.

        Args:
            length: The length of a row. With `split=False` it may be a dict by key, as for an encoder and a decoder.
                Each key then gets `"<key>_segment_ids"` and `"<key>_positions"`.
            keys: The keys to join. By default, all lists of numbers whose length varies.
            split: True lets a sample run on into the next row. False cuts no sample, and fills rows by best fit.
            pad: What fills the rest of a row, such as `{"input_ids": 0, "labels": -100}`.
            max_segments: The most samples in a row. The rest of such a row is padding.

        Examples:
            >>> row = next(iter(tfr.TFRecordDataset("data/train-*").pack(5, ["tokens"])))
            >>> row["tokens"], row["segment_ids"]
            (tensor([1, 1, 2, 1, 2]), tensor([1, 2, 2, 3, 3]))
        """
        if isinstance(length, Mapping):
            length, keys = dict(length), keys or list(length)
        return self._then(Pack(length, _names(keys), split, pad, max_segments))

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

        Examples:
            >>> next(iter(tfr.TFRecordDataset("data/train-*").batch(2, pad={"tokens": -1})))["tokens"].tolist()
            [[1, -1], [1, 2]]
        """
        collate = None if collate_fn is None else Function(collate_fn, "collate_fn=")
        return self._then(Batch(size, drop_last, pad, collate))

    def bucket(
        self,
        key: str | Callable[[Any], int],
        *,
        batch_size: int | None = None,
        max_tokens: int | None = None,
        window: int = 1024,
        pad: Mapping[str, Any] | None = None,
    ) -> Chain:
        """Make batches of samples that have similar lengths, so that little is padding. They come in random order.

        Args:
            key: The feature whose length counts, or a function that gives a sample's length.
            batch_size: The most samples in a batch.
            max_tokens: The most that a batch's rows times their padded length may come to.
            window: How many samples are sorted by length at a time.
            pad: How to pad some keys, as for `batch`.

        Examples:
            >>> batches = tfr.TFRecordDataset("data/train-*").bucket("tokens", batch_size=25)
            >>> sorted(tuple(batch["tokens"].shape) for batch in batches)
            [(25, 1), (25, 2), (25, 3), (25, 4)]
        """
        return self._then(
            Bucket(Function(key, "bucket()") if callable(key) else key, batch_size, max_tokens, window, pad)
        )

    def with_epoch_size(self, n: int) -> Chain:
        """Give every epoch a set length, which readers meet by cycling or by stopping early.

        An epoch that stops early starts at another place each time, so every record gets its turn.

        Args:
            n: How many items an epoch has over all ranks, rounded up to equal steps. After `batch` or `bucket`, those
                are batches. It replaces any earlier size, and `num_epochs`.

        Examples:
            >>> len(tfr.TFRecordDataset("data/train-*").filter(lambda sample: sample["label"]).with_epoch_size(250))
            250
        """
        require_int("with_epoch_size()'s n", n, 1)
        return self._lengthened(self._tfr_pipeline.sized(int(n)), f"with_epoch_size({n})")

    def take(self, n: int) -> list[Any]:
        """Return the first `n` items, or all if there are fewer.

        Like `to_pandas`, `statistics` and `vocabulary`, it sees all the data on every rank, and gives each the same
        answer. These read each record at most once, whatever the epoch's size, and leave the epoch as it is.

        Examples:
            >>> tfr.TFRecordDataset("data/train-*", ["id", "word"]).take(2)
            [{'id': tensor(0), 'word': 'cat'}, {'id': tensor(1), 'word': 'dog'}]
        """
        require_int("take()'s n", n, 0)
        return self._look().take(int(n))

    def to_pandas(self, n: int | None = None) -> Any:
        """Return a `pandas.DataFrame` with a row for each of the first `n` samples, or for all. It needs pandas.

        It holds no tensors: a vector is a list, and an array of more axes is NumPy's. Batches are taken apart.

        Examples:
            >>> tfr.TFRecordDataset("data/train-*", ["id", "word", "tokens"]).to_pandas(2)
               id word  tokens
            0   0  cat     [1]
            1   1  dog  [1, 2]
        """
        if n is not None:
            require_int("to_pandas()'s n", n, 0)
        return self._look().to_pandas(None if n is None else int(n))

    def statistics(self, keys: Sequence[str] | None = None) -> Statistics:
        """Measure the samples in one pass, with bounded memory. Return a dict by feature, which prints as a table.

        Each entry has `count`, `missing`, `min`, `max`, `mean`, `std`, `quantile(q)`, `top` and `distinct`. The figures
        of a vector are tensors, along its last axis, and those of an image are by channel.

        Args:
            keys: The features to measure. Unless a function needs the others, they are not decoded.

        Examples:
            >>> measured = tfr.TFRecordDataset("data/train-*").statistics(["id", "word", "x"])
            >>> measured["id"].mean, measured["id"].quantile(0.9), measured["x"].max
            (49.5, 89.1..., tensor([49.5000, 24.7500]))
            >>> measured["word"].top
            [('cat', 34), ('bird', 33), ('dog', 33)]
        """
        return self._look().statistics(_names(keys))

    def vocabulary(self, key: str, max_size: int | None = None, min_count: int = 1) -> list[Any]:
        """Return a feature's words or whole numbers as a list for `Lookup`: the commonest first, and ties by value.

        The counts are exact, so it takes memory for every distinct value. Missing values are left out.

        Args:
            key: The feature. It may hold lists.
            max_size: Keep only so many.
            min_count: Keep only those that come so often.

        Examples:
            >>> tfr.TFRecordDataset("data/train-*").vocabulary("word")
            ['cat', 'bird', 'dog']
        """
        if not isinstance(key, str):
            raise TypeError(f"vocabulary() takes the name of one feature, not {key!r}.")
        require_int("max_size", 1 if max_size is None else max_size, 1)
        require_int("min_count", min_count, 1)
        return self._look().vocabulary(key, max_size, min_count)

    @property
    def features(self) -> Features:
        """The spec of each feature of the samples, as far as it is known. After `map` or `flat_map`, none is."""
        return self._tfr_pipeline.features

    @cached_property  # and not a property, which would keep a subclass from having an attribute of this name
    def class_names(self) -> dict[str, list[str]]:
        """The names of the stored classes, for each feature that has them in TFDS's metadata or in our index.

        A mix has those on which all its datasets agree.
        """
        first, *others = (source.format.class_names for source in self._tfr_pipeline.sources)
        return {key: list(names) for key, names in first.items() if all(other.get(key) == names for other in others)}

    def set_epoch(self, epoch: int) -> None:
        """Make iterations from now on exactly this epoch. Call it before each epoch of a distributed job.

        Until it is first called, each iteration takes a new order by itself, but each rank keeps the same records.
        It also reaches the chains that were made from this one, but not a mix or a `subset`.

        Args:
            epoch: The epoch's number, from 0. Pass the same on every rank, before iterating.

        Examples:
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
        iterator = ChainIterator(self._tfr_pipeline, self._tfr_placement, self._shared_epoch)
        # torchdata's checkpoints of release 1.1 have no state of `a + b`, but only a count of its batches.
        resumed, given = internals.resumed_without_state() if self._tfr_parts else (None, 0)
        if resumed is self:
            deque(itertools.islice(iterator, given), maxlen=0)
        return iterator

    def __len__(self) -> int:
        """Return how many items this rank gets. Where that is not known, a `TypeError` says how to make it so."""
        reader_id = self._tfr_placement.rank_id()
        require_chosen_remainder(self._tfr_pipeline, reader_id.world_size)
        return self._tfr_pipeline.length(reader_id)

    def __getitem__(self, index: Any) -> Any:
        raise NotImplementedError("A dataset is iterable. Use indexed() to pick records, or subset() for a part.")

    def __add__(self, other: Dataset[Any]) -> Any:
        """Return a chain of all these items and then all of `other`'s, or torch's `ChainDataset` where none can be."""
        from torch_tfrecord.pytorch.mixing import added  # which imports this module

        return added(self, other)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in INSTEAD:
                raise AttributeError(f"A dataset has no {name}(). {INSTEAD[name]}")
            return object.__getattribute__(self, name)  # which raises the usual error

    def __repr__(self) -> str:
        return self._tfr_text

    def __copy__(self) -> Self:
        copied = object.__new__(type(self))
        vars(copied).update(vars(self), _shared_epoch=copy.deepcopy(self._shared_epoch))
        return copied

    def _look(self) -> Look:
        require_plain(self, "Looking at the data")
        return Look(self._tfr_pipeline, self._shared_epoch.epoch or 0, is_first_process())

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
    return isinstance(dataset, Chain) and type(dataset).__iter__ is Chain.__iter__


def require_plain(dataset: Chain, asker: str) -> None:
    """Refuse a subclass with an `__iter__`, on behalf of something that would run only its stages."""
    if not is_plain(dataset):
        cause = f"{asker} would pass over {type(dataset).__name__}'s own __iter__."
        raise TypeError(f"{cause} Do its work in map(), filter() or flat_map().")


def _names(keys: Sequence[str] | None) -> tuple[str, ...] | None:
    """Check an argument that lists keys. One name alone is a list of one."""
    names = (keys,) if isinstance(keys, str) else tuple(keys) if isinstance(keys, Iterable) else ()
    if keys is not None and not (names and all(isinstance(name, str) for name in names)):
        raise TypeError(f"keys must be a list of names, not {keys!r}.")
    return names or None


# What to write in place of the methods that users of tf.data and of Hugging Face's datasets will type.
_LEAVE_OUT_COLUMNS = (
    'Name the features that you want, and the rest are never decoded: TFRecordDataset(files, ["text", "label"]).'
)

INSTEAD = {
    "repeat": "Pass num_epochs=3 to the dataset, or num_epochs=None for no end. Or loop: "
    "for epoch in range(3): loader.set_epoch(epoch).",
    "skip": "For all but the first tenth, write dataset.subset(0.1, 1), and for a validation set "
    "dataset.split([0.9, 0.1]). To resume, write loader.load_state_dict(state).",
    "shard": "Ranks and workers divide the records by themselves. To choose a part yourself, pass "
    "rank=index, world_size=count to the dataset.",
    "prefetch": "Threads already read ahead, so leave it out. To run your own functions ahead too, write "
    "tfr.DataLoader(dataset, batch_size=32, num_workers=4).",
    "cache": 'The system keeps local files in memory. For remote ones, put "simplecache::" before the URL. To keep '
    'what a slow map() makes, write tfr.write_shards("cache/train", dataset), and read those.',
    "unbatch": "Batch once, at the end of the chain. To make several samples of one item, write "
    'dataset.flat_map(lambda item: ({"x": row} for row in item["x"])).',
    "padded_batch": 'batch() pads by itself. To choose the pads, write dataset.batch(32, pad={"labels": -100}).',
    "bucket_by_sequence_length": 'Write dataset.bucket("tokens", batch_size=32).',
    "interleave": "A dataset interleaves its files when it shuffles. For several datasets, write tfr.mix([a, b]).",
    "concatenate": "Write a + b.",
    "cardinality": "Write len(dataset).",
    "as_numpy_iterator": "Iterate over the dataset itself, whose samples hold tensors, or write dataset.to_pandas().",
    "head": "Write dataset.take(5), or dataset.to_pandas(5).",
    "select": "Write dataset.subset(0, 0.1) for a range, or dataset.indexed() to pick records by number.",
    "train_test_split": "Write train, test = dataset.split([0.9, 0.1]).",
    "select_columns": _LEAVE_OUT_COLUMNS,
    "remove_columns": _LEAVE_OUT_COLUMNS,
    "rename_column": 'Write dataset.map(lambda sample: {"labels": sample.pop("label"), **sample}).',
    "with_format": "Samples hold torch's tensors already, so leave it out.",
}
