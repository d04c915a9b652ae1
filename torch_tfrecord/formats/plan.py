"""Compiles a format's specs into a plan, by which native threads build whole batches with no Python.

A plan covers numbers, lists of them, raw arrays of a set shape, ids of words and single strings. With any other
feature there is no plan, and the format's `decode` does the work. It also gets every batch that does not fit the plan,
so the specs alone say what is an error, and how it is worded.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from torch_tfrecord.dtypes import BFLOAT16, INTEGERS, TEXT, DoesNotFit, cast, numpy_dtype
from torch_tfrecord.features import Feature, Fixed, Hashed, Lookup, Ragged, Raw, Stack, VarLen
from torch_tfrecord.features.fixed import Plain
from torch_tfrecord.native import backend, codes, core
from torch_tfrecord.padding import Padding, PadRule

if TYPE_CHECKING:
    from torch_tfrecord.formats.base import BaseFormat

_MOST_AXES = 8
_MOST_VALUES = 2**28  # in one item, or in a padded row
_LIST_SWELL = 4  # a list of whole numbers takes about so many times its stored bytes
_DLPACK_CODES = {"i": 0, "u": 1, "f": 2, BFLOAT16.kind: 4, "c": 5, "b": 6}
_ELEMENTS = {Plain: codes.NUMBERS, Raw: codes.RAW_ARRAYS, Hashed: codes.HASHED_WORDS, Lookup: codes.LISTED_WORDS}


class Parsing(NamedTuple):
    """How the C core finds a format's values. It puts those of each stored feature or field in a numbered column."""

    framing: int  # TFRECORDS for Examples, CSV_ROWS or FIXED
    arguments: tuple[Any, ...]  # see `core.Plan`
    columns: Mapping[str, tuple[int, ...]]  # those that each feature reads
    numbers: Mapping[int, str]  # the dtype of each column that holds numbers. The others hold bytes.
    exact: Collection[str] = ()  # the features of float32 that must not have rounded a whole number


class FeaturePlan(NamedTuple):
    """How the C core makes one feature. native/src/plan_binding.c reads these fields."""

    columns: tuple[int, ...]  # several lie side by side
    element: int  # what a stored value becomes: one of codes.NUMBERS, RAW_ARRAYS and so on
    stored: tuple[int, int]  # the dtype of a number or of a raw array as it is stored, in DLPack's terms
    dtype: tuple[int, int]
    shape: tuple[int, ...]  # of one record's value, or of one item of its list
    layout: int  # one of codes.SAME_COUNT, PADDED, WITH_OFFSETS and WITH_LENGTHS
    fill: bytes | None  # the default of a whole value, or the pad
    max_len: int  # or 0
    width: int  # of padded rows, or 0 for the longest row's
    number: int  # the buckets of `Hashed`, or the unknown id of `Lookup`
    has_unknown: bool
    vocabulary: core.Vocabulary | None
    is_exact: bool


class Plan(NamedTuple):
    """A compiled plan, and what the pipeline's user must know of it."""

    native: core.Plan
    lists: dict[str, tuple[int, Any]]  # for each list, its layout and the key of its lengths or offsets
    swell: int  # about how many times its stored bytes a record becomes, at most
    row_bytes: int  # at least how many bytes a record becomes


_compiled: weakref.WeakKeyDictionary[BaseFormat, dict[Any, Plan | None]] = weakref.WeakKeyDictionary()


def plan_for(format: BaseFormat, padding: Padding | None = None) -> Plan | None:
    """Return the plan for finished batches with this `padding` or, without it, for columns. None if there is none."""
    rules = padding and tuple((name, rule and (rule.effect, repr(rule.value))) for name, rule in padding.items())
    plans, key = _compiled.setdefault(format, {}), (padding is None, rules or ())
    if key not in plans:
        plans[key] = _compile(format, padding)
    return plans[key]


def _compile(format: BaseFormat, padding: Padding | None) -> Plan | None:
    specs = format.features
    if backend() != "native" or not specs or not all(map(_is_covered, specs.values())):
        return None
    if any(rule and not (name in specs and specs[name].storage.many) for name, rule in (padding or {}).items()):
        return None
    if not (parsing := format.parsing()):
        return None
    features, keys, lists = [], list[Any](), {}
    for name, spec in specs.items():
        if not (feature := _feature_plan(name, spec, parsing, (padding or {}).get(name))):
            return None
        features.append(feature)
        keys.append(name)
        if feature.layout != codes.SAME_COUNT:
            suffix = {codes.PADDED: "_length", codes.WITH_OFFSETS: "_offsets"}.get(feature.layout)
            keys.append(name + suffix if suffix else (name,))
            lists[name] = feature.layout, keys[-1]
    if len(set(keys)) < len(keys):
        return None
    casts_arrays = any(feature.stored != feature.dtype and feature.shape for feature in features)
    swell = _LIST_SWELL if lists or casts_arrays else 1
    row_bytes = sum(map(_least_bytes, features))
    native = core.Plan(parsing.framing, parsing.arguments, tuple(features), tuple(keys))
    return Plan(native, lists, swell, min(row_bytes, 2**31))


def _is_covered(spec: Feature) -> bool:
    if type(spec) not in (Fixed, Stack, VarLen, Ragged, Raw, Hashed, Lookup):
        return False
    storage = spec.storage
    element, shape = storage.element, (*storage.shape, *(storage.element.element_shape or ()))
    if type(element) not in _ELEMENTS or (storage.many and storage.names):
        return False
    if isinstance(element, Lookup) and element.kind == codes.INT64:
        return False
    if element.element_dtype in TEXT:
        return not (storage.many or shape)
    if isinstance(element, Raw) and (element.byteorder != "little" or element.dtype == "bool"):
        return False
    return -1 not in shape and len(shape) <= _MOST_AXES and math.prod(shape) <= _MOST_VALUES


def _feature_plan(name: str, spec: Feature, parsing: Parsing, rule: PadRule | None) -> FeaturePlan | None:
    storage, columns = spec.storage, parsing.columns[name]
    element: Any = storage.element
    kind, dtype, fill = _ELEMENTS[type(element)], element.element_dtype, None
    if storage.default is not None:
        default = element.defaults(storage.default, storage.shape)
        fill = default.tobytes() if dtype not in TEXT else default[0].encode() if dtype == "str" else default[0]
    if dtype in TEXT:
        kind, dtype = codes.STRINGS if dtype == "str" else codes.BYTE_STRINGS, "uint8"
    stored = {codes.NUMBERS: parsing.numbers.get(columns[0]), codes.RAW_ARRAYS: getattr(element, "dtype", None)}
    stored_dtype = stored.get(kind) or dtype
    if not _can_cast(stored_dtype, dtype):
        return None
    layout, width = codes.WITH_LENGTHS if storage.many else codes.SAME_COUNT, 0
    if rule and rule.offsets:
        layout = codes.WITH_OFFSETS
    elif rule:
        layout, width, fill = codes.PADDED, rule.length or 0, _pad_bytes(rule.value, dtype)
        if rule.axis or fill is None or width > _MOST_VALUES:
            return None
    unknown = getattr(element, "unknown", None)
    return FeaturePlan(
        columns,
        kind,
        _in_dlpack_terms(stored_dtype),
        _in_dlpack_terms(dtype),
        (*storage.shape, *(element.element_shape or ())),
        layout,
        fill,
        min(getattr(spec, "max_len", None) or 0, 2**31),
        width,
        getattr(element, "buckets", unknown or 0),
        unknown is not None,
        vars(element).get("_table"),
        name in parsing.exact,
    )


def _can_cast(stored: str, dtype: str) -> bool:
    if stored in INTEGERS and stored not in ("bool", "uint64") and dtype in (*INTEGERS, "float32", "float64"):
        return True
    return stored == dtype or (stored, dtype) == ("float32", "float64")


def _pad_bytes(value: Any, dtype: str) -> bytes | None:
    try:
        return cast(np.array(value or 0), dtype).tobytes()
    except (DoesNotFit, OverflowError):
        return None


def _in_dlpack_terms(name: str) -> tuple[int, int]:
    dtype = numpy_dtype(name)
    return _DLPACK_CODES[dtype.kind], 8 * dtype.itemsize


def _least_bytes(feature: FeaturePlan) -> int:
    items = 1 if feature.layout == codes.SAME_COUNT else feature.width
    return max(items * math.prod(feature.shape) * feature.dtype[1] // 8, len(feature.fill or b""), 1)
