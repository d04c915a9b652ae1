"""How `tfr.DataLoader` begins an iteration without `global_batch_size`: each worker of each rank is a reader."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch_tfrecord.order.hashing import derive
from torch_tfrecord.order.shares import Epoch
from torch_tfrecord.pytorch import agreement, old_states, resuming
from torch_tfrecord.pytorch.iterations import Iterations, Setup
from torch_tfrecord.pytorch.messages import Sender
from torch_tfrecord.pytorch.reader import Reader
from torch_tfrecord.pytorch.receiver import AgreeingReceiver, IterationLog, RankLog, Receiver
from torch_tfrecord.pytorch.shared_epoch import is_peek
from torch_tfrecord.pytorch.state import LoaderState, ReaderState, parse_loader_states
from torch_tfrecord.stages.pipeline import require_equal_steps
from torch_tfrecord.tensors.transport import Message

_UNMARKED_REPEATS = (
    "has run out of its assigned items, and repeats some until all ranks have. For exact metrics pass "
    'remainder="mask", which marks them false in "_valid". If repeats do no harm, pass remainder="pad".'
)


class RankIterations(Iterations[LoaderState]):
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

        start = resuming.at_start(reader)
        if loaded and (loaded.midway or not was_set):  # between epochs, `set_epoch` wins over a state
            reader, start = resuming.resume(loaded, reader)
            was_set = loaded.common.epoch_was_set
            shared.resume(reader.epoch)
            self._sure_iteration = -1 if loaded.iterations_differ else start.iteration
        pipeline, common = reader.pipeline, resuming.common_state(reader, was_set, setup.in_order)
        if loaded and loaded.midway and reader.earlier_layouts == loaded.common.earlier_layouts:
            common = loaded.common  # the layout has not changed
        iteration_matters = not was_set and (pipeline.varies_by_epoch or pipeline.head.endless)
        self._order_check = agreement.OrderCheck(common, rank, start.iteration if iteration_matters else None)
        log = RankLog(common, rank, start)

        must_agree = pipeline.ranks_may_differ(world_size)
        reader = replace(reader, no_repeats=must_agree, timed=setup.timed)
        messages = self._start_workers(setup, reader, start.readers if loaded else [])
        arguments = messages, log, setup.in_order, shared.finish, setup.mover()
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
        common = resuming.common_state(reader, setup.shared.epoch is not None, setup.in_order)
        return LoaderState(common, {reader.reader_id.rank: resuming.at_start(reader)})

    def parse(self, stored: Any) -> LoaderState:
        return parse_loader_states(stored)

    def require_fit(self, setup: Setup, state: LoaderState) -> None:
        resuming.resume(state, _rank_reader(setup, state.next_epoch))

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
