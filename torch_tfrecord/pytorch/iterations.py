"""How `tfr.DataLoader` begins an iteration: it finds where the rank starts, and starts its workers there.

`RankIterations` divides the data among the ranks and workers that there are. On the layout of a loaded state, each
reader goes on exactly where it stood. On another, the old readers' states become the epoch's `EarlierLayouts`, from
which order/resizing.py divides the remaining records among the new readers.

With `global_batch_size`, `StreamIterations` reads the data as streams instead, which are the same on every layout.
"""

from __future__ import annotations

import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch.utils import data

from torch_tfrecord.order.global_batches import GlobalBatch
from torch_tfrecord.order.hashing import derive
from torch_tfrecord.order.resizing import BufferState, layout_of, shortened
from torch_tfrecord.order.shares import Epoch
from torch_tfrecord.pytorch import agreement, old_states
from torch_tfrecord.pytorch.device import stream_module
from torch_tfrecord.pytorch.messages import Sender
from torch_tfrecord.pytorch.reader import Placement, Reader
from torch_tfrecord.pytorch.receiver import AgreeingReceiver, IterationLog, RankLog, Receiver, StreamLog
from torch_tfrecord.pytorch.shared_epoch import SharedEpoch, is_peek
from torch_tfrecord.pytorch.state import (
    RANKS_STAND_APART,
    CommonState,
    LoaderState,
    RankState,
    ReaderState,
    StreamState,
    differences,
    parse_loader_states,
    parse_stream_states,
    require_same,
)
from torch_tfrecord.pytorch.stream_messages import Arrivals, RankSlice, StreamSender
from torch_tfrecord.stages.base import EarlierLayouts
from torch_tfrecord.stages.functions import Function
from torch_tfrecord.stages.map import FlatMap
from torch_tfrecord.stages.pipeline import Pipeline, require_equal_steps
from torch_tfrecord.stages.read import AFRESH
from torch_tfrecord.stages.streams import StreamedChain
from torch_tfrecord.tensors.transport import Message

State = TypeVar("State")

_NO_WORKERS: dict[str, Any] = {"num_workers": 0, "timeout": 0, "persistent_workers": False}
_NO_WORKERS |= {"multiprocessing_context": None, "prefetch_factor": None}

_UNMARKED_REPEATS = (
    "has run out of its assigned items, and repeats some until all ranks have. For exact metrics pass "
    'remainder="mask", which marks them false in "_valid". If repeats do no harm, pass remainder="pad".'
)

_GET_ALL_RANKS = "Save state_dict(all_ranks=True), or load a list of every rank's state."
_FITS_NO_OTHER_RANK = (
    "and it fits no other: that rank had left an iteration early or had others, with no set_epoch(), or it had "
    "another number of workers. Call set_epoch() before each epoch, and give all ranks as many workers. Or:"
)
# A change in these is a change of layout. "data" covers where the files are kept; their identity is checked apart.
_MAY_CHANGE = ("data", "batch_size", "drop_last", "max_tokens", "weights")


@dataclass(frozen=True)
class Setup:
    """The loader's dataset and arguments, as they are at one moment."""

    shared: SharedEpoch
    placement: Placement
    of_dataset: Pipeline
    pipeline: Pipeline  # the same, with the loader's batching
    finish: Function | None  # `collate_fn`, if it is still to be called on each item
    options: dict[str, Any]  # for the torch loader that runs the workers
    device: torch.device | None

    @property
    def workers(self) -> int:
        return int(self.options["num_workers"])

    @property
    def timed(self) -> bool:
        return bool(self.options["timeout"] > 0)

    @property
    def in_order(self) -> bool:
        return bool(self.options.get("in_order", True))

    @property
    def to_hand_over(self) -> Pipeline:
        """The pipeline for a reader whose batches go straight to the `Receiver`, which can make the tensors."""
        if self.finish:
            return self.pipeline
        lazy = not (self.workers or self.options["pin_memory"])
        return self.pipeline.with_last_batch(deferred=self.workers > 0, lazy=lazy)

    def pins(self) -> bool:
        """Return whether to pin the batches that are made in this process.

        Torch's loader is run on one empty message. It thus checks the options, draws its seed, and shows that.
        """
        empty: Any = [Message([], None)]
        options = self.options | _NO_WORKERS if self.workers else self.options
        return next(iter(data.DataLoader(empty, batch_size=None, collate_fn=_unchanged, **options))) is not empty[0]


class Iterations(ABC, Generic[State]):
    """Begins one loader's iterations, and knows its kind of state."""

    persistent: data.DataLoader[Any] | None = None  # torch's loader, if its workers are kept for the next iteration

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"persistent": None}

    @abstractmethod
    def start(self, setup: Setup, loaded: State | None, previous: IterationLog | None) -> tuple[Receiver, IterationLog]:
        """Begin an iteration: find where this rank starts, and start its workers there."""

    @abstractmethod
    def unread(self, setup: Setup) -> State:
        """Return the state at the start of the next epoch."""

    @abstractmethod
    def parse(self, stored: Any) -> State:
        """Read a stored state, or a list of several ranks' states."""

    @abstractmethod
    def require_fit(self, setup: Setup, state: State) -> None:
        """Raise a `ValueError` that says why, if the loader cannot go on from this state."""

    def in_workers(self, setup: Setup, sender: data.Dataset[Message], **overruled: Any) -> Iterator[Message]:
        # With a device, torch's thread pins, and the loop's need not.
        options = dict(setup.options)
        options["pin_memory"] = options["pin_memory"] or bool(setup.device and stream_module(setup.device))
        options |= {name: value for name, value in overruled.items() if name in options}
        loader = data.DataLoader(sender, batch_size=None, collate_fn=_unchanged, **options)
        self.persistent = loader if loader.persistent_workers else None
        return iter(loader)


def _unchanged(message: Any) -> Any:
    return message


class RankIterations(Iterations[LoaderState]):
    """Without `global_batch_size`: each worker of each rank is a reader."""

    def __init__(self) -> None:
        self._sure_iteration = 0  # all ranks have come to this one, as long as every iteration runs to its end
        self._order_check: agreement.OrderCheck | None = None  # of the latest iteration

    def start(
        self, setup: Setup, loaded: LoaderState | None, previous: IterationLog | None
    ) -> tuple[Receiver, IterationLog]:
        shared, reader = setup.shared, _rank_reader(setup, setup.shared.begin())
        rank, world_size, was_set = reader.reader_id.rank, reader.reader_id.world_size, shared.epoch is not None
        require_equal_steps(reader.pipeline, world_size, agreement.is_possible(world_size))
        if isinstance(previous, RankLog) and previous.ended and previous.start.iteration == self._sure_iteration:
            self._sure_iteration += 1

        start = _at_start(reader)
        if loaded and (loaded.midway or not was_set):  # between epochs, `set_epoch` wins over a state
            reader, start = _resume(loaded, reader)
            was_set = loaded.common.epoch_was_set
            shared.resume(reader.epoch)
            self._sure_iteration = -1 if loaded.iterations_differ else start.iteration
        pipeline, common = reader.pipeline, _common_state(reader, was_set, setup.in_order)
        if loaded and loaded.midway and reader.earlier_layouts == loaded.common.earlier_layouts:
            common = loaded.common  # the layout has not changed
        iteration_matters = not was_set and (pipeline.varies_by_epoch or pipeline.head.endless)
        self._order_check = agreement.OrderCheck(common, rank, start.iteration if iteration_matters else None)
        log = RankLog(common, rank, start)

        must_agree = pipeline.ranks_may_differ(world_size)
        reader = replace(reader, no_repeats=must_agree, timed=setup.timed)
        messages = self._start_workers(setup, reader, start.readers if loaded else [])
        arguments = messages, log, setup.in_order, shared.finish, setup.device
        if not must_agree:
            return Receiver(*arguments), log
        identities = (int(identity, 16) for identity in common.identities)
        name = derive(*identities, world_size, common.assignment, was_set, bool(loaded))
        join = partial(agreement.Agreement, f"{name:x}", rank, world_size)
        repeater = replace(reader, earlier_layouts=None, repeating=True)
        repeats_so_far = [ReaderState(rank, stages=stages) for stages in start.repeats]
        return AgreeingReceiver(*arguments, join, partial(self._start_workers, setup, repeater, repeats_so_far)), log

    def _start_workers(self, setup: Setup, reader: Reader, starts: list[ReaderState]) -> Iterator[Message]:
        """Run a `Sender` with these arguments, in torch's workers if there are any, and return its messages."""
        pipeline, kept = reader.pipeline, self.persistent
        if reader.repeating and not (pipeline.shuffles or all(read.remainder_chosen for read in pipeline.head.reads)):
            warnings.warn(f"Rank {reader.reader_id.rank} {_UNMARKED_REPEATS}", stacklevel=4)
        if kept is not None and not starts:  # states reach only new workers
            assert isinstance(kept.dataset, Sender)
            if kept.dataset.reader.reader_id == reader.reader_id:
                kept.dataset.set_next(reader.epoch, reader.repeating)
                return iter(kept)
        sender = Sender(reader, starts, setup.finish, setup.shared)
        if not setup.workers:
            return map(Message.pin_memory, sender) if setup.pins() else iter(sender)
        messages = self.in_workers(setup, sender)
        if old_states.is_old(pipeline):  # workers that finish an epoch of an earlier release cannot serve the next one
            self.persistent = None
        return messages

    def unread(self, setup: Setup) -> LoaderState:
        reader = _rank_reader(setup, setup.shared.upcoming())
        common = _common_state(reader, setup.shared.epoch is not None, setup.in_order)
        return LoaderState(common, {reader.reader_id.rank: _at_start(reader)})

    def parse(self, stored: Any) -> LoaderState:
        return parse_loader_states(stored)

    def require_fit(self, setup: Setup, state: LoaderState) -> None:
        _resume(state, _rank_reader(setup, state.next_epoch))

    def order_may_differ(self, state: LoaderState, log: IterationLog | None) -> bool:
        """Return whether other ranks may be reading in another order, so that this rank's state would not fit them."""
        check = self._order_check
        if not (log and log.asked and check and state.midway) or state.has_all_ranks:
            return False
        all_alike = check.all_ranks_alike()
        if all_alike:
            return False
        if all_alike is False and not is_peek(log.batches):  # before a step, the others may not have begun
            return True
        return check.iteration not in (None, self._sure_iteration)


def _rank_reader(setup: Setup, epoch: Epoch) -> Reader:
    """Return the reader of this rank's worker 0."""
    reader_id = setup.placement.reading_rank()._replace(workers=setup.workers or 1)
    batch_size = (setup.of_dataset if setup.of_dataset.batched else setup.pipeline).batch_size
    return Reader(setup.to_hand_over, reader_id, epoch, batch_size=batch_size)


# Where a rank starts. The `Reader` that these functions take stands for the whole rank: it is that of worker 0.


def _common_state(reader: Reader, epoch_was_set: bool, in_order: bool) -> CommonState:
    """Return the part of the loader's state that is the same on all ranks throughout `reader`'s epoch."""
    pipeline, context = reader.pipeline, reader.context()
    return CommonState(
        setting=pipeline.setting(),
        identities=[source.identity for source in pipeline.sources],
        assignment=reader.epoch.assignment,
        epoch_was_set=epoch_was_set,
        world_size=reader.reader_id.world_size,
        workers=reader.reader_id.workers,
        layouts=list(map(layout_of, pipeline.assignments(context))),
        total=pipeline.total(context),
        counted_as_one=pipeline.counted_size,
        in_step=pipeline.in_step and (in_order or reader.reader_id.workers == 1),
        earlier_layouts=reader.earlier_layouts,
    )


def _at_start(reader: Reader) -> RankState:
    """Return the state of a rank that has read nothing on this layout."""
    unread = ReaderState(reader.reader_id.rank, [BufferState()] * len(reader.pipeline.sources))
    assignments = reader.pipeline.assignments(reader.context())
    return RankState(
        readers=[unread] * reader.reader_id.workers,
        iteration=reader.epoch.iteration,
        already_read=[assignment.already_read for assignment in assignments],
        preceding=[assignment.preceding for assignment in assignments],
        finished=reader.epoch.finished,
    )


def one_rank_serves(pipeline: Pipeline) -> bool:
    """Return whether one rank's state is enough to resume this chain on another layout."""
    return pipeline.in_step and pipeline.head.gives_records and not pipeline.head.endless


def _resume(state: LoaderState, reader: Reader) -> tuple[Reader, RankState]:
    """Return `reader` as it must be to go on from `state`, and where its rank's workers start.

    A state that does not fit is a `ValueError`.
    """
    saved, reader_id = state.common, reader.reader_id
    pipeline = old_states.for_setting(reader.pipeline, saved.setting)
    setting = pipeline.setting()
    require_same(saved.setting, setting, _MAY_CHANGE)
    if saved.identities != [source.identity for source in pipeline.sources]:
        cause = "The data has changed since the state was taken: its files, their sizes or their counts differ."
        raise ValueError(f"{cause} {AFRESH}")
    reader = replace(reader, epoch=state.next_epoch)
    if not state.midway:  # a new epoch has today's order, whichever release took the state
        return reader, _at_start(reader)

    reader = replace(reader, pipeline=pipeline)
    # With a single worker, the size of the final batches does not change the order of the samples.
    ignored = dict.fromkeys(pipeline.last_batching() if reader_id.workers == 1 else ())
    setting_changed = any(differences(saved.setting | ignored, setting | ignored))
    resized = setting_changed or (saved.world_size, saved.workers) != (reader_id.world_size, reader_id.workers)
    if state.order_may_differ and not state.has_all_ranks and (resized or reader_id.rank not in state.ranks):
        raise ValueError(f"The state is rank {min(state.ranks)}'s, {_FITS_NO_OTHER_RANK} {_GET_ALL_RANKS}")
    if resized:
        reader = replace(reader, earlier_layouts=_earlier_layouts(state, reader))
        return reader, _at_start(reader)

    if reader_id.rank not in state.ranks and not saved.in_step:
        cause = f"The state is rank {min(state.ranks)}'s, and this is rank {reader_id.rank}. {RANKS_STAND_APART}."
        raise ValueError(f"{cause} {_GET_ALL_RANKS}")
    start = state.ranks.get(reader_id.rank) or next(iter(state.ranks.values()))
    epoch = Epoch(reader.epoch.assignment, start.iteration, start.finished)
    return replace(reader, epoch=epoch, earlier_layouts=saved.earlier_layouts), start


def _earlier_layouts(state: LoaderState, reader: Reader) -> EarlierLayouts:
    """Return the epoch's earlier layouts, with the one that `state` was taken on as the last of them."""
    saved, pipeline, earlier = state.common, reader.pipeline, state.common.earlier_layouts
    _require_resizable(state, pipeline)
    ranks = list(state.ranks.values())
    if not state.has_all_ranks:
        ranks = ranks[:1]  # it speaks for all
    old_readers = [old for rank in ranks for old in rank.readers]
    layouts = []
    for dataset, assignment in enumerate(pipeline.assignments(reader.context())):
        latest = saved.layouts[dataset] | {"drawn": [list(old.buffer_state[dataset]) for old in old_readers]}
        latest["starts"] = [[rank.iteration, rank.already_read[dataset], rank.preceding[dataset]] for rank in ranks]
        layouts.append(shortened(assignment, [*(earlier.layouts[dataset] if earlier else []), latest]))
    items_left = None
    if saved.total is not None:
        given = sum(_given_for_good(old, pipeline, saved) for old in old_readers) * saved.world_size // len(ranks)
        samples_left = max(saved.total - given, 0) * saved.counted_as_one
        items_left = -(-samples_left // pipeline.counted_size)
    return EarlierLayouts(earlier.changes + 1 if earlier else 1, items_left, layouts)


def _require_resizable(state: LoaderState, pipeline: Pipeline) -> None:
    saved = state.common
    change = f"The state was taken on another layout ({saved.world_size} ranks with {saved.workers} readers each)"
    if any(source.records is None for source in pipeline.sources):
        cause = f"{change}, and the records are not counted, so the remaining ones cannot be worked out."
        fix = "Finish this epoch on that layout, and run `torch-tfrecord index` on the shards before the next"
        raise ValueError(f"{cause} {fix} training job.")
    if pipeline.head.has_sized_part:
        cause = f"{change}, and it does not say how much is left of the size that a part of this mix has."
        raise ValueError(f"{cause} Finish this epoch on that layout, or give the mix weights.")
    if not state.has_all_ranks and not (saved.in_step and one_rank_serves(pipeline)):
        cause = f"{change}. For this chain that needs all ranks' states, but it holds {len(state.ranks)}."
        raise ValueError(f"{cause} {_GET_ALL_RANKS}")


def _given_for_good(old: ReaderState, pipeline: Pipeline, saved: CommonState) -> int:
    """Return how many of the items that an old reader delivered will not come again on the new layout.

    After `flat_map`, a record whose items were partly delivered comes again whole. A sized epoch must have room for
    that, or other records would lose their place. No count is kept for each record, so this goes by the average.
    """
    if not pipeline.head.gives_records or not any(isinstance(stage, FlatMap) for stage in pipeline.before):
        return old.given
    (buffer_state,) = old.buffer_state
    items_made = old.given + old.held // saved.counted_as_one
    records_finished = buffer_state.steps - len(buffer_state.held_steps())
    records_begun = buffer_state.steps + 1  # one more may be under way
    return min(old.given, items_made * records_finished // records_begun)


class StreamIterations(Iterations[StreamState]):
    """With `global_batch_size`: each rank reads its slice of some streams."""

    def __init__(self, global_batch: GlobalBatch) -> None:
        self._global_batch = global_batch
        self._chain: StreamedChain | None = None
        self._count_latest: Callable[[], object] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_chain": None, "_count_latest": None}

    def chain(self, setup: Setup) -> StreamedChain:
        if not self._chain or self._chain.pipeline != setup.pipeline:  # `collate_fn` may have been replaced
            self._chain = StreamedChain(setup.pipeline, self._global_batch)
        return self._chain

    def start(
        self, setup: Setup, loaded: StreamState | None, previous: IterationLog | None
    ) -> tuple[Receiver, IterationLog]:
        shared, chain, (rank, ranks, _, _) = setup.shared, self.chain(setup), setup.placement.reading_rank()
        chain.batches_per_step(ranks)  # refuses a layout that does not divide the global batch
        must_agree = chain.ends_by_itself and ranks > 1
        if must_agree:
            require_equal_steps(chain.in_streams, ranks, agreement.is_possible(ranks))
        if self._count_latest:
            self._count_latest()
        start = StreamState(chain.setting, shared.begin().agreed_iteration)
        if loaded and (loaded.midway or shared.epoch is None):  # between epochs, `set_epoch` wins over a state
            start = loaded
            shared.resume(start.next_epoch)
        start = start.on_layout(ranks, chain.batch_size)

        work = RankSlice(chain, setup.to_hand_over, setup.finish, start, rank, ranks, setup.workers, setup.timed)
        pins = (work.by_streams or not work.workers) and setup.pins()
        arrivals, log = Arrivals(work, self._start_workers(setup, work), pins), StreamLog(start)
        count = partial(_count_unless_peek, log, shared)
        arguments = arrivals.next_phase(), log, True, count, setup.device
        identities = (int(source.identity, 16) for source in chain.in_streams.sources)
        name = derive(*identities, *self._global_batch, ranks, start.epoch, start.step)
        join = partial(agreement.Agreement, f"{name:x}", rank, ranks)
        receiver = AgreeingReceiver(*arguments, join, arrivals.next_phase) if must_agree else Receiver(*arguments)
        self._count_latest = weakref.finalize(receiver, count)
        return receiver, log

    def _start_workers(self, setup: Setup, work: RankSlice) -> Iterator[Message]:
        kept = self.persistent
        if kept is not None and not work.start.midway:  # a step and its places reach only new workers
            assert isinstance(kept.dataset, StreamSender)
            if (kept.dataset.work.rank, kept.dataset.work.ranks) == (work.rank, work.ranks):
                kept.dataset.set_next(work.start.epoch)
                return iter(kept)
        sender = StreamSender(work, setup.shared)
        if not work.workers:
            return iter(sender)
        unpinned = {"pin_memory": False} if work.by_streams else {}  # those messages hold no batches yet
        return self.in_workers(setup, sender, num_workers=work.workers, in_order=True, **unpinned)

    def unread(self, setup: Setup) -> StreamState:
        return StreamState(self.chain(setup).setting, setup.shared.upcoming().agreed_iteration)

    def parse(self, stored: Any) -> StreamState:
        return parse_stream_states(stored)

    def require_fit(self, setup: Setup, state: StreamState) -> None:
        state.require_fit(self.chain(setup).setting)


def _count_unless_peek(log: StreamLog, shared: SharedEpoch) -> None:
    """Move on to the next epoch, for a loop with no `set_epoch`. One rank alone may peek, so peeks are forgotten."""
    epoch = log.start.epoch
    if not log.is_counted and (log.ended or not is_peek(log.batches)) and shared.upcoming().finished <= epoch:
        shared.resume(Epoch(epoch, epoch, finished=epoch + 1))
    log.is_counted = True
