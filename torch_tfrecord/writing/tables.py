"""Turning pandas and Arrow tables, and dicts of columns, into plain columns that the encoder can store.

`table_parts` converts the columns, `NullsAndEmpties` deals with their gaps, and `UnevenLists` finds those that need
feature lists. Neither library is a dependency: whoever holds such a table has imported its library already.
"""

from __future__ import annotations

import importlib
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from torch_tfrecord.dtypes import COMPLEX, Array
from torch_tfrecord.errors import FeatureError, printable, quote
from torch_tfrecord.features import Feature, Features, Raw, Sequence, VarLen
from torch_tfrecord.writing.values import Value, as_value, flatten, is_numpy_tensor, parents_of

# A plain column is an array of numbers with its rows along the first axis, or a list of cells in which None is a null.
Table: TypeAlias = dict[str, Array | list[Any]]
_NamedColumns: TypeAlias = Iterator[tuple[str, Array | list[Any]]]  # one column gives several if it holds structs

_PART_ROWS = 2**16  # are converted at once
_NULL_IN_LIST = "a list holds a null, which an Example cannot. Fill it or drop it."
_ARROW_VIEWS = {"string_view": "large_string", "binary_view": "large_binary"}  # and the types that they are cast to
_TOO_WIDE = ("uint64", "float64", *COMPLEX)  # for an Example's lists
_LISTS = (list, tuple, np.ndarray)


def is_table(value: Any) -> bool:
    """Whether `value` is a pandas DataFrame, or an Arrow Table or RecordBatch."""
    return _is_a(value, "pandas", "DataFrame") or _is_a(value, "pyarrow", "Table", "RecordBatch")


def table_parts(table: Any) -> Iterator[Table]:
    """Yield a table as plain columns, in parts of up to `_PART_ROWS` rows. A dict of columns is one part."""
    if isinstance(table, Mapping):
        yield _plain_table(flatten(table).items())
        return
    if not is_table(table):
        raise TypeError(f"With batched=True a sample is a dict of columns or a table, not a {type(table).__name__}.")
    for start in range(0, len(table), _PART_ROWS):
        if _is_a(table, "pandas", "DataFrame"):
            part = table.iloc[start : start + _PART_ROWS]
            yield _plain_table([*_index_columns(part), *part.items()])
        else:
            part = table.slice(start, _PART_ROWS)
            for batch in part.to_batches() if hasattr(part, "to_batches") else [part]:
                for field in batch.schema:
                    _refuse_times(field.name, field)
                yield _plain_table(zip(batch.schema.names, batch.columns, strict=True))


def _is_a(value: Any, module: str, *classes: str) -> bool:
    """`isinstance` for the classes of a module, without importing the module."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name) for name in classes))


def _index_columns(frame: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the named levels of a pandas index as columns, unless a column repeats them. Row numbers are left out."""
    for number, name in enumerate(frame.index.names):
        level = frame.index.get_level_values(number).to_series(index=frame.index)
        if name is not None and not (name in frame and level.equals(frame[name])):
            yield name, level
        elif name is None and level.dtype.kind not in "iu":
            fix = "Make it a column with table.reset_index(), or leave it out with table.reset_index(drop=True)."
            raise FeatureError(f"The table's index holds {level.dtype} values, and has no name to store them by. {fix}")


def _error(name: Any, cause: str) -> FeatureError:
    return FeatureError(f"column {quote(str(name))}: {cause}")


def _plain_table(given: Iterable[tuple[Any, Any]]) -> Table:
    columns = [pair for name, column in given for pair in _plain_columns(name, column)]
    counts = Counter(name for name, _ in columns)
    for name, column in columns:
        if counts[name] > 1:
            raise _error(name, "two columns have this name. Rename one.")
        if len(column) != len(columns[0][1]):
            raise _error(name, f"it has {len(column)} rows, and {quote(columns[0][0])} has {len(columns[0][1])}.")
    return dict(columns)


def _plain_columns(name: Any, column: Any) -> _NamedColumns:
    if not isinstance(name, str):
        raise _error(name, "its name is not a str. Rename it, as with table.rename(columns=str).")
    if _is_a(column, "pandas", "Series"):
        return _from_pandas(name, column)
    if _is_a(column, "pyarrow", "Array", "ChunkedArray"):
        return _from_arrow(name, column)
    if isinstance(column, str | bytes) or not isinstance(column, Iterable) or getattr(column, "ndim", 1) == 0:
        raise _error(name, f"it is one {type(column).__name__}. With batched=True, give a value for each row.")
    if isinstance(column, np.ma.MaskedArray) and np.ma.is_masked(column):
        if column.ndim > 1:
            raise _error(name, "a row holds a masked value, which an Example cannot. Fill it.")
        return _from_numpy(name, np.ma.compressed(column), np.ma.getmaskarray(column))
    if is_numpy_tensor(column):
        column = as_value(column).array
    return _from_numpy(name, column) if isinstance(column, np.ndarray) else _from_list(name, list(column))


def _from_pandas(name: str, series: Any) -> _NamedColumns:
    if hasattr(series.dtype, "pyarrow_dtype"):
        return _from_arrow(name, sys.modules["pyarrow"].array(series.array))
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "biufc":  # where NaN is a number
        return _from_numpy(name, series.to_numpy())
    nulls = series.isna().to_numpy()
    return _from_numpy(name, series[~nulls].to_numpy(getattr(series.dtype, "numpy_dtype", None)), nulls)


def _refuse_times(name: str, field: Any) -> None:
    """Refuse an Arrow field that holds dates, times or periods, at any depth.

    A pandas Period is stored in Arrow as an int64. Until pandas has converted one in this process, Arrow does not know
    the type, and only the field's metadata shows it.
    """
    arrow, kind = sys.modules["pyarrow"], field.type
    extension = getattr(kind, "extension_name", None) or (field.metadata or {}).get(b"ARROW:extension:name")
    is_period = extension in ("pandas.period", b"pandas.period")
    if is_period or arrow.types.is_temporal(kind):
        fix = "Convert it to text, or to a whole number of a unit that you choose, or drop it."
        raise _error(name, f"its type, {'Period' if is_period else printable(str(kind))}, cannot be stored. {fix}")
    kind = getattr(kind, "storage_type", kind)
    if arrow.types.is_dictionary(kind):
        _refuse_times(name, field.with_type(kind.value_type))
    for inner in map(kind.field, range(kind.num_fields)):
        _refuse_times(f"{name}/{inner.name}" if arrow.types.is_struct(kind) else name, inner)


def _from_arrow(name: str, column: Any) -> _NamedColumns:
    _refuse_times(name, sys.modules["pyarrow"].field(name, column.type))
    try:
        yield from _from_arrow_array(name, _plain_arrow(column))
    except sys.modules["pyarrow"].ArrowException as error:
        fix = "Cast it to numbers, text, lists or structs, or drop it."
        raise _error(name, f"its type, {printable(str(column.type))}, cannot be stored. {fix}") from error


def _plain_arrow(column: Any) -> Any:
    """Return the column as one array without any special encoding, which all of Arrow's functions take."""
    column = column.combine_chunks() if hasattr(column, "chunks") else column
    if hasattr(column, "run_ends"):
        column = importlib.import_module("pyarrow.compute").run_end_decode(column)
    column = column.dictionary_decode() if _is_a(column, "pyarrow", "DictionaryArray") else column
    return column.cast(_ARROW_VIEWS[str(column.type)]) if str(column.type) in _ARROW_VIEWS else column


def _from_arrow_array(name: str, column: Any) -> _NamedColumns:
    if _is_a(column, "pyarrow", "StructArray"):
        for field, child in zip(column.type, column.flatten(), strict=True):
            yield from _from_arrow(f"{name}/{field.name}", child)
        return
    # The nulls are dropped first, since NumPy would turn the integers beside them into floats.
    items = present = column.drop_null() if column.null_count else column
    while hasattr(items, "value_lengths") or _is_a(items, "pyarrow", "FixedSizeListArray"):
        items = items.flatten()
        if items.null_count:
            raise _error(name, _NULL_IN_LIST)
    if _is_a(items, "pyarrow", "StructArray"):
        for field, child in zip(items.type, items.flatten(), strict=True):
            yield from _from_arrow(f"{name}/{field.name}", _replace_structs(column, _plain_arrow(child)))
        return
    is_tensor = _is_a(present, "pyarrow", "FixedShapeTensorArray")
    values = present.to_numpy_ndarray() if is_tensor else present.to_numpy(zero_copy_only=False)
    yield from _from_numpy(name, values, column.is_null().to_numpy(zero_copy_only=False))


def _replace_structs(column: Any, items: Any) -> Any:
    """Return a column of lists of structs with `items`, the values of one field, in place of the structs."""
    if _is_a(column, "pyarrow", "StructArray"):
        return items
    lengths = importlib.import_module("pyarrow.compute").list_value_length(column).fill_null(0)
    offsets = np.concatenate([[0], np.cumsum(lengths.to_numpy(), dtype=np.int64)])
    inner = _replace_structs(column.flatten(), items)
    return sys.modules["pyarrow"].LargeListArray.from_arrays(offsets, inner, mask=column.is_null())


def _from_numpy(name: str, values: Array, nulls: Array | None = None) -> _NamedColumns:
    """Make plain columns of an array. `nulls` marks the null rows, and `values` holds only the other rows."""
    if values.dtype.kind in "biufc" and (nulls is None or not nulls.any()):
        yield name, values
        return
    of_objects = values.dtype.kind in "OSUT"
    cells = values.tolist() if of_objects else list(values)
    if nulls is not None and nulls.any():
        present = iter(cells)
        cells = [None if null else next(present) for null in nulls.tolist()]
    for field, column in _from_list(name, cells):
        if of_objects:
            column = [cell if type(cell) is str else _keep_float64(cell) for cell in column]
        yield field, column


def _from_list(name: str, cells: list[Any]) -> _NamedColumns:
    """Yield the cells as one column. If they are dicts, or lists of dicts, yield a column "<name>/<key>" per key."""
    if not isinstance(next(_innermost(cells), None), Mapping):
        yield name, cells
        return
    structs = list(_innermost(cells))
    if not all(isinstance(struct, Mapping) for struct in structs):
        raise _error(name, "it mixes dicts with other values.")
    for key in dict.fromkeys(key for struct in structs for key in struct):
        yield from _from_list(f"{name}/{key}", [_field(name, cell, key) for cell in cells])


def _is_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.dtype == object and cell.ndim > 0)


def _innermost(cells: Iterable[Any]) -> Iterator[Any]:
    """Yield the innermost values of the cells, looking through nested lists and leaving out nulls."""
    for cell in cells:
        if _is_list(cell):
            yield from _innermost(cell)
        elif cell is not None:
            yield cell


def _field(name: str, cell: Any, key: Any) -> Any:
    """Return `cell[key]`. For a list of dicts, return the list of each one's value."""
    if not _is_list(cell):
        return None if cell is None else cell.get(key)
    values = [_field(name, item, key) for item in cell]
    if any(value is None for value in values):
        raise _error(f"{name}/{key}", _NULL_IN_LIST)
    return values


def _keep_float64(cell: Any) -> Any:
    """Turn Python floats into float64 arrays: in a table they keep their 64 bits, while a sample's are rounded."""
    if isinstance(cell, np.ndarray) and cell.dtype == object:
        cell = [_keep_float64(item) for item in cell]
    if isinstance(cell, float | list | tuple):
        with suppress(ValueError):  # the encoder will refuse it, and can say where
            value = as_value(cell)
            is_typed = not value.untyped and value.array.dtype != object
            return value.array if value.dtype == "float32" or is_typed else cell
    return cell


class NullsAndEmpties:
    """Checks and fills the gaps in a table's undeclared columns, part by part.

    A null and an empty list both read back as an empty list, so a column may have only one of the two. In a column of
    arrays, either becomes an array of no rows, because a feature that is stored raw cannot just be left out.
    """

    def __init__(self, declared: Iterable[str]) -> None:
        self._declared = set(declared)
        self._with_nulls: set[str] = set()
        self._with_empties: set[str] = set()
        self._empty_arrays: dict[str, Array] = {}  # with each column's dtype and later axes
        self._fields: dict[str, dict[str, None]] = {}  # for each key, the columns so far that start with "<key>/"

    def fill(self, table: Table) -> Table:
        """Return the next part with its gaps filled."""
        table = self._restore_fields(table)
        lists = {name: cells for name, cells in table.items() if isinstance(cells, list) and name not in self._declared}
        return table | {name: self._fill_column(name, cells) for name, cells in lists.items()}

    def _restore_fields(self, table: Table) -> Table:
        """Replace a column that held dicts in earlier parts, and holds none here, by the columns of their keys."""
        restored: Table = {}
        for name, cells in table.items():
            if name in self._fields and next(_innermost(cells), None) is None:
                restored |= {field: cells for field in self._fields[name] if field not in table}
            else:
                restored[name] = cells
            for parent in parents_of(name):
                self._fields.setdefault(parent, {})[name] = None
        return restored

    def _fill_column(self, name: str, cells: list[Any]) -> list[Any]:
        types = set(map(type, cells))
        if type(None) in types:
            self._with_nulls.add(name)
        if not types.isdisjoint(_LISTS) and any(map(_is_empty, cells)):
            self._with_empties.add(name)
        if name in self._with_nulls and name in self._with_empties:
            fix = "Fill the nulls, or declare it in features= as a VarLen or a Sequence to read them as empty."
            raise _error(name, f"it has both nulls and empty lists, which would read back alike. {fix}")
        if np.ndarray in types and name not in self._empty_arrays:
            first = next(filter(_is_array_of_numbers, cells), None)
            if first is not None:
                self._empty_arrays[name] = first[:0].copy()
        if name not in self._empty_arrays or name not in self._with_nulls | self._with_empties:
            return cells
        return [self._empty_arrays[name] if cell is None or _is_empty_list(cell) else cell for cell in cells]


def _is_array_of_numbers(cell: Any) -> bool:
    return isinstance(cell, np.ndarray) and cell.ndim > 0 and cell.size > 0 and cell.dtype.kind in "biufc"


def _is_empty_list(cell: Any) -> bool:
    return isinstance(cell, list | tuple) and not cell


def _is_empty(cell: Any) -> bool:
    return cell.size == 0 if isinstance(cell, np.ndarray) else cell in ([], ())


class UnevenTooLate(FeatureError):
    """A column turns out to need feature lists, after its earlier rows have been stored as arrays."""


class UnevenLists:
    """Finds the undeclared columns with cells such as [[1], [2, 3]], whose inner lists differ in length.

    No array can hold such a cell, so it is stored as a feature list, with a step for each inner list.
    """

    def __init__(self, declared: Iterable[str]) -> None:
        self._declared = set(declared)
        self._text_lengths: dict[str, set[int]] = defaultdict(set)
        self._kinds: dict[str, set[tuple[str, tuple[int, ...]]]] = defaultdict(set)  # steps' dtypes and later axes
        self.specs: Features = {}

    def specs_for(self, table: Table) -> Features:
        """Look at the next part, and return the specs of all the uneven columns so far."""
        for name, cells in table.items():
            if name in self.specs or (name not in self._declared and self._is_uneven(name, cells)):
                try:
                    self._note_spec(name, cells)
                except (ValueError, TypeError) as error:
                    raise _error(name, f"{error}.") from None
        return self.specs

    def _is_uneven(self, name: str, cells: Any) -> bool:
        if isinstance(cells, np.ndarray) or set(map(type, cells)).isdisjoint(_LISTS):
            return False
        for cell in filter(_holds_lists, cells):
            lengths = set(map(len, cell))
            # Arrays of numbers may differ in shape from row to row. Text has nowhere to keep a shape.
            if any(isinstance(inner[0], str | bytes) for inner in cell if len(inner)):
                self._text_lengths[name] |= lengths
            if len(lengths) > 1 or len(self._text_lengths[name]) > 1:
                return True
        return False

    def _note_spec(self, name: str, cells: Any) -> None:
        steps = (as_value(step) for cell in cells if cell is not None for step in cell)
        kinds = self._kinds[name]
        kinds.update((_exact_dtype(step), step.array.shape[1:]) for step in steps if step.array.size)
        kinds -= {("int64", shape) for dtype, shape in kinds if dtype == "float64"}  # ints may stand among floats
        if not kinds:
            return
        specs = {_sequence_spec(*kind) for kind in kinds}
        specs.add(self.specs.setdefault(name, _sequence_spec(*min(kinds))))
        if len(specs) > 1:
            needed = " and ".join(sorted(map(repr, specs))[:2])
            raise ValueError(f"its lists need both {needed}. Give their items one dtype and shape")


def _holds_lists(cell: Any) -> bool:
    return _is_list(cell) and all(isinstance(inner, list | tuple) or getattr(inner, "ndim", 0) for inner in cell)


def _exact_dtype(step: Value) -> str:
    """Return the step's dtype, with Python's floats as float64."""
    return step.array.dtype.name if step.untyped else str(step.dtype)


def _sequence_spec(dtype: str, shape: tuple[int, ...]) -> Feature:
    return Sequence(VarLen(Raw(dtype, shape)) if dtype in _TOO_WIDE else VarLen(dtype, shape))
