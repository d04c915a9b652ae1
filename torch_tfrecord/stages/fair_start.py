"""Finding a fair place to start, where a filter drops a long stretch of the records, as of data that is stored sorted.

Every epoch that started within such a stretch would begin with the same records: those that follow it. So a reader
that finds nothing at its start tries another. The place that it settles on is part of its state.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch_tfrecord.stages.base import Context, Stage, Upstream
from torch_tfrecord.stages.chunk import Chunks, State


class _NothingHere(Exception):
    pass


class Gap:
    """Counts the inputs that a stage drops before it keeps its first, and gives up after `context.patience` of them."""

    def __init__(self, context: Context) -> None:
        self.left = context.patience  # 0 once there is nothing more to watch

    def note(self, dropped: int, then_kept: bool) -> None:
        if 0 < self.left <= dropped:
            raise _NothingHere
        self.left = 0 if then_kept else max(self.left - dropped, 0)


class Search(NamedTuple):
    attempts: int = 1
    patience: int = 0  # inputs that may be dropped before a start is given up. The last attempt never gives up.


@dataclass(frozen=True)
class FairStart(Stage):
    """Stands after the last stage that may drop its inputs."""

    search: Callable[[Context], Search]

    name = "start"

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        if state:
            yield from upstream(context, state)
            return
        attempts, patience = self.search(context)
        first = context.attempt * attempts  # a mix around this may be searching too
        for attempt in range(first, first + attempts - 1):
            running = context.running.branch()
            try:
                yield from upstream(replace(context, attempt=attempt, patience=patience, running=running), None)
                return
            except _NothingHere:  # which only ever comes before the first item
                running.close()
        yield from upstream(replace(context, attempt=first + attempts - 1, patience=0), None)
