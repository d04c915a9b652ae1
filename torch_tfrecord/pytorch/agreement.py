"""How ranks that have different numbers of batches end an epoch at the same step.

Each rank writes to the process group's store how many batches of its own it has had, and when it has no more. That
takes no reply, so a rank that has batches never waits. A rank that has run out reads the others' counts, and takes
another step for as long as any of them is higher. No collective runs, so it works alike with NCCL and with gloo.

Under tensor or pipeline parallelism several processes may read as one rank. Each has a key of its own, and the rank is
as far as the furthest of them.

States across ranks: gathering them all, and finding out whether one of them speaks for the others.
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

from torch_tfrecord.pytorch.state import Common, LoaderState, parse_states
from torch_tfrecord.tensors import internals

SILENCE_SECONDS = 30.0  # after which a rank that no longer gives signs of life counts as dead
_BEATS = 15  # such signs in that time
_ASKED_AT_ONCE = 64
_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.0001, 0.05
# A rank has batches of its own; has run out of them; needs the store no more; or has gone before it ran out.
_READING, _RAN_OUT, _DONE, _LEFT = "reading", "out", "done", "left"
# What counts for a rank whose processes differ: one may have only peeked, and one may still need the store.
_PRECEDENCE = (_RAN_OUT, _DONE, _READING, _LEFT)
_ADVICE = 'All ranks must iterate over the loader together, and leave the loop together. Or pass remainder="keep".'
_iterations = Counter[tuple[str, int]]()  # by name and rank, that this process has joined


def is_possible(world_size: int) -> bool:
    """Whether there is a process group that can hold so many data-parallel ranks."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() >= world_size


class Agreement:
    """One rank's part in one iteration. The ranks' iterations are matched by their `name`, and then by their order."""

    def __init__(self, name: str, rank: int, world_size: int) -> None:
        self._name, self._rank, self._process = (name, rank), rank, os.getpid()
        self._number = _iterations[self._name]
        _iterations[self._name] += 1
        self._store: internals.Store | None = internals.group_store(f"torch_tfrecord/{name}/{self._number}")
        self._timeout: float = self._store.timeout.total_seconds()  # type: ignore[attr-defined]
        self._others = [(rank + step) % world_size for step in range(1, world_size)]  # that may not have ended
        self._world_size = world_size
        self._known: set[str] = set()  # keys that exist
        self._may_share = is_possible(world_size + 1)
        self._key = f"count/{rank}/{self._store.add(f'readers/{rank}', 1) - 1 if self._may_share else 0}"
        self._own, self._ended, self._most = 0, False, 0
        self._steps, self._is_over = 0, False
        self._silent = threading.Event()
        self._heart = threading.Thread(target=_beat, args=(self._store, rank, self._silent), daemon=True)
        self._write(0, _READING)
        self._heart.start()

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
        """This rank has `count` batches of its own so far, and perhaps no more."""
        if (count, ended) != (self._own, self._ended):
            self._own, self._ended, self._most = count, ended, max(self._most, count)
            self._write(count, _RAN_OUT if ended else _READING)

    def takes_step(self, step: int) -> bool:
        """Whether any rank has a batch of its own for this step. A rank that has one itself gets the answer at once."""
        if step >= self._most:
            self._others = self._wait(step, self._others, (_RAN_OUT, _DONE))
        self._is_over = step >= self._most
        self._steps = step + (not self._is_over)
        if self._is_over and self._rank == 0:  # its process may hold the store, and must not exit under the others
            self._write(self._own, _DONE)
            self._wait(step, list(range(self._world_size)), (_DONE,))
        return not self._is_over

    def _wait(self, step: int, ranks: list[int], statuses: tuple[str, ...]) -> list[int]:
        """Until a rank has that step, or all these ranks have one of these statuses. Returns those that may not."""
        began = checked = time.monotonic()
        beats: dict[int, tuple[bytes, float]] = {}
        while ranks:
            asked = ranks[:_ASKED_AT_ONCE]
            told = self._told(asked)
            self._most = max(self._most, *(count for count, _ in told.values()))
            going = [rank for rank, (_, status) in told.items() if status not in statuses]
            ranks = going + ranks[_ASKED_AT_ONCE:]
            if step < self._most:
                break
            if left := [rank for rank in going if told[rank][1] == _LEFT]:
                raise self._error(step, f"rank {left[0]} has left its loop, or met an error")
            if not going:
                continue
            now = time.monotonic()
            if now - checked > SILENCE_SECONDS / _BEATS:
                checked = now
                self._require_alive(step, going, beats)
            if now - began > self._timeout:
                cause = f"rank {going[0]} has not come as far in the process group's timeout of {self._timeout:g} s"
                raise self._error(step, f"{cause}. One of the two may have had an iteration that the other has not")
            time.sleep(min(max((now - began) / 8, _SHORTEST_SLEEP), _LONGEST_SLEEP))
        return ranks

    def _require_alive(self, step: int, ranks: list[int], beats: dict[int, tuple[bytes, float]]) -> None:
        """`beats` has each rank's last sign of life, and since when. One that has given none may not have begun."""
        now = time.monotonic()
        for rank, beat in zip(ranks, self._read([f"beat/{rank}" for rank in ranks], "0"), strict=True):
            if beat == b"0" or beats.get(rank, (None,))[0] != beat:
                beats[rank] = beat, now
            elif now - beats[rank][1] > SILENCE_SECONDS:
                raise self._error(
                    step, f"rank {rank} has died or left its loop: it has been silent for {SILENCE_SECONDS:g} s"
                )

    def _told(self, ranks: list[int]) -> dict[int, tuple[int, str]]:
        """Each rank's count and status."""
        readers = self._read([f"readers/{rank}" for rank in ranks], "0") if self._may_share else [b"1"] * len(ranks)
        keys = {
            f"count/{rank}/{reader}": rank
            for rank, count in zip(ranks, readers, strict=True)
            for reader in range(max(int(count), 1))
        }
        told: dict[int, tuple[int, str]] = {}
        for rank, text in zip(keys.values(), self._read(list(keys), f"0 {_READING}"), strict=True):
            count, status = text.decode().split()
            most, earlier = told.get(rank, (0, status))
            told[rank] = max(most, int(count)), min(earlier, status, key=_PRECEDENCE.index)
        return told

    def _read(self, keys: list[str], default: str) -> list[bytes]:
        store = self._open_store
        if new := [key for key in keys if key not in self._known]:
            if not store.check(new):  # reading a key that is missing would block
                for key in new:
                    store.compare_set(key, "", default)
            self._known.update(new)
        return list(store.multi_get(keys))

    def _error(self, step: int, cause: str) -> RuntimeError:
        waits = f"Rank {self._rank} has run out of data at step {step} and waits to hear whether the epoch goes on"
        return RuntimeError(f"{waits}, but {cause}. {_ADVICE}")

    def close(self, failed: bool = False) -> None:
        """A look at the first batch does not count as an iteration, since one rank alone may take it."""
        if self._store is None or os.getpid() != self._process:
            return
        self._silent.set()
        with suppress(RuntimeError):  # the store is gone
            if self._steps <= 1 and not (self._is_over or failed):
                self._write(self._steps, _READING)
                if _iterations[self._name] == self._number + 1:
                    _iterations[self._name] -= 1
            else:
                self._write(self._own, _DONE if self._ended else _LEFT)
        self._store = None
        if self._heart is not threading.current_thread():
            self._heart.join(1)


def _beat(store: internals.Store, rank: int, silent: threading.Event) -> None:
    with suppress(RuntimeError):  # the rank's own thread will meet the same error
        for beat in itertools.count(1):
            store.set(f"beat/{rank}", str(beat))
            if silent.wait(SILENCE_SECONDS / _BEATS):
                return


class Activity(NamedTuple):
    """Of the processes that share a data-parallel rank, the one with the greatest is the one that reads."""

    has_read: bool
    has_loaded: bool
    epoch: int  # that is set, or -1
    batches: int  # since that was set


def gathered(state: LoaderState, rank: int, activity: Activity, group: dist.ProcessGroup | None) -> LoaderState:
    """The whole job's state. This is a collective of the group."""
    is_loaded = activity.has_loaded and not activity.has_read  # then it is as whole as it was when it was saved
    if dist.is_available() and dist.is_initialized():
        processes: list[Any] = [None] * dist.get_world_size(group)
        data = state.common.identities, state.common.setting
        dist.all_gather_object(processes, (rank, activity, data, state.as_dict()), group)
        state = parse_states(_readers_states(processes))
    if state.midway and not (state.has_all_ranks or is_loaded):
        cause = f"all_ranks=True needs a process group that holds all {state.common.world_size} ranks."
        raise ValueError(f"{cause} Without one, save each rank's state_dict(), and load a list of them.")
    return state


def _readers_states(processes: list[tuple[int, Activity, Any, dict[str, Any]]]) -> list[dict[str, Any]]:
    readers: dict[int, tuple[Any, dict[str, Any]]] = {}
    for rank, activity, data, state in sorted(processes, key=lambda process: process[1], reverse=True):
        readers_data, _ = readers.setdefault(rank, (data, state))
        if activity.has_read and data != readers_data:
            cause = f"Several processes read as rank {rank}, but not the same data in the same way."
            raise ValueError(f"{cause} Pass group= with those that share a dataset, or save each one's state_dict().")
    return [state for _, (_, state) in sorted(readers.items())]


class Order:
    """What decides a rank's order and may differ among ranks: its workers and, until `set_epoch` is called, how often
    it has iterated. Ranks leave that in the process group's store, so one can compare itself with no collective."""

    def __init__(self, common: Common, rank: int, iteration: int | None) -> None:
        self._name = "/".join(["torch_tfrecord/order", *common.identities, str(common.world_size)])
        self._keys = [str(other) for other in range(common.world_size)]
        self.iteration, self._own, self._is_shared = iteration, f"{common.workers} {iteration}", common.world_size == 1
        if self._has_store():
            with suppress(RuntimeError):  # the store is gone, and reading can do without it
                internals.group_store(self._name).set(str(rank), self._own)

    def _has_store(self) -> bool:
        return len(self._keys) > 1 and is_possible(len(self._keys))

    def is_shared(self) -> bool | None:
        """Whether all ranks' latest iterations have this order. None if not all have said."""
        if self._is_shared or not self._has_store():
            return self._is_shared or None
        with suppress(RuntimeError):
            store = internals.group_store(self._name)
            if store.check(self._keys):
                self._is_shared = set(store.multi_get(self._keys)) == {self._own.encode()}
                return self._is_shared
        return None
