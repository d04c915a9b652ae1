"""The epoch and the count of skipped records, shared between a dataset and its copies in workers."""

from __future__ import annotations

import os
import weakref
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from torch_tfrecord.datasets.surroundings import calling_fetcher, is_spawning
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import require_int
from torch_tfrecord.order.shares import Seat
from torch_tfrecord.pipeline.assignment import Epoch

MAX_WORKERS = 512
_EPOCH, _LAPS, _SKIPPED = range(3)  # rows: the epoch that was set, or -1; then a column for each worker
_SLAB = 32, 3, MAX_WORKERS  # clocks, rows, columns
_CLOCKS: weakref.WeakSet[Clock] = weakref.WeakSet()


class _Place(NamedTuple):
    """One clock's table in shared memory. Clocks share a slab, since each slab holds a file descriptor."""

    slab: torch.Tensor
    number: int

    @property
    def table(self) -> Array:
        table: Array = self.slab.numpy()[self.number]
        return table


_FREE: dict[int, list[_Place]] = {}  # by process, so that a forked child never hands out its parent's places


def _new_place() -> _Place:
    free = _FREE.setdefault(os.getpid(), [])
    try:
        return free.pop()
    except IndexError:
        slab = torch.zeros(_SLAB, dtype=torch.int64, device="cpu").share_memory_()
        free.extend(_Place(slab, number) for number in range(1, len(slab)))
        return _Place(slab, 0)


class Clock:
    """Persistent workers see the parent's `set_epoch` only through shared memory, and the counts of workers
    that are not persistent outlive them only there."""

    def __init__(self) -> None:
        self._epoch_at_start, self._last_user = -1, os.getpid()
        self._own(0)
        _CLOCKS.add(self)

    def _own(self, values: Array | int) -> None:
        self._owner, self._place = os.getpid(), _new_place()
        table = self._place.table
        table[:], table[_EPOCH] = values, self._epoch_at_start

    def __getstate__(self) -> dict[str, Any]:
        table = self._table()
        return self.__dict__ if is_spawning() else self.__dict__ | {"_place": table.copy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if not isinstance(state["_place"], _Place):
            self._own(state["_place"])
        _CLOCKS.add(self)

    def _table(self) -> Array:
        """A process that is not a worker, such as a rank that inherited the dataset, keeps its own time."""
        if self._owner != os.getpid() and not get_worker_info():
            self._own(self._place.table)
        return self._place.table

    def set_epoch(self, epoch: int) -> None:
        require_int("epoch", epoch, 0)
        if epoch >= 2**62:
            raise ValueError(f"epoch must be below 2**62, not {epoch}.")
        self._table()[_EPOCH, 0] = self._epoch_at_start = int(epoch)

    def begin(self, seat: Seat) -> Epoch:
        """The epoch of a new iteration. Until one is set, each reader counts its own laps over the same deal."""
        if seat.workers > MAX_WORKERS:
            raise ValueError(f"A DataLoader may have up to {MAX_WORKERS} workers, not {seat.workers}.")
        table = self._table()
        # Workers start at different moments. Those just started agree if they go by the parent's epoch as it
        # was when it started them. A dataset inside another, such as a chain, may first be reached epochs later.
        just_started = self._last_user != os.getpid() and calling_fetcher() is None
        epoch = self._epoch_at_start if just_started else int(table[_EPOCH, 0])
        lap, self._last_user = int(table[_LAPS, seat.worker]), os.getpid()
        table[_LAPS, seat.worker] = lap + 1
        table[_SKIPPED, seat.worker] = table[_SKIPPED, seat.workers :] = 0
        return Epoch(0, lap) if epoch < 0 else Epoch(epoch, epoch)

    def resume(self, seat: Seat, epoch: Epoch) -> None:
        self._table()[_LAPS, seat.worker] = epoch.lap + 1

    def publish_skipped(self, seat: Seat, count: int) -> int:
        self._table()[_SKIPPED, seat.worker] = count
        return self.skipped

    @property
    def skipped(self) -> int:
        return int(self._table()[_SKIPPED].sum())


def _before_fork() -> None:
    for clock in list(_CLOCKS):
        clock._table()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
