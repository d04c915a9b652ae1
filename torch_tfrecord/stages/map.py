"""The stages behind `Chain.map`, `transform=` and `Chain.flat_map`, in which a user's function makes new items."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch.jit import ScriptFunction, ScriptModule

from torch_tfrecord.dtypes import Array
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, Stage, Upstream, without_empty
from torch_tfrecord.stages.batch import Batch
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, State, StateAfter
from torch_tfrecord.stages.epoch_size import DropCounter
from torch_tfrecord.stages.functions import FunctionStage, call_on_items
from torch_tfrecord.stages.windows import checking_first, state_within_input
from torch_tfrecord.tensors.sample import ensure_filled, inheritance_of, transformed, with_inheritance

_FEWEST_FOR_A_THREAD = 16

_ORIGINS_AT_ONCE = 64
_END = object()


@dataclass(frozen=True, repr=False)
class Map(FunctionStage):
    """Makes one item of each input. It has no state, and its items have the origins and states of their inputs."""

    keeps_blanks: bool = False  # its results are stacked at once, so their untouched keys need not be made

    name = "map"
    seekable = True

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        chunks = _small_chunks(context, upstream(context, state))
        is_script = isinstance(self.function.function, ScriptFunction | ScriptModule)
        for chunk, results in call_on_items(context, chunks, partial(self._call, context, is_script)):
            yield Chunk(results, chunk.origins, chunk.state_after, chunk.full_passes)

    def _call(self, context: Context, is_script: bool, origin: Array, item: Any) -> Any:
        function = self.function
        if is_script:  # TorchScript bypasses the methods of a dict
            ensure_filled(item)
        call = partial(function.call, context, origin)
        return transformed(call, item, function.name, context.padding, self.keeps_blanks)


def keeping_blanks(stages: list[Stage], is_stacked: bool) -> tuple[Stage, ...]:
    """Return the stages, with `keeps_blanks` set on each map that only other maps part from our own stacking.

    `is_stacked` says that the last stage's items go straight to default collation, which is ours too.
    """
    marked = list(stages)
    for at, stage in reversed(list(enumerate(stages))):
        if isinstance(stage, Map):
            marked[at] = replace(stage, keeps_blanks=is_stacked)
        else:
            is_stacked = isinstance(stage, Batch) and not stage.collate
    return tuple(marked)


def _small_chunks(context: Context, chunks: Chunks) -> Chunks:
    """Cut the chunks so that only about one batch of results, which may be large, is made before it is asked for."""
    threads = context.threads.size
    size = max(context.batch_size // threads, _FEWEST_FOR_A_THREAD) if threads else context.batch_size
    for chunk in chunks:
        if size == 1 or context.hints.large_items or chunk.origins[0, origins.SAMPLES] > 1:
            yield from chunk.singles()
        else:
            yield from chunk.slices(size)


class FlatMap(FunctionStage):
    """Makes any number of items of each input.

    Its state is upstream's from before the current input, and how many of that input's items were "taken". A resume
    calls the function on that input again, and leaves those out.
    """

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
