"""The open parts of a mix, from which items are taken in a chosen order."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.resizing import Drawn
from torch_tfrecord.stages.chunk import Chunk, Chunks, Position, Positions, Recutter, State, joined
from torch_tfrecord.stages.stage import NothingKept

_ALL_DRAWN = Drawn(2**47)


class Parts:
    """`datasets` has the numbers of each part's datasets. Only the parts that are `drawn_from` count for sweeps."""

    def __init__(
        self, chunks: Sequence[Chunks], states: Sequence[State], datasets: Sequence[range], drawn_from: Sequence[bool]
    ) -> None:
        self._parts = list(map(Recutter, chunks))
        self._sweeps = [0.0 if used else np.inf for used in drawn_from]
        self._places: list[Positions] = []
        for part, state, numbers in zip(self._parts, states, datasets, strict=True):
            if state and part.available():  # what a part holds is known only once it is open
                self._places.append(part.rest().position)
            else:
                self._places.append(
                    partial(_fixed, Position(state, dict.fromkeys(numbers, _ALL_DRAWN) if state else {}))
                )

    def firsts(self, numbers: Sequence[int]) -> list[Chunk]:
        """The next item of each of these parts that has one, without taking it."""
        firsts = []
        for number in numbers:
            try:
                if self._parts[number].available():
                    firsts.append(self._parts[number].rest().cut(0, 1))
            except NothingKept as error:  # the mix may do without this part, so that comes in its turn
                self._parts[number] = Recutter(_failing(error))
        return firsts

    def take(self, choices: Array) -> Chunk | None:
        """An item of each of the first few chosen parts, or None if the very first has ended.

        The state of its positions is `{"parts": [...]}`.
        """
        chosen = choices[: self._count_in_hand(choices)]
        taken, before = {}, self._places.copy()
        for number, count in enumerate(np.bincount(chosen).tolist()):
            if chunk := self._parts[number].take(count):
                taken[number], self._sweeps[number] = chunk, chunk.sweeps
                self._places[number] = partial(_ended, chunk.position, chunk.size)
        if not taken:
            return None
        position = partial(_after, chosen, before, {number: chunk.position for number, chunk in taken.items()})
        mixed = joined(list(taken.values()))._replace(position=position, sweeps=min(self._sweeps))
        return mixed.take(np.argsort(np.argsort(chosen, kind="stable")), position) if len(taken) > 1 else mixed

    def _count_in_hand(self, choices: Array) -> int:
        """How many choices can be met by drawing for the first alone, so that nothing is drawn before its time."""
        self._parts[choices[0]].available()
        left = [part.in_hand for part in self._parts]
        for count, number in enumerate(choices.data):
            if not left[number]:
                return count
            left[number] -= 1
        return len(choices)


def _failing(error: Exception) -> Chunks:
    yield from ()
    raise error


def _fixed(position: Position, count: int) -> Position:
    return position


def _ended(position: Positions, size: int, count: int) -> Position:
    return position(size)


def _after(chosen: Array, before: list[Positions], taken: dict[int, Positions], count: int) -> Position:
    counts = np.bincount(chosen[:count], minlength=len(before)).tolist()
    parts = [taken[number](own) if own else before[number](0) for number, own in enumerate(counts)]
    drawn = {dataset: steps for part in parts for dataset, steps in part.drawn.items()}
    held = tuple(one for part in parts for one in part.held)
    return Position({"parts": [part.state for part in parts]}, drawn, held)
