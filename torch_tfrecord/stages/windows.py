"""States for stages that hold items back: in a window, as `bucket` does, or in a half-used input, as `flat_map` does.

A state never holds items. It holds upstream's state from before them, and a resume has upstream make them again. If a
user's function is random in a way that cannot be repeated, other items come, and records would be lost or repeated.
So such a state also has a checksum of the items' origins, and a resume raises an error if that differs.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch_tfrecord.dtypes import Array
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, PassByPass, State
from torch_tfrecord.stages.origins import HeldItems, WaitingItems

CHECKSUM_MODULUS = 2**32


class Window(NamedTuple):
    """Some consecutive inputs that a stage takes in whole, to arrange them into items."""

    number: int
    start: State  # upstream's, before the first input
    end: ChainState  # after the last
    checksum: int

    def state_after(self, made: WaitingItems, taken: int, count: int) -> ChainState:
        """Return the state after `taken + count` of the window's items. `made` has all their origins, in order."""
        taken += count
        if taken == len(made.table):
            return self.end.holding({"window": self.number + 1, "taken": 0, "upstream": self.end.state})
        state = {"window": self.number, "taken": taken, "checksum": self.checksum, "upstream": self.start}
        return self.end.holding(state, HeldItems(made, taken))


def windows(
    chunks: Chunks, state: State, fill: Callable[[PassByPass], Chunk | None], label: str
) -> Iterator[tuple[Window, Chunk, int]]:
    """Yield each window, its inputs, and how many of its items were delivered before a resume from `state`.

    `chunks` are upstream's from `state["upstream"]` on, and `fill` takes one window's inputs from them.
    """
    number, taken, stored = (state["window"], state["taken"], state.get("checksum")) if state else (0, 0, None)
    inputs = PassByPass(chunks)
    while inputs.begin_pass() and (chunk := fill(inputs)):
        window = Window(
            number, chunk.state_after(0).state, chunk.state_after(chunk.size), origins_checksum(chunk.origins)
        )
        require_same_inputs(stored, window.checksum, label)
        yield window, chunk, taken
        number, taken, stored = number + 1, 0, None
    require_same_inputs(stored, None, label)


def state_within_input(table: Array, taken: int, upstream: State) -> State:
    """Return the state of a stage that has used `taken` items or tokens of one input, whose origin is `table[0]`."""
    return {"taken": taken, "upstream": upstream} | ({"checksum": origins_checksum(table[:1])} if taken else {})


def checking_first(state: State, chunks: Iterator[Chunk], label: str) -> Chunks:
    """Pass on upstream's chunks, after checking that the first item is the one that a `state_within_input` names."""
    first = next(chunks, None)
    require_same_inputs(state and state.get("checksum"), first and origins_checksum(first.origins[:1]), label)
    if first:
        yield first
        del first
        yield from chunks


def origins_checksum(table: Array) -> int:
    """Return a checksum of which items these are. Those of several tables may be added, modulo `CHECKSUM_MODULUS`."""
    return zlib.crc32((table[:, origins.RECORD_IDS] + table[:, origins.BRANCH]).tobytes())


def require_same_inputs(stored: object, found: object, label: str) -> None:
    """Raise `ValueError` if a state has a checksum, and a resume has found another. `label` names the stage."""
    if stored is not None and stored != found:
        raise ValueError(
            f"On resuming, {label} was given other items than before, so records would be lost or repeated. A function "
            "before it has changed, or draws from a global random generator. Pass rng=True to that filter(), "
            "flat_map() or map(), and draw from its second argument. To start the epoch afresh, leave the state out."
        )
