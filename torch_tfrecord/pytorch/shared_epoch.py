"""The epoch and the count of skipped records, shared between a dataset and its copies in workers."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.sharedctypes import RawArray
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import require_int
from torch_tfrecord.order.assignment import Epoch
from torch_tfrecord.tensors import internals

MAX_WORKERS = 512
_UNSET = -1
# The rows. The first holds the epoch that was set. The others have a column for each worker: how many records it has
# skipped; how many iterations it has begun, and finished; and the most that it or any chain made from it has.
_EPOCH, _SKIPPED, _OWN, _REACHED, _ROWS = 0, 1, slice(2, 4), slice(4, 6), 6
_ALL: weakref.WeakSet[SharedEpoch] = weakref.WeakSet()


class SharedEpoch:
    """Persistent workers see the parent's `set_epoch` only through shared memory, and the counts of workers
    that are not persistent outlive them only there."""

    def __init__(self, made_from: Sequence[SharedEpoch] = (), follows: bool = False) -> None:
        """It counts its own laps, from the one that those it is made from have come to.

        If it `follows` the first of them, it takes every epoch that is set on that.
        """
        self._made_from, self._leader = tuple(made_from), made_from[0] if follows else None
        epoch = self._leader.epoch if self._leader else None
        self._epoch_at_start, self._last_user = _UNSET if epoch is None else epoch, os.getpid()
        self._set_in_worker: tuple[int, int] | None = None  # the parent's epoch at the time, and the worker's own
        self._own(0)
        table, counts = self._table(), np.array([one._come_to() for one in made_from], np.int64).reshape(-1, 2)
        table[_OWN] = table[_REACHED] = counts.max(axis=0, initial=0)[:, None]
        self._enrol()

    def _come_to(self) -> Array:
        epoch = self.epoch
        return self._table()[_REACHED, _worker()] if epoch is None else np.array([epoch, epoch])

    def _enrol(self) -> None:
        _ALL.add(self)
        self._followers: weakref.WeakSet[SharedEpoch] = weakref.WeakSet()
        if self._leader:
            self._leader._followers.add(self)

    def _own(self, values: Array | int) -> None:
        # These arrays share a few file descriptors, and lie in the temporary folder if /dev/shm is too small.
        self._owner, self._memory = os.getpid(), RawArray("q", _ROWS * MAX_WORKERS)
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
        table = np.frombuffer(self._memory, np.int64).reshape(_ROWS, MAX_WORKERS)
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
        return Epoch(0, *self._table()[_OWN, _worker()].tolist()) if epoch is None else Epoch(epoch, epoch, epoch)

    def begin(self) -> Epoch:
        info = get_worker_info()
        workers = info.num_workers if info else 1
        if workers > MAX_WORKERS:
            raise ValueError(f"A DataLoader may have up to {MAX_WORKERS} workers, not {workers}.")
        epoch, table = self.upcoming(), self._table()
        for one in self._lineage():
            one._last_user = os.getpid()
        table[_SKIPPED, _worker()] = table[_SKIPPED, workers:] = 0
        self._count(*(table[_OWN, _worker()] + (1, 0)))
        return epoch

    def resume(self, epoch: Epoch) -> None:
        """The iteration that has begun is that one."""
        self._count(epoch.iteration + 1, epoch.finished)

    def finish(self) -> None:
        """An iteration has run to its end."""
        self._count(*(self._table()[_OWN, _worker()] + (0, 1)))

    def _count(self, begun: int, finished: int) -> None:
        counts, columns = np.array([[begun], [finished]]), _columns()
        self._table()[_OWN, columns] = counts
        for table in (one._table() for one in self._lineage()):
            table[_REACHED, columns] = np.maximum(table[_REACHED, columns], counts)

    def _lineage(self) -> list[SharedEpoch]:
        """This, and all that it was made from."""
        return [self, *(earlier for one in self._made_from for earlier in one._lineage())]

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """An iteration that fails to start, as on Ctrl-C, must not use up its lap."""
        tables = [
            (table, table[_OWN].copy(), table[_REACHED].copy()) for table in map(SharedEpoch._table, self._lineage())
        ]
        try:
            yield
        except BaseException:
            for table, own, reached in tables:
                table[_OWN], table[_REACHED] = own, reached
            raise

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


def _columns() -> Array:
    """This worker's. The first also counts for those that do not exist, so that a later loader's workers all agree."""
    info = get_worker_info()
    if info and info.id:
        return np.array([info.id])
    return np.append(0, np.arange(info.num_workers if info else 1, MAX_WORKERS))


def _before_fork() -> None:
    for shared in list(_ALL):
        shared._table()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
