"""The state of a `tfr.DataLoader` that has a `global_batch_size`: an epoch and a step, which fit every layout.

Where going to a step takes a replay, the state also has a place for some streams, at that step or a little before it.
They only save time. Later releases must read what is stored here, so the keys never change.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch_tfrecord.order.shares import Epoch
from torch_tfrecord.pytorch import state as stored_states
from torch_tfrecord.pytorch.receiver import IterationLog
from torch_tfrecord.stages.read import AFRESH
from torch_tfrecord.stages.streams import Place


class StreamState(NamedTuple):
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
        stored_states.require_same(self.setting, setting, may_differ=("data", "sources"))
        if self.setting["sources"] != setting["sources"]:
            cause = "The data has changed since the state was taken: its files, their sizes or their counts differ,"
            raise ValueError(f"{cause} or shards that were too large to scan have gained or lost an index. {AFRESH}")

    def as_dict(self) -> dict[str, Any]:
        """Return the stored form, which has the same keys as that of any other loader."""
        stored = {"setting": self.setting, "step": self.step, "batches": self.batches, "layout": self.layout}
        return stored_states.as_stored(self.epoch, stored | {"places": sorted(self.places.items())})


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
        stored_states.require_same(state.setting, last.setting, may_differ=("data",))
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
    _, stored = stored_states.from_stored(state, has_streams=True)
    try:
        places = {stream: Place(*place) for stream, place in stored["places"]}
        return StreamState(
            stored["setting"], state["epoch"], stored["step"], stored["batches"], stored["layout"], places
        )
    except (KeyError, TypeError, ValueError):
        raise stored_states.not_a_state("loader") from None


class StreamLog(IterationLog):
    """The log of an iteration that begins at `start`, which is on its layout."""

    def __init__(self, start: StreamState) -> None:
        super().__init__()
        self.start = start
        self.is_counted = False  # as an epoch that is over

    def position(self, without_last: bool = False) -> StreamState:
        """Return the step, and how many of its batches have been handed over. The places are those of the start."""
        return self.start.after(self.handed_over(without_last))

    def state(self, without_last: bool = False) -> StreamState:
        start = self.start
        if self.ended:
            return StreamState(start.setting, start.epoch + 1, ended=True)
        entries = self.entries(without_last)
        places = latest_places(start.places, entries[-1][2](1)) if entries else start.places
        return self.position(without_last)._replace(places=places)
