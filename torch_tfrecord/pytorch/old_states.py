"""Everything about the states of versions 1 and 2: how to read them, and how to finish the epoch they were taken in.

The first half gives an old state today's keys, for `state.py` to parse. But such a state is a place in the order that
its release had. Where today's order is another, that place means other records. So the second half has the old rules,
by which the rest of that one epoch is read.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.assignment import NO_ROTATION, Assignment, Demand, Rotation
from torch_tfrecord.order.hashing import golden_step
from torch_tfrecord.order.shares import ASSIGNED, ReaderId, Span
from torch_tfrecord.padding import PAD_WITH_ZEROS, PadRule
from torch_tfrecord.stages.base import Context, EarlierLayouts, Stage
from torch_tfrecord.stages.batch import Bucket
from torch_tfrecord.stages.chunk import Chunk
from torch_tfrecord.stages.even_mix import EvenMix
from torch_tfrecord.stages.mix import Mix
from torch_tfrecord.stages.pack import Pack
from torch_tfrecord.stages.pipeline import Pipeline
from torch_tfrecord.stages.read import Read

T = TypeVar("T")
_MARK = {"order": 1}  # added to the setting of every state that is taken in an epoch with the old order


def from_version_1(state: Mapping[str, Any], pipeline: Pipeline) -> dict[str, Any] | None:
    """Return an iterator's state of version 1 in the form of version 2, or None if it is no such state.

    Version 1 was flat, and knew only the chain that a dataset's options make, and mixes of those.
    """
    try:
        stored = _mix_from_version_1(state) if "parts" in state else _dataset_from_version_1(state)
    except (KeyError, IndexError, TypeError):
        return None
    datasets = stored["setting"].get("datasets", [stored["setting"]])
    for dataset, source in zip(datasets, pipeline.sources, strict=False):
        if dataset["data"] == source.signed_fingerprint():  # version 1 counted a URL's signature as part of a name
            dataset["data"] = source.fingerprint
    return stored


def _mix_from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    parts = [_dataset_from_version_1(state["parts"][str(number)]) for number in range(len(state["parts"]))]
    setting = {name: state[name] for name in ("seed", "epoch_size", "weights")}
    mix = {"step": state["step"], "parts": [part["stages"] for part in parts]}
    return {
        "seat": parts[0]["seat"],
        "epoch": (state["deal"], state["lap"]),
        "batch_size": state["grain"],
        "stages": {"delivered": state["step"], "phase": 0, "upstream": mix},
        "setting": setting | {"by_rank": False, "datasets": [part["setting"] for part in parts], "stages": []},
        "in_step": all(part["in_step"] for part in parts),
    }


def _dataset_from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    rules = ("data", "seed", "min_after_dequeue", "shuffle_files", "num_epochs", "epoch_size", "remainder")
    setting: dict[str, Any] = {name: state[name] for name in rules} | {"stages": []}
    if state["filter"]:
        setting |= {"filter": True, "stages": ["filter", "with_epoch_size"] if state["epoch_size"] else ["filter"]}
    if state["batch_size"]:
        setting |= {name: state[name] for name in ("batch_size", "drop_last")}
        setting["stages"].append("batch")
    read = {name: state[name] for name in ("step", "lost")}
    read |= {"checked_step": state["witness_step"], "checksum": state["witness_crc"]}
    return {
        "seat": (state["rank"], state["world_size"], state["worker"], state["num_workers"]),
        "epoch": (state["deal"], state["lap"]),
        "batch_size": state["grain"],
        "stages": {"delivered": state["delivered"], "phase": state["phase"], "upstream": read},
        "setting": setting,
        "in_step": state["on_error"] == "raise" and not state["filter"] and state["remainder"] != "keep",
    }


def upgrade_iterator_state(stored: dict[str, Any]) -> None:
    """Give an iterator's state of version 2 the fields that it lacks, in place."""
    assignment, iteration = stored["epoch"]
    stored["epoch"] = assignment, iteration, iteration  # all earlier iterations count as finished
    stored["setting"] = marked(stored["setting"])


def upgrade_loader_state(stored: dict[str, Any]) -> None:
    """Give a loader's state of version 2 the fields that it lacks, in place. Version 1 had no loader."""
    common = stored["common"]
    common["setting"] = marked(common["setting"])
    earlier_layouts = EarlierLayouts(*common["past"]).layouts if common["past"] else []
    for layout in (*common["layouts"], *itertools.chain.from_iterable(earlier_layouts)):
        layout["demand"] = list(Demand())
        for start in layout.get("starts", ()):
            start.append(0)  # no preceding items
    for _, rank_state in stored["ranks"]:
        iteration = rank_state[1]
        rank_state += [[0] * len(common["layouts"]), iteration, []]  # `preceding`, `finished` and `repeats`


def marked(setting: dict[str, Any]) -> dict[str, Any]:
    """Return a setting with the mark which says that its epoch has the old order."""
    return _unmasked(setting) | _MARK


def _unmasked(setting: dict[str, Any]) -> dict[str, Any]:
    """Turn remainder="mask" into "pad", which has the same order.

    Earlier releases allowed "mask" with some sizes and mixes that refuse it today. Such a chain can change to "pad",
    and still load its state.
    """
    if "datasets" in setting:
        return setting | {"datasets": list(map(_unmasked, setting["datasets"]))}
    return setting | {"remainder": "pad"} if setting["remainder"] == "mask" else setting


def for_setting(pipeline: Pipeline, setting: dict[str, Any]) -> Pipeline:
    """Return the pipeline that goes on from a state with this setting. It has the old rules if that is `marked`."""
    if not _MARK.items() <= setting.items():
        return pipeline
    return _recast(_as_it_was(pipeline, pipeline.before), _Pipeline)


def is_old(pipeline: Pipeline) -> bool:
    return isinstance(pipeline, _Pipeline)


class _Assignment(Assignment):
    """The old assignment, in which one pass blends into the next.

    An epoch starts at the head of its order, unless the dataset is an unshuffled part of a mix.
    """

    @property
    def separates_passes(self) -> bool:
        return False

    def rotation(self, phase: int) -> Rotation:
        return Rotation(skip=self.already_read)

    def starts_to_try(self, phase: int, shards: int, streamed: bool) -> int:
        return 1

    def _shifted_span(self, span: Span) -> Span:
        return span

    def reader_id_in(self, phase: int) -> ReaderId:
        return self.reader_id.moved(1) if phase != ASSIGNED and self.rules.uneven else self.reader_id


class _RotatingAssignment(_Assignment):
    """The old assignment of unshuffled records that go through `flat_map`, `pack` or `bucket`."""

    def rotation(self, phase: int) -> Rotation:
        if self.records is None or phase != ASSIGNED:
            return NO_ROTATION
        if self.rules.uneven:
            return Rotation(self.epoch.iteration, range(1))
        return Rotation(skip=golden_step(self.epoch.iteration, self.records) if self.already_read else 0)


class _Mix(Mix):
    """The old mix, whose random draws on several ranks change only with `set_epoch`."""

    def _epoch_of_draws(self, context: Context) -> int:
        return context.epoch.iteration if context.reader_id.world_size == 1 else context.epoch.assignment


class _Bucket(Bucket):
    """The old `bucket`, which keeps no copies of a sample apart, and measures lengths by the default pad rule."""

    def _copy_numbers(self, table: Array) -> Array:
        return np.zeros(len(table), np.int64)

    def _rule(self, chunk: Chunk) -> PadRule:
        return PAD_WITH_ZEROS


class _Pack(Pack):
    """The old `pack`, which works the same in an epoch that may stop early."""

    def for_short_epochs(self) -> Pack:
        return self


_STAGES: dict[type[Stage], type[Stage]] = {Bucket: _Bucket, Pack: _Pack}


class _Pipeline(Pipeline):
    """A pipeline with the old rules. Its states are marked, so an old epoch can be stopped and resumed again."""

    def setting(self) -> dict[str, Any]:
        return marked(super().setting())


def _as_it_was(pipeline: Pipeline, stopping_early: tuple[Stage, ...]) -> Pipeline:
    """Put the old classes in the place of today's. `stopping_early` are the stages whose input may be cut short."""
    head = pipeline.head
    if isinstance(head, Read):
        shuffled = head.rules.shuffle_files and (head.shuffle_chosen or head.rules.min_after_dequeue > 0)
        rotates = not shuffled and not all(stage.at_most_one_per_input for stage in stopping_early)
        rules = head.rules._replace(shuffle_files=shuffled)
        head = replace(head, rules=rules, assignment_class=_RotatingAssignment if rotates else _Assignment)
    elif isinstance(head, Mix) and not isinstance(head, EvenMix):  # which no old state fits
        parts = tuple(_as_it_was(part, part.stages) for part in head.pipelines)
        head = _recast(replace(head, pipelines=parts, by_rank=bool(head.by_rank)), _Mix)
    before, after = (
        tuple(_recast(stage, _STAGES.get(type(stage), type(stage))) for stage in stages)
        for stages in (pipeline.before, pipeline.after)
    )
    return Pipeline(head, before, after)


def _recast(value: Any, kind: type[T]) -> T:
    """Return a copy of a dataclass as an instance of `kind`, which has the same fields."""
    return kind(**{field.name: getattr(value, field.name) for field in fields(value)})
