"""Delivering a set number of items, so that ranks take equal steps: a reader's own items first, then spare ones."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from torch_tfrecord.order.assignment import OWN, SPARE
from torch_tfrecord.order.shares import Share
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Job, Stage, Upstream
from torch_tfrecord.stages.chunk import Chunk, Chunks, Position, Positions, State
from torch_tfrecord.stages.read import Progress
from torch_tfrecord.tensors.conversion import to_tensor
from torch_tfrecord.tensors.sample import Block

_ENDLESS = 2**62


@dataclass(frozen=True)
class Quota(Stage):
    """With no `share`, it delivers the reader's own items, however many they are."""

    share: Share | None
    mask: bool = False
    stops_early: bool = False  # own items may outlast the share. Otherwise they are read to their end, and its checks.

    name = "with_epoch_size"

    def open(self, job: Job, upstream: Upstream, state: State) -> Chunks:
        quota = self.share.quota if self.share else _ENDLESS
        if job.borrowed and state and not self.stops_early:
            state = self._as_own(state)
        delivered, first, inner = (state["delivered"], state["phase"], state["upstream"]) if state else (0, OWN, None)
        spare = replace(job, phase=SPARE, attempt=0)
        for phase in range(first, SPARE + 1 if self.share else SPARE):
            if delivered >= quota:
                return
            for chunk in upstream(spare if phase == SPARE else job, inner if phase == first else None):
                if delivered < quota:
                    chunk = chunk.cut(0, quota - delivered)
                    if self.stops_early:  # so it may be counting batches
                        chunk = chunk._replace(origins=origins.counted_singly(chunk.origins))
                    if self.mask:
                        chunk = _masked(chunk, phase == OWN and not job.repeating)
                    yield chunk._replace(position=partial(_after, chunk.position, delivered, phase))
                    delivered += chunk.size
                if delivered == quota and (phase == SPARE or self.stops_early):
                    return

    def _as_own(self, state: dict[str, Any]) -> State:
        """Ranks in step are equally far along, but one may be at its padding where another is not."""
        spare = state["delivered"] - self.share.real if self.share else 0
        phase, step = (SPARE, spare) if spare > 0 else (OWN, state["delivered"])
        return state | {"phase": phase, "upstream": Progress(step, 0, step)._asdict()}


# Goes on from own items to spare ones without a break, for a later stage whose last item would come out short.
CYCLE = Quota(Share(_ENDLESS, 0, _ENDLESS, _ENDLESS))


class Remask(Stage):
    """Gives "_valid" to the dicts that a stage has made anew. A reader's own items never meet repeats there."""

    name = "mask"

    def open(self, job: Job, upstream: Upstream, state: State) -> Chunks:
        for chunk in upstream(job, state):
            items = chunk.items
            lacking = isinstance(items, Block) or all(isinstance(one, dict) and "_valid" not in one for one in items)
            yield _masked(chunk, not job.repeating) if lacking else chunk


def _after(position: Positions, delivered: int, phase: int, count: int) -> Position:
    inner, drawn, held, _ = position(count)
    return Position({"delivered": delivered + count, "phase": phase, "upstream": inner}, drawn, held, delivered + count)


def _masked(chunk: Chunk, is_valid: bool) -> Chunk:
    valid = np.full(chunk.size, is_valid)
    if isinstance(chunk.items, Block):
        return chunk._replace(items=Block(chunk.items.columns | {"_valid": valid}, chunk.items.padding))
    if not all(isinstance(item, dict) for item in chunk.items):
        raise TypeError('remainder="mask" adds "_valid" to dicts. Call with_epoch_size() while the items are dicts.')
    flags = to_tensor(valid).unbind()
    return chunk._replace(items=[item | {"_valid": flag} for item, flag in zip(chunk.items, flags, strict=True)])
