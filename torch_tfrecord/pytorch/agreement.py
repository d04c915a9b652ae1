"""Everything that the ranks of a `tfr.DataLoader` tell each other.

`Agreement` lets ranks that have different numbers of batches end an epoch at the same step. `OrderCheck` finds out
whether one rank's state would fit the others. Both use only the process group's key-value store. `gather_states` is
a collective, and runs only when all ranks' states are asked for.
"""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from torch_tfrecord.pytorch.shared_epoch import is_peek
from torch_tfrecord.pytorch.state import CommonState
from torch_tfrecord.tensors import internals

SILENCE_SECONDS = 30.0  # a rank that has given no heartbeat for this long counts as dead
_BEATS = 15  # heartbeats in that time
_ASKED_AT_ONCE = 64  # ranks, in one request to the store
_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.0001, 0.05
# A rank's status: it still has batches; has run out of them; needs the store no more; or has gone before it ran out.
_READING, _RAN_OUT, _DONE, _LEFT = "reading", "out", "done", "left"
# Where the processes of one rank differ, the earliest of these counts: one process may have only peeked, and one may
# still need the store.
_PRECEDENCE = (_RAN_OUT, _DONE, _READING, _LEFT)
_ADVICE = 'All ranks must iterate over the loader together, and leave the loop together. Or pass remainder="keep".'
_iterations = Counter[tuple[str, int]]()  # how many agreements this process has joined, for each name and rank


def is_possible(world_size: int) -> bool:
    """Return whether there is a process group that can hold this many data-parallel ranks."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() >= world_size


class Agreement:
    """One rank's part in deciding the step at which one iteration ends on all ranks.

    Each rank writes to the store how many batches it has had, not counting repeats, and when it has no more. That
    takes no reply, so a rank that has batches never waits. A rank that has run out reads the others' counts, and takes
    another step for as long as any of them is higher. No collective runs, so it works alike with NCCL and with gloo.

    Under tensor or pipeline parallelism, several processes may read as one rank. Each has a key in the store, and the
    rank is as far as the furthest of them.
    """

    def __init__(self, name: str, rank: int, world_size: int) -> None:
        """The n-th agreement of one `name` on this rank is matched with the n-th of that name on the others."""
        self._name, self._rank, self._process = (name, rank), rank, os.getpid()
        self._number = _iterations[self._name]
        _iterations[self._name] += 1
        self._store: internals.Store | None = internals.group_store(f"torch_tfrecord/{name}/{self._number}")
        self._timeout: float = self._store.timeout.total_seconds()  # type: ignore[attr-defined]
        self._others = [(rank + step) % world_size for step in range(1, world_size)]  # those that may have batches left
        self._world_size = world_size
        self._existing_keys: set[str] = set()
        self._may_share_ranks = is_possible(world_size + 1)  # there are more processes than ranks
        process = self._store.add(f"readers/{rank}", 1) - 1 if self._may_share_ranks else 0
        self._key = f"count/{rank}/{process}"
        self._count, self._ran_out = 0, False  # as this rank last told them
        self._highest_count = 0  # that any rank is known to have
        self._steps, self._is_over = 0, False
        self._closing = threading.Event()
        self._heartbeat = threading.Thread(target=_beat, args=(self._store, rank, self._closing), daemon=True)
        self._write(0, _READING)
        self._heartbeat.start()

    @property
    def _open_store(self) -> internals.Store:
        if self._store is None:
            raise RuntimeError(
                "Ranks can agree on only one iteration of a loader at a time, and a later one has begun."
            )
        return self._store

    def _write(self, count: int, status: str) -> None:
        self._open_store.set(self._key, f"{count} {status}")

    def tell(self, count: int, ended: bool) -> None:
        """Tell the others that this rank has `count` batches so far and, if it has `ended`, no more."""
        if (count, ended) != (self._count, self._ran_out):
            self._count, self._ran_out, self._highest_count = count, ended, max(self._highest_count, count)
            self._write(count, _RAN_OUT if ended else _READING)

    def takes_step(self, step: int) -> bool:
        """Return whether any rank has a batch for this step. A rank that has one itself gets the answer at once."""
        if step >= self._highest_count:
            self._others = self._wait(step, self._others, (_RAN_OUT, _DONE))
        self._is_over = step >= self._highest_count
        self._steps = step + (not self._is_over)
        if self._is_over and self._rank == 0:  # its process may hold the store, and must not exit under the others
            self._write(self._count, _DONE)
            self._wait(step, list(range(self._world_size)), (_DONE,))
        return not self._is_over

    def _wait(self, step: int, ranks: list[int], statuses: tuple[str, ...]) -> list[int]:
        """Wait until some rank has a batch for `step`, or all of `ranks` have one of `statuses`.

        Returns the ranks that were not seen with such a status.
        """
        began = checked = time.monotonic()
        beats: dict[int, tuple[bytes, float]] = {}
        while ranks:
            asked = ranks[:_ASKED_AT_ONCE]
            told = self._told(asked)
            self._highest_count = max(self._highest_count, *(count for count, _ in told.values()))
            awaited = [rank for rank, (_, status) in told.items() if status not in statuses]
            ranks = awaited + ranks[_ASKED_AT_ONCE:]
            if step < self._highest_count:
                break
            if left := [rank for rank in awaited if told[rank][1] == _LEFT]:
                raise self._error(step, f"rank {left[0]} has left its loop, or met an error")
            if not awaited:
                continue
            now = time.monotonic()
            if now - checked > SILENCE_SECONDS / _BEATS:
                checked = now
                self._require_alive(step, awaited, beats)
            if now - began > self._timeout:
                cause = f"rank {awaited[0]} has not come as far in the process group's timeout of {self._timeout:g} s"
                raise self._error(step, f"{cause}. One of the two may have had an iteration that the other has not")
            time.sleep(min(max((now - began) / 8, _SHORTEST_SLEEP), _LONGEST_SLEEP))
        return ranks

    def _require_alive(self, step: int, ranks: list[int], beats: dict[int, tuple[bytes, float]]) -> None:
        """Raise if one of `ranks` has stopped its heartbeat. A rank that has had none yet may not have begun.

        `beats` is where the caller keeps each rank's latest heartbeat, and when it was first seen.
        """
        now = time.monotonic()
        for rank, beat in zip(ranks, self._read([f"beat/{rank}" for rank in ranks], "0"), strict=True):
            if beat == b"0" or beats.get(rank, (None,))[0] != beat:
                beats[rank] = beat, now
            elif now - beats[rank][1] > SILENCE_SECONDS:
                raise self._error(
                    step, f"rank {rank} has died or left its loop: it has been silent for {SILENCE_SECONDS:g} s"
                )

    def _told(self, ranks: list[int]) -> dict[int, tuple[int, str]]:
        """Return the count and the status that each of these ranks has written."""
        processes = [b"1"] * len(ranks)
        if self._may_share_ranks:
            processes = self._read([f"readers/{rank}" for rank in ranks], "0")
        keys = {
            f"count/{rank}/{process}": rank
            for rank, count in zip(ranks, processes, strict=True)
            for process in range(max(int(count), 1))
        }
        told: dict[int, tuple[int, str]] = {}
        for rank, text in zip(keys.values(), self._read(list(keys), f"0 {_READING}"), strict=True):
            count, status = text.decode().split()
            most, earlier = told.get(rank, (0, status))
            told[rank] = max(most, int(count)), min(earlier, status, key=_PRECEDENCE.index)
        return told

    def _read(self, keys: list[str], default: str) -> list[bytes]:
        store = self._open_store
        if new := [key for key in keys if key not in self._existing_keys]:
            if not store.check(new):  # reading a key that is missing would block
                for key in new:
                    store.compare_set(key, "", default)
            self._existing_keys.update(new)
        return list(store.multi_get(keys))

    def _error(self, step: int, cause: str) -> RuntimeError:
        waits = f"Rank {self._rank} has run out of data at step {step} and waits to hear whether the epoch goes on"
        return RuntimeError(f"{waits}, but {cause}. {_ADVICE}")

    def close(self, failed: bool = False) -> None:
        """Tell the others that this rank takes no more steps. After a peek, it can join the same agreement again."""
        if self._store is None or os.getpid() != self._process:
            return
        self._closing.set()
        with suppress(RuntimeError):  # the store is gone
            if is_peek(self._steps) and not (self._is_over or failed):
                self._write(self._steps, _READING)
                if _iterations[self._name] == self._number + 1:
                    _iterations[self._name] -= 1
            else:
                self._write(self._count, _DONE if self._ran_out else _LEFT)
        self._store = None
        if self._heartbeat is not threading.current_thread():
            self._heartbeat.join(1)


def _beat(store: internals.Store, rank: int, closing: threading.Event) -> None:
    with suppress(RuntimeError):  # the thread that iterates will meet the same error
        for beat in itertools.count(1):
            store.set(f"beat/{rank}", str(beat))
            if closing.wait(SILENCE_SECONDS / _BEATS):
                return


class Activity(NamedTuple):
    """How much a process has used its loader. Of those that share a rank, the greatest is the one that reads."""

    has_read: bool
    has_loaded: bool  # a state
    epoch: int  # from `set_epoch`, or -1
    batches: int  # since that epoch was set


def gather_states(
    state: dict[str, Any], data: object, rank: int, activity: Activity, group: dist.ProcessGroup | None
) -> list[dict[str, Any]]:
    """Return the stored state of each rank, given this one's. This is a collective of `group`, if there is any.

    Processes that read as one rank must have equal `data`, which says what they read.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return [state]
    processes: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(processes, (rank, activity, data, state), group)
    return _most_active_states(processes)


def _most_active_states(processes: list[tuple[int, Activity, Any, dict[str, Any]]]) -> list[dict[str, Any]]:
    chosen: dict[int, tuple[Any, dict[str, Any]]] = {}
    for rank, activity, data, state in sorted(processes, key=lambda process: process[1], reverse=True):
        chosen_data, _ = chosen.setdefault(rank, (data, state))
        if activity.has_read and data != chosen_data:
            cause = f"Several processes read as rank {rank}, but not the same data in the same way."
            raise ValueError(f"{cause} Pass group= with those that share a dataset, or save each one's state_dict().")
    return [state for _, (_, state) in sorted(chosen.items())]


class OrderCheck:
    """Finds out, with no collective, whether all ranks read in the same way, so that one's state fits the others.

    Two things decide a rank's order and may differ among ranks: its number of workers and, until `set_epoch` is called,
    how often it has iterated. Each rank writes them to the store when an iteration starts.
    """

    def __init__(self, common: CommonState, rank: int, iteration: int | None) -> None:
        """`iteration` is None where it has no effect on the order."""
        self.iteration = iteration
        self._name = "/".join(["torch_tfrecord/order", *common.identities, str(common.world_size)])
        self._keys = [str(other) for other in range(common.world_size)]
        self._value = f"{common.workers} {iteration}"
        self._known_alike = common.world_size == 1
        if self._has_store():
            with suppress(RuntimeError):  # the store is gone, and reading can do without it
                internals.group_store(self._name).set(str(rank), self._value)

    def _has_store(self) -> bool:
        return len(self._keys) > 1 and is_possible(len(self._keys))

    def all_ranks_alike(self) -> bool | None:
        """Return whether all ranks' latest iterations match this one, or None if not all ranks have said."""
        if self._known_alike:
            return True
        if not self._has_store():
            return None
        with suppress(RuntimeError):
            store = internals.group_store(self._name)
            if store.check(self._keys):
                self._known_alike = set(store.multi_get(self._keys)) == {self._value.encode()}
                return self._known_alike
        return None
