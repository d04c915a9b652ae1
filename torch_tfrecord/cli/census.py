"""Each feature's type, lengths and share missing, from all records or from a sample."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_tfrecord.cli.contents import Contents, add_contents
from torch_tfrecord.columns import Columns
from torch_tfrecord.errors import BadRow, DataError
from torch_tfrecord.features import Features
from torch_tfrecord.formats.base import INFER_ALL_BYTES, Codec, decode_tray
from torch_tfrecord.formats.inference import Inference
from torch_tfrecord.index.scan import progress
from torch_tfrecord.native import codes
from torch_tfrecord.records import DAMAGE, LENGTH, NUMBER, SHARD, Records

Span = tuple[int, int]  # the least and the most


@dataclass
class Column:
    """One line of the table. Lengths leave out the records in which the feature is missing or empty."""

    name: str
    type: str | None  # None if no record has a value
    missing: float
    values: Span | None = (1, 1)  # in a record, or in a step
    steps: Span | None = None  # of a feature list
    bytes: Span | None = None  # in a value
    images: str | None = None


class Census:
    """Reads every record if `everything` or if the data is small, and otherwise the sample that datasets infer from."""

    def __init__(self, codec: Codec, everything: bool) -> None:
        shards = codec.shards
        small = sum(shard.size for shard in shards) <= INFER_ALL_BYTES and not any(s.store.remote for s in shards)
        self._codec, self.whole = codec, everything or small
        self.examined = self.bad = self._good = 0
        self.has_lists = False
        self.sizes: Span | None = None  # of the records
        self._first_bad: DataError | None = None

    def of_examples(self, stored: Features | None) -> tuple[list[Column], Features]:
        """With the specs to paste: those `stored`, or else the best. Raises if the payloads are not Examples."""
        survey, contents = Inference(), dict[str, Contents]()
        survey.watch = functools.partial(add_contents, contents)
        survey.read(self._codec, True, self._intact())
        features = stored or {
            name: contents.get(name, Contents()).best_spec(spec) for name, spec in survey.checked_features().items()
        }
        self.bad, self._good = self.bad + survey.failures, survey.records
        self._first_bad = self._first_bad or survey.first_failure
        columns = []
        for (name, in_lists), seen in sorted(survey.seen.items()):
            lengths, widths = ((one.least, one.most) if one.filled else None for one in (seen.lengths, seen.widths))
            kind, missing = codes.KIND_NAMES[seen.kind] if seen.kind else None, 1 - seen.lengths.filled / survey.records
            columns.append(Column(name, kind, missing, *((widths, lengths) if in_lists else (lengths, None))))
            self.has_lists |= in_lists
            if found := contents.get(name):
                columns[-1].bytes, columns[-1].images = (found.least, found.most), found.images
        return columns, features

    def of_cells(self) -> list[Column]:
        """For CSV, where a missing cell reads as NaN or as the empty string."""
        specs: dict[str, Any] = self._codec.features
        missing = dict.fromkeys(specs, 0)
        for columns in self._decoded():
            for name, cells in columns.items():
                missing[name] += cells.count("") if isinstance(cells, list) else int(np.isnan(np.asarray(cells)).sum())
        return [Column(name, spec.dtype, missing[name] / max(self._good, 1)) for name, spec in specs.items()]

    def of_sizes(self) -> list[Column]:
        """For records that have no parts."""
        for _ in self._decoded():
            pass
        specs: dict[str, Any] = self._codec.features
        return [
            Column(name, spec.dtype if spec.dtype == "str" else "bytes", 0, bytes=self.sizes)
            for name, spec in specs.items()
        ]

    def report_damage(self) -> None:
        """An error where nothing at all could be read."""
        if not self.examined and not self._first_bad:  # a sample passes over damage in silence
            for records in self._everything():
                self._without_holes(records)
                break
        if self._first_bad and not self._good:
            raise self._first_bad
        if self._first_bad:
            more = f" ({self.bad - 1:,} more like this.)" if self.bad > 1 else ""
            warnings.warn(f"{self._first_bad}{more}", stacklevel=1)

    def _intact(self) -> Iterator[Records]:
        for chunk in self._everything() if self.whole else self._codec.sample():
            records = self._without_holes(chunk)
            if records.size:
                lengths = records.table[:, LENGTH]
                known = [int(lengths.min()), int(lengths.max()), *(self.sizes or ())]
                self.examined, self.sizes = self.examined + records.size, (min(known), max(known))
                yield records

    def _decoded(self) -> Iterator[Columns]:
        for records in self._intact():
            decoded = decode_tray(records, self._codec, True, False)
            self._note(records, decoded.bad)
            self._good += len(decoded.rows)
            yield decoded.columns

    def _everything(self) -> Iterator[Records]:
        shards = self._codec.shards
        counts = [0] * len(shards)
        with progress(None, "Reading", " records") as advance:
            for records in self._codec.walk(tolerant=True):
                counts[records.table[-1, SHARD]] = int(records.table[-1, NUMBER]) + 1
                yield records
                advance(records.size)
        for shard, count in zip(shards, counts, strict=True):
            shard.count = shard.count if shard.part else count

    def _without_holes(self, records: Records) -> Records:
        self._note(records, records.holes())
        return records.take(records.table[:, DAMAGE] == 0)

    def _note(self, records: Records, bad: list[BadRow]) -> None:
        self.bad += len(bad)
        if bad and not self._first_bad:
            self._first_bad = self._codec.locate(records, bad[0])
