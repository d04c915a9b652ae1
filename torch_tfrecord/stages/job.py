"""All that the stages know of their surroundings. It is found out once, and they never look at their callers."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, DataError, printable
from torch_tfrecord.formats.base import Source
from torch_tfrecord.order.assignment import OWN, Epoch
from torch_tfrecord.order.shares import Seat
from torch_tfrecord.order.starts import Demand
from torch_tfrecord.padding import Padding
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.chunk import Chunk, Chunks
from torch_tfrecord.threads import Background, may_wait


class Past(NamedTuple):
    """The earlier layouts of an epoch that was resumed on another."""

    changes: int
    items_left: int | None  # of the epoch's size, when the last of them ended
    layouts: list[list[dict[str, Any]]]  # for each dataset: see order/owed.py


class Running:
    """The threads and the open stages of one iteration."""

    def __init__(self) -> None:
        self.backgrounds: list[Background] = []
        self.stages: list[Chunks] = []
        self._branches: list[Running] = []

    def branch(self) -> Running:
        """A part that is closed with the whole, or sooner by itself."""
        self._branches.append(Running())
        return self._branches[-1]

    def _with_branches(self) -> list[Running]:
        return [self, *(one for branch in self._branches for one in branch._with_branches())]

    def close_with(self, owner: object) -> None:
        """Close when `owner` is dropped. Until then the garbage collector cannot close the stages one by one."""
        weakref.finalize(owner, self.close)

    def close(self) -> None:
        if not may_wait():  # the garbage collector may have caught this thread with a lock that closing needs
            threading.Thread(target=self.close, daemon=True).start()
            return
        parts = self._with_branches()
        for background in reversed([one for part in parts for one in part.backgrounds]):  # a mix waits for its parts
            background.stop()
        for stage in [one for part in reversed(parts) for one in part.stages]:
            with suppress(ValueError):  # another thread is inside it, and has just been told to stop
                stage.close()


@dataclass(frozen=True)
class Job:
    seat: Seat
    epoch: Epoch
    batch_size: int = 1  # workers get their items in whole multiples of it
    preceding: int = 0  # items that this rank has had from other datasets
    collated: bool = False  # the items will only be stacked, `batch_size` at a time
    borrowed: bool = False  # the state is that of another rank
    unpadded: bool = False  # no reader makes up for having fewer records than another: the loader evens the ranks out
    repeating: bool = False  # all the items are repeats, with which it does that
    timed: bool = False  # the loader has a timeout, so no batch may wait for the work on later ones
    past: Past | None = None
    sources: tuple[Source, ...] = ()
    # Takes a dataset's number and how many of its records were skipped. Returns how many the whole rank has skipped.
    report_skipped: Callable[[int, int], int] = lambda dataset, count: count
    running: Running = field(default_factory=Running)

    # Stages tell the stages before them these.
    background: Background = field(default_factory=lambda: Background(0))
    key: int = 0  # of the stage's random numbers
    dataset: int = 0  # the number of the first among `sources` that feeds the stage
    own_sources: tuple[Source, ...] = ()  # all those that do
    head_start: int = 0  # items that earlier epochs of a mix have had
    demand: Demand = field(default_factory=Demand)
    phase: int = OWN
    attempt: int = 0  # see start.py for these two
    patience: int = 0
    holds_many: bool = False  # a later stage makes many items of each
    pad: Mapping[str, Any] | None = None  # of the batches or packed rows to come
    # Raises if these items could not be joined by the stage to come. A mix tries it on the first item of each part.
    try_joining: Callable[[list[Chunk]], object] | None = None
    padding: Padding | None = None  # of the chain up to a function, unless that makes batches of batches

    def describe(self, origin: Array) -> str:
        return f"{printable(self._path(origin))}, record {origin[origins.NUMBER]}"

    def locate(self, table: Array, bad: BadRow) -> DataError:
        origin = table[bad.row]
        return bad.kind(bad.cause, path=self._path(origin), record=int(origin[origins.NUMBER]))

    def _path(self, origin: Array) -> str:
        shards = self.sources[int(origin[origins.DATASET])].codec.shards
        return shards[int(origin[origins.SHARD])].path
