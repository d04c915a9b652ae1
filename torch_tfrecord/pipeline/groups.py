"""Decoded samples that travel together, and cutting them to the sizes that are asked for."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import NamedTuple

from torch_tfrecord.columns import Columns, cut_all, join_all
from torch_tfrecord.pipeline.background import Stage
from torch_tfrecord.pipeline.state import Progress


class Group(NamedTuple):
    """Decoded samples. `progress(n)` is where the reader stands once the first n have been delivered."""

    columns: Columns
    size: int
    progress: Callable[[int], Progress]


def in_slices(groups: Stage[Group], size: int) -> Stage[Group]:
    """Thousands of samples alive at once would keep the garbage collector busy."""
    with closing(groups):
        for group in groups:
            for start in range(0, group.size, size):
                stop = min(start + size, group.size)
                yield Group(cut_all(group.columns, start, stop), stop - start, partial(_from, group.progress, start))


def _from(progress: Callable[[int], Progress], start: int, count: int) -> Progress:
    return progress(start + count)


def in_batches(groups: Stage[Group], size: int, drop_last: bool) -> Stage[Group]:
    """Groups hold whole batches already, unless some of their records were filtered out or skipped."""
    parts: list[Columns] = []
    held = 0
    with closing(groups):
        for group in groups:
            if group.size == size and not held:
                yield group
                continue
            used = 0
            while used < group.size:
                count = min(size - held, group.size - used)
                parts.append(cut_all(group.columns, used, used + count))
                used, held = used + count, held + count
                progress = partial(after_all, group.progress, used)
                if held == size:
                    yield Group(join_all(parts), held, progress)
                    parts, held = [], 0
    if held and not drop_last:
        yield Group(join_all(parts), held, progress)


def after_all(progress: Callable[[int], Progress], count: int, _: int) -> Progress:
    """The progress of something that is delivered at once."""
    return progress(count)
