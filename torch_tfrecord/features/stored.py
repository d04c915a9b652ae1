"""Specs that come with the data, from an index file or from TFDS's metadata, and not from the user.

First come the four specs that only such metadata gives, and that users pass on unchanged. Then `to_json` and
`from_json` store any spec in an index file, and `merge_features` reconciles the specs of several index files.
"""

from __future__ import annotations

import dataclasses
import math
import operator
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from torch_tfrecord import columns
from torch_tfrecord.columns import Column, stack_if_alike
from torch_tfrecord.errors import BadRow, CorruptRecordError, quote
from torch_tfrecord.features.base import CLASSES, Feature, Features, Key, Parsed, StoredForm, Values
from torch_tfrecord.features.fixed import Fixed, Plain
from torch_tfrecord.features.images import EncodedImages, Image
from torch_tfrecord.features.lists import Sequence, VarLen
from torch_tfrecord.features.raw import Raw
from torch_tfrecord.native import core
from torch_tfrecord.records import Records

MAX_INFLATED_BYTES = 2**28  # the limit for a `Deflated` whose shape does not give its size

_TFDS_ONLY = "has an encoding of TFDS's, which only features=None decodes"
_SHAPES = VarLen("int64")  # reads "<name>/shape": the number of axes, and then their sizes
_NO_VALUES = VarLen("int64")  # the spec that a writer stores for a feature that was always empty
_FIT_IN_INT64 = {"int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"}


@dataclass(frozen=True, repr=False)
class Shaped(Feature):
    """Arrays whose shapes differ beyond the first axis, as `write_shards` and TFDS store them.

    The spec `flat` reads a record's values. They are reshaped to the record's own `"<name>/shape"`, or to `shape` if
    the record has none.
    """

    flat: VarLen | Raw
    shape: Any
    private = "has a shape of its own in each record, which only features=None restores"

    def __post_init__(self) -> None:
        self._set(shape=tuple(map(operator.index, self.shape)))
        if not isinstance(self.flat, VarLen | Raw):
            raise ValueError(f"flat must be a VarLen or a Raw, not {self.flat!r}.")

    @property
    def storage(self) -> StoredForm:
        return self.flat.storage._replace(with_shape=True)

    def wanted(self, name: str) -> list[tuple[Key, int]]:
        return self.flat.wanted(name) + _SHAPES.wanted(f"{name}/shape")

    def read(self, name: str, parsed: Parsed) -> Column:
        flat = self.flat.read(name, parsed)
        shapes = _SHAPES.read(f"{name}/shape", parsed)
        arrays = []
        for row, (values, stored) in enumerate(zip(_rows(flat), _rows(shapes), strict=True)):
            shape = tuple(stored[1:].tolist()) if len(stored) else self.shape
            try:
                arrays.append(values.reshape(shape))
            except ValueError:
                raise BadRow(row, f"feature {quote(name)}: {values.size} values do not make shape {shape}.") from None
        return stack_if_alike(arrays)


def _rows(column: Any) -> Any:
    """Return the column as something that iterates over its rows."""
    if isinstance(column, columns.RaggedColumn):
        return np.split(np.asarray(column.items), column.bounds()[1:-1])
    return column


@dataclass(frozen=True, repr=False)
class Unsigned(Plain):
    """A uint64 that is stored as the bits of an int64, as TFDS stores it."""

    dtype: str = "uint64"
    private = _TFDS_ONLY

    def decode_elements(self, values: Values) -> Column:
        return values.flat.view(np.uint64)


@dataclass(frozen=True, repr=False)
class Depth(Image):
    """A TFDS image with one channel of uint16, or of float32 that is stored as the four bytes of an RGBA pixel."""

    mode: str | None = "L"
    dtype: str = "uint16"
    private = _TFDS_ONLY
    writable = False

    def decode_elements(self, values: Values) -> Column:
        return EncodedImages.of(values).depths(self.dtype)


@dataclass(frozen=True, repr=False)
class Deflated(Raw):
    """An array's bytes, compressed with zlib: a TFDS tensor with `encoding="zlib"`."""

    private = _TFDS_ONLY
    writable = False
    slow = True

    def decode_elements(self, values: Values) -> Column:
        arrays = []
        for row, value in enumerate(core.slices(values.data, values.flat)):
            arrays.append(_inflate(value, self.nbytes or MAX_INFLATED_BYTES, row))
            values.spend(len(arrays[-1]))
        inflated = Records.of(arrays)
        return self.arrays(inflated.data, inflated.spans, {})


def _inflate(value: bytes, limit: int, row: int) -> bytes:
    stream = zlib.decompressobj()
    fix = 'Declare it as "bytes" to get it as it is stored.'
    try:
        inflated = stream.decompress(value, limit + 1)
    except zlib.error as error:
        raise BadRow(row, f"the zlib stream is damaged ({error}). {fix}", CorruptRecordError) from None
    if len(inflated) > limit:
        raise BadRow(row, f"it inflates past the limit of {limit} bytes. {fix}")
    if not stream.eof or stream.unused_data:
        raise BadRow(row, f"the zlib stream is cut, or has bytes after it. {fix}", CorruptRecordError)
    return inflated


def to_json(spec: Feature) -> dict[str, Any]:
    """Describe a spec for an index file: `Fixed("int64", (2,))` is `{"type": "Fixed", "dtype": "int64", "shape": [2]}`.

    Fields at their defaults are left out. Later releases must read these files, so the names of specs' classes and
    fields, and the defaults, can never change.
    """
    values = vars(spec)
    fields = {
        field.name: values[field.name] for field in dataclasses.fields(spec) if values[field.name] != field.default
    }
    return {"type": type(spec).__name__} | {key: _field_to_json(value) for key, value in fields.items()}


def from_json(stored: Mapping[str, Any]) -> Feature:
    """Build the spec that `to_json` described."""
    fields = {key: _field_from_json(value) for key, value in stored.items() if key != "type"}
    return CLASSES[stored["type"]](**fields)


def _field_to_json(value: Any) -> Any:
    if isinstance(value, Feature):
        return to_json(value)
    if isinstance(value, tuple):
        return [_field_to_json(entry) for entry in value]
    if isinstance(value, bytes):
        return {"hex": value.hex()}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return value


def _field_from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [_field_from_json(entry) for entry in value]
    if not isinstance(value, dict):
        return value
    if "type" in value:
        return from_json(value)
    return bytes.fromhex(value["hex"]) if "hex" in value else float(value["float"])


def merge_features(parts: list[Features]) -> tuple[Features, list[str]]:
    """Find the specs that read all parts of a dataset, where each part's writer saw only its own samples.

    Return them, and the names of the features that no one spec can read. For example, `Fixed("int32", (2,))` in one
    part and `Fixed("int64", (3,))` in another give `VarLen("int64")`.
    """
    features, clashing = {}, []
    for name in dict.fromkeys(name for part in parts for name in part):
        specs = [part[name] for part in parts if name in part]
        # Beside specs of other types, `_NO_VALUES` can only mean a feature that was always empty, so it is ignored.
        with_values = [spec for spec in specs if spec != _NO_VALUES]
        if not all(isinstance(spec, Fixed | VarLen) and spec.dtype in _FIT_IN_INT64 for spec in with_values):
            specs = with_values
        try:
            merged = reduce(_merge, specs)
            features[name] = merged if len(specs) == len(parts) else _optional(merged)
        except ValueError:
            clashing.append(name)
    return features, clashing


def _optional(spec: Feature) -> Feature:
    """Widen a spec so that it also reads records that lack the feature."""
    if isinstance(spec, VarLen | Sequence) or getattr(spec, "default", None) is not None:
        return spec
    return _as_list(spec)


def _as_list(spec: Feature) -> VarLen:
    """The `VarLen` that reads whatever `spec` reads. Raise `ValueError` if there is none."""
    if isinstance(spec, VarLen):
        return spec
    if isinstance(spec, Fixed):
        return VarLen(spec.dtype, spec.shape[1:])
    if isinstance(spec, Raw | Image):
        return VarLen(spec)
    raise ValueError


def _merge(first: Any, second: Any) -> Any:
    """Given two specs or two dtypes, return one that reads the data of both. Raise `ValueError` if there is none."""
    if first == second:
        return first
    if isinstance(first, str) and {first, second} <= _FIT_IN_INT64:
        return "int64"
    if isinstance(first, str) or isinstance(second, str):
        raise ValueError
    if isinstance(first, Shaped):
        return _merge_shaped(first, second)
    if isinstance(second, Shaped):
        return _merge_shaped(second, first)
    if type(first) is type(second) is Raw and first.shape and second.shape:
        return _require_equal(*(replace(raw, shape=(-1, *raw.shape[1:])) for raw in (first, second)))
    if type(first) is type(second) is Fixed and first.shape == second.shape:
        defaults = [spec.default for spec in (first, second) if spec.default is not None] or [None]
        return Fixed(_merge(first.dtype, second.dtype), first.shape, _require_equal(defaults[0], defaults[-1]))
    if isinstance(first, Raw | Image) and isinstance(second, Raw | Image):
        raise ValueError
    lists = _as_list(first), _as_list(second)
    dtype = _merge(lists[0].dtype, lists[1].dtype)
    return _require_equal(*(replace(spec, dtype=dtype) for spec in lists))


def _merge_shaped(shaped: Shaped, other: Any) -> Any:
    """Return `shaped` if it reads the other part too, whose records store no shape and so take `shaped.shape`."""
    if isinstance(other, Raw | Fixed):
        flat = replace(other, shape=(-1,)) if isinstance(other, Raw) else VarLen(other.dtype)
        other = Shaped(flat, (-1, *other.shape[1:]) if other.shape else ())
    elif isinstance(other, VarLen):
        other = Shaped(VarLen(other.dtype), (-1, *other.shape))
    return _require_equal(shaped, other)


def _require_equal(first: Any, second: Any) -> Any:
    if first != second:
        raise ValueError
    return first
