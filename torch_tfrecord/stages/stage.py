"""What a chain needs from a stage."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, TypeAlias

from torch_tfrecord.errors import DataError
from torch_tfrecord.padding import Padding
from torch_tfrecord.stages.chunk import Chunk, Chunks, State
from torch_tfrecord.stages.job import Job

Upstream: TypeAlias = Callable[[Job, State], Chunks]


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
    def open(self, job: Job, upstream: Upstream, state: State) -> Chunks:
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
        """Whether it uses `job.key`."""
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
