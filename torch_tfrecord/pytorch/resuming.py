"""From a loaded state to where this rank starts: exactly there on the same layout, and with a debt on another."""

from __future__ import annotations

from dataclasses import replace

from torch_tfrecord.order.resizing import BufferState, layout_of, shortened
from torch_tfrecord.pytorch import old_states as release_1
from torch_tfrecord.pytorch.state import (
    OWN_STATE_NEEDED,
    Common,
    LoaderState,
    RankState,
    ReaderState,
    differences,
    require_same,
)
from torch_tfrecord.stages.base import Context, EarlierLayouts
from torch_tfrecord.stages.flat_map import FlatMap
from torch_tfrecord.stages.pipeline import Pipeline
from torch_tfrecord.stages.read import AFRESH, Read

GET_ALL_RANKS = "Save state_dict(all_ranks=True), or load a list of every rank's state."
_OWN_ORDER = (
    "and it fits no other: that rank had left an iteration early or had others, with no set_epoch(), or it had "
    "another number of workers. Call set_epoch() before each epoch, and give all ranks as many workers. Or:"
)
_MAY_CHANGE = ("data", "batch_size", "drop_last", "max_tokens", "weights")  # "data" holds where it is kept


def describe(pipeline: Pipeline, context: Context, epoch_was_set: bool, in_order: bool) -> Common:
    return Common(
        setting=pipeline.setting(),
        identities=[source.identity for source in pipeline.sources],
        assignment=context.epoch.assignment,
        epoch_was_set=epoch_was_set,
        world_size=context.reader_id.world_size,
        workers=context.reader_id.workers,
        layouts=list(map(layout_of, pipeline.assignments(context))),
        total=pipeline.total(context),
        counted_as_one=pipeline.counted_size,
        in_step=pipeline.in_step and (in_order or context.reader_id.workers == 1),
        earlier_layouts=context.earlier_layouts,
    )


def at_start(pipeline: Pipeline, context: Context) -> RankState:
    readers = [ReaderState(context.reader_id.rank, [BufferState()] * len(pipeline.sources))] * context.reader_id.workers
    assignments = pipeline.assignments(context)
    head_starts, preceding = (
        [assignment.head_start for assignment in assignments],
        [assignment.preceding for assignment in assignments],
    )
    return RankState(
        readers, context.epoch.iteration, head_starts, preceding=preceding, finished=context.epoch.finished
    )


def one_rank_serves(pipeline: Pipeline) -> bool:
    """Whether one rank's state is enough for another layout."""
    return pipeline.in_step and isinstance(pipeline.head, Read) and not pipeline.head.endless


def resume(
    state: LoaderState, pipeline: Pipeline, context: Context
) -> tuple[Pipeline, EarlierLayouts | None, RankState]:
    """Raises `ValueError` for a state that does not fit. The pipeline differs for the state of an earlier release."""
    then, reader_id, context = state.common, context.reader_id, replace(context, epoch=state.next_epoch)
    todays, pipeline = pipeline, release_1.for_setting(pipeline, then.setting)
    setting = pipeline.setting()
    require_same(then.setting, setting, _MAY_CHANGE)
    if then.identities != [source.identity for source in pipeline.sources]:
        cause = "The data has changed since the state was taken: its files, their sizes or their counts differ."
        raise ValueError(f"{cause} {AFRESH}")
    if not state.midway:
        return todays, None, at_start(todays, context)
    harmless = dict.fromkeys(pipeline.last_batching() if reader_id.workers == 1 else ())
    changed = any(differences(then.setting | harmless, setting | harmless))
    resized = changed or (then.world_size, then.workers) != (reader_id.world_size, reader_id.workers)
    if state.own_order and not state.has_all_ranks and (resized or reader_id.rank not in state.ranks):
        raise ValueError(f"The state is rank {min(state.ranks)}'s, {_OWN_ORDER} {GET_ALL_RANKS}")
    if resized:
        earlier_layouts = _layouts_after(state, pipeline, context)
        return pipeline, earlier_layouts, at_start(pipeline, replace(context, earlier_layouts=earlier_layouts))
    if reader_id.rank not in state.ranks and not then.in_step:
        cause = f"The state is rank {min(state.ranks)}'s, and this is rank {reader_id.rank}. {OWN_STATE_NEEDED}."
        raise ValueError(f"{cause} {GET_ALL_RANKS}")
    return pipeline, then.earlier_layouts, state.ranks.get(reader_id.rank) or next(iter(state.ranks.values()))


def _layouts_after(state: LoaderState, pipeline: Pipeline, context: Context) -> EarlierLayouts:
    then = state.common
    change = f"The state was taken on another layout ({then.world_size} ranks with {then.workers} readers each)"
    if any(source.records is None for source in pipeline.sources):
        cause = f"{change}, and the records are not counted, so what it still owes cannot be worked out."
        fix = "Finish this epoch on that layout, and run `torch-tfrecord index` on the shards before the next job."
        raise ValueError(f"{cause} {fix}")
    if pipeline.has_sized_part:
        cause = f"{change}, and it does not say how much is left of the size that a part of this mix has."
        raise ValueError(f"{cause} Finish this epoch on that layout, or give the mix weights.")
    standings = list(state.ranks.values())
    if not state.has_all_ranks:
        if not (then.in_step and one_rank_serves(pipeline)):
            cause = f"{change}. For this chain that needs all ranks' states, but it holds {len(standings)}."
            raise ValueError(f"{cause} {GET_ALL_RANKS}")
        standings = standings[:1]
    readers = [reader for standing in standings for reader in standing.readers]
    layouts = []
    for dataset, assignment in enumerate(pipeline.assignments(context)):
        latest = then.layouts[dataset] | {"drawn": [list(reader.buffer_state[dataset]) for reader in readers]}
        latest["starts"] = [[one.iteration, one.head_starts[dataset], one.preceding[dataset]] for one in standings]
        layouts.append(
            shortened(assignment, [*(then.earlier_layouts.layouts[dataset] if then.earlier_layouts else []), latest])
        )
    left = None
    if then.total is not None:
        given = sum(_given_for_good(reader, pipeline, then) for reader in readers) * then.world_size // len(standings)
        left = -(-max(then.total - given, 0) * then.counted_as_one // pipeline.counted_size)
    return EarlierLayouts(then.earlier_layouts.changes + 1 if then.earlier_layouts else 1, left, layouts)


def _given_for_good(reader: ReaderState, pipeline: Pipeline, then: Common) -> int:
    """A record whose items were partly delivered comes again whole, and the epoch must have room for it, or
    others would lose their place. How many items each gave is not kept, so this goes by the average."""
    if not isinstance(pipeline.head, Read) or not any(isinstance(stage, FlatMap) for stage in pipeline.before):
        return reader.given
    (buffer_state,) = reader.buffer_state
    made, finished = (
        reader.given + reader.held // then.counted_as_one,
        buffer_state.steps - len(buffer_state.held_steps()),
    )
    return min(reader.given, made * finished // (buffer_state.steps + 1))  # one more may be under way
