"""The epoch and the count of skipped records, shared between a dataset and its copies in workers."""

from __future__ import annotations

import os
import weakref
from multiprocessing.sharedctypes import RawArray
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import require_int
from torch_tfrecord.order.deal import Epoch
from torch_tfrecord.tensors import internals

MAX_WORKERS = 512
_UNSET = -1
_EPOCH, _LAPS, _SKIPPED = range(3)  # rows: the epoch that was set; then a column for each worker
_ALL: weakref.WeakSet[SharedEpoch] = weakref.WeakSet()


class SharedEpoch:
    """Persistent workers see the parent's `set_epoch` only through shared memory, and the counts of workers
    that are not persistent outlive them only there."""

    def __init__(self, leader: SharedEpoch | None = None) -> None:
        """It takes every epoch that is set on `leader`, but counts its own laps."""
        self._leader, epoch = leader, leader.epoch if leader else None
        self._epoch_at_start, self._last_user = _UNSET if epoch is None else epoch, os.getpid()
        self._set_in_worker: tuple[int, int] | None = None  # the parent's epoch at the time, and the worker's own
        self._own(0)
        self._enrol()

    def _enrol(self) -> None:
        _ALL.add(self)
        self._followers: weakref.WeakSet[SharedEpoch] = weakref.WeakSet()
        if self._leader:
            self._leader._followers.add(self)

    def _own(self, values: Array | int) -> None:
        # These arrays share a few file descriptors, and lie in the temporary folder if /dev/shm is too small.
        self._owner, self._memory = os.getpid(), RawArray("q", 3 * MAX_WORKERS)
        table = self._table()
        table[:], table[_EPOCH] = values, self._epoch_at_start

    def __getstate__(self) -> dict[str, Any]:
        table = self._table()
        return vars(self) | {"_followers": None, "_memory": self._memory if internals.is_spawning() else table.copy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if isinstance(state["_memory"], np.ndarray):
            self._own(state["_memory"])
        self._enrol()

    def _table(self) -> Array:
        """A process that is not a worker, such as a rank that inherited the dataset, keeps its own epoch."""
        table = np.frombuffer(self._memory, np.int64).reshape(3, MAX_WORKERS)
        if self._owner == os.getpid() or get_worker_info():
            return table
        self._own(table.copy())
        return self._table()

    def set_epoch(self, epoch: int) -> None:
        require_int("epoch", epoch, 0)
        if epoch >= 2**62:
            raise ValueError(f"epoch must be below 2**62, not {epoch}.")
        if get_worker_info():  # the other workers may be epochs apart from this one
            self._set_in_worker = int(self._table()[_EPOCH, 0]), int(epoch)
        else:
            self._table()[_EPOCH, 0] = self._epoch_at_start = int(epoch)
        for follower in list(self._followers):
            follower.set_epoch(epoch)

    @property
    def latest(self) -> int | None:
        epoch = int(self._table()[_EPOCH, 0])
        return None if epoch == _UNSET else epoch

    @property
    def epoch(self) -> int | None:
        """What `set_epoch` has set for an iteration that starts now."""
        epoch = int(self._table()[_EPOCH, 0])
        if self._set_in_worker and self._set_in_worker[0] == epoch:
            return self._set_in_worker[1]
        # Workers start at different moments. Those just started agree if they go by the parent's epoch as it
        # was when it started them. A dataset inside another may first be reached epochs later.
        if self._last_user != os.getpid() and not internals.is_fetching():
            epoch = self._epoch_at_start
        return None if epoch == _UNSET else epoch

    def upcoming(self) -> Epoch:
        """The epoch of a new iteration. Until one is set, each reader counts its own laps over the same deal."""
        epoch = self.epoch
        return Epoch(0, int(self._table()[_LAPS, _worker()])) if epoch is None else Epoch(epoch, epoch)

    def begin(self) -> Epoch:
        info = get_worker_info()
        workers = info.num_workers if info else 1
        if workers > MAX_WORKERS:
            raise ValueError(f"A DataLoader may have up to {MAX_WORKERS} workers, not {workers}.")
        epoch, table, self._last_user = self.upcoming(), self._table(), os.getpid()
        table[_LAPS, _worker()] += 1
        table[_SKIPPED, _worker()] = table[_SKIPPED, workers:] = 0
        return epoch

    def go_on_from(self, lap: int) -> None:
        self._table()[_LAPS, _worker()] = lap

    def report_skipped(self, counts: dict[int, int], dataset: int, count: int) -> int:
        """Put a count among this reader's `counts`, one for each dataset. Returns the rank's total."""
        counts[dataset] = count
        self._table()[_SKIPPED, _worker()] = sum(counts.values())
        return self.skipped

    @property
    def skipped(self) -> int:
        return int(self._table()[_SKIPPED].sum())


def _worker() -> int:
    info = get_worker_info()
    return info.id if info else 0


def _before_fork() -> None:
    for shared in list(_ALL):
        shared._table()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
