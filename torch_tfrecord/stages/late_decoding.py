"""`DecodeRest`, which decodes a record's other features once it has passed a `split`, or a `filter` with `keys`.

Where such stages follow a dataset, the pipeline tells its `Read` their keys, as `Context.first_keys`. What Python would
have to decode then comes with only those features, and with its records in two more columns. Chunks that native threads
have built are whole, since building them costs less than a second step would.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from torch_tfrecord.columns import take
from torch_tfrecord.formats.base import Decoded, Request, decode_records
from torch_tfrecord.order.shares import ASSIGNED
from torch_tfrecord.records import Records
from torch_tfrecord.stages.base import Context, Stage, Upstream, without_empty
from torch_tfrecord.stages.chunk import Chunk, Chunks, State
from torch_tfrecord.stages.decoding import RECORD_BYTES, RECORD_ROWS, own_cores, share_of_threads
from torch_tfrecord.stages.read import Read
from torch_tfrecord.stages.skipped import SkippedRecords
from torch_tfrecord.tensors.sample import SampleColumns

_SLOW_ROWS, _QUICK_ROWS = 8, 1024  # that are decoded at once


@dataclass(frozen=True, repr=False)
class DecodeRest(Stage):
    read: Read

    name = "decode"

    def open(self, context: Context, upstream: Upstream, state: State) -> Chunks:
        return without_empty(self._decoded(context, upstream(context, state)), 'on_error="skip"')

    def _decoded(self, context: Context, chunks: Chunks) -> Chunks:
        read, format = self.read, self.read.source.format
        is_counted = read.skip_errors and context.hints.record_kind == ASSIGNED and not context.repeating
        # `Read` reports under the dataset's number, and this count must not replace that one.
        publish = partial(context.report_skipped, context.dataset - len(context.sources))
        skipped = SkippedRecords(format, 0, 0, publish) if is_counted else None
        cores = own_cores(context) if read.threads is None and format.slow else 0
        threads = context.threads.size or share_of_threads(cores, cores, context)
        size = _SLOW_ROWS if format.slow else _QUICK_ROWS
        parts = (part for chunk in chunks for part in (chunk.slices(size) if _is_undecoded(chunk) else [chunk]))
        decode = partial(self._decode, Request(read.decoder_key(context.epoch.iteration)))
        for chunk, decoded in context.threads.map_ahead(decode, parts, threads if format.slow else 0):
            if decoded and skipped:
                skipped.add(decoded)
            yield chunk
            if decoded and decoded.bad and not read.skip_errors:
                raise format.locate(decoded.records, decoded.bad[0])
        if skipped:
            skipped.finish(context.reader_id, None)

    def _decode(self, request: Request, chunk: Chunk) -> tuple[Chunk, Decoded | None]:
        if not _is_undecoded(chunk):
            return chunk, None
        assert isinstance(chunk.items, SampleColumns)
        columns: dict[str, Any] = dict(chunk.items.columns)
        records = Records(columns.pop(RECORD_BYTES)[0], np.ascontiguousarray(columns.pop(RECORD_ROWS)))
        decoded = decode_records(records, self.read.source.format, self.read.skip_errors, False, replace(request))
        rows = np.asarray(decoded.rows, np.int64)
        added = {name: take(column, rows) for name, column in columns.items() if name not in decoded.columns}
        kept = chunk.kept(np.isin(np.arange(chunk.size), rows)) if decoded.bad else chunk
        return kept._replace(items=SampleColumns(decoded.columns | added, chunk.items.padding)), decoded


def _is_undecoded(chunk: Chunk) -> bool:
    return isinstance(chunk.items, SampleColumns) and RECORD_ROWS in chunk.items.columns
