"""How `tfr.DataLoader` begins an iteration with `global_batch_size`: each rank reads its slice of some streams."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch_tfrecord.order.global_batches import GlobalBatch
from torch_tfrecord.order.hashing import derive
from torch_tfrecord.order.shares import Epoch
from torch_tfrecord.pytorch import agreement
from torch_tfrecord.pytorch.iterations import Iterations, Setup
from torch_tfrecord.pytorch.receiver import AgreeingReceiver, IterationLog, Receiver
from torch_tfrecord.pytorch.shared_epoch import SharedEpoch, is_peek
from torch_tfrecord.pytorch.stream_arrivals import Arrivals
from torch_tfrecord.pytorch.stream_senders import RankSlice, StreamSender
from torch_tfrecord.pytorch.stream_state import StreamLog, StreamState, parse_stream_states
from torch_tfrecord.stages.pipeline import require_equal_steps
from torch_tfrecord.stages.streams import StreamedChain
from torch_tfrecord.tensors.transport import Message


class StreamIterations(Iterations[StreamState]):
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
        arguments = arrivals.next_phase(), log, True, count, setup.mover()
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
