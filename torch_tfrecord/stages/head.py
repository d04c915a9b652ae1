"""`Head`, the base class of what a pipeline starts with: `Read` for one dataset, `Mix` and `EvenMix` for several."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from torch_tfrecord.features import Features
from torch_tfrecord.formats.base import Source
from torch_tfrecord.order.assignment import Assignment
from torch_tfrecord.order.shares import Rules
from torch_tfrecord.padding import Padding
from torch_tfrecord.stages.base import Context, Stage
from torch_tfrecord.stages.chunk import Chunks, State
from torch_tfrecord.stages.fair_start import StartSearch


class ReadOptions(Protocol):
    """What can be asked about each dataset under a head. `Read` has it all, and explains it."""

    @property
    def source(self) -> Source: ...
    @property
    def rules(self) -> Rules: ...
    @property
    def padding(self) -> Padding: ...
    @property
    def skip_errors(self) -> bool: ...
    @property
    def remainder_chosen(self) -> bool: ...
    def estimated_records(self, context: Context) -> int: ...


class Head(ABC):
    """Makes a pipeline's first items, and knows how many an epoch has. Like a stage, it is a frozen dataclass.

    A pipeline learns all that it knows of its head from the members below.
    """

    gives_records: ClassVar[bool]  # whether each item is one record of one dataset, and the chunks hold columns
    how_to_count: ClassVar[str]  # what an error tells the user where `total` is not known

    if TYPE_CHECKING:  # Each head has some of these as dataclass fields, which real properties would get in the way of.

        @property
        def seed(self) -> int: ...
        @property
        def threads(self) -> int | None: ...
        @property
        def endless(self) -> bool: ...
        @property
        def epoch_size(self) -> int | None: ...
        @property
        def padding(self) -> Padding: ...

    @abstractmethod
    def open(self, context: Context, state: State) -> Chunks:
        """Return the chunks from `state` on, as `Stage.open` does."""

    @abstractmethod
    def setting(self) -> dict[str, Any]:
        """Return what must stay the same for a stored state to fit, as `Stage.setting` does."""

    @abstractmethod
    def is_seekable(self, reordered: bool) -> bool:
        """Whether `state_at` can be asked. `reordered` says that a later stage reorders items."""

    @abstractmethod
    def state_at(self, context: Context, count: int) -> State:
        """Work out the state after `count` items, without reading."""

    # What it reads

    @property
    @abstractmethod
    def reads(self) -> tuple[ReadOptions, ...]:
        """All datasets under this head, in the order of their numbers."""

    @property
    def unchanged_reads(self) -> tuple[ReadOptions, ...]:
        """Those of them whose samples leave the head one by one, as their specs describe them."""
        return self.reads

    @abstractmethod
    def assignments(self, context: Context) -> list[Assignment]:
        """Return which records this reader gets of each of those datasets."""

    @abstractmethod
    def start_search(self, context: Context) -> StartSearch:
        """Return how many places `FairStart` may try to start at, and how long it tries each."""

    # What its items are

    @property
    def features(self) -> Features:
        """The specs that are known to describe the samples."""
        return dict(self.reads[0].source.format.features)

    @property
    def batched(self) -> bool:
        """Whether the items are batches already."""
        return False

    @property
    def item_size(self) -> int:
        """How many samples an item holds, where that is a set number."""
        return 1

    @property
    def inner_stages(self) -> tuple[Stage, ...]:
        """The stages of all pipelines under this head."""
        return ()

    # Their order

    @property
    @abstractmethod
    def shuffles(self) -> bool:
        """Whether every dataset under this head is shuffled."""

    @property
    @abstractmethod
    def varies_by_epoch(self) -> bool:
        """Whether the items or their order depend on the epoch."""

    @abstractmethod
    def in_step(self, reordered: bool) -> bool:
        """Whether one rank's state says where all ranks stand. `reordered` says that a later stage reorders items."""

    # Their number

    @property
    @abstractmethod
    def total(self) -> int | None:
        """How many items an epoch has over all ranks, before any repeats. None if that is unknown or endless."""

    @property
    def remainder(self) -> str:
        """What is done where the items do not divide among the ranks: a value of the option `remainder=`."""
        return "pad"

    @property
    def cycles(self) -> bool:
        """Whether it is a mix that reads its parts round and round, so that only an epoch size can end it."""
        return False

    @abstractmethod
    def repeat_cause(self) -> tuple[str, str] | None:
        """If an epoch may repeat items or leave some out, return an error's words for the cause and for the cure."""

    @abstractmethod
    def require_chosen_remainder(self, world_size: int) -> None:
        """Raise `ValueError` if records would be repeated to even out the ranks, and the user has not chosen that."""

    # Only a mix that gives each part once, from start to end, overrides these.

    @property
    def gives_whole_parts(self) -> bool:
        """Whether each part evens out the ranks for itself, so that the pipeline must not do so again."""
        return False

    @property
    def uneven_stage(self) -> str | None:
        """The label of the first stage in such a part that leaves the number of items unknown."""
        return None

    @property
    def has_sized_part(self) -> bool:
        """Whether such a part counts its items up to an epoch size of its own."""
        return False

    def reader_length(self, context: Context) -> int | None:
        """Return how many items such parts give one reader together. None for any other head."""
        return None

    # Changed copies

    @abstractmethod
    def sized(self, size: int, uneven: bool) -> Head:
        """Return a copy whose epochs have `size` items. With `uneven`, that counts the items of a later stage."""

    @abstractmethod
    def cycled(self, seed: int, reordered: bool) -> Head:
        """Return an endless copy with another seed, for a mix. `reordered` is as in `in_step`."""

    @abstractmethod
    def for_streams(self, streams: int) -> Head:
        """Return the copy that each of so many streams runs: with its share of the buffers, and as on a disk."""

    @abstractmethod
    def shuffled(self) -> Head:
        """Return a copy with `shuffle_files` turned on, in each dataset where the user has not given that option."""
