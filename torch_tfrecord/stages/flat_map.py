"""The stage behind `Chain.flat_map`: a user's function makes any number of items of each input.

Its state is upstream's from before the current input, and how many of that input's items were "taken". A resume calls
the function on that input again, and leaves those out.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, Upstream, without_empty
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, State, StateAfter
from torch_tfrecord.stages.fair_start import DropCounter
from torch_tfrecord.stages.functions import FunctionStage
from torch_tfrecord.stages.windows import checking_first, state_within_input
from torch_tfrecord.tensors.sample import inheritance_of, with_inheritance

_ORIGINS_AT_ONCE = 64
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
        taken, upstream_state = (state["taken"], state["upstream"]) if state else (0, None)
        chunks = upstream(context.with_hints(large_items=True), upstream_state)
        inputs = checking_first(state, (single for chunk in chunks for single in chunk.singles()), self.label)
        skips = itertools.chain([taken], itertools.repeat(0))
        items_of_each = map(partial(self._items_of, context, DropCounter(context)), inputs, skips)
        return without_empty(itertools.chain.from_iterable(items_of_each), self.function.name)

    def _items_of(self, context: Context, drops: DropCounter, single: Chunk, skip: int) -> Chunks:
        """Yield a chunk for each item that the function makes of one input, except for the first `skip`.

        It stays one item ahead, to know which is the last. The state after that one is upstream's after the input.
        """
        (item,), (origin,) = single.as_list(), single.origins
        parent = inheritance_of(item)  # before the function can change the item
        items = self.function.guarded(context, origin, _iterator, self.function.call(context, origin, item))
        next_item = partial(self.function.guarded, context, origin, next, itertools.islice(items, skip, None), _END)
        upcoming, failure = next_item(), None
        drops.add(upcoming is _END and not skip, then_kept=upcoming is not _END)
        if upcoming is _END:
            state_after = partial(_state_after, single.state_after, single.origins, skip, False)
            yield single.cut(0, 0)._replace(state_after=state_after)  # so that `without_empty` sees how far it has come
        for number, table in enumerate(_new_origins(single.origins, skip), skip):
            if upcoming is _END:
                return
            made = with_inheritance(upcoming, parent, context.padding or {})
            try:
                upcoming = next_item()
            except Exception as error:  # which must come after the item before it
                failure = error
            state_after = partial(_state_after, single.state_after, single.origins, number, upcoming is _END)
            yield Chunk([made], table, state_after, single.full_passes)
            if failure is not None:
                raise failure


def _iterator(result: Iterable[Any] | None) -> Iterator[Any]:
    if result is None or isinstance(result, Mapping | str | bytes):
        found = "None" if result is None else f"one {type(result).__name__}"
        raise TypeError(f"flat_map() takes a function that yields items or returns a list of them, but got {found}.")
    return iter(result)


def _new_origins(table: Array, first: int) -> Iterator[Array]:
    """Yield a table of one row for each item that is made of the input in `table`, from item `first` on."""
    for start in itertools.count(first, _ORIGINS_AT_ONCE):
        numbers = np.arange(start, start + _ORIGINS_AT_ONCE)
        yield from origins.branched(table.repeat(_ORIGINS_AT_ONCE, axis=0), numbers)[:, None]


def _state_after(input_after: StateAfter, table: Array, number: int, is_last: bool, count: int) -> ChainState:
    upstream, taken = (input_after(1), 0) if count and is_last else (input_after(0), number + count)
    return upstream._replace(state=state_within_input(table, taken, upstream.state))
