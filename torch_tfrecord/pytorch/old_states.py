"""Finishing an epoch that a checkpoint of version 1 or 2 was taken in.

Such a state is a place in the order that its release had. Where today's order is another, that place means other
records, so the rest of that one epoch is read by the old rules. They are all in this file.
"""

from __future__ import annotations

from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.assignment import ASSIGNED, Assignment
from torch_tfrecord.order.shares import ReaderId, Span
from torch_tfrecord.order.starts import NO_ROTATION, Rotation, golden_step
from torch_tfrecord.padding import ZEROS, PadRule
from torch_tfrecord.stages.base import Context, Stage
from torch_tfrecord.stages.bucket import Bucket
from torch_tfrecord.stages.chunk import Chunk
from torch_tfrecord.stages.even_mix import EvenMix
from torch_tfrecord.stages.mix import Mix
from torch_tfrecord.stages.pack import Pack
from torch_tfrecord.stages.pipeline import Pipeline
from torch_tfrecord.stages.read import Read

T = TypeVar("T")
_MARK = {"order": 1}  # in the setting of a state from such an epoch


class _Assignment(Assignment):
    """Passes blend. An epoch starts at the head of its order, unless it is an unshuffled part of a mix."""

    @property
    def separates_passes(self) -> bool:
        return False

    def rotation(self, phase: int) -> Rotation:
        return Rotation(skip=self.head_start)

    def starts_to_try(self, phase: int, shards: int, streamed: bool) -> int:
        return 1

    def _out_of_rhythm(self, span: Span) -> Span:
        return span

    def reader_id_in(self, phase: int) -> ReaderId:
        return self.reader_id.moved(1) if phase != ASSIGNED and self.rules.uneven else self.reader_id


class _RotatingAssignment(_Assignment):
    """Of unshuffled records that go through `flat_map`, `pack` or `bucket`."""

    def rotation(self, phase: int) -> Rotation:
        if self.records is None or phase != ASSIGNED:
            return NO_ROTATION
        if self.rules.uneven:
            return Rotation(self.epoch.iteration, range(1))
        return Rotation(skip=golden_step(self.epoch.iteration, self.records) if self.head_start else 0)


class _Mix(Mix):
    def _epoch_of_draws(self, context: Context) -> int:
        return context.epoch.iteration if context.reader_id.world_size == 1 else context.epoch.assignment


class _Bucket(Bucket):
    def _copy_numbers(self, table: Array) -> Array:
        return np.zeros(len(table), np.int64)

    def _rule(self, chunk: Chunk) -> PadRule:
        return ZEROS


class _Pack(Pack):
    def for_short_epochs(self) -> Pack:
        return self


_STAGES: dict[type[Stage], type[Stage]] = {Bucket: _Bucket, Pack: _Pack}


class _Pipeline(Pipeline):
    def setting(self) -> dict[str, Any]:
        return marked(super().setting())


def for_setting(pipeline: Pipeline, setting: dict[str, Any]) -> Pipeline:
    """The pipeline as it must be to go on from a state with this setting."""
    if not _MARK.items() <= setting.items():
        return pipeline
    return _recast(_as_it_was(pipeline, pipeline.before), _Pipeline)


def is_old(pipeline: Pipeline) -> bool:
    return isinstance(pipeline, _Pipeline)


def marked(setting: dict[str, Any]) -> dict[str, Any]:
    """The setting of an old state, as today's have it."""
    return _unmasked(setting) | _MARK


def _unmasked(setting: dict[str, Any]) -> dict[str, Any]:
    """Some sizes and mixes are now refused with "mask". The order is that of "pad", so a chain may change to that."""
    if "datasets" in setting:
        return setting | {"datasets": list(map(_unmasked, setting["datasets"]))}
    return setting | {"remainder": "pad"} if setting["remainder"] == "mask" else setting


def _as_it_was(pipeline: Pipeline, stopping_early: tuple[Stage, ...]) -> Pipeline:
    head = pipeline.head
    if isinstance(head, Read):
        shuffled = head.rules.shuffle_files and (head.shuffle_chosen or head.rules.min_after_dequeue > 0)
        rotates = not shuffled and not all(stage.one_for_each_record for stage in stopping_early)
        rules = head.rules._replace(shuffle_files=shuffled)
        head = replace(head, rules=rules, assignment_class=_RotatingAssignment if rotates else _Assignment)
    elif not isinstance(head, EvenMix):  # which no old state fits
        parts = tuple(_as_it_was(part, part.stages) for part in head.pipelines)
        head = _recast(replace(head, pipelines=parts, by_rank=bool(head.by_rank)), _Mix)
    before, after = (
        tuple(_recast(stage, _STAGES.get(type(stage), type(stage))) for stage in stages)
        for stages in (pipeline.before, pipeline.after)
    )
    return Pipeline(head, before, after)


def _recast(value: Any, kind: type[T]) -> T:
    return kind(**{field.name: getattr(value, field.name) for field in fields(value)})
