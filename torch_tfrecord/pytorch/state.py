"""A loader's checkpoint: where the readers of one rank stand, or those of all.

One reader's checkpoint: where its stages stand, and enough about its setting to refuse the wrong one.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.assignment import Epoch
from torch_tfrecord.order.resizing import BufferState
from torch_tfrecord.order.shares import ReaderId
from torch_tfrecord.order.starts import Demand
from torch_tfrecord.pytorch import old_states as release_1
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import EarlierLayouts
from torch_tfrecord.stages.chunk import ChainState, State
from torch_tfrecord.stages.pipeline import Pipeline
from torch_tfrecord.stages.read import AFRESH

VERSION = 3
_STORED_AS = {"assignment": "deal", "earlier_layouts": "past"}
OWN_STATE_NEEDED = (
    'With filter, flat_map, pack, bucket, a mix that draws by rank, shuffle() on records that cycle, on_error="skip", '
    'remainder="keep" or in_order=False, ranks stand at different places'
)


class IteratorState(NamedTuple):
    reader_id: ReaderId
    epoch: Epoch
    batch_size: int | None = None  # None before the first item
    stages: State = None


def dump_state(checkpoint: IteratorState, pipeline: Pipeline, setting: dict[str, Any]) -> dict[str, Any]:
    """All is in one string under the rank's own key, since torch.distributed.checkpoint takes apart whatever it
    can, and keeps one rank's value for each key."""
    reader_id, epoch, batch_size, stages = checkpoint
    stored = {"seat": reader_id, "epoch": epoch, "batch_size": batch_size, "stages": stages}
    stored |= {"setting": setting, "in_step": pipeline.in_step}
    return {"version": VERSION, f"rank {checkpoint.reader_id.rank}": to_text(stored)}


def parse_state(state: Any, pipeline: Pipeline, reader_id: ReaderId) -> tuple[IteratorState, Pipeline]:
    """Also returns the pipeline that goes on from there, which differs for the state of an earlier release."""
    if (version := version_of(state, "iterator")) == 1:
        stored = _from_version_1(state)
        for dataset, source in zip(
            stored["setting"].get("datasets", [stored["setting"]]), pipeline.sources, strict=False
        ):
            if dataset["data"] == source.signed_fingerprint():
                dataset["data"] = source.fingerprint
    else:
        others = (text for key, text in state.items() if str(key).startswith("rank "))
        stored = from_text(state.get(f"rank {reader_id.rank}") or next(others, None), "iterator")
    if version < VERSION:
        assignment, iteration = stored["epoch"]
        stored |= {"setting": release_1.marked(stored["setting"]), "epoch": (assignment, iteration, iteration)}
    pipeline = release_1.for_setting(pipeline, stored["setting"])
    setting = pipeline.setting()
    if ("weights" in stored["setting"]) != ("weights" in setting):
        raise foreign("iterator")
    taken = ReaderId(*stored["seat"])
    require_same(stored["setting"] | _layout(taken), setting | _layout(reader_id))
    if taken.rank != reader_id.rank and not stored["in_step"]:
        cause = f"The state is rank {taken.rank}'s, and this is rank {reader_id.rank}."
        raise ValueError(f"{cause} {OWN_STATE_NEEDED}, so each rank must save and load its own.")
    return IteratorState(taken, Epoch(*stored["epoch"]), stored["batch_size"], stored["stages"]), pipeline


def _layout(reader_id: ReaderId) -> dict[str, int]:
    return {"world_size": reader_id.world_size, "num_workers": reader_id.workers, "worker": reader_id.worker}


def to_text(stored: dict[str, Any]) -> str:
    return json.dumps(stored, separators=(",", ":"))


def from_text(text: Any, owner: str) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = json.loads(text)
    except (TypeError, ValueError):
        raise foreign(owner) from None
    return stored


def foreign(owner: str) -> ValueError:
    return ValueError(f"This is not the state of this kind of {owner}. Pass what its state_dict() returned.")


def version_of(state: Any, owner: str) -> int:
    if not isinstance(state, Mapping) or not isinstance(version := state.get("version"), int):
        raise foreign(owner)
    if version > VERSION:
        raise ValueError(f"The state has version {version}, newer than {VERSION}. Upgrade torch_tfrecord.")
    return version


def differences(then: dict[str, Any], now: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """The name and both values of whatever differs between two settings, or between their datasets."""
    for name in dict.fromkeys([*now, *then]):
        old, new = then.get(name), now.get(name)
        if name != "datasets":
            yield from [(name, old, new)] if old != new else []
        elif len(old or ()) != len(new or ()):
            yield name, len(old or ()), len(new or ())
        else:
            for pair in zip(old or (), new or (), strict=True):
                yield from differences(*pair)


def require_same(then: dict[str, Any], now: dict[str, Any], may_differ: tuple[str, ...] = ()) -> None:
    changes = [change for change in differences(then, now) if change[0].partition(" ")[0] not in may_differ]
    names = {name for name, _, _ in changes}
    if "data" in names:
        cause = "The data has changed since the state was taken: its files, their sizes or their counts differ,"
        cause += " or it has gained or lost an index, or moved between a disk and an object store."
        raise ValueError(f"{cause} {AFRESH}")
    if changes:
        listed = ", ".join(f"{name}={old!r} (now {new!r})" for name, old, new in changes)
        resize = " To resume on another layout, use tfr.DataLoader." if names & {"world_size", "num_workers"} else ""
        raise ValueError(f"The state was taken with {listed}. {AFRESH}{resize}")


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 was flat, and knew only the chain that a dataset's options make, and mixes of those."""
    try:
        if "parts" not in state:
            return _dataset_from_version_1(state)
        parts = [_dataset_from_version_1(state["parts"][str(number)]) for number in range(len(state["parts"]))]
        setting = {name: state[name] for name in ("seed", "epoch_size", "weights")}
        mix = {"step": state["step"], "parts": [part["stages"] for part in parts]}
        return {
            "seat": parts[0]["seat"],
            "epoch": (state["deal"], state["lap"]),
            "batch_size": state["grain"],
            "stages": {"delivered": state["step"], "phase": 0, "upstream": mix},
            "setting": setting | {"by_rank": False, "datasets": [part["setting"] for part in parts], "stages": []},
            "in_step": all(part["in_step"] for part in parts),
        }
    except (KeyError, IndexError, TypeError):
        raise foreign("iterator") from None


def _dataset_from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    rules = ("data", "seed", "min_after_dequeue", "shuffle_files", "num_epochs", "epoch_size", "remainder")
    setting: dict[str, Any] = {name: state[name] for name in rules} | {"stages": []}
    if state["filter"]:
        setting |= {"filter": True, "stages": ["filter", "with_epoch_size"] if state["epoch_size"] else ["filter"]}
    if state["batch_size"]:
        setting |= {name: state[name] for name in ("batch_size", "drop_last")}
        setting["stages"].append("batch")
    read = {name: state[name] for name in ("step", "lost")}
    read |= {"checked_step": state["witness_step"], "checksum": state["witness_crc"]}
    return {
        "seat": (state["rank"], state["world_size"], state["worker"], state["num_workers"]),
        "epoch": (state["deal"], state["lap"]),
        "batch_size": state["grain"],
        "stages": {"delivered": state["delivered"], "phase": state["phase"], "upstream": read},
        "setting": setting,
        "in_step": state["on_error"] == "raise" and not state["filter"] and state["remainder"] != "keep",
    }


class ReaderState(NamedTuple):
    """Where one reader stands: `ChainState` as plain data."""

    rank: int  # that took it
    buffer_state: list[BufferState]  # for each dataset
    given: int = 0
    held: int = 0  # items
    stages: State = None

    @staticmethod
    def of(rank: int, datasets: int, position: ChainState, tags: Sequence[Array]) -> ReaderState:
        """`tags` are those of the items that are held."""
        records = [position.buffer_state.get(dataset, BufferState()) for dataset in range(datasets)]
        if tags:
            records = [one.holding(origins.steps_of(tags, dataset)) for dataset, one in enumerate(records)]
        return ReaderState(rank, records, position.given, sum(map(len, tags)), position.state)


class RankState(NamedTuple):
    """Where one rank stands."""

    readers: list[ReaderState]
    iteration: int  # until `set_epoch` is called, a rank that has iterated more often is ahead
    head_starts: list[int]  # for each dataset
    turn: int = 0  # the worker whose batch is next
    ended: bool = False
    preceding: Sequence[int] = ()  # for each dataset, as in its `Assignment`
    finished: int = 0  # as in `Epoch`
    repeats: Sequence[State] = ()  # of each reader, once the rank has run out of its own batches

    @property
    def progress(self) -> Any:
        return [(reader.buffer_state, reader.given) for reader in self.readers], *self[1:]


class Common(NamedTuple):
    """What all ranks have in common during one epoch on one layout."""

    setting: dict[str, Any]
    identities: list[str]  # of the datasets' records, wherever they are kept
    assignment: int
    epoch_was_set: bool
    world_size: int
    workers: int
    layouts: list[dict[str, Any]]  # for each dataset: see order/owed.py
    total: int | None  # of the quotas
    counted_as_one: int  # samples, by the quota
    in_step: bool
    earlier_layouts: EarlierLayouts | None


class LoaderState(NamedTuple):
    common: Common
    ranks: dict[int, RankState]
    alike: bool = False  # all ranks were seen to stand where the one in `ranks` does
    own_order: bool = False  # the ranks that it lacks may have been reading in another order

    @property
    def ended(self) -> bool:
        return all(standing.ended for standing in self.ranks.values())

    @property
    def midway(self) -> bool:
        begun = (one.repeats or any(reader.stages for reader in one.readers) for one in self.ranks.values())
        return not self.ended and (self.common.earlier_layouts is not None or any(begun))

    @property
    def has_all_ranks(self) -> bool:
        return self.alike or len(self.ranks) == self.common.world_size

    @property
    def iterations_differ(self) -> bool:
        return self.own_order or len({standing.iteration for standing in self.ranks.values()}) > 1

    @property
    def next_epoch(self) -> Epoch:
        """The one to go on with."""
        epoch = min(
            Epoch(self.common.assignment, standing.iteration, standing.finished) for standing in self.ranks.values()
        )
        return epoch.next(self.common.epoch_was_set) if self.ended else epoch

    def as_dict(self) -> dict[str, Any]:
        """The keys are the same on any layout, and the rest is one string, as torch.distributed.checkpoint needs."""
        common = {_STORED_AS.get(name, name): value for name, value in self.common._asdict().items()}
        stored = {"common": common, "ranks": list(self.ranks.items()), "alike": self.alike}
        stored |= {"own_order": True} if self.own_order else {}
        return {"version": VERSION, "epoch": self.next_epoch.iteration, "loader": to_text(stored)}


def parse_states(states: Any) -> LoaderState:
    """One state, or a list of those of several ranks as one."""
    if not isinstance(states, Sequence) or isinstance(states, str) or not states:
        return _parse(states)
    first, *others = parsed = _without_idle(list(map(_parse, states)))
    if not any(state.midway for state in parsed) and len({state.next_epoch.assignment for state in parsed}) == 1:
        return first
    if different := next((state.common for state in others if state.common != first.common), None):
        name = next(name for name in Common._fields if getattr(different, name) != getattr(first.common, name))
        name = name.replace("assignment", "epoch").replace("_", " ")
        raise ValueError(f"These are not the states of one job at one time: they differ in their {name}.")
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
        kept[whose] = max(other, state, key=lambda one: (one.next_epoch.iteration, one.midway))
    return list(kept.values())


def _parse(state: Any) -> LoaderState:
    if isinstance(state, Mapping) and ("_num_yielded" in state or "_snapshot" in state):
        cause = "This is the state of torchdata's StatefulDataLoader."
        raise ValueError(f"{cause} Load it into one of those, and change to tfr.DataLoader when that epoch has ended.")
    version, stored = version_of(state, "loader"), from_text(state.get("loader"), "loader")
    try:
        if version < VERSION:
            _upgrade(stored)
        common = Common(*(stored["common"][_STORED_AS.get(name, name)] for name in Common._fields))
        common = common._replace(earlier_layouts=common.earlier_layouts and EarlierLayouts(*common.earlier_layouts))
        ranks = {rank: _standing(*standing) for rank, standing in stored["ranks"]}
        return LoaderState(common, ranks, stored["alike"], stored.get("own_order", False))
    except (KeyError, TypeError, ValueError):
        raise foreign("loader") from None


def _upgrade(stored: dict[str, Any]) -> None:
    """Give a state of version 2 the fields that it lacks."""
    common = stored["common"]
    common["setting"] = release_1.marked(common["setting"])
    earlier_layouts = EarlierLayouts(*common["past"]).layouts if common["past"] else []
    for layout in (*common["layouts"], *itertools.chain.from_iterable(earlier_layouts)):
        layout["demand"] = list(Demand())
        for start in layout.get("starts", ()):
            start.append(0)
    for _, standing in stored["ranks"]:
        standing += [[0] * len(common["layouts"]), RankState(*standing).iteration, []]


def _standing(readers: list[Any], *others: Any) -> RankState:
    reports = [
        ReaderState(rank, [BufferState(*one) for one in buffer_state], *rest) for rank, buffer_state, *rest in readers
    ]
    return RankState(reports, *others)
