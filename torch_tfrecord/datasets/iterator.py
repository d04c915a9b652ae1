"""The iterator of a dataset: one reader's groups as samples or batches, with a state that resumes them."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from operator import length_hint
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import get_worker_info

from torch_tfrecord.columns import Columns
from torch_tfrecord.datasets.clock import Clock
from torch_tfrecord.datasets.collation import Unseen, stack_samples
from torch_tfrecord.datasets.sample import Block, transformed
from torch_tfrecord.datasets.surroundings import find_seat, goes_to_default_collate, loader_batch_size
from torch_tfrecord.datasets.tensors import Padding, to_batch
from torch_tfrecord.datasets.transport import for_parent
from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.shares import Seat
from torch_tfrecord.pipeline.assignment import Assignment, Epoch, refuse_uneven
from torch_tfrecord.pipeline.background import Background, Stage
from torch_tfrecord.pipeline.groups import Group, after_all
from torch_tfrecord.pipeline.options import Options
from torch_tfrecord.pipeline.reader import Reader
from torch_tfrecord.pipeline.source import Source
from torch_tfrecord.pipeline.state import Checkpoint, Progress, dump_state, parse_state


class Recipe(NamedTuple):
    """All that an iterator needs from its dataset."""

    source: Source
    options: Options
    padding: Padding
    clock: Clock


class _Items(NamedTuple):
    items: list[Any]
    progress: Callable[[int], Progress]


class RecordIterator(Iterator[Any]):
    """Opens nothing until the first `next`, and closes everything when it ends, fails or is dropped.

    After an error it raises that error again: an iterator that merely ended would hide the records it owes.
    """

    def __init__(self, recipe: Recipe, epoch: Epoch | None = None, lap_records: int = 0) -> None:
        self._recipe, self._lap_records = recipe, lap_records
        self._seat, self._epoch = Seat(), Epoch()
        self._asked_for = 0  # the epoch that was set when this was made
        self._failure: BaseException | None = None
        self._rewind(None)
        try:
            self._seat = find_seat(recipe.options)
            refuse_uneven(recipe.source, recipe.options, self._seat.world_size)
            own_epoch = recipe.clock.begin(self._seat)
            self._epoch = epoch or own_epoch
            self._asked_for = own_epoch.deal
        except ValueError as error:
            if not get_worker_info():
                raise
            self._failure = error  # raised from __iter__, it would kill a persistent worker

    def _rewind(self, checkpoint: Checkpoint | None) -> None:
        self._checkpoint = checkpoint
        self._grain: int | None = None
        self._stage: Stage[_Items] | None = None
        self._stop: Callable[[], object] = _nothing
        self._progress: Callable[[int], Progress] | None = None  # of the current group
        self._count = 0
        self._unread: Iterator[Any] = iter(())
        self._pending: Iterator[Any] = self._unread  # the same, through a transform that has yet to be applied

    def __next__(self) -> Any:
        try:
            for item in self._pending:
                return item
            return self._next_group()
        except StopIteration:
            self._stop()
            raise
        except BaseException as error:
            self._failure, self._pending = error, iter(())
            self._stop()
            raise

    def _next_group(self) -> Any:
        if self._failure:
            raise self._failure
        items, self._progress = next(self._stage or self._start())
        self._count, self._unread = len(items), iter(items)
        options = self._recipe.options
        if options.transform is None or options.threads or options.batch_size:
            self._pending = self._unread
        else:
            self._pending = _transforming(options.transform, items, self._unread)
        return next(self._pending)

    def _start(self) -> Stage[_Items]:
        source, options, padding, clock = self._recipe
        self._warn_of_slips()
        self._grain = options.batch_size or loader_batch_size()
        assignment = Assignment(
            source, options, self._seat, self._epoch, self._grain, self._epoch.lap * self._lap_records
        )
        start = self._checkpoint.progress_for(assignment) if self._checkpoint else Progress()
        background = Background(options.threads)
        keep = None if options.filter is None else partial(_keep, options.filter, padding)
        heavy = options.transform is not None or options.batch_transform is not None
        unseen = not (heavy or options.batch_size) and goes_to_default_collate(self)
        groups = Reader(assignment, background, keep, partial(clock.publish_skipped, self._seat), unseen).read(start)
        finish = partial(_unseen, padding) if unseen else partial(_finish, options, padding)
        self._stage = (background if heavy else Background(0)).map(finish, groups)
        self._stop = weakref.finalize(self, _stop, background, self._stage)
        return self._stage

    def _warn_of_slips(self) -> None:
        if self._recipe.options.batch_size and goes_to_default_collate(self):
            cause = "Both the dataset and its DataLoader make batches, which gives every tensor an extra axis."
            warnings.warn(f"{cause} Use DataLoader(dataset, batch_size=None).", stacklevel=2)
        if self._checkpoint and self._asked_for > self._epoch.lap:
            cause = f"The state was taken in epoch {self._epoch.lap}, so this iteration gives what was left of that"
            fix = "Go on from the state's epoch or, to start a later one, do not load the state."
            warnings.warn(f"{cause}, not epoch {self._asked_for}. {fix}", stacklevel=2)

    def close(self) -> None:
        """Stop the threads and close the files now, without waiting for the iterator to be dropped."""
        self._stop()
        self._failure, self._pending = self._failure or ValueError("The iterator is closed."), iter(())

    def state_dict(self) -> dict[str, Any]:
        """Where this reader stands: a flat dict of numbers and short strings."""
        if self._progress:
            progress = self._progress(self._count - length_hint(self._unread))
            checkpoint = Checkpoint(self._seat, self._epoch, self._grain, progress)
        else:
            checkpoint = self._checkpoint or Checkpoint(self._seat, self._epoch, None, Progress())
        return dump_state(checkpoint, self._recipe.source, self._recipe.options)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, in the epoch that it was taken in. Other data, options or layout is an error."""
        if self._failure and self._stage is None:
            raise self._failure
        checkpoint = parse_state(state, self._recipe.source, self._recipe.options, self._seat)
        self._stop()
        self._rewind(checkpoint)
        self._epoch, self._failure = checkpoint.epoch, None
        self._recipe.clock.resume(self._seat, checkpoint.epoch)


def _transforming(transform: Callable[[Any], Any], samples: list[Any], unread: Iterator[Any]) -> Iterator[Any]:
    """A sample stays unread until its transform has succeeded, so a state taken after an error still owes it."""
    for sample in samples:
        item = transformed(transform, sample)
        next(unread)
        yield item


def _nothing() -> None:
    pass


def _stop(background: Background, stage: Stage[_Items]) -> None:
    background.stop()
    with suppress(ValueError):  # another thread is inside it, and has just been told to stop
        stage.close()


def _keep(passes: Callable[[Any], Any], padding: Padding, columns: Columns, count: int) -> Array:
    return np.array([bool(passes(sample)) for sample in Block(columns, padding).samples(count)])


def _unseen(padding: Padding, group: Group) -> _Items:
    return _Items([Unseen(group.columns, padding)] * group.size, group.progress)


def _finish(options: Options, padding: Padding, group: Group) -> _Items:
    transform = options.transform
    if options.batch_size and transform is None:
        batch = to_batch(group.columns, padding)
    else:
        samples = Block(group.columns, padding).samples(group.size)
        if transform is not None and (options.batch_size or options.threads):
            samples = [transformed(transform, sample) for sample in samples]
        if not options.batch_size:
            return _Items(samples, group.progress)
        batch = stack_samples(samples)
    if options.batch_transform is not None:
        batch = options.batch_transform(batch)
        if batch is None:
            raise TypeError("batch_transform= returned None. Return the batch.")
    return _Items([for_parent(batch)], partial(after_all, group.progress, group.size))
