"""A reader's checkpoint: a few integers, and enough about its setting to refuse the wrong one."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.shares import Seat
from torch_tfrecord.pipeline.assignment import OWN, SPARE, Assignment, Epoch
from torch_tfrecord.pipeline.options import Options
from torch_tfrecord.pipeline.source import Source

VERSION = 1
_ORDER_OPTIONS = (
    *("seed", "min_after_dequeue", "shuffle_files", "num_epochs", "batch_size", "drop_last", "remainder"),
    "epoch_size",
)
_AFRESH = "Resume with what it was taken with, or leave the loader's state out to start the epoch afresh."


class Progress(NamedTuple):
    delivered: int = 0  # samples
    phase: int = OWN
    step: int = 0  # records that have left this phase's buffer
    lost: int = 0
    witness_step: int = 0  # a record not long before `step`, whose checksum shows that the data is the same
    witness_crc: int | None = None


class Trail(NamedTuple):
    """The progress after any row of a group. `rows` and `lost` count from the group's first record."""

    start: Progress
    rows: Array | range
    lost: Sequence[int]

    def after(self, count: int) -> Progress:
        if not count:
            return self.start._replace(witness_crc=None)
        start, steps = self.start, int(self.rows[count - 1]) + 1
        lost = start.lost + bisect.bisect_left(self.lost, steps)
        return Progress(start.delivered + count, start.phase, start.step + steps, lost, start.step, start.witness_crc)


class Checkpoint(NamedTuple):
    seat: Seat
    epoch: Epoch
    grain: int | None  # None before the first sample
    progress: Progress

    def progress_for(self, assignment: Assignment) -> Progress:
        """Ranks in step are equally far along, so one rank's state serves all. Lightning saves only one."""
        if self.grain not in (None, assignment.grain) and self.seat.workers > 1:
            raise ValueError(f"The state was taken with batches of {self.grain}, not {assignment.grain}. {_AFRESH}")
        if self.seat.rank == assignment.seat.rank:
            return self.progress
        delivered = self.progress.delivered
        spare = delivered - assignment.share.real if assignment.share else 0
        phase, step = (SPARE, spare) if spare > 0 else (OWN, delivered)
        return Progress(delivered, phase, step, 0, step)


def _setting(source: Source, options: Options, seat: Seat) -> dict[str, Any]:
    order = {name: getattr(options, name) for name in _ORDER_OPTIONS} | {"filter": options.filter is not None}
    layout = {"world_size": seat.world_size, "num_workers": seat.workers, "worker": seat.worker}
    return {"data": source.fingerprint} | order | layout


def dump_state(checkpoint: Checkpoint, source: Source, options: Options) -> dict[str, Any]:
    seat, epoch, grain, progress = checkpoint
    place = {"version": VERSION, "rank": seat.rank, "grain": grain, "on_error": options.on_error}
    return place | _setting(source, options, seat) | epoch._asdict() | progress._asdict()


def check_state(state: Any, expected: Mapping[str, Any], others: Sequence[str]) -> None:
    """Refuse a state that is not ours, is newer, lacks one of `others`, or differs from `expected`."""
    if isinstance(state, Mapping) and isinstance(state.get("version"), int) and state["version"] > VERSION:
        raise ValueError(f"The state has version {state['version']}, newer than {VERSION}. Upgrade torch_tfrecord.")
    if not isinstance(state, Mapping) or not {"version", *expected, *others} <= state.keys():
        raise ValueError("This is not the state of this kind of iterator. Pass what its state_dict() returned.")
    if state.get("data") != expected.get("data"):
        cause = "The data has changed since the state was taken: its files, their sizes or their counts differ,"
        cause += " or it has gained or lost an index, or moved between a disk and an object store."
        raise ValueError(f"{cause} {_AFRESH}")
    changes = [f"{key}={state[key]!r} (now {value!r})" for key, value in expected.items() if state[key] != value]
    if changes:
        raise ValueError(f"The state was taken with {', '.join(changes)}. {_AFRESH}")


def parse_state(state: Mapping[str, Any], source: Source, options: Options, seat: Seat) -> Checkpoint:
    check_state(
        state,
        _setting(source, options, seat),
        ("rank", "grain", "on_error", *Epoch._fields, *Progress._fields),
    )
    exact = state["on_error"] == "raise" and not state["filter"] and state["remainder"] != "keep"
    if state["rank"] != seat.rank and not exact:
        cause = f"The state is rank {state['rank']}'s, and this is rank {seat.rank}."
        rule = 'With filter=, on_error="skip" or remainder="keep", each rank must save and load its own.'
        raise ValueError(f"{cause} {rule}")
    epoch, progress = (kind(*(state[key] for key in kind._fields)) for kind in (Epoch, Progress))
    assert isinstance(epoch, Epoch) and isinstance(progress, Progress)
    return Checkpoint(seat._replace(rank=state["rank"]), epoch, state["grain"], progress)


def changed_records() -> ValueError:
    cause = "The data has changed since the state was taken: the records are not those that were read then."
    return ValueError(f"{cause} {_AFRESH}")
