"""What is behind `take`, `to_pandas`, `statistics` and `vocabulary`: one reader's single pass over all of a chain.

The pass knows of no ranks or workers, and counts as no iteration. So every rank gets the same answer with no
collective, and any rank may ask alone. The last functions here rewrite a pipeline to make that pass.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord.columns import Column, Columns, RaggedColumn, cut_all, unsplit
from torch_tfrecord.dtypes import widen
from torch_tfrecord.errors import quote, quote_some
from torch_tfrecord.index.scan import progress
from torch_tfrecord.order.shares import Epoch, ReaderId
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context
from torch_tfrecord.stages.chunk import SAMPLES_AT_ONCE, Chunks, State
from torch_tfrecord.stages.even_mix import Concatenation, EvenMix
from torch_tfrecord.stages.mix import Mix
from torch_tfrecord.stages.pack import Pack
from torch_tfrecord.stages.pipeline import Pipeline
from torch_tfrecord.stages.read import Read
from torch_tfrecord.stages.shuffle import Shuffle
from torch_tfrecord.statistics import Accumulator, Detail, FeatureStatistics, Statistics
from torch_tfrecord.tensors.conversion import to_tensor
from torch_tfrecord.tensors.plain import columns_of, columns_of_batch, without_packing_pads
from torch_tfrecord.tensors.sample import ensure_filled

_ADDED_KEYS = ("_key", "_valid")


class Look(NamedTuple):
    """A chain to look at. `Chain` explains the methods."""

    pipeline: Pipeline
    epoch: int  # the one that is set, or else 0. A count of iterations might differ between ranks.
    shows_progress: bool

    def take(self, n: int) -> list[Any]:
        items: list[Any] = []
        with closing(self._chunks(_one_pass(self.pipeline), 1, n)) as chunks:
            while len(items) < n and (chunk := next(chunks, None)):
                items += map(ensure_filled, chunk.cut(0, n - len(items)).as_list())
        return items

    def to_pandas(self, n: int | None) -> Any:
        import pandas  # type: ignore[import-untyped]

        frames = [
            pandas.DataFrame({name: _frame_column(column) for name, column in columns.items()})
            for columns, _ in self._columns(_one_pass(_of_samples(self.pipeline)), n)
        ]
        if not frames:
            return pandas.DataFrame(columns=list(self.pipeline.features))
        return pandas.concat(frames, ignore_index=True)

    def statistics(self, keys: Sequence[str] | None) -> Statistics:
        found, samples = self._accumulate(keys, Detail(), "statistics()")
        return Statistics({name: FeatureStatistics(values, samples, to_tensor) for name, values in found.items()})

    def vocabulary(self, key: str, max_size: int | None, min_count: int) -> list[Any]:
        values = self._accumulate([key], Detail(quantiles=False, bounded=False), "vocabulary()")[0][key]
        pairs, distinct = values.commonest(max_size, min_count)
        if values.count and (distinct is None or (values.words and values.numbers)):
            cause = f"vocabulary() takes words or whole numbers, but {quote(key)} holds other values, or both."
            raise ValueError(f"{cause} Round them in a map(), or cut them at the quantiles that statistics() gives.")
        return [value for value, _ in pairs]

    def _accumulate(self, keys: Sequence[str] | None, detail: Detail, asker: str) -> tuple[dict[str, Accumulator], int]:
        """Return what was gathered of each feature, and from how many samples."""
        pipeline = _of_samples(self.pipeline)
        pipeline.require_keys(keys or (), asker)
        specs, seen, samples = pipeline.features, dict[str, None](), 0
        found = {name: Accumulator(detail, specs.get(name)) for name in keys or specs}
        is_packed = any(isinstance(stage, Pack) for stage in pipeline.all_stages)
        padded = {name for name, rule in pipeline.padding.items() if rule and not rule.offsets and pipeline.batched}
        for columns, size in self._columns(_in_order_of_files(pipeline, tuple(keys) if keys else None), None):
            for name, column in (without_packing_pads(columns) if is_packed else columns).items():
                if name not in found and (keys or name in _ADDED_KEYS):
                    continue
                if name in padded and isinstance(column, np.ndarray) and column.ndim > 1:
                    cause = f"The batches of {quote(name)} have lost its lengths, so {asker} would count their padding."
                    raise ValueError(f"{cause} Call it on the chain before the batching.")
                if name not in found:
                    found[name] = Accumulator(detail)
                found[name].add(column)
            seen, samples = seen | dict.fromkeys(columns), samples + size
        if samples and (absent := [name for name in keys or () if name not in seen]):
            have = quote_some(dict.fromkeys([*specs, *seen]))
            raise ValueError(f"{asker} names {quote(absent[0])}, which no sample has. They have: {have}.")
        return found, samples

    def _columns(self, pipeline: Pipeline, most: int | None) -> Iterator[tuple[Columns, int]]:
        """Yield the columns of up to `most` samples, each time with their number of rows."""
        left, is_batched = 2**62 if most is None else most, pipeline.batched
        with closing(self._chunks(pipeline, min(max(left, 1), SAMPLES_AT_ONCE), most)) as chunks:
            while left and (chunk := next(chunks, None)):
                sizes = chunk.origins[:, origins.SAMPLES].tolist() if is_batched else []
                for columns in map(columns_of_batch, chunk.as_list(), sizes) if sizes else [columns_of(chunk.items)]:
                    size = min(len(next(iter(columns.values()))) if is_batched else chunk.size, left)
                    left -= size
                    yield columns if left else cut_all(columns, 0, size), size

    def _chunks(self, pipeline: Pipeline, at_once: int, most: int | None) -> Chunks:
        """`at_once` is how many samples a `map` may make before they are asked for."""
        epoch = Epoch(self.epoch, self.epoch, self.epoch)
        context = Context(
            ReaderId(), epoch, pipeline.batch_size if pipeline.batched else at_once, sources=pipeline.sources
        )
        total = pipeline.items if most is None else min(most, pipeline.items or most)
        unit = " batches" if pipeline.batched else " samples"
        with closing(context.running), progress(total, "Reading", unit, self.shows_progress) as advance:
            for chunk in pipeline.open(context, None):
                yield chunk
                advance(chunk.size)


def _frame_column(column: Column) -> Any:
    """Return what pandas takes for a column: an array of scalars, or else a list with each row's plain value."""
    return widen(column) if isinstance(column, np.ndarray) and column.ndim == 1 else _rows(column)


def _rows(column: Column) -> list[Any]:
    if not isinstance(column, RaggedColumn):
        rows: Any = unsplit(column)
        return list(widen(rows).tolist() if isinstance(rows, np.ndarray) and rows.ndim <= 2 else map(_value, rows))
    items, bounds = _rows(column.items), column.bounds()
    return [items[bounds[row] : bounds[row + 1]] for row in range(len(column))]


def _value(value: Any) -> Any:
    """A vector becomes a list. An array of more axes, such as an image, would be too large as one, and stays."""
    if isinstance(value, np.ndarray):
        return widen(value).tolist() if value.ndim <= 1 else widen(value).copy()
    return list(map(_value, value)) if isinstance(value, list) else value


# Copies of a pipeline that give each item exactly once, whatever its size, weights and `num_epochs` are.
# A single reader runs them, and nobody asks for their states.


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


def _one_pass(pipeline: Pipeline) -> Pipeline:
    """Return the copy that keeps the order."""
    head = pipeline.head
    if isinstance(head, Read):
        once = head.rules._replace(num_epochs=1, epoch_size=None, uneven=False, in_mix=False, reordered=False)
        return Pipeline(replace(head, rules=once), after=pipeline.stages)
    assert isinstance(head, Mix)
    kind = type(head) if isinstance(head, EvenMix) else _DrawnOnce
    mix = kind(tuple(map(_one_pass, head.parts)), head.weights, None, False, head.seed, head.by_rank)
    return Pipeline(mix, after=pipeline.stages)


def _in_order_of_files(pipeline: Pipeline, keys: tuple[str, ...] | None) -> Pipeline:
    """Return the copy that is quickest where the order does not matter. Only its `keys` will be looked at."""
    head, stages = _one_pass(pipeline).head, pipeline.stages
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
    parts = tuple(_in_order_of_files(part, keys) for part in drawn)
    return Pipeline(Concatenation.of(parts, head.seed), after=stages)


def _of_samples(pipeline: Pipeline) -> Pipeline:
    """Return a copy without a final `batch` or `bucket`, whose padding is no data. It is to be read in one pass."""
    head, stages = pipeline.head, pipeline.stages
    if pipeline.ends_with_stacking:
        return _of_samples(Pipeline(head, after=stages[:-1]))
    if isinstance(head, Mix) and head.batched and not stages:
        parts = tuple(map(_of_samples, head.pipelines))
        return Pipeline(replace(head, pipelines=parts)) if len({part.batched for part in parts}) == 1 else pipeline
    return pipeline
