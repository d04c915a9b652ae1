"""States across ranks: gathering them all, and finding out whether one of them speaks for the others."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from torch_tfrecord.loader import agreement
from torch_tfrecord.loader.state import Common, LoaderState, parse_states
from torch_tfrecord.tensors import internals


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

    def __init__(self, common: Common, rank: int, lap: int | None) -> None:
        self._name = "/".join(["torch_tfrecord/order", *common.identities, str(common.world_size)])
        self._keys = [str(other) for other in range(common.world_size)]
        self.lap, self._own, self._is_shared = lap, f"{common.workers} {lap}", common.world_size == 1
        if self._has_store():
            with suppress(RuntimeError):  # the store is gone, and reading can do without it
                internals.group_store(self._name).set(str(rank), self._own)

    def _has_store(self) -> bool:
        return len(self._keys) > 1 and agreement.is_possible(len(self._keys))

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
