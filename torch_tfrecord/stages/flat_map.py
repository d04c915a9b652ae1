"""Any number of items for one. A state is the place of the one, and how many of its items have been delivered."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.stages import origins
from torch_tfrecord.stages import windows as replay
from torch_tfrecord.stages.base import Context, Upstream, without_empty
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, State, StateAfter
from torch_tfrecord.stages.fair_start import Gap
from torch_tfrecord.stages.functions import FunctionStage
from torch_tfrecord.tensors.sample import adopt, parent_of

_NUMBERS_AT_ONCE = 64
_END = object()


class FlatMap(FunctionStage):
    name = "flat_map"
    keeps_count = False
    drops_inputs = True
    makes_items = True
    ends_batches = True

    def setting(self) -> dict[str, Any]:
        return {"flat_map": True}

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        taken, inner = (state["taken"], state["upstream"]) if state else (0, None)
        chunks = upstream(replace(context, holds_many=True), inner)
        parents = replay.checking_first(state, (single for chunk in chunks for single in chunk.singles()), self.label)
        skips = itertools.chain([taken], itertools.repeat(0))
        made = itertools.chain.from_iterable(map(partial(self._made_of, context, Gap(context)), parents, skips))
        return without_empty(made, self.function.name)

    def _made_of(self, context: Context, gap: Gap, parent: Chunk, skip: int) -> Chunks:
        """Draws one item ahead, to know which is the last: after that one the parent is no longer owed."""
        (item,), (origin,) = parent.as_list(), parent.origins
        before = parent_of(item)
        items = self.function.guarded(context, origin, _iterator, self.function.call(context, origin, item))
        draw = partial(self.function.guarded, context, origin, next, itertools.islice(items, skip, None), _END)
        current, failure = draw(), None
        gap.note(current is _END and not skip, current is not _END)
        if current is _END:
            yield parent.cut(0, 0)
        for number, table in enumerate(_branches(parent.origins, skip), skip):
            if current is _END:
                return
            made = adopt(current, before, context.padding or {})
            try:
                current = draw()
            except Exception as error:
                failure = error
            position = partial(_after, parent.position, parent.origins, number, current is _END)
            yield Chunk([made], table, position, parent.sweeps)
            if failure is not None:
                raise failure


def _iterator(result: Iterable[Any] | None) -> Iterator[Any]:
    if result is None or isinstance(result, Mapping | str | bytes):
        found = "None" if result is None else f"one {type(result).__name__}"
        raise TypeError(f"flat_map() takes a function that yields items or returns a list of them, but got {found}.")
    return iter(result)


def _branches(origin: Array, first: int) -> Iterator[Array]:
    for start in itertools.count(first, _NUMBERS_AT_ONCE):
        table = origins.branched(origin.repeat(_NUMBERS_AT_ONCE, axis=0), np.arange(start, start + _NUMBERS_AT_ONCE))
        yield from table[:, None]


def _after(parent: StateAfter, origin: Array, number: int, is_last: bool, count: int) -> ChainState:
    position, taken = (parent(1), 0) if count and is_last else (parent(0), number + count)
    return position._replace(state=replay.within(origin, taken, position.state))
