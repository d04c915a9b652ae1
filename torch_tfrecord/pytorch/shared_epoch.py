"""Which epoch an iteration is, and how many records it has skipped, in memory that a dataset shares with its workers.

Persistent workers see the parent's `set_epoch` only through shared memory, and the counts of workers that are not
persistent outlive them only there.
"""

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
from torch_tfrecord.order.hashing import derive
from torch_tfrecord.order.shares import Epoch, ReaderId
from torch_tfrecord.tensors import internals

_MAX_WORKERS = 512
_UNSET = -1
# The rows of the shared table, which has a column for each worker.
_EPOCH = 0  # what `set_epoch` was given, in column 0
_SKIPPED = 1  # how many records the worker has skipped
_ITERATIONS = slice(2, 4)  # how many iterations it has begun, and finished
_REACHED = slice(4, 6)  # the most that it has begun and finished of this chain, or of any that was made from it
_NOTHING_KEPT = 6  # a mark of the last iteration and dataset of which a stage has kept nothing
_ROWS = 7
_ALL: weakref.WeakSet[SharedEpoch] = weakref.WeakSet()


def is_peek(batches: int) -> bool:
    """Return whether an iteration that has given this many batches may be only a peek.

    A peek is a look at the first batch, as in `next(iter(loader))`. Users and trainers take one before they train,
    perhaps on one rank alone, so it neither uses up a loaded state nor counts as an iteration that all ranks take.
    """
    return batches <= 1


def require_few_workers(workers: int) -> None:
    """Refuse more workers than the shared table has columns."""
    if workers > _MAX_WORKERS:
        raise ValueError(f"A DataLoader may have up to {_MAX_WORKERS} workers, not {workers}.")


class SharedEpoch:
    """One chain's epoch: the one that `set_epoch` has set or, until then, a count of its iterations."""

    def __init__(self, made_from: Sequence[SharedEpoch] = (), follows: bool = False) -> None:
        """`made_from` are the epochs of the chains that this chain is made from. It counts on from the furthest.

        With `follows`, every `set_epoch` on any of them reaches this one too.
        """
        self._made_from, self._leaders = tuple(made_from), tuple(made_from) if follows else ()
        epoch = max((leader.epoch for leader in self._leaders if leader.epoch is not None), default=_UNSET)
        self._epoch_at_start = epoch  # not shared: a worker has it as it was at its start
        self._last_user = os.getpid()  # the process that last began an iteration
        self._set_in_worker: tuple[int, int] | None = None  # the parent's epoch at the time, and what the worker set
        self._allocate(0)
        table, counts = self._table(), np.array([earlier._reached() for earlier in made_from], np.int64).reshape(-1, 2)
        table[_ITERATIONS] = table[_REACHED] = counts.max(axis=0, initial=0)[:, None]
        self._register()

    def _reached(self) -> Array:
        """Return the counts of begun and finished iterations that a chain made from this one starts with."""
        epoch = self.epoch
        return self._table()[_REACHED, _worker()] if epoch is None else np.array([epoch, epoch])

    def _register(self) -> None:
        _ALL.add(self)
        self._followers: weakref.WeakSet[SharedEpoch] = weakref.WeakSet()
        for leader in self._leaders:
            leader._followers.add(self)

    def lead(self, follower: SharedEpoch) -> None:
        """Have another chain take this one's epoch from now on. It is not kept alive by that, nor does it keep this."""
        self._followers.add(follower)
        if self.epoch is not None:
            follower.set_epoch(self.epoch)

    def _allocate(self, values: Array | int) -> None:
        """Make a new shared table, which belongs to this process, and fill it with `values`."""
        # These arrays share a few file descriptors, and lie in the temporary folder if /dev/shm is too small.
        self._owner, self._memory = os.getpid(), RawArray("q", _ROWS * _MAX_WORKERS)
        table = self._table()
        table[:], table[_EPOCH] = values, self._epoch_at_start

    def __getstate__(self) -> dict[str, Any]:
        """A child process that is being spawned shares the table. Any other pickle gets a copy of it."""
        table = self._table()
        return vars(self) | {"_followers": None, "_memory": self._memory if internals.is_spawning() else table.copy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if isinstance(state["_memory"], np.ndarray):
            self._allocate(state["_memory"])
        self._register()

    def _table(self) -> Array:
        """Return the table. A child that is no worker, such as a rank that inherited the dataset, first copies it."""
        table = np.frombuffer(self._memory, np.int64).reshape(_ROWS, _MAX_WORKERS)
        if self._owner == os.getpid() or get_worker_info():
            return table
        self._allocate(table.copy())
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
    def parents_epoch(self) -> int | None:
        """The latest epoch that was set outside the workers, whenever this worker started. None if none was."""
        epoch = int(self._table()[_EPOCH, 0])
        return None if epoch == _UNSET else epoch

    @property
    def epoch(self) -> int | None:
        """The epoch that `set_epoch` has set for an iteration that starts now. None if none was set."""
        epoch = int(self._table()[_EPOCH, 0])
        if self._set_in_worker and self._set_in_worker[0] == epoch:
            return self._set_in_worker[1]
        # Workers start at different moments, so new ones agree only if they go by the epoch as it was when the parent
        # started them. That does not hold for a dataset inside another, which may first be reached epochs later.
        if self._last_user != os.getpid() and not internals.is_fetching():
            epoch = self._epoch_at_start
        return None if epoch == _UNSET else epoch

    def upcoming(self) -> Epoch:
        """Return the epoch of a new iteration. Until one is set, the assignment stays 0 and iterations are counted."""
        epoch = self.epoch
        return (
            Epoch(0, *self._table()[_ITERATIONS, _worker()].tolist()) if epoch is None else Epoch(epoch, epoch, epoch)
        )

    def begin(self) -> Epoch:
        """Count a new iteration, clear its skipped records, and return its epoch."""
        info = get_worker_info()
        workers = info.num_workers if info else 1
        require_few_workers(workers)
        epoch, table = self.upcoming(), self._table()
        for shared in self._lineage():
            shared._last_user = os.getpid()
        table[_SKIPPED, _worker()] = table[_SKIPPED, workers:] = 0
        self._count(*(table[_ITERATIONS, _worker()] + (1, 0)))
        return epoch

    def resume(self, epoch: Epoch) -> None:
        """Correct the counts: the iteration that has just begun goes on from a state of `epoch`."""
        self._count(epoch.iteration + 1, epoch.finished)

    def finish(self) -> None:
        """Count an iteration that has run to its end."""
        self._count(*(self._table()[_ITERATIONS, _worker()] + (0, 1)))

    def _count(self, begun: int, finished: int) -> None:
        counts, columns = np.array([[begun], [finished]]), _columns()
        self._table()[_ITERATIONS, columns] = counts
        for table in (shared._table() for shared in self._lineage()):
            table[_REACHED, columns] = np.maximum(table[_REACHED, columns], counts)

    def _lineage(self) -> list[SharedEpoch]:
        """Return this chain's epoch, and those of all the chains that it was made from."""
        return [self, *(earlier for part in self._made_from for earlier in part._lineage())]

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Put the counts back after an exception. An iteration that fails to start, as on Ctrl-C, must not count."""
        tables = [shared._table() for shared in self._lineage()]
        before = [(table, table[_ITERATIONS].copy(), table[_REACHED].copy()) for table in tables]
        try:
            yield
        except BaseException:
            for table, iterations, reached in before:
                table[_ITERATIONS], table[_REACHED] = iterations, reached
            raise

    def count_skipped(self, counts: dict[Any, int], dataset: object, count: int) -> int:
        """Note that this reader has skipped `count` records of a dataset so far, and return the rank's total.

        `counts` is where the reader keeps that number for each of its datasets.
        """
        counts[dataset] = count
        self._table()[_SKIPPED, _worker()] = sum(counts.values())
        return self.skipped

    def note_nothing_kept(self, reader_id: ReaderId, epoch: Epoch, dataset: int) -> bool:
        """Note that a stage has kept nothing of a dataset in this reader, and return whether all the rank's have."""
        marks = self._table()[_NOTHING_KEPT, : reader_id.workers]
        marks[reader_id.worker] = mark = derive(*epoch, reader_id.workers, dataset) >> 1
        return bool((marks == mark).all())

    @property
    def skipped(self) -> int:
        return int(self._table()[_SKIPPED].sum())


def _worker() -> int:
    info = get_worker_info()
    return info.id if info else 0


def _columns() -> Array:
    """Return the columns that this worker counts its iterations in.

    Worker 0 also counts for the workers that do not exist, so that those of a later, larger loader all agree.
    """
    info = get_worker_info()
    if info and info.id:
        return np.array([info.id])
    return np.append(0, np.arange(info.num_workers if info else 1, _MAX_WORKERS))


def _before_fork() -> None:
    """Have this process copy any inherited table now, so that its workers share that copy with it."""
    for shared in list(_ALL):
        shared._table()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
