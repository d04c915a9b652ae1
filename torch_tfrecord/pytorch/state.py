"""The states that checkpoints hold: their types, and how they are written and read.

An iterator's state says where one reader stands. `tfr.DataLoader`'s is a `LoaderState`, which has a `RankState` for
each rank, which has a `ReaderState` for each worker. With `global_batch_size` it is a `StreamState` instead. All
include the chain's *setting*: the options and stages that must be the same for the state to fit. `old_states.py` brings
the states of earlier versions into today's form.

Later releases must read what is stored here, so keys and the order of the tuples' fields never change.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.resizing import BufferState
from torch_tfrecord.order.shares import Epoch, ReaderId
from torch_tfrecord.pytorch import old_states
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import EarlierLayouts
from torch_tfrecord.stages.chunk import ChainState, State
from torch_tfrecord.stages.pipeline import Pipeline
from torch_tfrecord.stages.read import AFRESH
from torch_tfrecord.stages.streams import Place

VERSION = 3
RANKS_STAND_APART = (
    'With filter, flat_map, pack, bucket, a mix that draws by rank, shuffle() on records that cycle, on_error="skip", '
    'remainder="keep" or in_order=False, ranks stand at different places'
)
# The keys that the fields of `CommonState` are stored under, in their order.
_COMMON_KEYS = (
    *("setting", "identities", "deal", "epoch_was_set", "world_size", "workers"),
    *("layouts", "total", "counted_as_one", "in_step", "past"),
)


class ReaderState(NamedTuple):
    """Where one reader stands, as plain data. `stages` resumes it exactly; the rest serves a change of layout."""

    rank: int  # the rank that took the state
    buffer_state: Sequence[BufferState] = ()  # for each dataset
    given: int = 0  # how many items of the reader's epoch size it has delivered
    held: int = 0  # how many items wait in its stages
    stages: State = None

    @staticmethod
    def of(rank: int, datasets: int, chain_state: ChainState, held_records: Sequence[Array]) -> ReaderState:
        """Make a `ChainState` plain. `held_records` has a table for each stage that holds items, a row for an item."""
        buffers = [chain_state.buffer_state.get(dataset, BufferState()) for dataset in range(datasets)]
        if held_records:
            buffers = [state.holding(origins.steps_of(held_records, dataset)) for dataset, state in enumerate(buffers)]
        return ReaderState(rank, buffers, chain_state.given, sum(map(len, held_records)), chain_state.state)


class RankState(NamedTuple):
    readers: list[ReaderState]
    iteration: int  # as in `Epoch`: until `set_epoch` is called, a rank that has iterated more often is ahead
    already_read: list[int]  # for each dataset, as in its `Assignment`
    turn: int = 0  # the worker whose batch is next
    ended: bool = False
    preceding: Sequence[int] = ()  # for each dataset, as in its `Assignment`
    finished: int = 0  # as in `Epoch`
    repeats: Sequence[State] = ()  # where each reader stands in its repeats, once the rank has run out of batches

    @property
    def comparable(self) -> Any:
        """A value that is equal for ranks that have come equally far, though they have read different records."""
        return [(reader.buffer_state, reader.given) for reader in self.readers], *self[1:]


class CommonState(NamedTuple):
    """What all ranks have in common during one epoch on one layout."""

    setting: dict[str, Any]
    identities: list[str]  # for each dataset, a hash of its records that does not depend on where they are kept
    assignment: int  # as in `Epoch`
    epoch_was_set: bool  # by `set_epoch`
    world_size: int
    workers: int
    layouts: list[dict[str, Any]]  # for each dataset: see order/resizing.py
    total: int | None  # the sum of all readers' epoch sizes, before any padding
    counted_as_one: int  # how many samples an item of that total holds
    in_step: bool  # one rank's state says where all ranks stand
    earlier_layouts: EarlierLayouts | None


class LoaderState(NamedTuple):
    """The state of a `tfr.DataLoader`, for one rank or for several."""

    common: CommonState
    ranks: dict[int, RankState]
    ranks_alike: bool = False  # all ranks were seen to have come equally far, so `ranks` keeps just one
    order_may_differ: bool = False  # the ranks that are not in `ranks` may have been reading in another order

    @property
    def ended(self) -> bool:
        return all(rank.ended for rank in self.ranks.values())

    @property
    def midway(self) -> bool:
        begun = (rank.repeats or any(reader.stages for reader in rank.readers) for rank in self.ranks.values())
        return not self.ended and (self.common.earlier_layouts is not None or any(begun))

    @property
    def has_all_ranks(self) -> bool:
        return self.ranks_alike or len(self.ranks) == self.common.world_size

    @property
    def iterations_differ(self) -> bool:
        """Whether some ranks may have iterated more often than others."""
        return self.order_may_differ or len({rank.iteration for rank in self.ranks.values()}) > 1

    @property
    def next_epoch(self) -> Epoch:
        """The epoch to go on with: the state's, or the following one if that has ended."""
        epoch = min(Epoch(self.common.assignment, rank.iteration, rank.finished) for rank in self.ranks.values())
        return epoch.next(self.common.epoch_was_set) if self.ended else epoch

    def as_dict(self) -> dict[str, Any]:
        """Return the stored form.

        torch.distributed.checkpoint needs the same keys on any layout, so all that varies is in one string.
        """
        common = dict(zip(_COMMON_KEYS, self.common, strict=True))
        stored = {"common": common, "ranks": list(self.ranks.items()), "alike": self.ranks_alike}
        if self.order_may_differ:
            stored["own_order"] = True
        return _as_stored(self.next_epoch.iteration, stored)


def _as_stored(epoch: int, stored: dict[str, Any]) -> dict[str, Any]:
    """Return what a loader's `state_dict()` does, given the epoch to go on with and all the rest."""
    return {"version": VERSION, "epoch": epoch, "loader": _to_text(stored)}


def _from_stored(state: Any, has_streams: bool) -> tuple[int, dict[str, Any]]:
    """Return the version of a loader's state and what it holds, for a loader that `has_streams` or not."""
    if isinstance(state, Mapping) and ("_num_yielded" in state or "_snapshot" in state):
        cause = "This is the state of torchdata's StatefulDataLoader."
        raise ValueError(f"{cause} Load it into one of those, and change to tfr.DataLoader when that epoch has ended.")
    version, stored = _version_of(state, "loader"), _from_text(state.get("loader"), "loader")
    if isinstance(stored, dict) and ("places" in stored) != has_streams:
        cause = f"The state was taken {'without' if has_streams else 'with'} global_batch_size=, in another order."
        fix = "Finish its epoch with that loader. Then leave the state out, and call set_epoch() with the next epoch."
        raise ValueError(f"{cause} {fix}")
    return version, stored


def parse_loader_states(states: Any) -> LoaderState:
    """Read a loader's stored state, or a list of several ranks' states, as one `LoaderState`."""
    if not isinstance(states, Sequence) or isinstance(states, str) or not states:
        return _parse_loader_state(states)
    first, *others = parsed = _one_for_each_rank(list(map(_parse_loader_state, states)))
    if not any(state.midway for state in parsed) and len({state.next_epoch.assignment for state in parsed}) == 1:
        return first
    for other in others:
        for name, value in other.common._asdict().items():
            if value != getattr(first.common, name):
                what = name.replace("assignment", "epoch").replace("_", " ")
                cause = "These are not the states of one training job at one time"
                raise ValueError(f"{cause}: they differ in their {what}.")
    ranks = {rank: rank_state for state in parsed for rank, rank_state in state.ranks.items()}
    merged = LoaderState(
        first.common,
        dict(sorted(ranks.items())),
        ranks_alike=any(state.ranks_alike for state in parsed),
        order_may_differ=any(state.order_may_differ for state in parsed),
    )
    lowest = min(ranks)
    equally_far = all(rank_state.comparable == ranks[lowest].comparable for rank_state in ranks.values())
    if merged.has_all_ranks and first.common.in_step and equally_far:
        return LoaderState(first.common, {lowest: ranks[lowest]}, ranks_alike=True)
    return merged


def _one_for_each_rank(states: list[LoaderState]) -> list[LoaderState]:
    """Keep the furthest state of each rank. Several processes may share a data-parallel rank, and not all need read."""

    def place(state: LoaderState) -> Any:
        return state.common, [rank_state.comparable for rank_state in state.ranks.values()]

    kept: dict[tuple[Any, ...], LoaderState] = {}
    for state in states:
        whose = (state.ranks_alike, *state.ranks)
        other = kept.get(whose, state)
        if state.midway and other.midway and place(state) != place(other):
            cause = f"The list has several states of rank {min(state.ranks)}, and they stand at different places."
            raise ValueError(f"{cause} Keep that of the process that reads, or save state_dict(all_ranks=True).")
        kept[whose] = max(other, state, key=lambda state: (state.next_epoch.iteration, state.midway))
    return list(kept.values())


def _parse_loader_state(state: Any) -> LoaderState:
    version, stored = _from_stored(state, has_streams=False)
    try:
        if version < VERSION:
            old_states.upgrade_loader_state(stored)
        common = CommonState(*(stored["common"][key] for key in _COMMON_KEYS))
        common = common._replace(earlier_layouts=common.earlier_layouts and EarlierLayouts(*common.earlier_layouts))
        ranks = {
            rank: RankState([_parse_reader_state(*reader) for reader in readers], *rest)
            for rank, (readers, *rest) in stored["ranks"]
        }
        return LoaderState(common, ranks, stored["alike"], stored.get("own_order", False))
    except (KeyError, IndexError, TypeError, ValueError):
        raise _not_a_state("loader") from None


def _parse_reader_state(rank: int, buffers: list[Any], *rest: Any) -> ReaderState:
    return ReaderState(rank, [BufferState(*buffer) for buffer in buffers], *rest)


def dump_iterator_state(
    reader_id: ReaderId, epoch: Epoch, batch_size: int | None, stages: State, setting: dict[str, Any], in_step: bool
) -> dict[str, Any]:
    """Return the stored form of an iterator's state. `batch_size` is None before the first item.

    Everything is in one string, under a key that names the rank. That is for torch.distributed.checkpoint, which
    takes apart whatever it can, and keeps only one rank's value for each key.
    """
    stored = {"seat": reader_id, "epoch": epoch, "batch_size": batch_size, "stages": stages}
    stored |= {"setting": setting, "in_step": in_step}
    return {"version": VERSION, f"rank {reader_id.rank}": _to_text(stored)}


def parse_iterator_state(
    state: Any, pipeline: Pipeline, reader_id: ReaderId
) -> tuple[Pipeline, Epoch, int | None, ReaderState]:
    """Check that an iterator's stored state fits this reader, and return what it takes to go on.

    That is the pipeline (which has the old rules for an old state), the epoch, the batch size, and where to start.
    """
    version = _version_of(state, "iterator")
    if version == 1:
        stored = old_states.from_version_1(state, pipeline)
        if stored is None:
            raise _not_a_state("iterator")
    else:
        any_ranks = (text for key, text in state.items() if str(key).startswith("rank "))
        stored = _from_text(state.get(f"rank {reader_id.rank}") or next(any_ranks, None), "iterator")
    if version < VERSION:
        old_states.upgrade_iterator_state(stored)
    pipeline = old_states.for_setting(pipeline, stored["setting"])
    setting = pipeline.setting()
    if ("weights" in stored["setting"]) != ("weights" in setting):  # one is a mix, and the other is not
        raise _not_a_state("iterator")
    taken_by = ReaderId(*stored["seat"])
    require_same(stored["setting"] | _layout(taken_by), setting | _layout(reader_id))
    if taken_by.rank != reader_id.rank and not stored["in_step"]:
        cause = f"The state is rank {taken_by.rank}'s, and this is rank {reader_id.rank}."
        raise ValueError(f"{cause} {RANKS_STAND_APART}, so each rank must save and load its own.")
    return pipeline, Epoch(*stored["epoch"]), stored["batch_size"], ReaderState(taken_by.rank, stages=stored["stages"])


def _layout(reader_id: ReaderId) -> dict[str, int]:
    return {"world_size": reader_id.world_size, "num_workers": reader_id.workers, "worker": reader_id.worker}


def differences(saved: dict[str, Any], current: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name and both values of whatever differs between two settings, or between the datasets of a mix."""
    for name in dict.fromkeys([*current, *saved]):
        old, new = saved.get(name), current.get(name)
        if name != "datasets":
            if old != new:
                yield name, old, new
        elif len(old or ()) != len(new or ()):
            yield name, len(old or ()), len(new or ())
        else:
            for pair in zip(old or (), new or (), strict=True):
                yield from differences(*pair)


def require_same(saved: dict[str, Any], current: dict[str, Any], may_differ: tuple[str, ...] = ()) -> None:
    """Raise a `ValueError` that lists how two settings differ, apart from the names in `may_differ`."""
    # A second stage of a kind has a number after its names, as in "batch_size 2".
    changes = [change for change in differences(saved, current) if change[0].partition(" ")[0] not in may_differ]
    names = {name for name, _, _ in changes}
    if "data" in names:
        cause = "The data has changed since the state was taken: its files, their sizes or their counts differ,"
        cause += " or it has gained or lost an index, or moved between a disk and an object store."
        raise ValueError(f"{cause} {AFRESH}")
    if changes:
        listed = ", ".join(f"{name}={old!r} (now {new!r})" for name, old, new in changes)
        resize = " To resume on another layout, use tfr.DataLoader." if names & {"world_size", "num_workers"} else ""
        raise ValueError(f"The state was taken with {listed}. {AFRESH}{resize}")


def _version_of(state: Any, owner: str) -> int:
    if not isinstance(state, Mapping) or not isinstance(version := state.get("version"), int):
        raise _not_a_state(owner)
    if version > VERSION:
        raise ValueError(f"The state has version {version}, newer than {VERSION}. Upgrade torch_tfrecord.")
    return version


def _to_text(stored: dict[str, Any]) -> str:
    return json.dumps(stored, separators=(",", ":"))


def _from_text(text: Any, owner: str) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = json.loads(text)
    except (TypeError, ValueError):
        raise _not_a_state(owner) from None
    return stored


def _not_a_state(owner: str) -> ValueError:
    return ValueError(f"This is not the state of this kind of {owner}. Pass what its state_dict() returned.")


# With `global_batch_size`


class StreamState(NamedTuple):
    """An epoch and a step, which fit every layout.

    Where going to a step takes a replay, the state also has a place for some streams, at that step or a little before
    it. They only save time.
    """

    setting: dict[str, Any]
    epoch: int
    step: int = 0
    batches: int = 0  # how many each rank has had of the global batch `step`
    layout: Sequence[int] = ()  # the number of ranks and the batch size, by which those were cut
    places: Mapping[int, Place] = {}
    ended: bool = False  # so `epoch` is the one after it
    # These two are not stored.
    sought: bool = False  # `seek` chose the step
    any_epoch: bool = False  # and no loaded state chose the epoch, so `set_epoch` may still do that

    @property
    def midway(self) -> bool:
        return bool(self.step or self.batches or self.sought)

    @property
    def next_epoch(self) -> Epoch:
        return Epoch(self.epoch, self.epoch, self.epoch)

    def in_epoch(self, epoch: int) -> StreamState:
        """Return the same step of an epoch. Places are of no use in another."""
        return self if epoch == self.epoch else self._replace(epoch=epoch, places={})

    def on_layout(self, ranks: int, batch_size: int) -> StreamState:
        """Return where an iteration begins. On another layout, a global batch that was begun comes again whole."""
        batches = self.batches if list(self.layout) == [ranks, batch_size] else 0
        return self._replace(batches=batches, layout=[ranks, batch_size], sought=False, any_epoch=False)

    def after(self, batches: int) -> StreamState:
        """Return where a rank of this state's layout is after so many more batches."""
        per_step = self.setting["global_batch_size"] // math.prod(self.layout)
        steps, batches = divmod(self.batches + batches, per_step)
        return self._replace(step=self.step + steps, batches=batches)

    def require_fit(self, setting: dict[str, Any]) -> None:
        require_same(self.setting, setting, may_differ=("data", "sources"))
        if self.setting["sources"] != setting["sources"]:
            cause = "The data has changed since the state was taken: its files, their sizes or their counts differ,"
            raise ValueError(f"{cause} or shards that were too large to scan have gained or lost an index. {AFRESH}")

    def as_dict(self) -> dict[str, Any]:
        """Return the stored form, which has the same keys as that of any other loader."""
        stored = {"setting": self.setting, "step": self.step, "batches": self.batches, "layout": self.layout}
        return _as_stored(self.epoch, stored | {"places": sorted(self.places.items())})


def parse_stream_states(states: Any) -> StreamState:
    """Read a stored state, or a list of several ranks' states, as one `StreamState`.

    If some ranks are just one batch ahead, they have only peeked at it.
    """
    is_list = isinstance(states, Sequence) and not isinstance(states, str) and states
    parsed = list(map(_parse_stream_state, states if is_list else [states]))
    first, last = min(parsed, key=_position), max(parsed, key=_position)
    is_peek = last.layout and _position(first.on_layout(*last.layout).after(1)) == _position(last)
    places: dict[int, Place] = {}
    for state in parsed:
        require_same(state.setting, last.setting, may_differ=("data",))
        if state.midway and _position(state) != _position(last) and not is_peek:  # or it may not be reading at all
            where = f"step {state.step} of epoch {state.epoch}, and at step {last.step} of epoch {last.epoch}"
            raise ValueError(f"These are not the states of one training job at one time: they are at {where}.")
        places = latest_places(places, state.places)
    return (first if is_peek else last)._replace(places=places)


def places_before(states: Sequence[StreamState], epoch: int, position: int) -> dict[int, Place]:
    """Return each stream's latest place in an epoch, of those from which a replay leads to item number `position`."""
    places: dict[int, Place] = {}
    for state in states:
        usable = {stream: place for stream, place in state.in_epoch(epoch).places.items() if place.given <= position}
        places = latest_places(places, usable)
    return places


def latest_places(first: Mapping[int, Place], second: Mapping[int, Place]) -> dict[int, Place]:
    later = {stream: place for stream, place in second.items() if place.given >= first.get(stream, place).given}
    return {**first, **later}


def _position(state: StreamState) -> tuple[int, int, int]:
    return state.epoch, state.step, state.batches


def _parse_stream_state(state: Any) -> StreamState:
    _, stored = _from_stored(state, has_streams=True)
    try:
        places = {stream: Place(*place) for stream, place in stored["places"]}
        return StreamState(
            stored["setting"], state["epoch"], stored["step"], stored["batches"], stored["layout"], places
        )
    except (KeyError, TypeError, ValueError):
        raise _not_a_state("loader") from None
