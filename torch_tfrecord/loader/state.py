"""A loader's checkpoint: where the readers of one rank stand, or those of all."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch_tfrecord.datasets.state import VERSION, foreign, from_text, to_text, version_of
from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.assignment import Epoch
from torch_tfrecord.order.resizing import Drawn
from torch_tfrecord.order.starts import Demand
from torch_tfrecord.stages import origins, release_1
from torch_tfrecord.stages.base import Past
from torch_tfrecord.stages.chunk import Position, State


class Report(NamedTuple):
    """Where one reader stands: `Position` as plain data."""

    rank: int  # that took it
    drawn: list[Drawn]  # for each dataset
    given: int = 0
    held: int = 0  # items
    stages: State = None

    @staticmethod
    def of(rank: int, datasets: int, position: Position, tags: Sequence[Array]) -> Report:
        """`tags` are those of the items that are held."""
        records = [position.drawn.get(dataset, Drawn()) for dataset in range(datasets)]
        if tags:
            records = [one.holding(origins.steps_of(tags, dataset)) for dataset, one in enumerate(records)]
        return Report(rank, records, position.given, sum(map(len, tags)), position.state)


class Standing(NamedTuple):
    """Where one rank stands."""

    readers: list[Report]
    lap: int  # until `set_epoch` is called, a rank that has iterated more often is ahead
    head_starts: list[int]  # for each dataset
    turn: int = 0  # the worker whose batch is next
    ended: bool = False
    preceding: Sequence[int] = ()  # for each dataset, as in its `Deal`
    finished: int = 0  # as in `Epoch`
    repeats: Sequence[State] = ()  # of each reader, once the rank has run out of its own batches

    @property
    def progress(self) -> Any:
        return [(reader.drawn, reader.given) for reader in self.readers], *self[1:]


class Common(NamedTuple):
    """What all ranks have in common during one epoch on one layout."""

    setting: dict[str, Any]
    identities: list[str]  # of the datasets' records, wherever they are kept
    deal: int
    epoch_was_set: bool
    world_size: int
    workers: int
    layouts: list[dict[str, Any]]  # for each dataset: see order/owed.py
    total: int | None  # of the quotas
    counted_as_one: int  # samples, by the quota
    in_step: bool
    past: Past | None


class LoaderState(NamedTuple):
    common: Common
    ranks: dict[int, Standing]
    alike: bool = False  # all ranks were seen to stand where the one in `ranks` does
    own_order: bool = False  # the ranks that it lacks may have been reading in another order

    @property
    def ended(self) -> bool:
        return all(standing.ended for standing in self.ranks.values())

    @property
    def midway(self) -> bool:
        begun = (one.repeats or any(reader.stages for reader in one.readers) for one in self.ranks.values())
        return not self.ended and (self.common.past is not None or any(begun))

    @property
    def has_all_ranks(self) -> bool:
        return self.alike or len(self.ranks) == self.common.world_size

    @property
    def laps_differ(self) -> bool:
        return self.own_order or len({standing.lap for standing in self.ranks.values()}) > 1

    @property
    def next_epoch(self) -> Epoch:
        """The one to go on with."""
        epoch = min(Epoch(self.common.deal, standing.lap, standing.finished) for standing in self.ranks.values())
        return epoch.next(self.common.epoch_was_set) if self.ended else epoch

    def as_dict(self) -> dict[str, Any]:
        """The keys are the same on any layout, and the rest is one string, as torch.distributed.checkpoint needs."""
        stored = {"common": self.common._asdict(), "ranks": list(self.ranks.items()), "alike": self.alike}
        stored |= {"own_order": True} if self.own_order else {}
        return {"version": VERSION, "epoch": self.next_epoch.lap, "loader": to_text(stored)}


def parse_states(states: Any) -> LoaderState:
    """One state, or a list of those of several ranks as one."""
    if not isinstance(states, Sequence) or isinstance(states, str) or not states:
        return _parse(states)
    first, *others = parsed = _without_idle(list(map(_parse, states)))
    if not any(state.midway for state in parsed) and len({state.next_epoch.deal for state in parsed}) == 1:
        return first
    if different := next((state.common for state in others if state.common != first.common), None):
        name = next(name for name in Common._fields if getattr(different, name) != getattr(first.common, name))
        raise ValueError(
            f"These are not the states of one job at one time: they differ in their {name.replace('deal', 'epoch')}."
        )
    ranks = {rank: standing for state in parsed for rank, standing in state.ranks.items()}
    alike, own_order = any(state.alike for state in parsed), any(state.own_order for state in parsed)
    merged = LoaderState(first.common, dict(sorted(ranks.items())), alike, own_order)
    rank, standing = min(ranks.items())
    if (
        merged.has_all_ranks
        and first.common.in_step
        and all(one.progress == standing.progress for one in ranks.values())
    ):
        return LoaderState(first.common, {rank: standing}, True)
    return merged


def _without_idle(states: list[LoaderState]) -> list[LoaderState]:
    """Of the processes that share a data-parallel rank, some may not read."""
    kept: dict[tuple[Any, ...], LoaderState] = {}
    for state in states:
        other = kept.setdefault(whose := (state.alike, *state.ranks), state)
        places = [(one.common, [standing.progress for standing in one.ranks.values()]) for one in (state, other)]
        if state.midway and other.midway and places[0] != places[1]:
            cause = f"The list has several states of rank {min(state.ranks)}, and they stand at different places."
            raise ValueError(f"{cause} Keep that of the process that reads, or save state_dict(all_ranks=True).")
        kept[whose] = max(other, state, key=lambda one: (one.next_epoch.lap, one.midway))
    return list(kept.values())


def _parse(state: Any) -> LoaderState:
    if isinstance(state, Mapping) and ("_num_yielded" in state or "_snapshot" in state):
        cause = "This is the state of torchdata's StatefulDataLoader."
        raise ValueError(f"{cause} Load it into one of those, and change to tfr.DataLoader when that epoch has ended.")
    version, stored = version_of(state, "loader"), from_text(state.get("loader"), "loader")
    try:
        if version < VERSION:
            _upgrade(stored)
        common = Common(**stored["common"])
        common = common._replace(past=common.past and Past(*common.past))
        ranks = {rank: _standing(*standing) for rank, standing in stored["ranks"]}
        return LoaderState(common, ranks, stored["alike"], stored.get("own_order", False))
    except (KeyError, TypeError, ValueError):
        raise foreign("loader") from None


def _upgrade(stored: dict[str, Any]) -> None:
    """Give a state of version 2 the fields that it lacks."""
    common = stored["common"]
    common["setting"] = release_1.marked(common["setting"])
    past = Past(*common["past"]).layouts if common["past"] else []
    for layout in (*common["layouts"], *itertools.chain.from_iterable(past)):
        layout["demand"] = list(Demand())
        for start in layout.get("starts", ()):
            start.append(0)
    for _, standing in stored["ranks"]:
        standing += [[0] * len(common["layouts"]), Standing(*standing).lap, []]


def _standing(readers: list[Any], *others: Any) -> Standing:
    reports = [Report(rank, [Drawn(*one) for one in drawn], *rest) for rank, drawn, *rest in readers]
    return Standing(reports, *others)
