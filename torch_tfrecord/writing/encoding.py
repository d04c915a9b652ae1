"""Dicts and columns to Examples.

A feature's first value is looked at here, and leaves a rule. The core then stores each value that the rule
describes, and hands back only those that it does not.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from torch_tfrecord import proto
from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import FeatureError, quote
from torch_tfrecord.features import Feature, Features, VarLen
from torch_tfrecord.native import core
from torch_tfrecord.threads import Promised, Workers
from torch_tfrecord.writing.specs import FLOAT64_FIX, Draft, History, declared_rule, require_writable
from torch_tfrecord.writing.tables import Table, UnevenTooLate
from torch_tfrecord.writing.values import as_value, flatten, is_numpy_tensor, parents_of

_LOT_BYTES = 2**20  # of a table's rows, which are encoded at once


class _Nested(Exception):
    """A value is a dict. Few samples are nested, so they are flattened only once one has been."""


class Encoder:
    """Keeps track of the specs that will read the samples back, if they are `indexed`. Otherwise each stands alone."""

    def __init__(self, declared: Features | None = None, workers: Workers | None = None, indexed: bool = True) -> None:
        self._declared, self._workers, self._indexed = dict(declared or {}), workers or Workers(), indexed
        self._storages = {name: require_writable(name, spec) for name, spec in self._declared.items()}
        # Every name so far is a key.
        self._rules = {name: declared_rule(name, storage) for name, storage in self._storages.items()}
        self._histories: dict[str, History] = {}
        self._in_all = set(self._declared)  # the names that every sample so far has had
        self._samples, self._ready_made, self._nested = 0, False, False
        self._unusual = False  # whether the current sample had a value that no rule took
        self._draft: Draft | None = None  # its steps and images

    @property
    def encodes_images(self) -> bool:
        return any(storage.item.encoding == "image" for storage in self._storages.values())

    def encode(self, sample: Any, begun: bytes = b"", stored: Collection[str] = ()) -> Promised:
        """`begun` is an Example that already holds the features named in `stored`."""
        if type(sample) is not dict:
            if not isinstance(sample, Mapping):
                return self._take(sample)
            sample = dict(sample)
        self._unusual, self._draft = False, None
        sample = flatten(sample) if self._nested else sample
        try:
            payload = core.encode_example(sample, self._rules, self._other, begun)
        except _Nested:
            self._nested = True
            return self.encode(sample, begun, stored)
        if self._indexed and (self._unusual or len(sample) + len(stored) != len(self._rules)):
            self._note_missing([*stored, *(name for name, value in sample.items() if value is not None)])
        self._samples += 1
        return self._draft.complete(payload, self._workers) if self._draft else payload

    def _take(self, record: Any) -> bytes:
        if hasattr(record, "SerializeToString"):
            record = record.SerializeToString(deterministic=True)
        if not isinstance(record, bytes | bytearray | memoryview):
            raise TypeError(f"A record is a dict, a protobuf message or bytes, not a {type(record).__name__}.")
        self._samples, self._ready_made = self._samples + 1, True
        return bytes(record)

    def encode_table(self, table: Table, uneven: Features) -> Iterator[Iterable[Promised]]:
        """The rows' payloads, some at a time. Each lot must be used up before the next is asked for.

        `uneven` has the specs of the columns that need feature lists.
        """
        rows = max(map(len, table.values()), default=0)
        for name in table if rows else ():
            self._note_name(name)
            if name in uneven and name not in self._storages:
                self._declare(name, uneven[name])
            item = self._storages[name].item if name in self._storages else None
            if item and item.encoding == "list" and item.item_dtype == "float64":
                raise self._refusal(name, f"a float list has 32 bits. {FLOAT64_FIX}")
        dense = {name: column for name, column in table.items() if isinstance(column, np.ndarray) and rows}
        core.encode_example({name: column[0] for name, column in dense.items()}, self._rules, self._other, b"")
        step = _LOT_BYTES // (16 + sum(16 + column[:1].nbytes for column in dense.values())) + 1
        for start in range(0, rows, step):
            yield self._encode_rows(table, dense, slice(start, min(start + step, rows)))

    def _declare(self, name: str, spec: Feature) -> None:
        if name in self._histories:
            cause = f"its lists differ in length after row {self._samples - 1}, and were stored as arrays until then."
            raise UnevenTooLate(f"column {quote(name)}: {cause} Declare it in features= as {spec!r}.")
        self._declared[name], self._storages[name] = spec, spec.storage

    def _encode_rows(self, table: Table, dense: dict[str, Array], rows: slice) -> Iterable[Promised]:
        """The first row has left rules. A column that its rule does not take leaves `dense`, to go value by value."""
        while True:
            arrays = tuple([np.ascontiguousarray(column[rows]) for column in dense.values()])
            payloads = core.encode_columns(arrays, tuple(map(self._rules.get, dense)), rows.stop - rows.start)
            if isinstance(payloads, list):
                break
            del dense[list(dense)[payloads]]
        if others := [name for name in table if name not in dense]:
            lines = zip(payloads, *(table[name][rows] for name in others), strict=True)
            return (self.encode(dict(zip(others, cells, strict=True)), begun, dense) for begun, *cells in lines)
        self._note_missing(dense)
        self._samples += len(payloads)
        return payloads

    def _other(self, name: Any, value: Any) -> bytes:
        """An Example with a value that no rule takes."""
        self._unusual = True
        try:
            if not isinstance(name, str):
                raise ValueError("its name is not a str")
            if value is None:
                return b""
            if isinstance(value, Mapping):
                raise _Nested
            if self._rules.get(name) and is_numpy_tensor(value):
                return core.encode_example({name: value.numpy(force=True)}, self._rules, self._other, b"")
            return self._put_declared(name, value) if name in self._storages else self._put(name, value)
        except FeatureError:
            raise
        except (ValueError, TypeError) as error:
            raise self._refusal(name, str(error).rstrip(".")) from None

    def _put_declared(self, name: str, value: Any) -> bytes:
        storage = self._storages[name]
        if storage.steps or storage.item.encoding == "image":
            self._draft = self._draft or Draft()
            self._draft.put(name, value, storage)
            return b""
        draft = Draft()
        draft.put(name, value, storage)
        return draft.serialize()

    def _put(self, name: str, given: Any) -> bytes:
        example, value = proto.Example(), as_value(given)
        self._note_name(name)
        history = self._histories.get(name) if self._indexed else None
        if history is None and value.dtype is not None:
            history = self._histories[name] = History(name, value.dtype, value.array.shape, self._indexed)
            history.lengths_differ |= not self._indexed
        if history:
            history.put(example.features.feature, value)
            self._rules[name] = history.rule()
        else:  # an empty list, of no kind yet
            example.features.feature[name].SetInParent()
            self._in_all.discard(name)
        return bytes(example.SerializeToString(deterministic=True))

    def _note_name(self, name: str) -> None:
        if name not in self._rules:
            self._rules[name] = None
            if not self._samples:
                self._in_all.add(name)

    def _note_missing(self, present: Iterable[str]) -> None:
        for name in sorted(self._in_all.difference(present)):
            if name in self._storages and not self._storages[name].optional:
                raise self._refusal(name, "it is missing, and its spec has no default")
            self._in_all.remove(name)

    def _refusal(self, name: Any, cause: str) -> FeatureError:
        place = f"sample {self._samples}, " if self._indexed else ""
        return FeatureError(f"{place}feature {quote(str(name))}: {cause}.")

    def features(self) -> Features | None:
        """The specs for all that was encoded. None where some payloads came ready-made and nothing is declared."""
        if self._ready_made:
            return self._declared or None
        features: Features = {}
        parents = {parent for name in self._rules for parent in parents_of(name)}
        for name in self._rules:
            history = self._histories.get(name)
            if name in parents and not history and name not in self._declared:  # structs, in a part that had none
                continue
            if history and history.shapes_differ and f"{name}/shape" in self._rules:
                cause = f"its shape varies and is kept in {quote(f'{name}/shape')}. Rename your feature of that name."
                raise FeatureError(f"feature {quote(name)}: {cause}")
            found = history.spec(name not in self._in_all) if history else VarLen("int64")
            features[name] = self._declared.get(name, found)
        return features or None
