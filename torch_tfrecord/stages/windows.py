"""For stages that arrange a window of items at a time. A state is the window's start, and how far into it they are."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch_tfrecord.stages import replay
from torch_tfrecord.stages.chunk import Chunk, Chunks, PassByPass, Position, State
from torch_tfrecord.stages.origins import Held, Waiting


class Window(NamedTuple):
    number: int
    start: State
    end: Position
    checksum: int

    def after(self, made: Waiting, taken: int, count: int) -> Position:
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
        window = Window(number, chunk.position(0).state, chunk.position(chunk.size), replay.checksum(chunk.origins))
        replay.require_same(then, window.checksum, stage)
        yield window, chunk, taken
        number, taken, then = number + 1, 0, None
    replay.require_same(then, None, stage)
