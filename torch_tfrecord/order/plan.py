"""From a span of a pass to runs of records in shards.

How finely shards are cut and interleaved. Changing a number here changes users' orders.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from torch_tfrecord.columns import ranges
from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.hashing import derive, fold, hashes
from torch_tfrecord.order.shares import Span

_MIB = 2**20
_WHOLE_SHARD = 2**62
_MAX_BLOCKS = 2**19  # keeps a plan under a second and 100 MB
MAX_LANES = 16  # shards or blocks open at once
_SOURCES = 32  # how many places of the data a full buffer should hold records from


class Interleaving(NamedTuple):
    block: int  # records that are dealt to readers, and permuted, as one
    lanes: int  # blocks or shards that are read side by side
    run: int  # records taken from one lane at a time
    streamed: bool  # a shard can be read from its start only, so its blocks keep their order

    def hides_places(self, min_after_dequeue: int) -> bool:
        """Whether a record's place in its block hardly matters, since the buffer holds the open blocks twice over."""
        return not self.streamed and 2 * (self.block - 1) * self.lanes <= min_after_dequeue


IN_ORDER = Interleaving(_WHOLE_SHARD, 1, _WHOLE_SHARD, True)


def run_length(min_after_dequeue: int) -> int:
    return max(4, min_after_dequeue // _SOURCES)


def uncounted_interleaving(min_after_dequeue: int) -> Interleaving:
    return Interleaving(_WHOLE_SHARD, MAX_LANES, run_length(min_after_dequeue), True)


def choose_interleaving(
    records: int,
    size: int,
    shards: int,
    min_after_dequeue: int,
    world_size: int,
    streamed: bool,
    remote: bool,
) -> Interleaving:
    """Blocks are small for small data and about 1 MiB for large. Nothing here depends on the workers, so
    ranks agree even if their worker counts differ."""
    run = run_length(min_after_dequeue)
    per_mib = records * _MIB // max(size, 1)
    if remote and not streamed:
        block = 4 * per_mib
    else:
        block = min(per_mib, max(records // (128 * max(4, world_size)), min(run, records // 128)))
    block = max(_floor_power(block), _floor_power(2 * records // _MAX_BLOCKS))
    if streamed:
        # With small blocks every reader inflates every shard. That is cheap for small data, and no worse
        # than skipping to one's own part where shards are too few to go round.
        cheap = (size <= 256 * _MIB and not remote) or shards < max(2, world_size)
        return Interleaving(block if cheap else _WHOLE_SHARD, MAX_LANES, run, True)
    lanes = min(MAX_LANES, -(-block // run))
    return Interleaving(block, lanes, run if lanes > 1 else block, False)


def _floor_power(number: int) -> int:
    """Indexes keep an offset every 2^k records, so such blocks start on one."""
    return 1 << max(number, 1).bit_length() - 1


class Run(NamedTuple):
    """Records `start` to `stop` of a shard. Runs of one lane move forward through one shard."""

    lane: int
    shard: int
    start: int
    stop: int
    piece_stop: int  # where this lane's reading will pause or end
    ends_lane: bool
    pass_number: int


# Runs come in tables of int64, with a column for each field. native/src/conveyor.h declares the same layout.
SHARD, START, STOP, ENDS_LANE = map(Run._fields.index, ("shard", "start", "stop", "ends_lane"))
NO_RUNS = np.empty((0, len(Run._fields)), np.int64)
_TURNS_AT_ONCE = 2048
# Short spans are planned together, up to so many records or passes.
_RECORDS_AT_FIRST, _RECORDS_AT_ONCE = 64, 4096


class _Pieces(NamedTuple):
    shards: Array
    starts: Array
    sizes: Array
    passes: Array

    def take(self, chosen: Array | slice) -> _Pieces:
        return _Pieces(*(column[chosen] for column in self))


@dataclass(frozen=True)
class Plan:
    """The order of one reader's input, where counts are known. Shard i gives records `starts[i]:stops[i]`.

    `assignment_key` decides which records a span holds, and is the same for all readers. `order_key` decides their
    order within the span. With no keys, records keep their order in the files.
    """

    starts: Array
    stops: Array
    interleaving: Interleaving
    assignment_key: int | None = None
    order_key: int = 0

    def runs(self, spans: Iterable[Span], skip: int = 0) -> Iterator[Array]:
        """Tables of the runs of all spans, less their first `skip` records."""
        for group in _together(spans):
            take, shift = sum(span.take for span in group), group[0].shift
            if skip >= take:
                skip -= take
                continue
            pieces, lanes = self._lanes(self._assignment(group))
            size, first, last = int(pieces.sizes.sum()), shift + skip, shift + take
            yield from self._interleave(pieces, lanes, first, min(last, size))
            yield from self._interleave(pieces, lanes, max(first - size, 0), last - size)
            skip = 0

    def _assignment(self, spans: list[Span]) -> _Pieces:
        """Cut all shards into blocks, permute them for each deal, and keep what falls inside the spans."""
        block = self.interleaving.block
        first = self.starts // block
        blocks = np.where(self.stops > self.starts, (self.stops - 1) // block + 1 - first, 0)
        shards = np.repeat(np.arange(len(blocks)), blocks)
        edges = (np.arange(len(shards)) - (np.cumsum(blocks) - blocks - first)[shards]) * block
        starts = np.maximum(edges, self.starts[shards])
        sizes = np.minimum(edges + block, self.stops[shards]) - starts
        assignments, lows, highs, passes = np.array(
            [(span.assignment, span.start, span.stop, span.number) for span in spans]
        ).T
        assignments, places = np.unique(assignments, return_inverse=True)
        order = np.tile(np.arange(len(sizes)), (len(assignments), 1))
        if self.assignment_key is not None:
            order = np.argsort(hashes(fold(derive(self.assignment_key), assignments)[:, None], order))
        # The deals' orders lie end to end.
        order, lows, highs = order.ravel(), lows + places * sizes.sum(), highs + places * sizes.sum()
        ends = np.cumsum(sizes[order])
        firsts = np.asarray(np.searchsorted(ends, lows, "right"))
        counts = np.asarray(np.searchsorted(ends, highs)) + 1 - firsts
        inside, span = ranges(firsts, counts), np.repeat(np.arange(len(spans)), counts)
        chosen, ends = order[inside], ends[inside]
        before, after = np.maximum(lows[span] - (ends - sizes[chosen]), 0), np.maximum(ends - highs[span], 0)
        return _Pieces(shards[chosen], starts[chosen] + before, sizes[chosen] - before - after, passes[span])

    def _lanes(self, pieces: _Pieces) -> tuple[_Pieces, Array]:
        """Order each pass's pieces. Returns them, and the piece at which each lane starts, then their number."""
        if self.assignment_key is not None:
            names = pieces.shards if self.interleaving.streamed else pieces.shards << 40 | pieces.starts
            keys = fold(derive(self.order_key), pieces.passes)
            pieces = pieces.take(np.lexsort((pieces.starts, hashes(keys, names), pieces.passes)))
        if not self.interleaving.streamed:
            return pieces, np.arange(len(pieces.shards) + 1)
        return pieces, np.union1d(_edges(pieces.shards), _edges(pieces.passes))

    def _interleave(self, pieces: _Pieces, lanes: Array, first: int, last: int) -> Iterator[Array]:
        """Places `first` to `last` of the order in which groups of lanes are read side by side."""
        if first >= last:
            return
        bounds = np.concatenate([[0], np.cumsum(pieces.sizes)])
        lane_edges, leaders = bounds[lanes], _leaders(pieces.passes[lanes[:-1]], self.interleaving.lanes)
        for lane, side, lows, highs in _turns(lane_edges, leaders, self.interleaving.run, first, last):
            # A turn is one run for each piece that it touches.
            starts, stops = np.searchsorted(bounds, lows, "right") - 1, np.searchsorted(bounds, highs)
            piece, turn = ranges(starts, stops - starts), np.repeat(np.arange(len(lows)), stops - starts)
            low, high = np.maximum(lows[turn], bounds[piece]), np.minimum(highs[turn], bounds[piece + 1])
            origin, ends_lane = pieces.starts[piece] - bounds[piece], high == lane_edges[lane[turn] + 1]
            runs = side[turn], pieces.shards[piece], origin + low, origin + high, origin + bounds[piece + 1], ends_lane
            if (low < high).any():
                yield np.stack([*runs, pieces.passes[piece]], axis=1)[low < high]


def _together(spans: Iterable[Span]) -> Iterator[list[Span]]:
    """A plan costs as much for one record as for thousands, so whole, short spans share one."""
    group: list[Span] = []
    size, room = 0, _RECORDS_AT_FIRST
    for span in spans:
        alone = span.shift or span.take < span.stop - span.start
        if group and alone:
            yield group
            group, size = [], 0
        if span.take:
            group.append(span)
        size += max(span.take, 1)
        if group and (alone or size >= room):
            yield group
            group, size, room = [], 0, min(4 * room, _RECORDS_AT_ONCE)
    if group:
        yield group


def _edges(values: Array) -> Array:
    """Where each stretch of equal values starts, and where the last one stops."""
    return np.flatnonzero(np.diff(values, prepend=-1, append=-1))


def _leaders(passes: Array, most: int) -> Array:
    """Divide each pass's lanes evenly into groups of up to `most`. Returns each group's first, then their number."""
    edges = _edges(passes)
    lanes = np.diff(edges)
    groups = -(-lanes // most)
    own = np.repeat(np.arange(len(lanes)), groups)
    return np.append(edges[own] + ranges(np.zeros_like(groups), groups) * lanes[own] // groups[own], edges[-1])


def _turns(edges: Array, leaders: Array, run: int, first: int, last: int) -> Iterator[tuple[Array, ...]]:
    """A group's lanes take turns, in proportion to their sizes so that all end together.

    Yields, for many turns at a time: the lane, its place in its group, and the turn's start and stop.
    """
    sizes = np.diff(edges)
    widths, rounds = np.diff(leaders), -(-np.maximum.reduceat(sizes, leaders[:-1]) // run)
    firsts = np.concatenate([[0], np.cumsum(widths * rounds)])
    begun = int(np.searchsorted(edges[leaders], first, "right")) - 1

    def before(round_: int) -> int:
        own = sizes[leaders[begun] : leaders[begun + 1]]
        return int(edges[leaders[begun]] + (own * round_ // rounds[begun]).sum())

    skipped = bisect.bisect_right(range(rounds[begun]), first, key=before) - 1
    place = before(skipped)
    for start in range(firsts[begun] + skipped * widths[begun], firsts[-1], _TURNS_AT_ONCE):
        turns = np.arange(start, min(start + _TURNS_AT_ONCE, firsts[-1]))
        group = np.searchsorted(firsts, turns, "right") - 1
        round_, side = np.divmod(turns - firsts[group], widths[group])
        lane = leaders[group] + side
        low, high = (edges[lane] + sizes[lane] * edge // rounds[group] for edge in (round_, round_ + 1))
        ends = place + np.cumsum(high - low)
        low, high = low + np.maximum(first - (ends - (high - low)), 0), high - np.maximum(ends - last, 0)
        yield lane[low < high], side[low < high], low[low < high], high[low < high]
        if (place := int(ends[-1])) >= last:
            return
