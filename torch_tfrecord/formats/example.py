"""Decoding Examples and SequenceExamples to the features that were asked for."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord.columns import Column, Columns, Ragged, stack_if_alike
from torch_tfrecord.dtypes import FLOATS, INTEGERS, Array
from torch_tfrecord.errors import BadRow, CorruptRecordError, quote, quote_some
from torch_tfrecord.features import (
    Deflated,
    Feature,
    Features,
    Fixed,
    Image,
    Raw,
    Sequence,
    Shaped,
    Stack,
    VarLen,
    shape_varies,
)
from torch_tfrecord.formats.codec import ANY_SIZE
from torch_tfrecord.formats.survey import Key, NotExample, describe, encode_name, not_example
from torch_tfrecord.formats.values import Absent, Counts, by_row, decode_values, each, spread
from torch_tfrecord.native import codes, core
from torch_tfrecord.records import Records

_STORED = {
    codes.BYTES: np.dtype((np.int64, 2)),
    codes.FLOAT: np.dtype(np.float32),
    codes.INT64: np.dtype(np.int64),
}


class _Parsed(NamedTuple):
    data: Array
    rows: int
    outputs: list[tuple[bytearray, int | bytearray, bytearray | None]]


_Reader = Callable[[_Parsed], Column]


def _leaves(spec: Feature) -> Iterator[Any]:
    """The spec, and those that it wraps."""
    yield spec
    for inner in vars(spec).values():
        if isinstance(inner, Feature):
            yield from _leaves(inner)


def has_images(features: Features) -> bool:
    return any(isinstance(leaf, Image) for spec in features.values() for leaf in _leaves(spec))


def row_bytes(features: Features) -> int:
    """A record that has none of its features still gets their defaults."""
    leaves = [leaf for spec in features.values() for leaf in _leaves(spec)]
    if any(isinstance(leaf, Deflated) for leaf in leaves):
        return ANY_SIZE
    parts = [part for leaf in leaves if isinstance(leaf, Stack) for _, part in leaf.parts()]
    return sum(16 + 8 * math.prod(leaf.shape) if isinstance(leaf, Fixed) else 16 for leaf in leaves + parts)


def _kind(spec: Feature) -> int:
    *_, leaf = _leaves(spec)
    if isinstance(leaf, Raw | Image):
        return codes.BYTES
    return codes.INT64 if leaf.dtype in INTEGERS else codes.FLOAT if leaf.dtype in FLOATS else codes.BYTES


class ExampleDecoder:
    """With `strict`, a key that `features` does not name is an error."""

    def __init__(self, features: Features, strict: bool) -> None:
        self._arguments = features, strict
        self._kinds: dict[Key, int] = {}
        self._places: dict[Key, int] = {}
        self._readers = {name: self._reader(name, spec) for name, spec in features.items()}
        self._unchecked = [
            (name, isinstance(spec, Sequence))
            for name, spec in features.items()
            if isinstance(spec, VarLen | Sequence) and not strict
        ]
        wanted = [(encode_name(name), kind, in_lists) for (name, in_lists), kind in self._kinds.items()]
        self._parser = core.Parser(wanted, strict)

    def __reduce__(self) -> tuple[Any, ...]:
        return ExampleDecoder, self._arguments

    def decode(self, records: Records) -> Columns:
        try:
            parsed = _Parsed(records.data, records.size, self._parser.parse(records.data, records.table))
        except ValueError as error:
            raise self._refusal(records, *error.args) from None
        if self._unchecked:
            self._check_sections(records, parsed)
        return {name: read(parsed) for name, read in self._readers.items()}

    def explain(self, payload: bytes, bad: BadRow) -> str:
        if not isinstance(bad, Absent):
            return bad.cause
        try:
            held = describe(payload)
        except NotExample:
            return bad.cause
        cause = f"{bad.cause} The record has: {quote_some(name for name, in_lists in held if not in_lists)}."
        lists = [name for name, in_lists in held if in_lists]
        return f"{cause} Its feature lists, which need Sequence, are: {quote_some(lists)}." if lists else cause

    def _refusal(self, records: Records, status: int, row: int, column: int) -> BadRow:
        payload = records.payload(row)
        try:
            if status == codes.UNKNOWN_KEY:
                name = next(key for key in describe(payload) if key not in self._kinds)[0]
                return BadRow(row, f"feature {quote(name)}: it was not expected.")
            if status == codes.WRONG_KIND:
                key, kind = list(self._kinds.items())[column]
                other = next(other for other, _ in describe(payload)[key] if other not in (kind, codes.UNSET))
                expected, found = codes.KIND_NAMES[kind], codes.KIND_NAMES[other]
                fix = f'Declare it as "{found}"' + (", or as Raw or Image." if other == codes.BYTES else ".")
                spec = self._arguments[0].get(key[0])
                if isinstance(spec, Fixed) and spec.shape and other == codes.BYTES:
                    fix += f" An array that is stored as its bytes is {Raw(spec.dtype, spec.shape)!r}."
                elif isinstance(spec, Raw) and spec.shape:
                    fix = f"Declare it as {VarLen(found) if shape_varies(spec) else Fixed(found, spec.shape)!r}."
                return BadRow(row, f"feature {quote(key[0])}: expected {expected}, found {found}. {fix}")
        except NotExample:
            pass
        return BadRow(row, not_example(payload), CorruptRecordError)

    def _check_sections(self, records: Records, parsed: _Parsed) -> None:
        """A feature list declared as VarLen, or the reverse, would read as empty for ever.

        Until a feature has had a value, its name is sought in the other section. Any value there is of the
        wrong kind for `UNSET`, so the parser stops at it.
        """
        self._unchecked = empty = [key for key in self._unchecked if parsed.outputs[self._places[key]][1] == 0]
        if not empty:
            return
        try:
            wanted = [(encode_name(name), codes.UNSET, not in_lists) for name, in_lists in empty]
            core.Parser(wanted, False).parse(records.data, records.table)
        except ValueError as error:
            status, row, column = error.args
            name, in_lists = empty[column]
            with suppress(NotExample):
                if status == codes.WRONG_KIND and (name, in_lists) not in describe(records.payload(row)):
                    fix = "not a feature list. Leave out the" if in_lists else "a feature list. Wrap it in"
                    raise BadRow(row, f"feature {quote(name)}: it is {fix} Sequence.") from None

    def _want(self, key: Key, kind: int) -> int:
        if self._kinds.setdefault(key, kind) != kind:
            kinds = f"{codes.KIND_NAMES[self._kinds[key]]} and as {codes.KIND_NAMES[kind]}"
            raise ValueError(f"feature {quote(key[0])} is declared both as {kinds}.")
        return self._places.setdefault(key, len(self._places))

    def _reader(self, name: str, spec: Feature) -> _Reader:
        if isinstance(spec, Stack):
            parts = [self._reader(*part) for part in spec.parts()]
            return lambda parsed: np.stack([np.asarray(read(parsed)) for read in parts], axis=1)
        if isinstance(spec, Shaped):
            flat, shapes = self._reader(name, spec.flat), self._reader(f"{name}/shape", VarLen("int64"))
            return lambda parsed: _reshape(name, flat(parsed), shapes(parsed), spec.shape)
        inner: Any = spec.feature if isinstance(spec, Sequence) else spec
        place, stored = self._want((name, inner is not spec), _kind(spec)), _STORED[_kind(spec)]
        named = [
            size for leaf in _leaves(spec) if isinstance(leaf, Raw) for size in leaf.shape if isinstance(size, str)
        ]
        size_readers = {size: self._reader(size, Fixed("int64")) for size in named}

        def read(parsed: _Parsed) -> Column:
            buffer, stored_counts, widths = parsed.outputs[place]
            values = np.frombuffer(buffer, stored)
            counts: Counts = stored_counts if isinstance(stored_counts, int) else np.frombuffer(stored_counts, np.int64)
            sizes = {size: np.asarray(read_size(parsed)) for size, read_size in size_readers.items()}
            try:
                if widths is None:
                    return decode_values(inner, parsed.data, values, counts, parsed.rows, sizes)
                steps, per_step = each(counts, parsed.rows), np.frombuffer(widths, np.int64)
                arguments = inner, parsed.data, values, per_step, len(per_step), spread(sizes, steps)
                return Ragged(by_row(steps, parsed.rows, lambda: decode_values(*arguments)), steps)
            except BadRow as bad:
                bad.cause = f"feature {quote(name)}: {bad.cause}"
                raise

        if not (isinstance(spec, Fixed) and spec.dtype in ("int64", "float32")):
            return read
        count, shape = math.prod(spec.shape), spec.shape

        def read_as_stored(parsed: _Parsed) -> Column:
            """The common case, which wide tables meet hundreds of times a batch."""
            buffer, counts, _ = parsed.outputs[place]
            return np.ndarray((parsed.rows, *shape), stored, buffer) if counts == count else read(parsed)

        return read_as_stored


def _rows(column: Any) -> Any:
    return np.split(np.asarray(column.items), column.bounds()[1:-1]) if isinstance(column, Ragged) else column


def _reshape(name: str, flat: Column, shapes: Column, usual: tuple[int, ...]) -> Column:
    arrays = []
    for row, (values, stored) in enumerate(zip(_rows(flat), _rows(shapes), strict=True)):
        shape = tuple(stored[1:].tolist()) if len(stored) else usual  # stored as the rank, then the sizes
        try:
            arrays.append(values.reshape(shape))
        except ValueError:
            raise BadRow(row, f"feature {quote(name)}: {values.size} values do not make shape {shape}.") from None
    return stack_if_alike(arrays)
