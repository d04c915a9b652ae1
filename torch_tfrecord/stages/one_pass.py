"""Copies of a pipeline that give each item exactly once, whatever its size, weights and `num_epochs` are.

They are for looking at the data, so a single reader runs them, and nobody asks for their states.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from torch_tfrecord.stages.base import Context
from torch_tfrecord.stages.chunk import Chunks, State
from torch_tfrecord.stages.concatenation import Concatenation
from torch_tfrecord.stages.even_mix import EvenMix
from torch_tfrecord.stages.mix import Mix
from torch_tfrecord.stages.pipeline import Pipeline
from torch_tfrecord.stages.read import Read
from torch_tfrecord.stages.shuffle import Shuffle


@dataclass(frozen=True)
class _DrawnOnce(EvenMix):
    """Draws parts by their weights, as `Mix` does. But a part that has run out drops out, and does not cycle."""

    def open(self, context: Context, state: State) -> Chunks:
        parts, key, step, weights = self._open_parts(context, None), self._key(context), 0, list(self.weights)
        while any(weights):
            choices = replace(self, weights=tuple(weights))._choices(key, step)
            while len(choices) and (chunk := parts.take(choices)):
                yield chunk
                choices, step = choices[chunk.size :], step + chunk.size
            if len(choices):
                weights[choices[0]] = 0


def one_pass(pipeline: Pipeline) -> Pipeline:
    """Return the copy that keeps the order."""
    head = pipeline.head
    if isinstance(head, Read):
        once = head.rules._replace(num_epochs=1, epoch_size=None, uneven=False, in_mix=False, reordered=False)
        return Pipeline(replace(head, rules=once), after=pipeline.stages)
    assert isinstance(head, Mix)
    kind = type(head) if isinstance(head, EvenMix) else _DrawnOnce
    mix = kind(tuple(map(one_pass, head.parts)), head.weights, None, False, head.seed, head.by_rank)
    return Pipeline(mix, after=pipeline.stages)


def in_order_of_files(pipeline: Pipeline, keys: tuple[str, ...] | None) -> Pipeline:
    """Return the copy that is quickest where the order does not matter. Only its `keys` will be looked at."""
    head, stages = one_pass(pipeline).head, pipeline.stages
    unshuffled = tuple(stage for stage in stages if not isinstance(stage, Shuffle))
    if not any(stage.random for stage in unshuffled):  # whose keys depend on the shuffles before them
        stages = unshuffled
    for stage in stages:
        keys = None if keys is None or stage.selects_by is None else (*keys, *stage.selects_by)
    if isinstance(head, Read):
        # A record that is skipped for a fault in another feature must be skipped here too.
        format = None if keys is None or head.skip_errors else head.source.format.only(keys)
        source = replace(head.source, format=format or head.source.format)
        rules = head.rules._replace(min_after_dequeue=0, shuffle_files=False)
        return Pipeline(replace(head, source=source, rules=rules), after=stages)
    assert isinstance(head, Mix)
    drawn = itertools.compress(head.pipelines, head.weights) if any(head.weights) else head.pipelines
    parts = tuple(in_order_of_files(part, keys) for part in drawn)
    return Pipeline(Concatenation.of(parts, head.seed), after=stages)


def of_samples(pipeline: Pipeline) -> Pipeline:
    """Return a copy without a final `batch` or `bucket`, whose padding is no data. It is to be read in one pass."""
    head, stages = pipeline.head, pipeline.stages
    if pipeline.ends_with_stacking:
        return of_samples(Pipeline(head, after=stages[:-1]))
    if isinstance(head, Mix) and head.batched and not stages:
        parts = tuple(map(of_samples, head.pipelines))
        return Pipeline(replace(head, pipelines=parts)) if len({part.batched for part in parts}) == 1 else pipeline
    return pipeline
