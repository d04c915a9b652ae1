"""Telling the loop where a reader stands after each batch, at a cost that does not grow with its buffers.

Few reports are ever saved, so each is made only when it is asked for. A worker must still send what that takes: the
tags of all items that wait in its stages. Those change once in many batches, and cross only then.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch_tfrecord.dtypes import Array
from torch_tfrecord.loader.state import Report
from torch_tfrecord.stages.chunk import Position, Positions
from torch_tfrecord.stages.origins import Held, Waiting


def local_report(rank: int, datasets: int, positions: Positions, count: int) -> Report:
    position = positions(count)
    return Report.of(rank, datasets, position, [held.tags for held in position.held])


class Message(NamedTuple):
    """A worker's position after one batch."""

    rank: int
    datasets: int
    position: Position  # without what is held
    held: list[tuple[int, int]]  # the name of each table of tags, and how many of its items have been delivered
    tables: dict[int, Array]  # by name, those that the last message did not refer to


class Encoder:
    """In a worker."""

    def __init__(self) -> None:
        self._sent: dict[int, Waiting] = {}  # an id is a name only as long as its object lives

    def message(self, rank: int, datasets: int, positions: Positions, count: int) -> Message:
        position = positions(count)
        current = {id(held.waiting): held.waiting for held in position.held}
        tables = {name: Held(waiting).tags for name, waiting in current.items() if name not in self._sent}
        self._sent = current
        held = [(id(one.waiting), one.delivered) for one in position.held]
        return Message(rank, datasets, position._replace(held=()), held, tables)


class Decoder:
    """In the loop's process, for all of one worker's messages, in their order."""

    def __init__(self) -> None:
        self._tables: dict[int, Array] = {}

    def report(self, message: Message) -> Callable[[], Report]:
        tables = self._tables | message.tables
        self._tables = {name: tables[name] for name, _ in message.held}
        tags = [tables[name][delivered:] for name, delivered in message.held]
        return partial(Report.of, message.rank, message.datasets, message.position, tags)
