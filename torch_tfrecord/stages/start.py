"""Finding a fair place to start, where a filter drops a long stretch of the records, as of data that is stored sorted.

Every epoch that started within such a stretch would begin with the same records: those that follow it. So a reader
that finds nothing at its start tries another. The place that it settles on is part of its state.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace

from torch_tfrecord.stages.chunk import Chunks, State
from torch_tfrecord.stages.job import Job, Running
from torch_tfrecord.stages.stage import Stage, Upstream

_ATTEMPTS = 24


class _NothingHere(Exception):
    pass


class Gap:
    """Counts the inputs that a stage drops before it keeps its first, and gives up after `job.patience` of them."""

    def __init__(self, job: Job) -> None:
        self.left = job.patience  # 0 once there is nothing more to watch

    def note(self, dropped: int, then_kept: bool) -> None:
        if 0 < self.left <= dropped:
            raise _NothingHere
        self.left = 0 if then_kept else max(self.left - dropped, 0)


@dataclass(frozen=True)
class FairStart(Stage):
    """Stands after the last stage that may drop its inputs. `patience` gives 0 for a reader whose start is fixed."""

    patience: Callable[[Job], int]

    name = "start"

    def open(self, job: Job, upstream: Upstream, state: State) -> Chunks:
        patience = 0 if state else self.patience(job)
        for attempt in range(_ATTEMPTS if patience else 0):
            with closing(Running()) as running:
                try:
                    yield from upstream(replace(job, attempt=attempt, patience=patience, running=running), None)
                    return
                except _NothingHere:  # only ever before the first item
                    continue
        yield from upstream(job, state)
