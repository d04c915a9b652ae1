"""`DecodeRest`, which decodes a record's other features once it has passed a `split`, or a `filter` with `keys`.

Where such stages follow a dataset, the pipeline tells its `Read` their keys, as `Context.first_keys`. What Python would
have to decode then comes with only those features, and with its records in two more columns. Chunks that native threads
have built are whole, since building them costs less than a second step would.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from torch_tfrecord.formats.base import Decoded, Request, decode_records
from torch_tfrecord.records import Records
from torch_tfrecord.stages.base import Context, Stage, Upstream, without_empty
from torch_tfrecord.stages.chunk import ChainState, Chunk, Chunks, State, StateAfter
from torch_tfrecord.stages.decoding import RECORD_BYTES, RECORD_ROWS, own_cores, share_of_threads
from torch_tfrecord.stages.read import Read
from torch_tfrecord.stages.skipped import SkippedRecords
from torch_tfrecord.tensors.plain import columns_of
from torch_tfrecord.tensors.sample import SampleColumns

_SLOW_ROWS, _QUICK_ROWS = 8, 1024  # that are decoded at once


@dataclass(frozen=True, repr=False)
class DecodeRest(Stage):
    """Where errors are skipped, it adds to upstream's state how many records it has seen and lost, as "late"."""

    read: Read

    name = "decode"

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        seen, lost = (state or {}).get("late", (0, 0))
        return without_empty(self._decoded(context, upstream(context, state), seen, lost), 'on_error="skip"')

    def _decoded(self, context: Context, chunks: Chunks, seen: int, lost: int) -> Chunks:
        read, format = self.read, self.read.source.format
        # `Read` reports under the dataset's number, and this count must not replace that one.
        publish = partial(context.report_skipped, context.dataset - len(context.sources))
        skipped = SkippedRecords(format, seen, lost, publish) if read.skip_errors and context.reads_assigned else None
        for chunk, decoded in self._in_threads(context, chunks):
            if skipped:
                bad_rows = [bad.row for bad in decoded.bad] if decoded else []
                chunk = chunk._replace(
                    state_after=partial(_state_after, chunk.state_after, seen, skipped.lost, bad_rows)
                )
                seen += chunk.size
                if decoded:
                    skipped.add(decoded)
                else:
                    skipped.add_good(chunk.size, 0)
            yield _finished(chunk, decoded) if decoded else chunk
            if decoded and decoded.bad and not read.skip_errors:
                raise format.locate(decoded.records, decoded.bad[0])
        if skipped:
            skipped.finish(context.reader_id, None, is_selection=True)

    def _in_threads(self, context: Context, chunks: Chunks) -> Iterator[tuple[Chunk, Decoded | None]]:
        """Yield parts of the chunks, each with what its records decode to, unless it is whole already."""
        read, format = self.read, self.read.source.format
        cores = own_cores(context) if read.threads is None else 0
        threads = (context.threads.size or share_of_threads(cores, cores, context)) if format.slow else 0
        size, key = _SLOW_ROWS if format.slow else _QUICK_ROWS, read.decoder_key(context.epoch.iteration)
        parts = (part for chunk in chunks for part in (chunk.slices(size) if _is_undecoded(chunk) else [chunk]))

        def decode(part: Chunk) -> tuple[Chunk, Decoded | None]:
            if not _is_undecoded(part):
                return part, None
            columns: Any = columns_of(part.items)
            records = Records(columns[RECORD_BYTES][0], np.ascontiguousarray(columns[RECORD_ROWS]))
            return part, decode_records(records, format, read.skip_errors, False, Request(key))

        return context.threads.map_ahead(decode, parts, threads)


def _finished(chunk: Chunk, decoded: Decoded) -> Chunk:
    """Return the items that were decoded, with all their features and with any keys that options have added."""
    kept = chunk.kept(np.isin(np.arange(chunk.size), decoded.rows)) if decoded.bad else chunk
    assert isinstance(kept.items, SampleColumns)
    left_out = {RECORD_BYTES, RECORD_ROWS, *decoded.columns}
    added = {name: column for name, column in kept.items.columns.items() if name not in left_out}
    return kept._replace(items=SampleColumns(decoded.columns | added, kept.items.padding))


def _state_after(upstream_after: StateAfter, seen: int, lost: int, bad_rows: list[int], count: int) -> ChainState:
    return upstream_after(count).with_state(late=[seen + count, lost + bisect.bisect_left(bad_rows, count)])


def _is_undecoded(chunk: Chunk) -> bool:
    return isinstance(chunk.items, SampleColumns) and RECORD_ROWS in chunk.items.columns
