"""Works out where a rank of `tfr.DataLoader` starts, from a loaded state or from none.

On the same layout, each reader goes on exactly where it stood. On another, the old readers' states become the epoch's
`EarlierLayouts`, from which order/resizing.py divides the remaining records among the new readers.

The `Reader` that these functions take stands for the whole rank: it is that of worker 0.
"""

from __future__ import annotations

from dataclasses import replace

from torch_tfrecord.order.resizing import BufferState, layout_of, shortened
from torch_tfrecord.order.shares import Epoch
from torch_tfrecord.pytorch import old_states
from torch_tfrecord.pytorch.reader import Reader
from torch_tfrecord.pytorch.state import (
    RANKS_STAND_APART,
    CommonState,
    LoaderState,
    RankState,
    ReaderState,
    differences,
    require_same,
)
from torch_tfrecord.stages.base import EarlierLayouts
from torch_tfrecord.stages.map import FlatMap
from torch_tfrecord.stages.pipeline import Pipeline
from torch_tfrecord.stages.read import AFRESH

_GET_ALL_RANKS = "Save state_dict(all_ranks=True), or load a list of every rank's state."
_FITS_NO_OTHER_RANK = (
    "and it fits no other: that rank had left an iteration early or had others, with no set_epoch(), or it had "
    "another number of workers. Call set_epoch() before each epoch, and give all ranks as many workers. Or:"
)
# A change in these is a change of layout. "data" covers where the files are kept; their identity is checked apart.
_MAY_CHANGE = ("data", "batch_size", "drop_last", "max_tokens", "weights")


def common_state(reader: Reader, epoch_was_set: bool, in_order: bool) -> CommonState:
    """Return the part of the loader's state that is the same on all ranks throughout `reader`'s epoch."""
    pipeline, context = reader.pipeline, reader.context()
    return CommonState(
        setting=pipeline.setting(),
        identities=[source.identity for source in pipeline.sources],
        assignment=reader.epoch.assignment,
        epoch_was_set=epoch_was_set,
        world_size=reader.reader_id.world_size,
        workers=reader.reader_id.workers,
        layouts=list(map(layout_of, pipeline.assignments(context))),
        total=pipeline.total(context),
        counted_as_one=pipeline.counted_size,
        in_step=pipeline.in_step and (in_order or reader.reader_id.workers == 1),
        earlier_layouts=reader.earlier_layouts,
    )


def at_start(reader: Reader) -> RankState:
    """Return the state of a rank that has read nothing on this layout."""
    unread = ReaderState(reader.reader_id.rank, [BufferState()] * len(reader.pipeline.sources))
    assignments = reader.pipeline.assignments(reader.context())
    return RankState(
        readers=[unread] * reader.reader_id.workers,
        iteration=reader.epoch.iteration,
        already_read=[assignment.already_read for assignment in assignments],
        preceding=[assignment.preceding for assignment in assignments],
        finished=reader.epoch.finished,
    )


def one_rank_serves(pipeline: Pipeline) -> bool:
    """Return whether one rank's state is enough to resume this chain on another layout."""
    return pipeline.in_step and pipeline.head.gives_records and not pipeline.head.endless


def resume(state: LoaderState, reader: Reader) -> tuple[Reader, RankState]:
    """Return `reader` as it must be to go on from `state`, and where its rank's workers start.

    A state that does not fit is a `ValueError`.
    """
    saved, reader_id = state.common, reader.reader_id
    pipeline = old_states.for_setting(reader.pipeline, saved.setting)
    setting = pipeline.setting()
    require_same(saved.setting, setting, _MAY_CHANGE)
    if saved.identities != [source.identity for source in pipeline.sources]:
        cause = "The data has changed since the state was taken: its files, their sizes or their counts differ."
        raise ValueError(f"{cause} {AFRESH}")
    reader = replace(reader, epoch=state.next_epoch)
    if not state.midway:  # a new epoch has today's order, whichever release took the state
        return reader, at_start(reader)

    reader = replace(reader, pipeline=pipeline)
    # With a single worker, the size of the final batches does not change the order of the samples.
    ignored = dict.fromkeys(pipeline.last_batching() if reader_id.workers == 1 else ())
    setting_changed = any(differences(saved.setting | ignored, setting | ignored))
    resized = setting_changed or (saved.world_size, saved.workers) != (reader_id.world_size, reader_id.workers)
    if state.order_may_differ and not state.has_all_ranks and (resized or reader_id.rank not in state.ranks):
        raise ValueError(f"The state is rank {min(state.ranks)}'s, {_FITS_NO_OTHER_RANK} {_GET_ALL_RANKS}")
    if resized:
        reader = replace(reader, earlier_layouts=_earlier_layouts(state, reader))
        return reader, at_start(reader)

    if reader_id.rank not in state.ranks and not saved.in_step:
        cause = f"The state is rank {min(state.ranks)}'s, and this is rank {reader_id.rank}. {RANKS_STAND_APART}."
        raise ValueError(f"{cause} {_GET_ALL_RANKS}")
    start = state.ranks.get(reader_id.rank) or next(iter(state.ranks.values()))
    epoch = Epoch(reader.epoch.assignment, start.iteration, start.finished)
    return replace(reader, epoch=epoch, earlier_layouts=saved.earlier_layouts), start


def _earlier_layouts(state: LoaderState, reader: Reader) -> EarlierLayouts:
    """Return the epoch's earlier layouts, with the one that `state` was taken on as the last of them."""
    saved, pipeline, earlier = state.common, reader.pipeline, state.common.earlier_layouts
    _require_resizable(state, pipeline)
    ranks = list(state.ranks.values())
    if not state.has_all_ranks:
        ranks = ranks[:1]  # it speaks for all
    old_readers = [old for rank in ranks for old in rank.readers]
    layouts = []
    for dataset, assignment in enumerate(pipeline.assignments(reader.context())):
        latest = saved.layouts[dataset] | {"drawn": [list(old.buffer_state[dataset]) for old in old_readers]}
        latest["starts"] = [[rank.iteration, rank.already_read[dataset], rank.preceding[dataset]] for rank in ranks]
        layouts.append(shortened(assignment, [*(earlier.layouts[dataset] if earlier else []), latest]))
    items_left = None
    if saved.total is not None:
        given = sum(_given_for_good(old, pipeline, saved) for old in old_readers) * saved.world_size // len(ranks)
        samples_left = max(saved.total - given, 0) * saved.counted_as_one
        items_left = -(-samples_left // pipeline.counted_size)
    return EarlierLayouts(earlier.changes + 1 if earlier else 1, items_left, layouts)


def _require_resizable(state: LoaderState, pipeline: Pipeline) -> None:
    saved = state.common
    change = f"The state was taken on another layout ({saved.world_size} ranks with {saved.workers} readers each)"
    if any(source.records is None for source in pipeline.sources):
        cause = f"{change}, and the records are not counted, so the remaining ones cannot be worked out."
        fix = "Finish this epoch on that layout, and run `torch-tfrecord index` on the shards before the next"
        raise ValueError(f"{cause} {fix} training job.")
    if pipeline.head.has_sized_part:
        cause = f"{change}, and it does not say how much is left of the size that a part of this mix has."
        raise ValueError(f"{cause} Finish this epoch on that layout, or give the mix weights.")
    if not state.has_all_ranks and not (saved.in_step and one_rank_serves(pipeline)):
        cause = f"{change}. For this chain that needs all ranks' states, but it holds {len(state.ranks)}."
        raise ValueError(f"{cause} {_GET_ALL_RANKS}")


def _given_for_good(old: ReaderState, pipeline: Pipeline, saved: CommonState) -> int:
    """Return how many of the items that an old reader delivered will not come again on the new layout.

    After `flat_map`, a record whose items were partly delivered comes again whole. A sized epoch must have room for
    that, or other records would lose their place. No count is kept for each record, so this goes by the average.
    """
    if not pipeline.head.gives_records or not any(isinstance(stage, FlatMap) for stage in pipeline.before):
        return old.given
    (buffer_state,) = old.buffer_state
    items_made = old.given + old.held // saved.counted_as_one
    records_finished = buffer_state.steps - len(buffer_state.held_steps())
    records_begun = buffer_state.steps + 1  # one more may be under way
    return min(old.given, items_made * records_finished // records_begun)
