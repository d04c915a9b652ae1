"""The iterator of a chain: one reader's chunks as items, with a state that resumes them."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from operator import length_hint
from typing import Any

from torch.utils.data import get_worker_info

from torch_tfrecord.order.assignment import Epoch
from torch_tfrecord.order.shares import ReaderId
from torch_tfrecord.pytorch.placement import Placement
from torch_tfrecord.pytorch.shared_epoch import SharedEpoch
from torch_tfrecord.pytorch.state import IteratorState, dump_state, parse_state
from torch_tfrecord.stages.base import Context, Running
from torch_tfrecord.stages.chunk import SAMPLES_AT_ONCE, Recutter, StateAfter
from torch_tfrecord.stages.pipeline import Pipeline, require_equal_steps
from torch_tfrecord.stages.read import AFRESH
from torch_tfrecord.tensors import internals
from torch_tfrecord.tensors.collation import Unseen, Wrapped
from torch_tfrecord.tensors.sample import SampleColumns
from torch_tfrecord.tensors.transport import for_parent

BATCHED_TWICE = (
    "Both the dataset and its DataLoader make batches, which would give every tensor an extra axis. "
    "Use DataLoader(dataset, batch_size=None)."
)


def unfinished_epoch(taken_in: int, asked_for: int) -> ValueError:
    cause = f"The state was taken before the end of epoch {taken_in}, but set_epoch({asked_for}) was called."
    return ValueError(f"{cause} Go on from the state's epoch or, to skip the rest of it, do not load the state.")


class ChainIterator(Iterator[Any]):
    """Opens nothing until the first `next`, and closes everything when it ends, fails or is dropped.

    After an error it raises that error again: an iterator that merely ended would hide the records it owes.
    """

    def __init__(self, pipeline: Pipeline, placement: Placement, shared: SharedEpoch, preceding: int = 0) -> None:
        self._pipeline = self._chains_pipeline = pipeline
        self._shared, self._preceding = shared, preceding
        self._reader_id, self._asked_for = ReaderId(), shared.epoch
        self._failure: BaseException | None = None
        self._rewind(IteratorState(self._reader_id, Epoch()))
        try:
            self._reader_id = placement.reader_id()
            require_equal_steps(pipeline, self._reader_id.world_size)
            self._rewind(IteratorState(self._reader_id, shared.begin()))
        except ValueError as error:
            if not get_worker_info():
                raise
            self._failure = error  # raised from __iter__, it would kill a persistent worker

    def _rewind(self, checkpoint: IteratorState) -> None:
        self._checkpoint, self._running = checkpoint, Running()
        self._setting: dict[str, Any] | None = None  # torchdata asks for a state after every batch
        self._items: Recutter | None = None
        self._collated = 0  # the size of the loader's batches, if torch's own function collates them
        self._position: StateAfter | None = None  # of the current items
        self._count, self._ended = 0, False
        self._unread: Iterator[Any] = iter(())

    def __next__(self) -> Any:
        for item in self._unread:
            return item
        if self._failure is not None:
            raise self._failure
        try:
            return self._next_items()
        except BaseException as error:
            self._failure = None if isinstance(error, StopIteration) else error
            self._running.close()
            raise

    def _next_items(self) -> Any:
        source = self._items or self._start()
        # A loader's batch is handed out whole, so the stand-ins reach nobody else who may hold this iterator.
        unseen = self._collated and internals.collating(self)
        chunk = source.take(unseen or min(source.available(), SAMPLES_AT_ONCE))
        if chunk is None:
            if not self._ended:
                self._shared.finish()
            self._ended = True
            raise StopIteration
        if isinstance(chunk.items, list) and self._pipeline.batched:
            items = list(map(for_parent, chunk.items))
        elif isinstance(chunk.items, list):
            items = list(map(Wrapped, chunk.items)) if unseen else chunk.items
        else:
            items = _stand_ins(chunk.items, chunk.size) if unseen else chunk.as_list()
        self._position, self._count, self._unread = chunk.position, chunk.size, iter(items)
        return next(self._unread)

    def _start(self) -> Recutter:
        pipeline, reader_id, (taken_by, epoch, taken_with, stages) = self._pipeline, self._reader_id, self._checkpoint
        batch_size = pipeline.batch_size if pipeline.batched else self._loaders_batch_size()
        if taken_with not in (None, batch_size) and reader_id.workers > 1:
            raise ValueError(f"The state was taken with batches of {taken_with}, not {batch_size}. {AFRESH}")
        self._collated = internals.collating(self)
        self._refuse_slips()
        self._checkpoint = self._checkpoint._replace(batch_size=batch_size)
        context = Context(
            reader_id,
            epoch,
            batch_size,
            self._preceding,
            collated=bool(self._collated) and pipeline.keeps_columns,
            borrowed=taken_by.rank != reader_id.rank,
            sources=pipeline.sources,
            report_skipped=partial(self._shared.report_skipped, {}),
            running=self._running,
        )
        self._running.close_with(self)
        self._items = Recutter(pipeline.open(context, stages))
        if self._asked_for is None or self._asked_for <= epoch.iteration:
            return self._items
        # A state that was taken after an epoch's last batch leads on to a later epoch, as does any of an endless one.
        if not pipeline.head.endless and self._items.available():
            raise unfinished_epoch(epoch.iteration, self._asked_for)
        self._running.close()
        self._pipeline = self._chains_pipeline
        self._rewind(IteratorState(reader_id, Epoch(self._asked_for, self._asked_for, self._asked_for)))
        return self._start()

    def _loaders_batch_size(self) -> int:
        size = internals.loader_batch_size()
        if size is None and self._reader_id.workers > 1 and internals.in_worker_loop() and self._pipeline.head.total:
            cause = "The DataLoader's batch size is hidden from this dataset, so each worker may end on a short batch"
            warnings.warn(f"{cause}, past len(loader). Use tfr.DataLoader, or batch() on the dataset.", stacklevel=2)
        return size or 1

    def _refuse_slips(self) -> None:
        pipeline = self._pipeline
        if pipeline.batched and self._collated:
            raise ValueError(BATCHED_TWICE)
        # Each resumed job counts its epochs from 0 again. An endless stream need never leave that one.
        has_later_epochs = not pipeline.head.endless or self._checkpoint.epoch.iteration > 0
        if self._asked_for is None and pipeline.varies_by_epoch and has_later_epochs and internals.resumed_by_replay():
            cause = "StatefulDataLoader cannot reach this dataset's state through its wrapper, so it would resume any"
            fix = "Call set_epoch() before each epoch, or give the wrapper state_dict() and load_state_dict()."
            raise ValueError(f"{cause} later epoch in the order of the first. {fix}")

    def close(self) -> None:
        """Stop the threads and close the files now, without waiting for the iterator to be dropped."""
        self._running.close()
        self._count -= length_hint(self._unread)
        self._unread = iter(())
        if self._failure is None:
            self._failure = ValueError("The iterator is closed.")

    def state_dict(self) -> dict[str, Any]:
        """Where this reader stands, as plain data."""
        checkpoint = self._checkpoint
        if self._position:
            stages = self._position(self._count - length_hint(self._unread)).state
            checkpoint = checkpoint._replace(reader_id=self._reader_id, stages=stages)
        self._setting = self._setting or self._pipeline.setting()
        return dump_state(checkpoint, self._pipeline, self._setting)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, in the epoch that it was taken in. Other data, options or layout is an error."""
        if self._failure is not None and self._items is None:
            raise self._failure
        checkpoint, self._pipeline = parse_state(state, self._chains_pipeline, self._reader_id)
        self._running.close()
        self._rewind(checkpoint)
        self._failure = None
        self._shared.resume(checkpoint.epoch)


def _stand_ins(block: SampleColumns, count: int) -> list[Any]:
    return [Unseen(block.columns, block.padding, count)] * count
