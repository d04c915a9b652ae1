"""Turning samples and the rows of tables into records (serialized Examples), and finding the specs that read them back.

The C core does most of the work, by a rule for each feature: a dtype, a shape, and how to store such values. A declared
feature gets its rule from its spec, and any other from its values so far. The core hands each value that fits no rule
back to Python, which checks it, stores it with an `ExampleBuilder`, and updates the rule.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from torch_tfrecord.dtypes import FLOATS, INTEGERS, TEXT, Array, cast, numpy_dtype, widen
from torch_tfrecord.errors import FeatureError, quote
from torch_tfrecord.features import Feature, Features, Fixed, Raw, Shaped, VarLen
from torch_tfrecord.features.base import StoredForm
from torch_tfrecord.native import codes, core
from torch_tfrecord.threads import Promised, ThreadPool
from torch_tfrecord.writing.tables import Table, UnevenTooLate
from torch_tfrecord.writing.values import (
    FLOAT64_FIX,
    ExampleBuilder,
    Value,
    as_value,
    flatten,
    is_numpy_tensor,
    is_writable,
    parents_of,
    rounded_by,
    rule_for,
)

_ROWS_BYTES = 2**20  # about so many bytes of a table's rows are encoded at once
_AS_INT = "Give ids and times as int, with None for a gap"
_FIX_WITH_INDEX = f'{_AS_INT}, or declare it in features= as Raw("float64"). To round it, declare it as "float32"'
_FIX_NO_INDEX = f'{_AS_INT}, or as np.float64(x).tobytes(), which Raw("float64") reads. To round it, give np.float32(x)'


class _NestedDict(Exception):
    """A sample's value is a dict. Few samples are nested, so the encoder flattens them only once it has met one."""


class Encoder:
    """Encodes the samples of one series or one file, in order.

    `declared` has the specs that the user gave. With `indexed`, an index will keep the specs from `features`, so each
    feature must keep its dtype from sample to sample. Without it, as in `TFRecordWriter`, each sample stands alone.
    """

    def __init__(self, declared: Features | None = None, pool: ThreadPool | None = None, indexed: bool = True) -> None:
        self._declared = dict(declared or {})
        self._pool = pool or ThreadPool()
        self._indexed = indexed
        for name, spec in self._declared.items():
            if not is_writable(spec):
                cause = f"{spec!r} only reads TFDS's files. To write it, declare it as Raw."
                raise ValueError(f"feature {quote(name)}: {cause}")
        self._storages = {name: spec.storage for name, spec in self._declared.items()}
        self._inferred: dict[str, InferredFeature] = {}
        # Every name so far is a key, even if it has no rule.
        self._rules = {name: _declared_rule(name, storage) for name, storage in self._storages.items()}
        self._always_present = set(self._declared)  # the names that every sample so far has had
        self._samples = 0
        self._saw_serialized = False  # a sample came as a message or as bytes, so its features are unknown
        self._saw_nested = False
        # These two are about the sample that is being encoded.
        self._had_unusual_value = False  # one that fitted no rule
        self._builder: ExampleBuilder | None = None  # holds its feature lists and images

    @property
    def encodes_images(self) -> bool:
        return any(storage.element.encoding == "image" for storage in self._storages.values())

    def encode(self, sample: Any, begun: bytes = b"", names_in_begun: Collection[str] = ()) -> Promised:
        """Return the record of a dict, a message or bytes. If a thread is encoding its images, return a future.

        For a row of a table, `begun` is a serialized Example that holds some of the row's features already.
        """
        if type(sample) is not dict:
            if not isinstance(sample, Mapping):
                return self._serialized(sample)
            sample = dict(sample)
        self._had_unusual_value, self._builder = False, None
        sample = flatten(sample) if self._saw_nested else sample
        try:
            record = core.encode_example(sample, self._rules, self._encode_unusual, begun)
        except _NestedDict:
            self._saw_nested = True
            return self.encode(sample, begun, names_in_begun)
        if self._indexed and (self._had_unusual_value or len(sample) + len(names_in_begun) != len(self._rules)):
            self._note_missing([*names_in_begun, *(name for name, value in sample.items() if value is not None)])
        self._samples += 1
        return self._builder.finish(record, self._pool) if self._builder else record

    def encode_table(self, table: Table, uneven: Features) -> Iterator[Iterable[Promised]]:
        """Yield the records of a table's rows, in groups. Use up each group before asking for the next.

        `uneven` has the specs of the columns that need feature lists, which count as declared from here on.
        """
        rows = max(map(len, table.values()), default=0)
        if not rows:
            return
        for name in table:
            self._note_name(name)
            if name in uneven and name not in self._storages:
                self._declare(name, uneven[name])
            item = self._storages[name].element if name in self._storages else None
            if item and item.encoding == "list" and item.element_dtype == "float64":
                raise self._error(name, f"a float list has 32 bits. {FLOAT64_FIX}")
        arrays = {name: column for name, column in table.items() if isinstance(column, np.ndarray)}
        first_row = {name: column[0] for name, column in arrays.items()}
        core.encode_example(first_row, self._rules, self._encode_unusual, b"")  # only to give these columns rules
        row_bytes = 16 + sum(16 + column[:1].nbytes for column in arrays.values())
        step = _ROWS_BYTES // row_bytes + 1
        for start in range(0, rows, step):
            yield self._encode_rows(table, arrays, slice(start, min(start + step, rows)))

    def features(self) -> Features | None:
        """Return the specs that read back all that was encoded. After messages or bytes, only the declared ones."""
        if self._saw_serialized:
            return self._declared or None
        features: Features = {}
        parents = {parent for name in self._rules for parent in parents_of(name)}
        for name in self._rules:
            inferred = self._inferred.get(name)
            if name in parents and not inferred and name not in self._declared:
                continue  # a column of dicts, seen under its own name in a part of the table where it held none
            if inferred and inferred.shapes_differ and f"{name}/shape" in self._rules:
                cause = f"its shape varies and is kept in {quote(f'{name}/shape')}. Rename your feature of that name."
                raise FeatureError(f"feature {quote(name)}: {cause}")
            spec = inferred.spec(sometimes_missing=name not in self._always_present) if inferred else VarLen("int64")
            features[name] = self._declared.get(name, spec)
        return features or None

    def _serialized(self, record: Any) -> bytes:
        if hasattr(record, "SerializeToString"):
            record = record.SerializeToString(deterministic=True)
        if not isinstance(record, bytes | bytearray | memoryview):
            raise TypeError(f"A record is a dict, a protobuf message or bytes, not a {type(record).__name__}.")
        self._samples += 1
        self._saw_serialized = True
        return bytes(record)

    def _declare(self, name: str, spec: Feature) -> None:
        if name in self._inferred:
            cause = f"its lists differ in length after row {self._samples - 1}, and were stored as arrays until then."
            raise UnevenTooLate(f"column {quote(name)}: {cause} Declare it in features= as {spec!r}.")
        self._declared[name], self._storages[name] = spec, spec.storage

    def _encode_rows(self, table: Table, arrays: dict[str, Array], rows: slice) -> Iterable[Promised]:
        """Encode the columns in `arrays` with one call to the core, and then add the other columns row by row.

        A column that does not fit its rule is removed from `arrays`, so it goes row by row for later rows too.
        """
        while True:
            sliced = tuple([np.ascontiguousarray(column[rows]) for column in arrays.values()])
            records = core.encode_columns(sliced, tuple(map(self._rules.get, arrays)), rows.stop - rows.start)
            if isinstance(records, list):
                break
            del arrays[list(arrays)[records]]  # the core has returned the number of the column that does not fit
        if others := [name for name in table if name not in arrays]:
            by_row = zip(records, *(table[name][rows] for name in others), strict=True)
            return (self.encode(dict(zip(others, cells, strict=True)), begun, arrays) for begun, *cells in by_row)
        self._note_missing(arrays)
        self._samples += len(records)
        return records

    def _encode_unusual(self, name: Any, value: Any) -> bytes:
        """Called by the core for a value that fits no rule. Returns an Example of that feature, for the core to add."""
        self._had_unusual_value = True
        try:
            if not isinstance(name, str):
                raise ValueError("its name is not a str")
            if value is None:
                return b""
            if isinstance(value, Mapping):
                raise _NestedDict
            if self._rules.get(name) and is_numpy_tensor(value):  # the core takes arrays, but not tensors
                return core.encode_example({name: value.numpy(force=True)}, self._rules, self._encode_unusual, b"")
            storage = self._storages.get(name)
            if storage and (storage.steps or storage.element.encoding == "image"):
                # The core cannot add a feature list, and an image is encoded later. Both join the record at the end.
                self._builder = self._builder or ExampleBuilder()
                self._builder.put(name, value, storage)
                return b""
            builder = ExampleBuilder()
            if storage:
                builder.put(name, value, storage)
            else:
                self._put_undeclared(builder, name, as_value(value))
            return builder.serialize()
        except FeatureError:
            raise
        except (ValueError, TypeError) as error:
            raise self._error(name, str(error).rstrip(".")) from None

    def _put_undeclared(self, builder: ExampleBuilder, name: str, value: Value) -> None:
        self._note_name(name)
        inferred = self._inferred.get(name) if self._indexed else None
        if inferred is None and value.dtype is not None:
            inferred = self._inferred[name] = InferredFeature(name, value.dtype, value.array.shape, self._indexed)
        if inferred:
            builder.put(name, *inferred.accept(value))
            self._rules[name] = inferred.rule()
        else:  # an empty list, before any value has shown the dtype
            builder.put_empty(name)
            self._always_present.discard(name)

    def _note_name(self, name: str) -> None:
        if name not in self._rules:
            self._rules[name] = None
            if not self._samples:
                self._always_present.add(name)

    def _note_missing(self, present: Iterable[str]) -> None:
        """Note the features that a sample lacks, given those that it has."""
        for name in sorted(self._always_present.difference(present)):
            if name in self._storages and not self._storages[name].optional:
                raise self._error(name, "it is missing, and its spec has no default")
            self._always_present.remove(name)

    def _error(self, name: Any, cause: str) -> FeatureError:
        place = f"sample {self._samples}, " if self._indexed else ""
        return FeatureError(f"{place}feature {quote(str(name))}: {cause}.")


def _declared_rule(name: str, storage: StoredForm) -> core.Rule | None:
    """Return the core's rule for a declared feature, or None if all its values need an `ExampleBuilder`."""
    item: Any = storage.element
    if storage.steps or storage.names or storage.with_shape:
        return None
    shape = (-1, *storage.shape) if storage.many else storage.shape
    if item.encoding == "list":
        return rule_for(name, item.dtype, shape, raw=False, casts=True)
    if item.kind == codes.INT64:  # a `Lookup` of whole numbers
        return None
    if item.encoding != "raw":  # text, or an image or a tensor that is given as its encoded bytes
        return rule_for(name, "str" if item.encoding == "text" else "bytes", shape, raw=False, casts=False)
    if storage.many or item.byteorder != "little":
        return None
    shape = tuple(-1 if isinstance(size, str) else size for size in item.shape)
    return rule_for(name, item.dtype, shape, raw=True, casts=True)


class InferredFeature:
    """What the values of an undeclared feature have been so far. The first value decides how all are stored.

    An Example's lists hold int64, float32 and bytes. Complex numbers and arrays of other integers are stored raw, as
    their bytes. So are uint64 scalars and the other floats if the samples are `indexed`, for the index gives the dtype.
    """

    def __init__(self, name: str, dtype: str, shape: tuple[int, ...], indexed: bool) -> None:
        self.name, self.dtype, self.first_shape = name, dtype, shape
        self.lengths_differ = 0 in shape or not indexed  # in the first axis. With no index, any length will do.
        self.shapes_differ = False  # in a later axis, or in the number of axes
        self._fix = _FIX_WITH_INDEX if indexed else _FIX_NO_INDEX
        if dtype in (*TEXT, "bool", "int32", "int64", "float32"):
            self.raw = False
        elif dtype in INTEGERS:
            self.raw = bool(shape) or (dtype == "uint64" and indexed)
        else:
            self.raw = indexed or dtype not in FLOATS

    def accept(self, value: Value) -> tuple[Value, StoredForm]:
        """Check that a value may follow the earlier ones, and note its shape. Returns what to store, and how."""
        array = self._convert(value)
        shape, first = array.shape, self.first_shape
        self.lengths_differ |= shape[:1] != first[:1]
        reshaped = len(shape) != len(first) or shape[1:] != first[1:] or 0 in shape[1:]
        needs_shape = reshaped and not (value.dtype is None and first)  # an empty list is just an array of no rows
        if needs_shape and self.dtype in TEXT:
            raise ValueError(f"it has shape {shape}, after {first} in earlier samples. Pass features=")
        self.shapes_differ |= needs_shape
        return Value(array, self.dtype, False), _flat_storage(self.dtype, self.raw, needs_shape)

    def _convert(self, value: Value) -> Array:
        """Return the value in the feature's dtype. Only Python numbers may come in another, as 1 does after 0.5."""
        may_convert = value.untyped and self.dtype != "bool" and (value.dtype in INTEGERS or self.dtype in FLOATS)
        if value.dtype not in (None, self.dtype) and not may_convert:
            cause = f"it is {value.dtype}, after {self.dtype} in earlier samples"
            raise ValueError(f"{cause}. Convert it, or pass features=")
        array = value.as_dtype(self.dtype)
        if self.dtype in FLOATS:
            _refuse_rounded_ids(self.dtype if self.raw else "float32", value.array, self._fix)
            if value.dtype in INTEGERS and widen(array).tolist() != value.array.tolist():
                cause = f"{self.dtype}, as in earlier samples, would round this whole number"
                raise ValueError(f"{cause}. Use one dtype for all")
        return array

    def _shape(self) -> tuple[int, ...]:
        """Return the first value's shape, with a first size of -1 if the shapes have varied."""
        varies = self.lengths_differ or self.shapes_differ
        return (-1, *self.first_shape[1:]) if varies and self.first_shape else self.first_shape

    def rule(self) -> core.Rule | None:
        """Return the core's rule for the values that `accept` need not see, since they would change nothing here."""
        return rule_for(self.name, self.dtype, self._shape(), raw=self.raw, casts=False)

    def spec(self, sometimes_missing: bool) -> Feature:
        """Return the spec that reads back every value so far."""
        shape = self._shape()
        if self.shapes_differ:
            if sometimes_missing and (self.raw or not shape):
                raise FeatureError(f"feature {quote(self.name)}: its shape varies, so every sample must have it.")
            return Shaped(Raw(self.dtype, (-1,)) if self.raw else VarLen(self.dtype), shape)
        if self.raw:
            return VarLen(Raw(self.dtype, shape)) if sometimes_missing else Raw(self.dtype, shape)
        return VarLen(self.dtype, shape[1:]) if self.lengths_differ or sometimes_missing else Fixed(self.dtype, shape)


@functools.cache
def _flat_storage(dtype: str, raw: bool, with_shape: bool) -> StoredForm:
    """Return the storage that takes an array of any shape: as its bytes, or in the Example's list for its dtype."""
    list_dtype = dtype if dtype in TEXT else "int64" if dtype in INTEGERS else "float32"
    spec = Raw(dtype, (-1,)) if raw else VarLen(list_dtype)
    return spec.storage._replace(with_shape=with_shape)


def _refuse_rounded_ids(dtype: str, array: Array, fix: str) -> None:
    """Refuse numbers that `dtype` would round, if they may be ids or times.

    Past 2**24, float32 changes a number's whole part, so ids and times that differ would become equal. No id or time is
    past 2**64, or both past 2**53 and as round as 1e18.
    """
    if array.dtype == numpy_dtype(dtype):
        return
    changed = rounded_by(dtype, array).astype(np.float64)
    for value in changed[(abs(changed) > 2.0**24) & (abs(changed) <= 2.0**64)].tolist():
        if abs(value) <= 2.0**53 or float(f"{value:.4g}") != value:
            rounded = float(widen(cast(np.array(value), dtype)))
            raise ValueError(f"the value {value} does not fit in {dtype}, which would round it to {rounded}. {fix}")
