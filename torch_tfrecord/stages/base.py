"""The base classes `Stage` and `Head`, of which a pipeline is made, and the `Context` in which they are opened."""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, DataError, printable
from torch_tfrecord.features import Features
from torch_tfrecord.formats.base import Source
from torch_tfrecord.order.assignment import Assignment, Demand
from torch_tfrecord.order.plan import SharedOrder
from torch_tfrecord.order.shares import ASSIGNED, Epoch, ReaderId
from torch_tfrecord.padding import Padding
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, State, StateAfter
from torch_tfrecord.threads import ThreadPool, may_wait

if TYPE_CHECKING:
    from torch_tfrecord.stages.read import Read

# Opens the stage before this one, and returns its chunks from the given state on.
Upstream: TypeAlias = Callable[["Context", State], Chunks]
# Returns a stage's state after so many of its items, without reading.
StateAt: TypeAlias = Callable[[int], State]


class Stage(ABC):
    """One step of a chain, such as `map` or `batch`.

    A stage is a frozen dataclass of the user's arguments, which all iterations and workers share. Whatever changes
    during an iteration is a local variable of `open`, the only method that a subclass must have.

    The pipeline works out lengths and epoch sizes without running a stage, from the traits below. Their defaults
    describe a stage that gives one item for each input, in the same order.
    """

    # The name of the `Chain` method that adds the stage. Errors and stored states use it.
    name: ClassVar[str]
    # Clear this if the number of items depends on the data (filter, pack). The chain then has no `len()`, and ranks
    # need `with_epoch_size()` or `tfr.DataLoader` to take equal numbers of steps.
    keeps_count: ClassVar[bool] = True
    # Set this if the stage may give nothing for an input (filter, flat_map). It must then report such inputs to a
    # `DropCounter`, so that a short epoch can start elsewhere if it meets many in a row: see `FairStart`.
    drops_inputs: ClassVar[bool] = False
    # Set this if it builds new items, which may lack their inputs' keys (flat_map, pack). They get "_valid" again.
    makes_items: ClassVar[bool] = False
    # Set this if each item is a batch (batch, bucket). A loader then refuses to batch them again.
    makes_batches: ClassVar[bool] = False
    # Set this if each item counts as one sample, even where the inputs were batches (flat_map).
    ends_batches: ClassVar[bool] = False
    # Set this if chunks that arrive as columns leave as columns (filter, pack). It only allows faster paths.
    keeps_columns: ClassVar[bool] = False
    # Set this if it `keeps_count`, and `state_at` is right for it (map, shuffle). `seek` then needs no replay.
    seekable: ClassVar[bool] = False

    @abstractmethod
    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        """Return a generator of the stage's chunks, from `state` on. The pipeline closes it.

        `upstream(context, upstream_state)` opens the stage before this one, and returns that stage's chunks. Every
        chunk that a stage yields has at least one item. A stage that drops items ensures that with `without_empty`.

        `state` is None at the start of an epoch. On a resume, it is what the `state_after` of one of this stage's
        chunks returned, and the stage must go on with exactly the item that followed.

        - A stage that remembers nothing passes `state` to `upstream`, and leaves its chunks' `state_after` as it is.
        - Any other stage nests upstream's state in its own, as in `{"taken": 3, "upstream": ...}`, and takes the two
          apart again here. It also needs a `setting`.
        - A state never holds items. A stage that holds items back stores upstream's state from before them, and has
          them made again: see windows.py.
        - To drop items, wrap the chunk's `state_after` first, and call `chunk.kept` on the result.

        Each reader runs its own copy of a stage, over its own items. After a resume on another layout `state` is None,
        and the records that were not yet delivered come again. So a stage that counts its items starts again at 0.
        """

    def setting(self) -> dict[str, Any]:
        """Return the arguments on which the order or the state depends, as plain data.

        They are stored with a state, and a resume with other values is refused. A stage that returns nothing, as `map`
        does, may be added or removed between saving and resuming.
        """
        return {}

    @property
    def reorders(self) -> bool:
        """Whether items leave in another order than they came in. Repeats are then kept out of this stage."""
        return False

    @property
    def random(self) -> bool:
        """Whether the stage makes random numbers, which must all come from `context.key`."""
        return self.reorders

    @property
    def joins_items(self) -> bool:
        """Whether several inputs go into one item, so that the last item may come out short (batch, pack)."""
        return self.makes_batches

    @property
    def group(self) -> int:
        """How many inputs go into one item, if that is a set number such as a batch's size. Otherwise 1."""
        return 1

    @property
    def selects_by(self) -> tuple[str, ...] | None:
        """If the stage only drops items, and is known to look at nothing but some keys: those keys."""
        return None

    def length(self, count: int) -> int:
        """Return how many items `count` inputs make. Only a stage that `keeps_count` is asked."""
        return count

    def padding_after(self, padding: Padding) -> Padding:
        """Return how the keys of the stage's items are padded, given how those of its inputs are."""
        return padding

    def features_after(self, features: Features) -> Features:
        """Return the specs that are known to describe the stage's samples, given those of its inputs."""
        return features

    def for_short_epochs(self) -> Stage:
        """Return the stage to run instead where an epoch may stop before the input ends."""
        return self

    def for_streams(self, streams: int) -> Stage:
        """Return the stage that each of so many streams runs. One that holds many items divides them."""
        return self

    def state_at(self, context: Context, count: int, inputs: int | None, upstream_at: StateAt) -> State:
        """Work out the state after `count` items, of `inputs` in all. Only a `seekable` stage is asked."""
        return upstream_at(count)

    @property
    def at_most_one_per_input(self) -> bool:
        """Whether each input is at most one sample of the output, so that the records' count is a fair epoch size."""
        return self.keeps_count or (self.drops_inputs and not self.makes_items)

    @property
    def label(self) -> str:
        """What errors call the stage: the method or option with which the user asked for it."""
        return f"{self.name}()"

    def __repr__(self) -> str:
        """The call that adds the stage, for the chain's `repr`. A stage with arguments shows them by `call_repr`."""
        return f"{self.name}()"


class StartSearch(NamedTuple):
    """The limits of the search for a place to start at. The default is not to search."""

    attempts: int = 1  # how many places may be tried. The last is never given up.
    patience: int = 0  # a place is given up once so many inputs have been dropped, and none kept


class Head(ABC):
    """Makes a pipeline's first items, and knows how many an epoch has: `Read` for one dataset, a mix for several.

    Like a stage, it is a frozen dataclass. A pipeline learns all that it knows of its head from the members below.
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
    def reads(self) -> tuple[Read, ...]:
        """All datasets under this head, in the order of their numbers."""

    @property
    def unchanged_reads(self) -> tuple[Read, ...]:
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


class Hints(NamedTuple):
    """What later stages ask of the stages before them. A hint travels up to the head, unless a stage replaces it."""

    # From `EpochSize`: the reader's ASSIGNED records, or the REPEATED ones that make up for having too few.
    record_kind: int = ASSIGNED
    # From `FairStart`: which place to start at, and after how many dropped inputs to give it up. 0 means never.
    attempt: int = 0
    patience: int = 0
    # From `flat_map`: each item will become many, so it is probably large, and none should be made ahead.
    large_items: bool = False
    # From `batch`, `bucket` and `pack`: their `pad=`, and a function that raises if they could not join some items.
    # A mix calls it on the first item of each part.
    pad: Mapping[str, Any] | None = None
    try_joining: Callable[[list[Chunk]], object] | None = None


class Stacking(NamedTuple):
    """How a head's samples will be stacked in this process, with nothing done to them before."""

    size: int
    pad: Mapping[str, Any] | None = None


class EarlierLayouts(NamedTuple):
    """What was read of this epoch before it was resumed on another layout."""

    changes: int  # how often the layout has changed in this epoch
    items_left: int | None  # how much of the epoch's size was still to be delivered at the last change
    layouts: list[list[dict[str, Any]]]  # for each dataset, each layout and how far it got: see order/resizing.py


class AsStream(NamedTuple):
    """What a reader is told if it is a stream: see streams.py. None of it changes the stream's items."""

    orders: Sequence[SharedOrder]  # for each dataset
    ranks: int = 1  # the job's real number. The reader's own `world_size` is the number of streams.
    in_process: int = 1  # how many streams this process reads, which share its memory and threads
    trace: Callable[[Array], None] | None = None  # is shown the origins of all records that are read


class Running:
    """The thread pools and the open stages of one iteration, which are closed together."""

    def __init__(self) -> None:
        self.thread_pools: list[ThreadPool] = []
        self.stages: list[Chunks] = []
        self._branches: list[Running] = []

    def branch(self) -> Running:
        """Return a new `Running` that is closed with this one, and may also be closed sooner by itself."""
        self._branches.append(Running())
        return self._branches[-1]

    def close_with(self, owner: object) -> None:
        """Close when `owner` is dropped. Until then the garbage collector cannot close the stages one by one."""
        weakref.finalize(owner, self.close)

    def close(self) -> None:
        if not may_wait():  # the garbage collector may have caught this thread with a lock that closing needs
            threading.Thread(target=self.close, daemon=True).start()
            return
        branches = self._with_branches()
        # The newest pool stops first, because the threads of a mix wait for those of its parts.
        for pool in reversed([pool for branch in branches for pool in branch.thread_pools]):
            pool.close()
        for stage in [stage for branch in reversed(branches) for stage in branch.stages]:
            with suppress(ValueError):  # another thread is inside the generator, and has just been told to stop
                stage.close()

    def _with_branches(self) -> list[Running]:
        return [self, *(inner for branch in self._branches for inner in branch._with_branches())]


@dataclass(frozen=True)
class Context:
    """Which reader this is, in which epoch, and for what kind of loader. Stages know nothing else of their callers.

    The iterator or the loader makes one for each iteration. A mix adjusts a copy for each of its parts. A stage only
    reads it, and sends its wishes upstream by `with_hints`.
    """

    reader_id: ReaderId
    epoch: Epoch
    batch_size: int = 1  # a rank's items are divided among its workers in whole multiples of this
    preceding: int = 0  # how many items this rank has had from earlier parts, as in `a + b`
    collated: bool = False  # nothing will be done to the items but stacking them, `batch_size` at a time
    from_other_rank: bool = False  # the state to resume from was saved by another rank
    no_repeats: bool = False  # a reader that has too few items adds no repeats, since the loader evens out the ranks
    repeating: bool = False  # every item is a repeat, which the loader has asked for to even out the ranks
    timed: bool = False  # the loader has a timeout, so no batch may wait for the work on later ones
    earlier_layouts: EarlierLayouts | None = None
    stream: AsStream | None = None
    fills_to: int = 0  # if not 0, the reader's epoch size, which for a stream is rounded up to whole steps
    sources: tuple[Source, ...] = ()  # all datasets of the chain. A dataset's number is its place here.
    # Takes a dataset's number and how many of its records were skipped. Returns how many the whole rank has skipped.
    report_skipped: Callable[[int, int], int] = lambda dataset, count: count
    # Takes a dataset's number, of which a stage has kept nothing. Returns whether all the rank's readers have said so.
    report_nothing_kept: Callable[[int], bool] = lambda dataset: True
    running: Running = field(default_factory=Running)

    # These are filled in for each pipeline, by itself or by the mix that it is a part of.
    threads: ThreadPool = field(default_factory=lambda: ThreadPool(0))
    stacking: Stacking | None = None  # if it is set, the head may stack the samples itself
    first_keys: tuple[str, ...] | None = None  # if it is set, the head may leave other features to `DecodeRest`
    pipeline_sources: tuple[Source, ...] = ()  # the datasets that this pipeline reads
    dataset: int = 0  # the number of the first of them
    dataset_shift: int = 0  # is taken off that number for random keys, where it is a later part of `a + b`
    already_read: int = 0  # how many of its items a mix has taken in earlier epochs
    demand: Demand = field(default_factory=Demand)  # how much of it an epoch of a set size takes

    # These are filled in for each stage, by the pipeline.
    key: int = 0  # the key of the stage's random numbers, which follows from the seed and the epoch
    padding: Padding | None = None  # for a user's function: the chain's pads so far, or None if it returns batches

    hints: Hints = field(default_factory=Hints)

    @property
    def streams_in_process(self) -> int:
        return self.stream.in_process if self.stream else 1

    @property
    def reads_assigned(self) -> bool:
        """Whether the records are the reader's own, and no repeats."""
        return self.hints.record_kind == ASSIGNED and not self.repeating

    def with_hints(self, **hints: Any) -> Context:
        """Return a copy in which some `Hints` are replaced, to pass to `upstream`."""
        return replace(self, hints=self.hints._replace(**hints))

    def describe(self, origin: Array) -> str:
        """Return the shard and the record that one row of an origins table names, for an error message."""
        return f"{printable(self._path(origin))}, record {origin[origins.NUMBER]}"

    def locate(self, table: Array, bad: BadRow) -> DataError:
        """Turn a `BadRow` of a chunk with these origins into an error that names the shard and the record."""
        origin = table[bad.row]
        return bad.kind(bad.cause, path=self._path(origin), record=int(origin[origins.NUMBER]))

    def _path(self, origin: Array) -> str:
        shards = self.sources[int(origin[origins.DATASET])].format.shards
        return shards[int(origin[origins.SHARD])].path


class NothingKept(DataError):
    """A stage has dropped every item of an endless dataset for a whole pass, so none will ever come."""


def without_empty(chunks: Iterable[Chunk], cause: str, advice: str = "Check it.") -> Chunks:
    """Leave out the empty chunks of a stage that drops items, which errors call `cause`.

    Raises `NothingKept` where the stage drops a whole pass of an endless dataset. It assumes that later passes would
    fare the same, and the loop would hang.

    The state before an item is always that just after the item before it, wherever a chunk ended among the dropped ones
    between them. A mix without weights goes by those states, and its order must not depend on chunks.
    """
    at_last_item = at_last_chunk = -1.0  # the values of `full_passes` then
    before: Callable[[], ChainState] | None = None
    for chunk in chunks:
        before = before or partial(chunk.state_after, 0)
        # Chunks that were cut from one share its `full_passes`, so only a new value shows that all of them were seen.
        if not chunk.size and chunk.full_passes != at_last_chunk and at_last_chunk > at_last_item + 1:
            raise NothingKept(f"No record gets past {cause}, so the dataset cannot fill its epoch. {advice}")
        if chunk.size or at_last_item < 0:
            at_last_item = chunk.full_passes
        at_last_chunk = chunk.full_passes
        if chunk.size:
            yield chunk._replace(state_after=partial(_state_after, before, chunk.state_after))
            before = partial(chunk.state_after, chunk.size)


def _state_after(before: Callable[[], ChainState], state_after: StateAfter, count: int) -> ChainState:
    return state_after(count) if count else before()


def call_repr(name: str, *arguments: Any, **keywords: Any) -> str:
    """Return a call as source text, such as "batch(8, drop_last=True)". None and False keywords are left out."""
    given = [
        f"{key}={argument_repr(value)}" for key, value in keywords.items() if value is not None and value is not False
    ]
    return f"{name}({', '.join([*map(argument_repr, arguments), *given])})"


def argument_repr(value: Any) -> str:
    """Return an argument as a chain's `repr` shows it: a function by its name, and anything else by its `repr`."""
    return getattr(value, "__name__", type(value).__name__) if callable(value) else repr(value)
