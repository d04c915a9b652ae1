"""One reader's stages: feed, shuffle buffer, decoder, accounts, batches."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import numpy as np

from torch_tfrecord.columns import Columns, cut_all
from torch_tfrecord.errors import DataError
from torch_tfrecord.native import core
from torch_tfrecord.order.shares import share_of
from torch_tfrecord.pipeline.assignment import OWN, SPARE, Assignment
from torch_tfrecord.pipeline.background import Background, Stage
from torch_tfrecord.pipeline.buffer import ShuffleBuffer
from torch_tfrecord.pipeline.decoding import Decoded, Keep, decode_tray
from torch_tfrecord.pipeline.feeds import Feed
from torch_tfrecord.pipeline.groups import Group, in_batches, in_slices
from torch_tfrecord.pipeline.lanes import Lanes
from torch_tfrecord.pipeline.losses import Losses
from torch_tfrecord.pipeline.state import Progress, Trail, changed_records
from torch_tfrecord.records import DAMAGE, LENGTH, Records

_GROUP = 256  # samples decoded at once, where they are not batched here
_SLOW_GROUP = 16
_MOST_ROWS = 4096
_CACHED_BYTES = 2**21  # a tray of several batches should stay in a core's own cache
_AHEAD_BYTES = 12 * 2**20  # for all the trays under way in threads, where waking a thread is the greater cost


class _TraySize(NamedTuple):
    rows: int
    whole: bool  # it is a batch, which is not cut short however large its records are
    most: int = 0  # small records are decoded several times `rows` at once, which spreads the cost of a call
    room: int = 0  # bytes that those may take

    def count(self, record_bytes: int) -> int:
        fitting = min(self.room // record_bytes, self.most) if record_bytes else 0
        return self.rows * max(fitting // self.rows, 1)


class Reader:
    """`collated` says that the rows will only be batched, by the assignment's grain, and no samples made."""

    def __init__(
        self,
        assignment: Assignment,
        background: Background,
        keep: Keep | None,
        publish: Callable[[int], int],
        collated: bool,
    ) -> None:
        self._assignment, self._background, self._keep, self._publish = assignment, background, keep, publish
        self._options, self._codec = assignment.options, assignment.source.codec
        self._collated = collated
        self._opener = self._codec.opener.for_pass(background.executor)

    def read(self, start: Progress) -> Stage[Group]:
        """Batches if the options ask for them, and groups of any size if not."""
        # Once glibc has freed a block this large, it keeps the memory of freed batches for the next ones. It
        # would otherwise return it to the system each time, and page faults can cost more than the decoding.
        np.empty(2**24, np.uint8)
        groups, size = self._groups(start), self._options.batch_size
        if size:
            return in_batches(groups, size, self._options.drop_last)
        return groups if self._collated else in_slices(groups, self._tray_size().rows)

    def _groups(self, start: Progress) -> Stage[Group]:
        assignment, share, quota = self._assignment, self._assignment.share, self._assignment.quota
        losses = Losses(self._codec, start.step, start.lost, self._publish)
        delivered = start.delivered
        for phase in range(start.phase, SPARE + 1):
            if (quota is None and phase == SPARE) or (quota is not None and delivered >= quota):
                break
            begin = start if phase == start.phase else Progress(delivered, phase, 0, losses.lost)
            with closing(self._phase(begin, losses)) as groups:
                for group in groups:
                    delivered += group.size
                    yield group
            if phase == OWN:
                rank = assignment.seat._replace(worker=0, workers=1)
                losses.finish(assignment.seat, share_of(share.total, rank, "keep").real if share else None)

    def _phase(self, start: Progress, losses: Losses) -> Stage[Group]:
        options, quota = self._options, self._assignment.quota
        # Padding is a record or two. Spare records that stand in for filtered ones are worth shuffling.
        slots = options.min_after_dequeue if start.phase == OWN or self._keep else 0
        size = self._tray_size()
        if start.phase == SPARE and quota is not None and not self._keep:
            size = _TraySize(min(size.rows, quota - start.delivered), size.whole)
        feed = self._assignment.feed(start.phase, Lanes(self._codec, self._opener, options.tolerant))
        trays = _trays(feed, self._assignment.buffer_key(start.phase), slots, start, size)
        delivered, step, barren = start.delivered, start.step, 0
        with closing(self._background.map(self._decode, trays)) as stage:
            for decoded in stage:
                tray, count = decoded.tray, len(decoded.rows)
                before = Progress(delivered, start.phase, step, losses.lost, step, _witness(tray))
                counted = options.tolerant and start.phase == OWN  # spare records are counted by their owners
                if counted:
                    losses.add(decoded)
                if quota is not None and delivered + count > quota:
                    count = quota - delivered
                    decoded.columns = cut_all(decoded.columns, 0, count)
                if count:
                    trail = Trail(before, decoded.rows, [bad.row for bad in decoded.bad if counted])
                    yield Group(self._masked(decoded.columns, before, count), count, trail.after)
                delivered, step = delivered + count, step + tray.size
                barren = 0 if count else barren + tray.size
                if delivered == quota and (start.phase == SPARE or self._keep):
                    return
                if decoded.bad and not options.tolerant:
                    raise self._codec.locate(tray, decoded.bad[0])
                # A record stays in the buffer for 20 times its size once in 500 million times.
                if feed.size is None and feed.cycle and barren > 2 * feed.cycle + 20 * slots:
                    cause = "filter= or on_error=" if options.tolerant else "filter="
                    raise DataError(f"No record gets past {cause}, so the dataset cannot fill its epoch. Check it.")

    def _tray_size(self) -> _TraySize:
        options, grain = self._options, self._assignment.grain
        light = not self._codec.slow and not self._keep
        room = _AHEAD_BYTES // (options.threads + 2) if options.threads else _CACHED_BYTES
        most = min(room // (self._codec.row_bytes + 1), _MOST_ROWS) if light else 0
        room //= 4 if self._codec.swells else 1
        if options.batch_size or self._collated:
            return _TraySize(grain, True, most, room)
        if self._codec.slow or (options.threads and options.transform is not None):
            return _TraySize(_SLOW_GROUP, False)
        return _TraySize(grain * max(_GROUP // grain, 1), False, most, room)

    def _decode(self, tray: Records) -> Decoded:
        return decode_tray(tray, self._codec, self._options.tolerant, self._options.with_keys, self._keep)

    def _masked(self, columns: Columns, before: Progress, count: int) -> Columns:
        if self._options.remainder == "mask":
            share = self._assignment.share
            real = (
                share.real - before.delivered if share and self._options.epoch_size else count * (before.phase == OWN)
            )
            columns["_valid"] = np.arange(count) < real
        return columns


def _witness(tray: Records) -> int:
    if tray.table[0, DAMAGE]:  # a hole holds a message, with paths in it
        return 0
    return core.crc32c(tray.data[: min(tray.table[0, LENGTH], 2**16)])


def _trays(feed: Feed, key: int, slots: int, start: Progress, size: _TraySize) -> Stage[Records]:
    with closing(feed):
        buffer = ShuffleBuffer(feed, key, slots)
        buffer.seek(start.witness_step)
        if start.witness_crc is not None:
            tray = buffer.take(start.step - start.witness_step, start.step - start.witness_step)
            if tray is None or _witness(tray) != start.witness_crc:
                raise changed_records()
        while tray := buffer.take(size.count(buffer.record_bytes), size.rows if size.whole else 1):
            yield tray
