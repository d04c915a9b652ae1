"""`FairStart`, which tries another place to start an epoch at if a filter drops everything at the first.

An epoch that stops early starts at another place each time, so that every record gets its turn. But suppose that the
data is stored sorted by class, and a filter keeps only the last class. Nearly every epoch would start among dropped
records, run on to the head of that class, and deliver the same records. So a reader that finds nothing at its start
gives that place up and tries another. The attempt that it settles on is part of the head's state.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch_tfrecord.stages.base import Context, Stage, Upstream
from torch_tfrecord.stages.chunk import Chunks, State


class StartSearch(NamedTuple):
    """The limits of the search for a place to start at. The default is not to search."""

    attempts: int = 1  # how many places may be tried. The last is never given up.
    patience: int = 0  # a place is given up once so many inputs have been dropped, and none kept


@dataclass(frozen=True, repr=False)
class FairStart(Stage):
    """Opens its upstream again, at another place, whenever a `DropCounter` in it gives up.

    The pipeline puts it after the last stage that `drops_inputs`, where an epoch may stop early.
    """

    search: Callable[[Context], StartSearch]

    name = "start"

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        if state:
            yield from upstream(context, state)
            return
        attempts, patience = self.search(context)
        first = context.hints.attempt * attempts  # a mix around this pipeline may be searching too
        last = first + attempts - 1
        for attempt in range(first, last):
            running = context.running.branch()
            try:
                yield from upstream(
                    replace(context, running=running).with_hints(attempt=attempt, patience=patience), None
                )
                return
            except _NothingHere:  # which only ever comes before the first item
                running.close()
        yield from upstream(context.with_hints(attempt=last, patience=0), None)


class DropCounter:
    """Counts the inputs that a stage drops before it keeps one, and tells `FairStart` when they are too many."""

    def __init__(self, context: Context) -> None:
        self.left = context.hints.patience  # 0 if no search is going on, or once an input has been kept

    def add(self, dropped: int, then_kept: bool) -> None:
        """Count `dropped` inputs in a row. `then_kept` says that the input after them was kept."""
        if 0 < self.left <= dropped:
            raise _NothingHere
        self.left = 0 if then_kept else max(self.left - dropped, 0)


class _NothingHere(Exception):
    """Travels from a `DropCounter` to the `FairStart` after it."""
