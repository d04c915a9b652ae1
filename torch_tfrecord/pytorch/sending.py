"""The readers' side: a dataset for torch's own loader, whose items are bundles of batches with their reports.

Telling the loop where a reader stands after each batch, at a cost that does not grow with its buffers.

Few reports are ever saved, so each is made only when it is asked for. A worker must still send what that takes: the
tags of all items that wait in its stages. Those change once in many batches, and cross only then.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from multiprocessing.sharedctypes import RawArray
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.assignment import Epoch
from torch_tfrecord.order.shares import ReaderId
from torch_tfrecord.pytorch.shared_epoch import SharedEpoch
from torch_tfrecord.pytorch.state import ReaderState
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, EarlierLayouts, Running
from torch_tfrecord.stages.chunk import ChainState, Chunk, StateAfter
from torch_tfrecord.stages.functions import Function
from torch_tfrecord.stages.origins import Held, Waiting
from torch_tfrecord.stages.pipeline import Pipeline
from torch_tfrecord.tensors.transport import Bundle


def local_report(rank: int, datasets: int, positions: StateAfter, count: int) -> ReaderState:
    position = positions(count)
    return ReaderState.of(rank, datasets, position, [held.tags for held in position.held])


class Message(NamedTuple):
    """A worker's position after one batch."""

    rank: int
    datasets: int
    position: ChainState  # without what is held
    held: list[tuple[int, int]]  # the name of each table of tags, and how many of its items have been delivered
    tables: dict[int, Array]  # by name, those that the last message did not refer to


class Encoder:
    """In a worker."""

    def __init__(self) -> None:
        self._sent: dict[int, Waiting] = {}  # an id is a name only as long as its object lives

    def message(self, rank: int, datasets: int, positions: StateAfter, count: int) -> Message:
        position = positions(count)
        current = {id(held.waiting): held.waiting for held in position.held}
        tables = {name: Held(waiting).tags for name, waiting in current.items() if name not in self._sent}
        self._sent = current
        held = [(id(one.waiting), one.delivered) for one in position.held]
        return Message(rank, datasets, position._replace(held=()), held, tables)


class Decoder:
    """In the loop's process, for all of one worker's messages, in their order."""

    def __init__(self) -> None:
        self._tables: dict[int, Array] = {}

    def report(self, message: Message) -> Callable[[], ReaderState]:
        tables = self._tables | message.tables
        self._tables = {name: tables[name] for name, _ in message.held}
        tags = [tables[name][delivered:] for name, delivered in message.held]
        return partial(ReaderState.of, message.rank, message.datasets, message.position, tags)


_BUNDLE_BYTES = 2**22  # of stored records
_MOST_IN_A_BUNDLE = 16


class Start(NamedTuple):
    """All that the readers of a rank are told for one iteration."""

    reader_id: ReaderId
    batch_size: int
    epoch: Epoch
    earlier_layouts: EarlierLayouts | None = None
    readers: list[ReaderState] | None = None
    unpadded: bool = False  # these two as in `Context`
    repeating: bool = False


class Note(NamedTuple):
    """Goes with a bundle. It has a report for each batch, or from a worker a message that gives one."""

    worker: int
    samples: list[int]  # in each batch
    reports: list[Message | Callable[[], ReaderState]]
    last: bool = False


class Sender(IterableDataset[Bundle]):
    """`finish` is what torch would call on each item or list of samples, where the chain has not done its work."""

    def __init__(
        self, pipeline: Pipeline, finish: Function | None, shared: SharedEpoch, start: Start, timed: bool
    ) -> None:
        self._pipeline, self._finish, self._shared, self.start = pipeline, finish, shared, start
        self._timed = timed  # the loader has a timeout, which torch applies to each message
        self._later = RawArray("q", len(start.epoch) + 1)
        self._used = False

    def go_again(self, epoch: Epoch, repeating: bool) -> None:
        """Tell persistent workers what to read next."""
        self._later[:] = *epoch, repeating

    def __iter__(self) -> Iterator[Bundle]:
        start = self.start
        if self._used:
            *epoch, repeating = self._later
            start = start._replace(epoch=Epoch(*epoch), earlier_layouts=None, readers=None, repeating=bool(repeating))
        self._used = True
        running = Running()
        bundles = self._bundles(start, running)
        running.close_with(bundles)
        return bundles

    def _bundles(self, start: Start, running: Running) -> Iterator[Bundle]:
        info, pipeline = get_worker_info(), self._pipeline
        worker = info.id if info and start.reader_id.workers > 1 else 0
        report = start.readers[worker] if start.readers else ReaderState(start.reader_id.rank, [])
        context = Context(
            start.reader_id._replace(worker=worker),
            start.epoch,
            start.batch_size,
            borrowed=report.rank != start.reader_id.rank,
            unpadded=start.unpadded,
            repeating=start.repeating,
            timed=self._timed,
            earlier_layouts=start.earlier_layouts,
            sources=pipeline.sources,
            report_skipped=partial(self._shared.report_skipped, {}),
            running=running,
        )
        # All workers send equally many batches in as many bundles, give or take a chunk, so none piles up.
        each = self._bundle_size() if info else 0
        owed, bundle = each, Bundle([], Note(worker, [], []))
        encoder = Encoder() if info else None
        with closing(running):
            try:
                for chunk in self._chunks(context, report):
                    _add(bundle, chunk, context, encoder)
                    owed -= chunk.size
                    while owed <= 0:
                        yield bundle
                        owed, bundle = (owed + each if info else 1), Bundle([], Note(worker, [], []))
            except Exception:
                if bundle.items:
                    yield bundle
                raise
        yield replace(bundle, extra=bundle.extra._replace(last=True))

    def _chunks(self, context: Context, report: ReaderState) -> Iterator[Chunk]:
        pipeline = self._pipeline.repeats() if context.repeating else self._pipeline
        for chunk in pipeline.open(context, report.stages):
            if not self._finish:
                yield chunk
                continue
            for single in chunk.singles():
                yield single._replace(items=[self._finish.call(context, single.origins[0], *single.as_list())])

    def _bundle_size(self) -> int:
        """A message costs about as much as a small batch. What a user's function makes may be of any size."""
        pipeline = self._pipeline
        if self._timed or self._finish or not all(one.keeps_columns or one.makes_batches for one in pipeline.stages):
            return 1
        if any(source.format.slow or not source.records for source in pipeline.sources):
            return 1
        record_bytes = max(source.size // (source.records or 1) for source in pipeline.sources) + 1
        return min(max(_BUNDLE_BYTES // (record_bytes * pipeline.item_size), 1), _MOST_IN_A_BUNDLE)


def _add(bundle: Bundle, chunk: Chunk, context: Context, encoder: Encoder | None) -> None:
    bundle.items.extend(chunk.as_list())
    bundle.extra.samples.extend(chunk.origins[:, origins.SAMPLES].tolist())
    for count in range(1, chunk.size + 1):
        place = context.reader_id.rank, len(context.sources), chunk.position, count
        bundle.extra.reports.append(encoder.message(*place) if encoder else partial(local_report, *place))


def unchanged(bundle: Any) -> Any:
    return bundle
