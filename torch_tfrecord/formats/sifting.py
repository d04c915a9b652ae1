"""Decoding a tray of records, around those that are bad."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from torch_tfrecord.columns import Columns, join_all
from torch_tfrecord.decoders.request import Request
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import BadRow, CorruptRecordError
from torch_tfrecord.formats.codec import Codec
from torch_tfrecord.records import DAMAGE, NUMBER, SHARD, Records


@dataclass
class Decoded:
    tray: Records
    columns: Columns
    rows: Array | range  # of the tray, one for each row of the columns
    bad: list[BadRow]  # by row. Unless errors are skipped there is at most one, and `rows` stops before it.


def decode_tray(
    tray: Records, codec: Codec, tolerant: bool, with_keys: bool, request: Request | None = None
) -> Decoded:
    request = request or Request()
    if tolerant and tray.table[:, DAMAGE].any():
        decoded = _sift(tray, codec, tolerant, request)
    else:
        try:
            decoded = Decoded(tray, codec.decode(tray, replace(request)), range(tray.size), [])
        except BadRow:
            decoded = _sift(tray, codec, tolerant, request)
    if with_keys:
        if "_key" in decoded.columns:  # of a format of the user's, whose features no constructor can know
            raise ValueError('with_keys=True adds "_key", and would overwrite the feature of that name. Rename that.')
        places = tray.table[decoded.rows][:, [SHARD, NUMBER]].tolist()
        decoded.columns["_key"] = [f"{codec.shards[shard].path}:{number}" for shard, number in places]
    return decoded


def _sift(tray: Records, codec: Codec, tolerant: bool, request: Request) -> Decoded:
    """Halve what follows each bad row, so that many bad rows do not take quadratic time."""
    damage = tray.table[:, DAMAGE]
    bad = [BadRow(row, tray.payload(row).decode(), CorruptRecordError) for row in np.flatnonzero(damage).tolist()]
    parts, good, waiting = [], [], [np.flatnonzero(damage == 0)]
    while waiting:
        rows = waiting.pop()
        if not len(rows):
            continue
        try:
            parts.append(codec.decode(tray.take(rows), replace(request)))
            good.append(rows)
        except BadRow as failure:
            place, failure.row = failure.row, int(rows[failure.row])
            failure.__traceback__ = failure.__context__ = None
            bad = [*bad, failure] if tolerant else [failure]
            waiting += np.array_split(rows[place + 1 :], 2)[::-1] if tolerant else []
            waiting.append(rows[:place])
    bad.sort(key=lambda failure: failure.row)
    return Decoded(tray, join_all(parts), np.concatenate(good), bad) if parts else Decoded(tray, {}, range(0), bad)
