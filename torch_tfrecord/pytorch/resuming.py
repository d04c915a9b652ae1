"""From a loaded state to where this rank starts: exactly there on the same layout, and with a debt on another."""

from __future__ import annotations

from dataclasses import replace

from torch_tfrecord.order.resizing import Drawn, layout_of, shortened
from torch_tfrecord.pytorch import old_states as release_1
from torch_tfrecord.pytorch.state import (
    OWN_STATE_NEEDED,
    Common,
    LoaderState,
    Report,
    Standing,
    differences,
    require_same,
)
from torch_tfrecord.stages.base import Job, Past
from torch_tfrecord.stages.flat_map import FlatMap
from torch_tfrecord.stages.pipeline import Pipeline
from torch_tfrecord.stages.read import AFRESH, Read

GET_ALL_RANKS = "Save state_dict(all_ranks=True), or load a list of every rank's state."
_OWN_ORDER = (
    "and it fits no other: that rank had left an iteration early or had others, with no set_epoch(), or it had "
    "another number of workers. Call set_epoch() before each epoch, and give all ranks as many workers. Or:"
)
_MAY_CHANGE = ("data", "batch_size", "drop_last", "max_tokens", "weights")  # "data" holds where it is kept


def describe(pipeline: Pipeline, job: Job, epoch_was_set: bool, in_order: bool) -> Common:
    return Common(
        setting=pipeline.setting(),
        identities=[source.identity for source in pipeline.sources],
        deal=job.epoch.deal,
        epoch_was_set=epoch_was_set,
        world_size=job.seat.world_size,
        workers=job.seat.workers,
        layouts=list(map(layout_of, pipeline.deals(job))),
        total=pipeline.total(job),
        counted_as_one=pipeline.counted_size,
        in_step=pipeline.in_step and (in_order or job.seat.workers == 1),
        past=job.past,
    )


def at_start(pipeline: Pipeline, job: Job) -> Standing:
    readers = [Report(job.seat.rank, [Drawn()] * len(pipeline.sources))] * job.seat.workers
    deals = pipeline.deals(job)
    head_starts, preceding = [deal.head_start for deal in deals], [deal.preceding for deal in deals]
    return Standing(readers, job.epoch.lap, head_starts, preceding=preceding, finished=job.epoch.finished)


def one_rank_serves(pipeline: Pipeline) -> bool:
    """Whether one rank's state is enough for another layout."""
    return pipeline.in_step and isinstance(pipeline.head, Read) and not pipeline.head.endless


def resume(state: LoaderState, pipeline: Pipeline, job: Job) -> tuple[Pipeline, Past | None, Standing]:
    """Raises `ValueError` for a state that does not fit. The pipeline differs for the state of an earlier release."""
    then, seat, job = state.common, job.seat, replace(job, epoch=state.next_epoch)
    todays, pipeline = pipeline, release_1.for_setting(pipeline, then.setting)
    setting = pipeline.setting()
    require_same(then.setting, setting, _MAY_CHANGE)
    if then.identities != [source.identity for source in pipeline.sources]:
        cause = "The data has changed since the state was taken: its files, their sizes or their counts differ."
        raise ValueError(f"{cause} {AFRESH}")
    if not state.midway:
        return todays, None, at_start(todays, job)
    harmless = dict.fromkeys(pipeline.last_batching() if seat.workers == 1 else ())
    changed = any(differences(then.setting | harmless, setting | harmless))
    resized = changed or (then.world_size, then.workers) != (seat.world_size, seat.workers)
    if state.own_order and not state.has_all_ranks and (resized or seat.rank not in state.ranks):
        raise ValueError(f"The state is rank {min(state.ranks)}'s, {_OWN_ORDER} {GET_ALL_RANKS}")
    if resized:
        past = _past_after(state, pipeline, job)
        return pipeline, past, at_start(pipeline, replace(job, past=past))
    if seat.rank not in state.ranks and not then.in_step:
        cause = f"The state is rank {min(state.ranks)}'s, and this is rank {seat.rank}. {OWN_STATE_NEEDED}."
        raise ValueError(f"{cause} {GET_ALL_RANKS}")
    return pipeline, then.past, state.ranks.get(seat.rank) or next(iter(state.ranks.values()))


def _past_after(state: LoaderState, pipeline: Pipeline, job: Job) -> Past:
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
    for dataset, deal in enumerate(pipeline.deals(job)):
        latest = then.layouts[dataset] | {"drawn": [list(reader.drawn[dataset]) for reader in readers]}
        latest["starts"] = [[one.lap, one.head_starts[dataset], one.preceding[dataset]] for one in standings]
        layouts.append(shortened(deal, [*(then.past.layouts[dataset] if then.past else []), latest]))
    left = None
    if then.total is not None:
        given = sum(_given_for_good(reader, pipeline, then) for reader in readers) * then.world_size // len(standings)
        left = -(-max(then.total - given, 0) * then.counted_as_one // pipeline.counted_size)
    return Past(then.past.changes + 1 if then.past else 1, left, layouts)


def _given_for_good(reader: Report, pipeline: Pipeline, then: Common) -> int:
    """A record whose items were partly delivered comes again whole, and the epoch must have room for it, or
    others would lose their place. How many items each gave is not kept, so this goes by the average."""
    if not isinstance(pipeline.head, Read) or not any(isinstance(stage, FlatMap) for stage in pipeline.before):
        return reader.given
    (drawn,) = reader.drawn
    made, finished = reader.given + reader.held // then.counted_as_one, drawn.steps - len(drawn.held_steps())
    return min(reader.given, made * finished // (drawn.steps + 1))  # one more may be under way
