"""`Concatenation`, the head of `a + b`: it gives all items of one part, and then all of the next.

With a size, or in a mix with weights, an epoch may stop early, and would never come to the later parts. So there it
cycles as the `EvenMix` that it extends.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch_tfrecord.order.resizing import BufferState
from torch_tfrecord.stages.base import Context
from torch_tfrecord.stages.chunk import ChainState, Chunks, State, StateAfter
from torch_tfrecord.stages.even_mix import EvenMix
from torch_tfrecord.stages.pipeline import Pipeline


@dataclass(frozen=True)
class Concatenation(EvenMix):
    """Its state has the current "part", that part's state as "upstream", and how far each dataset has been "read"."""

    @staticmethod
    def of(parts: tuple[Pipeline, ...], seed: int) -> Concatenation:
        return Concatenation(parts, (0.0,) * len(parts), epoch_size=None, endless=False, seed=seed, by_rank=None)

    def open(self, context: Context, state: State) -> Chunks:
        return super().open(context, state) if self.cycles else self._one_after_another(context, state)

    def _one_after_another(self, context: Context, state: State) -> Chunks:
        first, part_state = (state["part"], state["upstream"]) if state else (0, None)
        read = {dataset: BufferState(*buffer) for dataset, *buffer in (state["read"] if state else ())}
        for number, (part, part_context) in list(enumerate(self._part_contexts(context)))[first:]:
            last_state: Callable[[], ChainState] | None = None
            # A part's random numbers are those that it has alone.
            shift = context.dataset_shift + part_context.dataset - context.dataset
            with closing(context.running.branch()) as running:
                for chunk in part.open(replace(part_context, running=running, dataset_shift=shift), part_state):
                    last_state = partial(chunk.state_after, chunk.size)
                    yield chunk._replace(state_after=partial(_state_after, chunk.state_after, number, read))
            read, part_state = read | (last_state().buffer_state if last_state else {}), None

    def state_at(self, context: Context, count: int) -> State:
        if self.cycles:
            return super().state_at(context, count)
        for number, (part, part_context) in enumerate(self._part_contexts(context)):
            if count <= (length := part.reader_length(part_context)):
                return {"part": number, "upstream": part.state_at(part_context, count), "read": []}
            count -= length
        return {"part": len(self.parts), "upstream": None, "read": []}

    def setting(self) -> dict[str, Any]:
        return super().setting() | {"concatenated": True}

    @property
    def varies_by_epoch(self) -> bool:
        return self.cycles or any(part.varies_by_epoch for part in self.parts)

    def in_step(self, reordered: bool) -> bool:
        return super().in_step(reordered) if self.cycles else all(part.in_step for part in self.parts)


def _state_after(part_after: StateAfter, number: int, earlier: dict[int, BufferState], count: int) -> ChainState:
    part = part_after(count)
    read = earlier | part.buffer_state
    stored = [[dataset, *buffer] for dataset, buffer in read.items()]
    return ChainState({"part": number, "upstream": part.state, "read": stored}, read, part.held)
