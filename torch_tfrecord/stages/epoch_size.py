"""Delivering a set number of items, so that ranks take equal steps: a reader's own items first, then spare ones."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from torch_tfrecord.order.assignment import ASSIGNED, REPEATED
from torch_tfrecord.order.shares import Share
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, Stage, Upstream
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, State, StateAfter
from torch_tfrecord.stages.read import ReadState
from torch_tfrecord.tensors.conversion import to_tensor
from torch_tfrecord.tensors.sample import SampleColumns

_ENDLESS = 2**62


@dataclass(frozen=True)
class EpochSize(Stage):
    """With no `share`, it delivers the reader's own items, however many they are."""

    share: Share | None
    mask: bool = False
    stops_early: bool = False  # own items may outlast the share. Otherwise they are read to their end, and its checks.

    name = "with_epoch_size"

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        epoch_size = self.share.epoch_size if self.share else _ENDLESS
        if context.borrowed and state and not self.stops_early:
            state = self._as_own(state)
        delivered, first, inner = (
            (state["delivered"], state["phase"], state["upstream"]) if state else (0, ASSIGNED, None)
        )
        spare = replace(context, phase=REPEATED, attempt=0)
        for phase in range(first, REPEATED + 1 if self.share else REPEATED):
            if delivered >= epoch_size:
                return
            for chunk in upstream(spare if phase == REPEATED else context, inner if phase == first else None):
                if delivered < epoch_size:
                    chunk = chunk.cut(0, epoch_size - delivered)
                    if self.stops_early:  # so it may be counting batches
                        chunk = chunk._replace(origins=origins.counted_singly(chunk.origins))
                    if self.mask:
                        chunk = _masked(chunk, phase == ASSIGNED and not context.repeating)
                    yield chunk._replace(position=partial(_after, chunk.position, delivered, phase))
                    delivered += chunk.size
                if delivered == epoch_size and (phase == REPEATED or self.stops_early):
                    return

    def _as_own(self, state: dict[str, Any]) -> State:
        """Ranks in step are equally far along, but one may be at its padding where another is not."""
        spare = state["delivered"] - self.share.real if self.share else 0
        phase, step = (REPEATED, spare) if spare > 0 else (ASSIGNED, state["delivered"])
        return state | {"phase": phase, "upstream": ReadState(step, 0, step)._asdict()}


# Goes on from own items to spare ones without a break, for a later stage whose last item would come out short.
CYCLE = EpochSize(Share(_ENDLESS, 0, _ENDLESS, _ENDLESS))


class Remask(Stage):
    """Gives "_valid" to the dicts that a stage has made anew. A reader's own items never meet repeats there."""

    name = "mask"

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        for chunk in upstream(context, state):
            items = chunk.items
            lacking = isinstance(items, SampleColumns) or all(
                isinstance(one, dict) and "_valid" not in one for one in items
            )
            yield _masked(chunk, not context.repeating) if lacking else chunk


def _after(position: StateAfter, delivered: int, phase: int, count: int) -> ChainState:
    inner, buffer_state, held, _ = position(count)
    return ChainState(
        {"delivered": delivered + count, "phase": phase, "upstream": inner}, buffer_state, held, delivered + count
    )


def _masked(chunk: Chunk, is_valid: bool) -> Chunk:
    valid = np.full(chunk.size, is_valid)
    if isinstance(chunk.items, SampleColumns):
        return chunk._replace(items=SampleColumns(chunk.items.columns | {"_valid": valid}, chunk.items.padding))
    if not all(isinstance(item, dict) for item in chunk.items):
        raise TypeError('remainder="mask" adds "_valid" to dicts. Call with_epoch_size() while the items are dicts.')
    flags = to_tensor(valid).unbind()
    return chunk._replace(items=[item | {"_valid": flag} for item, flag in zip(chunk.items, flags, strict=True)])
