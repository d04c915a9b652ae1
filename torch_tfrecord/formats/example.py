"""Decoding Example and SequenceExample payloads into columns.

The C core's parser finds the stored values of the wanted features in many records at once, and each spec then makes
its column from those. A record that the parser refuses is taken apart in Python, to say what is wrong with it. The
last functions do that from its bytes, which saves importing protobuf.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from torch_tfrecord.columns import Columns
from torch_tfrecord.errors import BadRow, CorruptRecordError, quote, quote_some
from torch_tfrecord.features import (
    Feature,
    Features,
    Fixed,
    Raw,
    Sequence,
    Shaped,
    VarLen,
    optional_keys,
    second_kind,
)
from torch_tfrecord.features.base import STORED, Absent, Key, NotText, Output, Parsed
from torch_tfrecord.formats.base import Request
from torch_tfrecord.formats.plan import Parsing
from torch_tfrecord.native import codes, core
from torch_tfrecord.records import Records

_VARINT, _FIXED64, _DELIMITED, _GROUP_START, _GROUP_END, _FIXED32 = range(6)  # protobuf's wire types


class NotExample(Exception):
    """A payload is neither an Example nor a SequenceExample."""


class ExampleDecoder:
    """Decodes payloads into a column for each of `features`.

    With `strict`, a stored feature that no spec reads is an error. Otherwise it is ignored. `kinds` says how some
    features are stored, for the specs that have a `second_kind`.
    """

    def __init__(self, features: Features, strict: bool, kinds: Mapping[Key, int] | None = None) -> None:
        self._features, self._strict, self._kinds = features, strict, kinds or {}
        self._places: dict[Key, tuple[int, int]] = {}  # of each stored feature: its place in the output, and its kind
        self._unchecked = [] if strict else optional_keys(features)  # see `_check_sections`
        for name, spec in features.items():
            for key, kind in spec.wanted(name):
                if key in self._kinds and self._kinds[key] == second_kind(spec):
                    kind = self._kinds[key]
                known = self._places.setdefault(key, (len(self._places), kind))[1]
                if known != kind:
                    both = f"{codes.KIND_NAMES[known]} and as {codes.KIND_NAMES[kind]}"
                    raise ValueError(f"feature {quote(key[0])} is declared both as {both}.")
        self._plan = [(name, spec, *self._plain_numbers(name, spec)) for name, spec in features.items()]
        self._parser = make_parser({key: kind for key, (_, kind) in self._places.items()}, strict)

    def __reduce__(self) -> tuple[Any, ...]:
        return ExampleDecoder, (self._features, self._strict, self._kinds)

    def _plain_numbers(self, name: str, spec: Feature) -> tuple[int, int, tuple[int, ...], Any]:
        """For a spec whose column is just the parser's output: its place there, values in a record, shape and dtype.

        Any other spec gets a count of -1, which no output has.
        """
        if not (isinstance(spec, Fixed) and spec.dtype in ("int64", "float32")):
            return 0, -1, (), None
        place, kind = self._places[name, False]
        return place, math.prod(spec.shape), spec.shape, STORED[kind]

    def decode(self, records: Records, request: Request) -> Columns:
        """Do the work of `BaseFormat.decode`."""
        try:
            outputs = parse(self._parser, records)
        except ValueError as error:
            raise self._bad_row(records, *error.args) from None
        rows, parsed = records.size, as_parsed(records, outputs, self._places, request)
        if self._unchecked:
            self._check_sections(records, parsed)
        columns: Columns = {}
        for name, spec, place, count, shape, dtype in self._plan:
            buffer, counts, _ = outputs[place]
            try:
                if counts == count:  # a shortcut, which wide tables take hundreds of times a batch
                    columns[name] = np.ndarray((rows, *shape), dtype, buffer)
                else:
                    columns[name] = spec.read(name, parsed)
            except NotText as bad:
                bad.cause += f" Pass features={{**dataset.features, {quote(name)}: {_as_bytes(spec).short_code()}}}."
                raise
        return columns

    def parsing(self) -> Parsing | None:
        """Do the work of `BaseFormat.parsing`."""
        wanted = {name: spec.wanted(name) for name, spec in self._features.items()}
        if any(kind != self._places[key][1] for keys in wanted.values() for key, kind in keys):
            return None  # a spec reads its second kind, which only Python can
        columns = {name: tuple(self._places[key][0] for key, _ in keys) for name, keys in wanted.items()}
        numbers = {place: codes.KIND_NAMES[kind] for place, kind in self._places.values() if kind != codes.BYTES}
        as_lists = make_parser({(name, not in_lists): codes.UNSET for name, in_lists in self._unchecked}, False)
        return Parsing(codes.TFRECORDS, (self._parser, as_lists), columns, numbers)

    def explain(self, payload: bytes, bad: BadRow) -> str:
        """The cause of a `BadRow`. If a feature is absent, it also lists those that the record has."""
        if not isinstance(bad, Absent):
            return bad.cause
        try:
            held = describe(payload)
        except NotExample:
            return bad.cause
        cause = f"{bad.cause} The record has: {quote_some(name for name, in_lists in held if not in_lists)}."
        lists = [name for name, in_lists in held if in_lists]
        return f"{cause} Its feature lists, which need Sequence, are: {quote_some(lists)}." if lists else cause

    def _bad_row(self, records: Records, status: int, row: int, column: int) -> BadRow:
        """Say why the parser refused a record. The last three arguments are those of its `ValueError`."""
        payload = records.payload(row)
        with suppress(NotExample):
            if status == codes.UNKNOWN_KEY:
                name = next(key for key in describe(payload) if key not in self._places)[0]
                return BadRow(row, f"feature {quote(name)}: it was not expected.")
            if status == codes.WRONG_KIND:
                key, (_, kind) = list(self._places.items())[column]
                other = next(other for other in describe(payload)[key] if other not in (kind, codes.UNSET))
                expected, found = codes.KIND_NAMES[kind], codes.KIND_NAMES[other]
                fix = _fix_for_kind(self._features.get(key[0]), found)
                return BadRow(row, f"feature {quote(key[0])}: expected {expected}, found {found}. {fix}")
        return BadRow(row, not_example_cause(payload), CorruptRecordError)

    def _check_sections(self, records: Records, parsed: Parsed) -> None:
        """Raise if a feature that may be absent is declared as a context feature but is a feature list, or the reverse.

        It would otherwise read as empty for ever. So until a feature has had a value, its name is looked for in the
        other section of each record. The parser is asked for the kind `UNSET`, so it stops at any value there.
        """
        self._unchecked = empty = [key for key in self._unchecked if parsed.outputs[self._places[key][0]][1] == 0]
        if not empty:
            return
        try:
            wanted = {(name, not in_lists): codes.UNSET for name, in_lists in empty}
            make_parser(wanted, False).parse(records.data, records.table)
        except ValueError as error:
            status, row, column = error.args
            name, found_in_lists = list(wanted)[column]
            in_lists = not found_in_lists
            with suppress(NotExample):
                if status == codes.WRONG_KIND and (name, in_lists) not in describe(records.payload(row)):
                    fix = "not a feature list. Leave out the" if in_lists else "a feature list. Wrap it in"
                    raise BadRow(row, f"feature {quote(name)}: it is {fix} Sequence.") from None


def make_parser(kinds: Mapping[Key, int], strict: bool) -> core.Parser:
    """A parser for these stored features and their kinds. With `strict`, it refuses records that have others."""
    wanted = [(name.encode(errors="surrogateescape"), kind, in_lists) for (name, in_lists), kind in kinds.items()]
    return core.Parser(wanted, strict)


def parse(parser: core.Parser, records: Records) -> list[Output]:
    """Run the parser, which raises `ValueError(status, row, column)` at the first record that it refuses.

    Almost any protobuf message parses as an empty Example, so records that gave no value are checked as well.
    """
    outputs = parser.parse(records.data, records.table)
    if any(isinstance(counts, int) and counts for _, counts, _ in outputs):
        return outputs
    empty = np.arange(records.size)  # the rows in which no feature has a value
    for _, counts, _ in outputs:
        if len(empty) and not isinstance(counts, int):
            empty = empty[np.frombuffer(counts, np.int64)[empty] == 0]
    if (foreign := core.first_foreign(records.data, records.table[empty])) >= 0:
        raise ValueError(codes.FOREIGN, int(empty[foreign]), 0)
    return outputs


def as_parsed(
    records: Records, outputs: list[Output], places: Mapping[Key, tuple[int, int]], request: Request
) -> Parsed:
    return Parsed(
        records.data, records.size, outputs, places, lambda: request.keys(records), request.spend, request.batch_size
    )


def describe(payload: bytes) -> dict[Key, list[int]]:
    """Take one record apart: for each feature, the kind of each step. A context feature has one step.

    Raises `NotExample` for any other payload.
    """
    records = Records.of([payload])
    if core.first_foreign(*records) == 0:
        raise NotExample
    held = _stored_kinds(payload)
    try:
        make_parser({key: max(kinds, default=codes.UNSET) for key, kinds in held.items()}, True).parse(*records)
    except ValueError as error:
        if error.args[0] != codes.WRONG_KIND:  # steps that differ in kind are for the caller to report
            raise NotExample from None
    return held


def not_example_cause(payload: bytes) -> str:
    """What to tell the user about a payload that is not an Example."""
    # An Event starts with its wall time: field 1, a double.
    guess = " It looks like a TensorBoard event." if payload[:1] == b"\x09" else ""
    return f"the payload is not an Example or SequenceExample.{guess} Pass parse=False to get its bytes."


def _as_bytes(spec: Any) -> Feature:
    """The spec that reads as "bytes" what `spec` reads as "str"."""
    if isinstance(spec, Sequence):
        return replace(spec, feature=_as_bytes(spec.feature))
    if isinstance(spec, Shaped):
        return replace(spec, flat=replace(spec.flat, dtype="bytes"))
    changed: Feature = replace(spec, dtype="bytes")
    return changed


def _fix_for_kind(spec: Feature | None, found: str) -> str:
    """Tell the user what to declare in place of `spec`, for a feature whose stored kind is `found`."""
    if isinstance(spec, Raw) and spec.shape:
        return f"Declare it as {Fixed(found, spec.shape) if spec.nbytes else VarLen(found)!r}."
    if spec and second_kind(spec) == codes.FLOAT:  # a `Lookup` of numbers
        if found != "bytes":
            return "Its records store it both as int64 and as float32. Read each kind as a dataset of its own."
        return "If it is text, give the Lookup words. If not, declare it as Raw, and look its numbers up in a map()."
    if found != "bytes":
        return f'Declare it as "{found}".'
    fix = 'Declare it as "bytes", or as Raw or Image.'
    if isinstance(spec, Fixed) and spec.shape:
        return f"{fix} An array that is stored as its bytes is {Raw(spec.dtype, spec.shape)!r}."
    return fix


def _stored_kinds(payload: bytes) -> dict[Key, list[int]]:
    """For each feature, the kind of each step. A context feature has one step, and the last entry of a name wins.

    Nothing is checked here: what this finds holds only if the core's parser takes the record too.
    """
    found = {}
    for section, in_lists in (1, False), (2, True):
        for entry in _bodies(_bodies([payload], section), 1):
            fields = list(_fields(entry))
            name = dict(fields).get(1, b"").decode(errors="surrogateescape")
            parts = [body for number, body in fields if number == 2]
            found[name, in_lists] = list(map(_kind, _bodies(parts, 1) if in_lists else [b"".join(parts)]))
    return found


def _kind(feature: bytes) -> int:
    kinds = [number for number, _ in _fields(feature) if number in (codes.BYTES, codes.FLOAT, codes.INT64)]
    return kinds[-1] if kinds else codes.UNSET


def _bodies(messages: Iterable[bytes], wanted: int) -> list[bytes]:
    return [body for message in messages for number, body in _fields(message) if number == wanted]


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the number and the body of each field that holds bytes or a message, and is not inside a group."""
    at = depth = 0
    while at < len(message):
        tag, at = _varint(message, at)  # each field starts with one
        number, wire_type = divmod(tag, 8)
        if wire_type == _DELIMITED:
            length, at = _varint(message, at)
            if not depth:
                yield number, message[at : at + length]
            at += length
        elif wire_type == _VARINT:
            _, at = _varint(message, at)
        else:
            at += {_FIXED64: 8, _FIXED32: 4}.get(wire_type, 0)
            depth += {_GROUP_START: 1, _GROUP_END: -1}.get(wire_type, 0)


def _varint(message: bytes, at: int) -> tuple[int, int]:
    """Return the number that starts at `at`, and where it ends. It has up to ten bytes, of seven bits each."""
    value = 0
    for place, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    return 0, len(message)
