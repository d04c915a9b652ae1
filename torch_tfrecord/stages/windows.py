"""For stages that arrange a window of items at a time. A state is the window's start, and how far into it they are.

Noticing that a resume has not been given the same items again.

A stage that holds items keeps none in its state: it has the stages before it make them again. If those are random in
a way that cannot be repeated, other items come, and records would be lost or repeated. So the state has a checksum.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch_tfrecord.dtypes import Array
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, PassByPass, State
from torch_tfrecord.stages.origins import Held, Waiting

MODULUS = 2**32


def checksum(table: Array) -> int:
    """Of which items these are the origins. Those of several tables may be added up, modulo `MODULUS`."""
    return zlib.crc32((table[:, origins.TAGS] + table[:, origins.BRANCH]).tobytes())


def within(origin: Array, taken: int, upstream: State) -> State:
    """The state of a stage that has `taken` some of its next input, whose origin is this table's first row."""
    return {"taken": taken, "upstream": upstream} | ({"checksum": checksum(origin[:1])} if taken else {})


def checking_first(state: State, chunks: Iterator[Chunk], stage: str) -> Chunks:
    """The inputs of a stage with such a state."""
    first = next(chunks, None)
    require_same(state and state.get("checksum"), first and checksum(first.origins[:1]), stage)
    if first:
        yield first
        del first
        yield from chunks


def require_same(then: object, now: object, stage: str) -> None:
    """`then` is None where the state has no checksum."""
    if then is not None and then != now:
        raise ValueError(
            f"On resuming, {stage} was given other items than before, so records would be lost or repeated. A function "
            "before it has changed, or draws from a global random generator. Pass rng=True to that filter(), "
            "flat_map() or map(), and draw from its second argument. To start the epoch afresh, leave the state out."
        )


class Window(NamedTuple):
    number: int
    start: State
    end: ChainState
    checksum: int

    def after(self, made: Waiting, taken: int, count: int) -> ChainState:
        """`made` has the origins of the items that are made of it, in their order."""
        taken += count
        if taken == len(made.table):
            return self.end.holding({"window": self.number + 1, "taken": 0, "upstream": self.end.state})
        state = {"window": self.number, "taken": taken, "checksum": self.checksum, "upstream": self.start}
        return self.end.holding(state, Held(made, taken))


def windows(
    chunks: Chunks, state: State, fill: Callable[[PassByPass], Chunk | None], stage: str
) -> Iterator[tuple[Window, Chunk, int]]:
    """Each window that `fill` takes, its samples, and how many of the items made of it were delivered before."""
    number, taken, then = (state["window"], state["taken"], state.get("checksum")) if state else (0, 0, None)
    samples = PassByPass(chunks)
    while samples.begin_pass() and (chunk := fill(samples)):
        window = Window(number, chunk.position(0).state, chunk.position(chunk.size), checksum(chunk.origins))
        require_same(then, window.checksum, stage)
        yield window, chunk, taken
        number, taken, then = number + 1, 0, None
    require_same(then, None, stage)
