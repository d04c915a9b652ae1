"""All that the stages know of their surroundings. It is found out once, and they never look at their callers.

What a chain needs from a stage.
"""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, DataError, printable
from torch_tfrecord.formats.base import Source
from torch_tfrecord.order.assignment import ASSIGNED, Epoch
from torch_tfrecord.order.shares import ReaderId
from torch_tfrecord.order.starts import Demand
from torch_tfrecord.padding import Padding
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.chunk import Chunk, Chunks, State
from torch_tfrecord.threads import Background, may_wait


class EarlierLayouts(NamedTuple):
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
class Context:
    reader_id: ReaderId
    epoch: Epoch
    batch_size: int = 1  # workers get their items in whole multiples of it
    preceding: int = 0  # items that this rank has had from other datasets
    collated: bool = False  # the items will only be stacked, `batch_size` at a time
    borrowed: bool = False  # the state is that of another rank
    unpadded: bool = False  # no reader makes up for having fewer records than another: the loader evens the ranks out
    repeating: bool = False  # all the items are repeats, with which it does that
    timed: bool = False  # the loader has a timeout, so no batch may wait for the work on later ones
    earlier_layouts: EarlierLayouts | None = None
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
    phase: int = ASSIGNED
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
        shards = self.sources[int(origin[origins.DATASET])].format.shards
        return shards[int(origin[origins.SHARD])].path


Upstream: TypeAlias = Callable[[Context, State], Chunks]


class Stage(ABC):
    """Describes a step of a chain, and never changes. All that an iteration needs lives in `open`."""

    name: ClassVar[str]  # of the method that adds it
    keeps_count: ClassVar[bool] = True  # the number of its items follows from the number that it gets
    keeps_columns: ClassVar[bool] = False
    drops_inputs: ClassVar[bool] = False  # it may give nothing for long stretches of them
    makes_items: ClassVar[bool] = False  # anew, so they may lack their inputs' keys
    makes_batches: ClassVar[bool] = False
    ends_batches: ClassVar[bool] = False  # its items count as samples, whatever it is given

    @abstractmethod
    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        """The chunks that follow `state`. A stage that needs no state of its own passes it on."""

    def setting(self) -> dict[str, Any]:
        """What must stay the same for a state to fit. With none, the stage itself may come or go."""
        return {}

    @property
    def label(self) -> str:
        """As the user asked for it."""
        return f"{self.name}()"

    def padding_after(self, padding: Padding) -> Padding:
        return padding

    def for_short_epochs(self) -> Stage:
        """The same stage, where an epoch may stop before its input does."""
        return self

    def length(self, count: int) -> int:
        return count

    @property
    def group(self) -> int:
        """How many items it makes one of, where that is a set number."""
        return 1

    @property
    def one_for_each_record(self) -> bool:
        """Whether the records' count is a fair size for an epoch of its samples."""
        return self.keeps_count

    @property
    def reorders(self) -> bool:
        return False

    @property
    def ends_short(self) -> bool:
        """Whether it keeps the order, and the end of its input leaves its last item short."""
        return False

    @property
    def random(self) -> bool:
        """Whether it uses `context.key`."""
        return self.reorders


def spell(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__) if callable(value) else repr(value)


def spelled(name: str, *arguments: Any, **keywords: Any) -> str:
    """A call, for a `repr`. Keywords that are None or False are left out."""

    given = [f"{key}={spell(value)}" for key, value in keywords.items() if value is not None and value is not False]
    return f"{name}({', '.join([*map(spell, arguments), *given])})"


class NothingKept(DataError):
    pass


def without_empty(chunks: Iterable[Chunk], cause: str) -> Chunks:
    """For a stage that may leave items out. An endless stream in which it leaves out all would hang."""
    kept = latest = -1.0  # the sweeps of the last item, and of the last chunk
    for chunk in chunks:
        # Chunks that were cut from one share its sweeps, so only a new value shows that all before it have been seen.
        if not chunk.size and chunk.sweeps != latest and latest > kept + 1:
            raise NothingKept(f"No record gets past {cause}, so the dataset cannot fill its epoch. Check it.")
        if chunk.size or kept < 0:
            kept = chunk.sweeps
        latest = chunk.sweeps
        if chunk.size:
            yield chunk
