"""For stages that arrange a window of items at a time. A state is the window's start, and how far into it they are."""

from __future__ import annotations

from typing import NamedTuple

from torch_tfrecord.dtypes import Array
from torch_tfrecord.stages.chunk import Chunk, Position, State


class Window(NamedTuple):
    number: int
    start: State
    end: Position
    made: Array  # the origins of the items that are made of it, in their order

    @staticmethod
    def of(number: int, chunk: Chunk, made: Array) -> Window:
        return Window(number, chunk.position(0).state, chunk.position(chunk.size), made)

    def after(self, taken: int, count: int) -> Position:
        taken += count
        if taken == len(self.made):
            return self.end.holding({"window": self.number + 1, "taken": 0, "upstream": self.end.state})
        return self.end.holding({"window": self.number, "taken": taken, "upstream": self.start}, self.made[taken:])


def unpack(state: State) -> tuple[int, int, State]:
    """The window's number, how many of its items were delivered, and the state of the stage before."""
    return (state["window"], state["taken"], state["upstream"]) if state else (0, 0, None)
