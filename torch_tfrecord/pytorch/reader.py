"""One worker of one rank: which one this is (`Placement`), what it runs (`Reader`), and the iterator of its items.

Every batch starts at `Reader.open`. Under torch's DataLoader, or with no loader, `ChainIterator` calls it. Under
`tfr.DataLoader`, `messages.Sender` does.
"""

from __future__ import annotations

import operator
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from torch_tfrecord.native import core
from torch_tfrecord.order.shares import Epoch, ReaderId
from torch_tfrecord.pytorch.shared_epoch import SharedEpoch
from torch_tfrecord.pytorch.state import ReaderState, dump_iterator_state, parse_iterator_state
from torch_tfrecord.stages.base import Context, EarlierLayouts, Running
from torch_tfrecord.stages.chunk import SAMPLES_AT_ONCE, Chunk, Chunks, ItemQueue, StateAfter
from torch_tfrecord.stages.pipeline import Pipeline, require_equal_steps
from torch_tfrecord.stages.read import AFRESH
from torch_tfrecord.tensors import internals
from torch_tfrecord.tensors.collation import ItemHolder, RowPlaceholder
from torch_tfrecord.tensors.transport import for_parent

BATCHED_TWICE = (
    "Both the dataset and its DataLoader make batches, which would give every tensor an extra axis. "
    "Use DataLoader(dataset, batch_size=None)."
)

# Launchers that start several tasks and tell them nothing that torch.distributed would read. SLURM_NTASKS is not
# among them: a batch script has it too, though it runs only once unless it calls srun.
_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
# What each spawned worker was told by its parent. It is keyed by process id, since a forked child inherits the dict.
_parents_ranks: dict[int, Ranks | None] = {}


@dataclass(frozen=True)
class Reader:
    """What one worker of one rank reads in one iteration. It holds nothing open, so it can be sent to a worker."""

    pipeline: Pipeline
    reader_id: ReaderId
    epoch: Epoch
    start: ReaderState | None = None  # the state to go on from; None is the start of the epoch
    # `Context` explains the rest.
    batch_size: int = 1
    collated: bool = False
    no_repeats: bool = False
    repeating: bool = False
    timed: bool = False
    earlier_layouts: EarlierLayouts | None = None

    def context(self) -> Context:
        """Return what the stages are told about this reader. Lengths and assignments can be worked out from it."""
        return Context(
            self.reader_id,
            self.epoch,
            self.batch_size,
            collated=self.collated,
            from_other_rank=self.start is not None and self.start.rank != self.reader_id.rank,
            no_repeats=self.no_repeats,
            repeating=self.repeating,
            timed=self.timed,
            earlier_layouts=self.earlier_layouts,
            sources=self.pipeline.sources,
        )

    def open(self, shared: SharedEpoch, running: Running) -> Chunks:
        """Open the stages, and return the last stage's chunks.

        Skipped records are counted in `shared`. The caller closes `running` to stop the threads and close the files.
        """
        context = replace(
            self.context(),
            report_skipped=partial(shared.count_skipped, {}),
            report_nothing_kept=partial(shared.note_nothing_kept, self.reader_id, self.epoch),
            running=running,
        )
        pipeline = self.pipeline.repeats() if self.repeating else self.pipeline
        return pipeline.open(context, self.start.stages if self.start else None)


def later_epoch_wins(
    pipeline: Pipeline, state_epoch: int, set_epoch: int | None, has_items_left: Callable[[], bool]
) -> bool:
    """Return whether to drop a loaded state and start the epoch that `set_epoch()` was given. Both loaders ask this.

    The state wins unless a later epoch is set. Then nothing may be lost: the state must have been taken after its
    epoch's last batch, or it is a `ValueError`. An endless dataset is exempt, since all its epochs are left unfinished.
    """
    if set_epoch is None or set_epoch <= state_epoch:
        return False
    if not pipeline.head.endless and has_items_left():
        cause = f"The state was taken before the end of epoch {state_epoch}, but set_epoch({set_epoch}) was called."
        raise ValueError(f"{cause} Go on from the state's epoch or, to skip the rest of it, do not load the state.")
    return True


class ChainIterator(core.Items):
    """What `iter(dataset)` returns: one reader's items, with a state that resumes them.

    It opens nothing until the first `next`, and closes everything when it ends, fails or is dropped. After an error
    it raises that error again, since an iterator that merely ended would hide that records remain.
    """

    def __init__(self, pipeline: Pipeline, placement: Placement, shared: SharedEpoch) -> None:
        self._pipeline, self._shared = pipeline, shared
        self._set_epoch = shared.epoch
        self._failure: BaseException | None = None
        self._rewind(Reader(pipeline, ReaderId(), Epoch()))
        try:
            reader_id = placement.reader_id()
            require_equal_steps(pipeline, reader_id.world_size)
            self._rewind(Reader(pipeline, reader_id, shared.begin()))
        except ValueError as error:
            if not get_worker_info():
                raise
            self._failure = error  # for `next` to raise: from `__iter__`, it would kill a persistent worker

    def _rewind(self, reader: Reader, batch_size: int | None = None) -> None:
        """Make the next item the first of `reader`. `batch_size` is the one that a loaded state was taken with."""
        self._reader, self._batch_size, self._running = reader, batch_size, Running()
        self._setting: dict[str, Any] | None = None  # cached, since torchdata asks for a state after every batch
        self._chunks: ItemQueue | None = None  # None until the reader is opened
        self._collated = False  # torch's own function collates the items
        self._ended = False
        # The current chunk: its size, the state after any of its items, and the items that are still to hand out.
        self._chunk_size = 0
        self._state_after: StateAfter | None = None
        self._left: Iterator[Any] = iter(())
        self._unread = self._left  # the same items, as they are handed out
        self._gives_batches = reader.pipeline.batched

    def _refill(self) -> Any:
        """Return the next item, once `_unread` has none."""
        if self._failure is not None:
            raise self._failure
        try:
            self._take_chunk()
            return next(self._unread)
        except BaseException as error:
            self._failure = None if isinstance(error, StopIteration) else error
            self._running.close()
            raise

    def _take_chunk(self) -> None:
        """Refill `_unread`, or raise `StopIteration` at the end of the epoch."""
        chunks = self._chunks or self._open()
        # When a loader is fetching, take exactly its batch, so that no placeholder is left for another caller.
        to_collate = internals.default_collation_size(self) if self._collated else 0
        chunk = chunks.take(to_collate or min(chunks.available(), SAMPLES_AT_ONCE))
        if chunk is None:
            if not self._ended:
                self._shared.finish()
            self._ended = True
            raise StopIteration
        items = self._items_of(chunk, only_collated=to_collate > 0)
        self._state_after, self._chunk_size, self._left = chunk.state_after, chunk.size, iter(items)
        self._unread = self._left
        if self._gives_batches and type(items[0]) is core.BuiltBatch:
            self._unread = map(operator.call, self._unread)
        if self._gives_batches and get_worker_info():
            self._unread = map(for_parent, self._unread)

    def _items_of(self, chunk: Chunk, only_collated: bool) -> list[Any]:
        """Return a chunk's items, or placeholders for them if torch's default collation is all that will see them."""
        if not isinstance(chunk.items, list):
            if only_collated:
                return [RowPlaceholder(chunk.items)] * chunk.size
            return chunk.as_list()
        return list(map(ItemHolder, chunk.items)) if only_collated else chunk.items

    def _open(self) -> ItemQueue:
        """Open the reader. This waits for the first `next`, since only then is the loader on the call stack."""
        reader, pipeline = self._reader, self._reader.pipeline
        batch_size = pipeline.batch_size if pipeline.batched else self._loaders_batch_size()
        if self._batch_size not in (None, batch_size) and reader.reader_id.workers > 1:
            raise ValueError(f"The state was taken with batches of {self._batch_size}, not {batch_size}. {AFRESH}")
        self._collated = internals.default_collation_size(self) > 0
        if pipeline.batched and self._collated:
            raise ValueError(BATCHED_TWICE)
        self._require_resumable_wrapper()
        self._batch_size = batch_size
        reader = replace(reader, batch_size=batch_size, collated=self._collated)
        reader = replace(reader, pipeline=pipeline.with_last_batch(lazy=True))
        self._running.close_with(self)
        chunks = self._chunks = ItemQueue(reader.open(self._shared, self._running))
        if not later_epoch_wins(pipeline, reader.epoch.iteration, self._set_epoch, lambda: chunks.available() > 0):
            return chunks
        self._running.close()
        epoch = self._set_epoch or 0
        self._rewind(Reader(self._pipeline, reader.reader_id, Epoch(epoch, epoch, epoch)))
        return self._open()

    def _loaders_batch_size(self) -> int:
        """Return the batch size of the DataLoader that is calling, or 1 if there is none to be seen."""
        size, reader = internals.loader_batch_size(), self._reader
        if size is None and reader.reader_id.workers > 1 and internals.in_worker_loop() and reader.pipeline.head.total:
            cause = "The DataLoader's batch size is hidden from this dataset, so each worker may end on a short batch"
            warnings.warn(f"{cause}, past len(loader). Use tfr.DataLoader, or batch() on the dataset.", stacklevel=2)
        return size or 1

    def _require_resumable_wrapper(self) -> None:
        """Refuse a wrapper that torchdata would resume by reading and discarding the batches of the wrong epoch.

        Without `set_epoch`, a restarted program counts its epochs from 0 again. That is harmless for an endless
        dataset that never leaves epoch 0.
        """
        pipeline = self._reader.pipeline
        has_later_epochs = not pipeline.head.endless or self._reader.epoch.iteration > 0
        if self._set_epoch is None and pipeline.varies_by_epoch and has_later_epochs and internals.resumed_by_replay():
            cause = "StatefulDataLoader cannot reach this dataset's state through its wrapper, so it would resume any"
            fix = "Call set_epoch() before each epoch, or give the wrapper state_dict() and load_state_dict()."
            raise ValueError(f"{cause} later epoch in the order of the first. {fix}")

    def close(self) -> None:
        """Stop the threads and close the files now, without waiting for the iterator to be dropped."""
        self._running.close()
        self._chunk_size -= operator.length_hint(self._left)
        self._unread = self._left = iter(())
        if self._failure is None:
            self._failure = ValueError("The iterator is closed.")

    def state_dict(self) -> dict[str, Any]:
        """Return where this reader stands after the items that it has handed out, as plain data."""
        reader = self._reader
        reader_id, stages = reader.reader_id, None
        if self._state_after:
            stages = self._state_after(self._chunk_size - operator.length_hint(self._left)).state
        elif reader.start:  # nothing was read since it was loaded, so it is still the state of the rank that took it
            reader_id, stages = reader_id._replace(rank=reader.start.rank), reader.start.stages
        self._setting = self._setting or reader.pipeline.setting()
        in_step = reader.pipeline.in_step
        return dump_iterator_state(reader_id, reader.epoch, self._batch_size, stages, self._setting, in_step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict()` returned, in the epoch that it was taken in.

        A state of other data, other options or another layout is a `ValueError`.
        """
        if self._failure is not None and self._chunks is None:
            raise self._failure
        reader_id = self._reader.reader_id
        pipeline, epoch, batch_size, start = parse_iterator_state(state, self._pipeline, reader_id)
        self._running.close()
        self._rewind(Reader(pipeline, reader_id, epoch, start), batch_size)
        self._failure = None
        self._shared.resume(epoch)


# Which reader this is. A dataset asks each time that it is iterated or measured, since it may have been made before its
# process had a rank.


class Ranks(NamedTuple):
    """A process's place in a training job."""

    rank: int
    world_size: int
    under_accelerate: bool = False  # Accelerate has wrapped the loader, and splits the batches itself


class ParentsRanks:
    """Travels with a dataset to a spawned worker, which has no process group, and tells it its parent's rank.

    A copy that is pickled for any other reason tells nothing: a launcher may pickle a dataset before it has a rank.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return (_note_parents_ranks, (_find_ranks(),)) if internals.is_spawning() else (ParentsRanks, ())


def _note_parents_ranks(ranks: Ranks | None) -> ParentsRanks:
    _parents_ranks[os.getpid()] = ranks
    return ParentsRanks()


def _find_ranks() -> Ranks | None:
    """Ask the process group, or torchrun's variables before there is one, or XLA, which needs neither."""
    if dist.is_available() and dist.is_initialized():
        rank, world_size = dist.get_rank(), dist.get_world_size()
    elif all(os.environ.get(name, "").isdecimal() for name in ("RANK", "WORLD_SIZE")):  # -1 means no ranks
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    elif "torch_xla" in sys.modules:
        rank, world_size = _xla_ranks()
    else:
        return None
    return Ranks(rank, world_size, world_size > 1 and internals.called_by_accelerate())


def _xla_ranks() -> tuple[int, int]:
    from torch_xla import runtime

    if runtime.is_spmd():  # one process reads for all of its host's devices
        return runtime.process_index(), runtime.process_count()
    return runtime.global_ordinal(), runtime.world_size()


def is_first_process() -> bool:
    """Return whether this is rank 0 itself, the only process of a job that should draw on its terminal."""
    ranks = _find_ranks()
    return not (ranks and ranks.rank) and not get_worker_info()


def _require_sole_task() -> None:
    """Refuse to read without a rank where srun or MPI has started several tasks."""
    for name in _TASK_COUNTS:
        if (count := os.environ.get(name, "")).isdecimal() and int(count) > 1:
            cause = f"{name} is {count}, but this process has no rank, so every task would read all the records."
            fix = "Call init_process_group() first, or pass rank= and world_size= (0 and 1 if that is meant)."
            raise ValueError(f"{cause} {fix}")


def _is_map_style(dataset: Any) -> bool:
    return dataset is not None and not isinstance(dataset, IterableDataset)


class Placement(NamedTuple):
    """A dataset's options about ranks and workers, from which it finds its `ReaderId`."""

    rank: int | None
    world_size: int | None
    split_workers: bool | None
    made_in_worker: bool  # the dataset was constructed inside a DataLoader worker

    def rank_id(self) -> ReaderId:
        """Return this rank's id, as if it had no workers. With no sign of ranks, that is rank 0 of 1."""
        found = _find_ranks()
        under_accelerate = bool(found and found.under_accelerate)
        if get_worker_info() and os.getpid() in _parents_ranks:
            found = _parents_ranks[os.getpid()] or found
            under_accelerate |= bool(found and found.under_accelerate)
        if self.world_size:
            found = Ranks(self.rank or 0, self.world_size)
        rank, world_size, _ = found or Ranks(0, 1)
        if rank >= world_size:
            raise ValueError(
                f"The environment has RANK={rank} and WORLD_SIZE={world_size}. Pass rank= and world_size=."
            )
        if under_accelerate and world_size > 1:
            raise ValueError(
                "Accelerate (which the Hugging Face Trainer uses) splits the batches among the ranks itself. With the "
                "dataset splitting too, most records would never be seen. Pass rank=0, world_size=1 to the dataset, "
                "or keep the loader out of accelerator.prepare()."
            )
        return ReaderId(rank, world_size)

    def reading_rank(self) -> ReaderId:
        """Return `rank_id()` for an iteration. By then, a process that is one of several must know its rank."""
        if not (self.world_size or _find_ranks() or _parents_ranks.get(os.getpid())):
            _require_sole_task()
        return self.rank_id()

    def reader_id(self) -> ReaderId:
        """Return this rank and worker, for a dataset that is being iterated directly or by torch's DataLoader."""
        reader_id, worker = self.reading_rank(), get_worker_info()
        if not worker or self.split_workers is False:
            return reader_id
        if self.split_workers is None and worker.num_workers > 1:
            # Workers divide the dataset that their loader iterates, but not one that is read to make a single item.
            if _is_map_style(getattr(worker, "dataset", None)) or internals.making_one_item():
                return reader_id
            if self.made_in_worker:
                cause = f"This dataset was made inside a worker, and would give it 1 in {worker.num_workers} records."
                fix = "Pass split_workers=False if each worker has files of its own, or True if all have the same."
                raise ValueError(f"{cause} {fix}")
        return reader_id._replace(worker=worker.id, workers=worker.num_workers)
