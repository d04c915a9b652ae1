"""Turns a reader's spans of counted records into runs: which records of which shard it reads, and in what order.

1. All shards are cut into blocks, and the blocks are permuted in a way that all readers agree on.
2. A reader's span is a stretch of that order. It may begin and end inside a block, so it consists of *pieces*: whole
   blocks, and parts of up to two more.
3. The reader shuffles its pieces, and reads each in a *visit* to its shard. A shard that can only be read from front
   to back gets one visit for all its pieces.
4. Several visits are open at once, and take turns to give a run of records.

With pieces A and B of 8 records each, two open shards and runs of 4, the runs are A[:4], B[:4], A[4:], B[4:].

The sizes of blocks and runs are part of the order: changing how they are chosen changes users' orders.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from torch_tfrecord.columns import ranges
from torch_tfrecord.dtypes import Array
from torch_tfrecord.order.hashing import derive, fold, hashes
from torch_tfrecord.order.shares import Span

MAX_OPEN_SHARDS = 16
_MIB = 2**20
_WHOLE_SHARD = 2**62  # as a number of records
_MAX_BLOCKS = 2**19  # keeps a plan under a second and 100 MB
_RUNS_IN_BUFFER = 32  # a full shuffle buffer should hold records from so many places in the data
_TURNS_AT_ONCE = 2048
# Streams mix with each other in the batch. Each needs only its share of the places and open shards, but at least these.
_LEAST_RUNS_IN_STREAM, _LEAST_OPEN_IN_STREAM, _LEAST_BLOCKS_IN_STREAM = 4, 2, 16
# Short spans are planned together, up to so many records or passes.
_RECORDS_AT_FIRST, _RECORDS_AT_ONCE = 64, 4096


class Run(NamedTuple):
    """Records `start` to `stop` of a shard, which are read in one go."""

    handle: int  # which of the reader's open shards reads it, from 0 to `MAX_OPEN_SHARDS - 1`
    shard: int
    start: int
    stop: int
    piece_stop: int  # the record at which the run's piece ends, and up to which it pays to read ahead
    closes: bool  # the run is the last of its visit. Until then, the runs of a handle move forward through one shard.
    pass_number: int


# Runs come in tables of int64, with a column for each field. native/src/pipeline.h declares the same columns.
HANDLE, RUN_SHARD, RUN_START, RUN_STOP, CLOSES = map(Run._fields.index, ("handle", "shard", "start", "stop", "closes"))
NO_RUNS = np.empty((0, len(Run._fields)), np.int64)


def single_records(runs: Array, ends: Array, places: Array) -> Array:
    """Return a run of one record for each of `places`. They count records along `runs`, which end at `ends`."""
    rows = np.searchsorted(ends, places, "right")
    singles, to_end = runs[rows], ends[rows] - places
    singles[:, RUN_START] = singles[:, RUN_STOP] - to_end
    singles[:, RUN_STOP] = singles[:, RUN_START] + 1
    singles[:, CLOSES] &= to_end == 1
    return np.asarray(singles)


class Interleaving(NamedTuple):
    """How finely shards are cut, and how the pieces take turns."""

    block: int  # records that are permuted as one
    open_shards: int  # how many visits take turns. Several may be to the same shard.
    run: int  # records that a visit gives in one turn
    streamed: bool  # a shard can only be read from its start, so its blocks keep their order

    def hides_places(self, min_after_dequeue: int) -> bool:
        """Return whether the buffer holds the open blocks twice over, so a record's place in one hardly matters."""
        return not self.streamed and 2 * (self.block - 1) * self.open_shards <= min_after_dequeue


IN_ORDER = Interleaving(_WHOLE_SHARD, 1, _WHOLE_SHARD, True)


def uncounted_interleaving(min_after_dequeue: int) -> Interleaving:
    """Return the interleaving of a shuffled dataset without counts, which can only permute whole shards."""
    return Interleaving(_WHOLE_SHARD, MAX_OPEN_SHARDS, _run_length(min_after_dequeue), True)


def choose_interleaving(
    records: int,
    size: int,
    shards: int,
    min_after_dequeue: int,
    world_size: int,
    streamed: bool,
    remote: bool,
) -> Interleaving:
    """Choose the interleaving of a shuffled dataset that has `records` records in `size` bytes.

    Blocks are small for small data, and about 1 MiB for large data, or 4 MiB if it is remote. Nothing here depends on
    the workers, so ranks agree even if they have different numbers of them.
    """
    run = _run_length(min_after_dequeue)
    per_mib = records * _MIB // max(size, 1)
    if remote and not streamed:
        block = 4 * per_mib
    else:
        block = min(per_mib, max(records // (128 * max(4, world_size)), min(run, records // 128)))
    block = max(_floor_power(block), _floor_power(2 * records // _MAX_BLOCKS))
    if streamed:
        # With small blocks every reader inflates every shard. That is cheap for small data. Where shards are too few
        # to go round, it is no worse than inflating a shard up to the reader's part of it.
        cheap = (size <= 256 * _MIB and not remote) or shards < max(2, world_size)
        return Interleaving(block if cheap else _WHOLE_SHARD, MAX_OPEN_SHARDS, run, True)
    open_shards = min(MAX_OPEN_SHARDS, -(-block // run))
    return Interleaving(block, open_shards, run if open_shards > 1 else block, False)


def stream_interleaving(
    records: int | None, size: int, min_after_dequeue: int, streams: int, streamed: bool
) -> Interleaving:
    """Choose the interleaving of one of so many shuffled streams, each with a buffer of `min_after_dequeue`.

    It is the same on every layout, and wherever the files are. A shard that must be read from its start is never cut
    into small blocks, or every stream would inflate every shard.
    """
    run = max(4, min_after_dequeue // max(_RUNS_IN_BUFFER // streams, _LEAST_RUNS_IN_STREAM))
    open_shards = min(max(2 * MAX_OPEN_SHARDS // streams, _LEAST_OPEN_IN_STREAM), MAX_OPEN_SHARDS)
    if records is None or streamed:
        return Interleaving(_WHOLE_SHARD, open_shards, run, True)
    block = min(records * _MIB // max(size, 1), records // max(512, _LEAST_BLOCKS_IN_STREAM * streams))
    block = max(_floor_power(block), _floor_power(2 * records // _MAX_BLOCKS))
    open_shards = min(open_shards, -(-block // run))
    return Interleaving(block, open_shards, run if open_shards > 1 else block, False)


def _run_length(min_after_dequeue: int) -> int:
    return max(4, min_after_dequeue // _RUNS_IN_BUFFER)


def _floor_power(number: int) -> int:
    """Round down to a power of two. Indexes keep the offset of every 2^k-th record, so such blocks start at one."""
    return 1 << max(number, 1).bit_length() - 1


class _Pieces(NamedTuple):
    """For each piece: its shard, its first record there, its number of records, and its pass."""

    shards: Array
    starts: Array
    sizes: Array
    passes: Array

    def take(self, chosen: Array | slice) -> _Pieces:
        return _Pieces(*(column[chosen] for column in self))


class SharedOrder:
    """The order of one dataset's blocks that was last worked out. The streams of a process all need the same one."""

    _latest: tuple[object, tuple[Array, ...]] = None, ()

    def get(self, name: object, make: Callable[[], tuple[Array, ...]]) -> tuple[Array, ...]:
        if (latest := self._latest)[0] != name:
            latest = self._latest = name, make()
        return latest[1]


@dataclass(frozen=True)
class Plan:
    """The order in which one reader reads counted records. The dataset has records `starts[i]:stops[i]` of shard i.

    `assignment_key` permutes the blocks, so it decides which records a span holds, and is the same for all readers.
    `order_key` decides their order within the span. Without an `assignment_key`, records keep their order in the files.
    """

    starts: Array
    stops: Array
    interleaving: Interleaving
    assignment_key: int | None = None
    order_key: int = 0
    shared: SharedOrder | None = None

    def runs(self, spans: Iterable[Span], skip: int = 0) -> Iterator[Array]:
        """Yield tables of the runs of all spans, less their first `skip` records."""
        for group in _grouped(spans):
            take, shift = sum(span.take for span in group), group[0].shift
            if skip >= take:
                skip -= take
                continue
            pieces = self._shuffled(self._pieces_of(group))
            visits = self._visits(pieces)
            size, first, last = int(pieces.sizes.sum()), shift + skip, shift + take
            yield from self._interleave(pieces, visits, first, min(last, size))
            # A shifted span wraps round to its start.
            yield from self._interleave(pieces, visits, max(first - size, 0), last - size)
            skip = 0

    def _blocks(self) -> tuple[Array, Array, Array]:
        """Cut all shards at the multiples of the block size. Returns each block's shard, first record and size."""
        block = self.interleaving.block
        first = self.starts // block
        counts = np.where(self.stops > self.starts, (self.stops - 1) // block + 1 - first, 0)
        shards = np.repeat(np.arange(len(counts)), counts)
        edges = (np.arange(len(shards)) - (np.cumsum(counts) - counts - first)[shards]) * block
        starts = np.maximum(edges, self.starts[shards])
        return shards, starts, np.minimum(edges + block, self.stops[shards]) - starts

    def _permuted(self, permutations: Array) -> tuple[Array, ...]:
        """Return `_blocks`, their order in each permutation, and how many records lie up to the end of each.

        The permutations lie end to end, so that one search finds the blocks of all spans.
        """
        shards, starts, sizes = self._blocks()
        order = np.tile(np.arange(len(sizes)), (len(permutations), 1))
        if self.assignment_key is not None:
            order = np.argsort(hashes(fold(derive(self.assignment_key), permutations)[:, None], order))
        return shards, starts, sizes, order.ravel(), np.cumsum(sizes[order.ravel()])

    def _pieces_of(self, spans: list[Span]) -> _Pieces:
        """Permute the blocks, and keep what falls inside the spans."""
        fields = [(span.permutation, span.start, span.stop, span.pass_number) for span in spans]
        permutations, lows, highs, passes = np.array(fields).T
        permutations, row_of_span = np.unique(permutations, return_inverse=True)
        name = self.interleaving.block, self.assignment_key, permutations.tobytes()
        make = partial(self._permuted, permutations)
        shards, starts, sizes, order, ends = self.shared.get(name, make) if self.shared else make()
        row_starts = row_of_span * (ends[-1] // len(permutations))
        lows, highs = lows + row_starts, highs + row_starts
        firsts = np.asarray(np.searchsorted(ends, lows, "right"))
        counts = np.asarray(np.searchsorted(ends, highs)) + 1 - firsts
        inside, span = ranges(firsts, counts), np.repeat(np.arange(len(spans)), counts)
        chosen, ends = order[inside], ends[inside]
        # Trim the blocks that stick out of their span.
        before = np.maximum(lows[span] - (ends - sizes[chosen]), 0)
        after = np.maximum(ends - highs[span], 0)
        return _Pieces(shards[chosen], starts[chosen] + before, sizes[chosen] - before - after, passes[span])

    def _shuffled(self, pieces: _Pieces) -> _Pieces:
        """Shuffle the pieces within each pass. The pieces of a streamed shard stay together, in the file's order."""
        if self.assignment_key is None:
            return pieces
        names = pieces.shards if self.interleaving.streamed else pieces.shards << 40 | pieces.starts
        keys = fold(derive(self.order_key), pieces.passes)
        return pieces.take(np.lexsort((pieces.starts, hashes(keys, names), pieces.passes)))

    def _visits(self, pieces: _Pieces) -> Array:
        """Return the first piece of each visit, followed by the number of pieces."""
        if not self.interleaving.streamed:
            return np.arange(len(pieces.shards) + 1)
        return np.union1d(_edges(pieces.shards), _edges(pieces.passes))

    def _interleave(self, pieces: _Pieces, visits: Array, first: int, last: int) -> Iterator[Array]:
        """Let the visits take turns, and yield tables of runs for records `first` to `last` of the result."""
        if first >= last:
            return
        # The edges of pieces, visits and turns all count records along the pieces, laid end to end.
        piece_edges = np.concatenate([[0], np.cumsum(pieces.sizes)])
        visit_edges = piece_edges[visits]
        groups = _groups_of_visits(pieces.passes[visits[:-1]], self.interleaving.open_shards)
        for visit, handle, lows, highs in _turns(visit_edges, groups, self.interleaving.run, first, last):
            # A turn is one run for each piece that it touches.
            starts, stops = np.searchsorted(piece_edges, lows, "right") - 1, np.searchsorted(piece_edges, highs)
            piece, turn = ranges(starts, stops - starts), np.repeat(np.arange(len(lows)), stops - starts)
            piece_end = piece_edges[piece + 1]
            low, high = np.maximum(lows[turn], piece_edges[piece]), np.minimum(highs[turn], piece_end)
            to_record = pieces.starts[piece] - piece_edges[piece]
            closes = high == visit_edges[visit[turn] + 1]
            records = low + to_record, high + to_record, piece_end + to_record
            columns = [handle[turn], pieces.shards[piece], *records, closes, pieces.passes[piece]]
            if (low < high).any():
                yield np.stack(columns, axis=1)[low < high]


def _grouped(spans: Iterable[Span]) -> Iterator[list[Span]]:
    """Put short spans that are read whole into lists, since planning one record costs as much as planning thousands."""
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
    """Return where each stretch of equal values starts, and where the last stops: 7 7 2 2 2 gives 0 2 5."""
    return np.flatnonzero(np.diff(values, prepend=-1, append=-1))


def _groups_of_visits(passes: Array, most: int) -> Array:
    """Divide each pass's visits evenly into groups that are open together. `passes` has the pass of each visit.

    Returns the first visit of each group, followed by the number of visits: 20 visits and `most=16` give 0 10 20.
    """
    edges = _edges(passes)
    visits = np.diff(edges)
    groups = -(-visits // most)
    of_pass = np.repeat(np.arange(len(visits)), groups)
    in_pass = ranges(np.zeros_like(groups), groups)
    return np.append(edges[of_pass] + in_pass * visits[of_pass] // groups[of_pass], edges[-1])


def _turns(edges: Array, groups: Array, run: int, first: int, last: int) -> Iterator[tuple[Array, ...]]:
    """Work out the turns that give records `first` to `last`. Visit i has records `edges[i]:edges[i + 1]`.

    In each round, every visit of a group has one turn. Turns are in proportion to the visits' sizes, so that all end
    together: with `run=4`, visits of 8 and 4 records give 4, 2, 4 and 2.

    Yields four arrays for many turns at a time: the visit, its place in its group, and the turn's start and stop.
    """
    sizes = np.diff(edges)
    widths, rounds = np.diff(groups), -(-np.maximum.reduceat(sizes, groups[:-1]) // run)
    first_turns = np.concatenate([[0], np.cumsum(widths * rounds)])  # of each group
    first_group = int(np.searchsorted(edges[groups], first, "right")) - 1

    def given_before(round_: int) -> int:
        """Count the records that come before a round of the first group."""
        group_sizes = sizes[groups[first_group] : groups[first_group + 1]]
        return int(edges[groups[first_group]] + (group_sizes * round_ // rounds[first_group]).sum())

    first_round = bisect.bisect_right(range(rounds[first_group]), first, key=given_before) - 1
    given = given_before(first_round)
    for start in range(first_turns[first_group] + first_round * widths[first_group], first_turns[-1], _TURNS_AT_ONCE):
        turns = np.arange(start, min(start + _TURNS_AT_ONCE, first_turns[-1]))
        group = np.searchsorted(first_turns, turns, "right") - 1
        round_, handle = np.divmod(turns - first_turns[group], widths[group])
        visit = groups[group] + handle
        low, high = (edges[visit] + sizes[visit] * edge // rounds[group] for edge in (round_, round_ + 1))
        # Trim what lies before `first` or after `last`.
        ends = given + np.cumsum(high - low)
        low, high = low + np.maximum(first - (ends - (high - low)), 0), high - np.maximum(ends - last, 0)
        kept = low < high
        yield visit[kept], handle[kept], low[kept], high[kept]
        given = int(ends[-1])
        if given >= last:
            return
