"""`Raw` and `Serialized`: the specs of arrays that are stored as one bytes value.

`Raw` reads an array's bare bytes. `Serialized` reads the `TensorProto` message that `tf.io.serialize_tensor` makes,
which also holds the dtype and the shape.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_tfrecord import columns
from torch_tfrecord.columns import SPLIT_BYTES, Column, RaggedColumn, SplitArray, stack_if_alike
from torch_tfrecord.dtypes import COMPLEX, FLOATS, INTEGERS, TEXT, Array, DoesNotFit, cast, dtype_name, numpy_dtype
from torch_tfrecord.errors import BadRow
from torch_tfrecord.features.base import Element, Values, checked_shape, decode_text
from torch_tfrecord.native import core
from torch_tfrecord.padding import PadRule

# For each dtype: TensorFlow's number for it, the field of a TensorProto that lists the values if `content` is empty,
# and the NumPy dtype of those listed values.
_TYPES = {
    "float32": (1, "floats", "f4"),
    "float64": (2, "doubles", "f8"),
    "int32": (3, "ints", "i4"),
    "uint8": (4, "ints", "u1"),
    "int16": (5, "ints", "i2"),
    "int8": (6, "ints", "i1"),
    "bytes": (7, "strings", "O"),
    "str": (7, "strings", "O"),
    "complex64": (8, "float_pairs", "f4"),
    "int64": (9, "longs", "i8"),
    "bool": (10, "bools", "?"),
    "bfloat16": (14, "halves", "u2"),
    "uint16": (17, "ints", "u2"),
    "complex128": (18, "double_pairs", "f8"),
    "float16": (19, "halves", "u2"),
    "uint32": (22, "unsigned_ints", "u4"),
    "uint64": (23, "unsigned_longs", "u8"),
}
_NAMES = {number: name for name, (number, _, _) in _TYPES.items() if name != "str"}


@dataclass(frozen=True, repr=False)
class Raw(Element):
    """An array that is stored as its bare bytes, as `array.tobytes()` gives them. A batch of B holds `[B, *shape]`.

    If the shape varies, a batch whose arrays differ is a list of tensors. A missing feature is an error; read an
    optional one as `VarLen(Raw(...))`.

    Args:
        dtype: The stored dtype: any numeric one, `"complex64"` and `"complex128"` included. The bytes of a `"bool"`
            must be 0 or 1.
        shape: The array's shape. One size may be -1, which is worked out from the number of bytes. Any size may be the
            name of an int64 feature of the same record, as in `("height", "width", 3)`.
        to: A dtype to cast the array to. A cast to integers that changes a value is an error.
        byteorder: `"little"` or `"big"`.

    Examples:
        >>> with tfr.TFRecordWriter("scans.tfrecord") as writer:
        ...     writer.write({"scan": bytes(range(6)), "height": 2})
        >>> (sample,) = tfr.TFRecordDataset("scans.tfrecord", {"scan": tfr.Raw("uint8", ("height", -1), to="float32")})
        >>> sample["scan"]
        tensor([[0., 1., 2.],
                [3., 4., 5.]])
    """

    dtype: Any
    shape: Any = ()
    to: Any = None
    byteorder: str = "little"
    encoding = "raw"

    def __post_init__(self) -> None:
        self._set(dtype=dtype_name(self.dtype, INTEGERS + FLOATS + COMPLEX))
        self._set(shape=checked_shape(self.shape, flexible=True))
        if self.to is not None:
            self._set(to=dtype_name(self.to, COMPLEX if self.dtype in COMPLEX else INTEGERS + FLOATS + COMPLEX))
        if self.byteorder not in ("little", "big"):
            raise ValueError(f'byteorder must be "little" or "big", not {self.byteorder!r}.')

    @property
    def sized_by(self) -> tuple[str, ...]:
        return tuple(size for size in self.shape if isinstance(size, str))

    @property
    def element_dtype(self) -> str:
        return str(self.to or self.dtype)

    @property
    def element_shape(self) -> tuple[int, ...]:
        return tuple(-1 if isinstance(size, str) else size for size in self.shape)

    @property
    def nbytes(self) -> int | None:
        """The size of one stored array, or None if its shape depends on the record."""
        return None if -1 in self.element_shape else math.prod(self.element_shape) * numpy_dtype(self.dtype).itemsize

    def decode(self, values: Values) -> Column:
        """In the plain case of one array in each record, pass the batch size on, so that batches need no copy."""
        if self.slow or self.sized_by or values.steps is not None:
            return super().decode(values)
        values.require(1, self)
        return self.arrays(values.data, values.flat, {}, values.parsed.batch_size)

    def decode_elements(self, values: Values) -> Column:
        sizes = {name: column[values.record_rows()] for name, column in values.sizes.items()}
        return self.arrays(values.data, values.flat, sizes)

    def arrays(self, data: Array, spans: Array, sizes: Mapping[str, Array], batch_size: int = 0) -> Column:
        """Make a column with one array for each span of `data`.

        `sizes` holds the features that `shape` names, with a number for each span. With a `batch_size`, large arrays
        of a fixed shape come as a `SplitArray`.
        """
        lengths, expected = spans[:, 1], self.nbytes
        if expected is not None:
            if (lengths != expected).any():
                row = int((lengths != expected).argmax())
                raise self._wrong_size(self.shape, row, lengths[row])
            if batch_size >= len(spans) or batch_size * expected < SPLIT_BYTES:
                return self._gather(data, spans, self.shape)
            starts = range(0, len(spans), batch_size)
            return SplitArray([self._gather(data, spans[row : row + batch_size], self.shape, row) for row in starts])
        named = {name: column.tolist() for name, column in sizes.items()}
        shapes = [
            self._resolved(tuple(named[size][row] if size in named else size for size in self.shape), row, length)
            for row, length in enumerate(lengths.tolist())
        ]
        if len(set(shapes)) == 1:
            return self._gather(data, spans, shapes[0])
        return [self._gather(data, spans[row : row + 1], shape, row)[0, ...] for row, shape in enumerate(shapes)]

    def _resolved(self, shape: tuple[int, ...], row: int, length: int) -> tuple[int, ...]:
        """Check one record's `shape` against its `length` in bytes, and work out the size that the spec gives as -1."""
        free = self.shape.index(-1) if -1 in self.shape else None
        known = [size for axis, size in enumerate(shape) if axis != free]
        unit = math.prod(known) * numpy_dtype(self.dtype).itemsize
        repeats = 1 if free is None else length // max(unit, 1)
        # If one size is 0, no bytes fit whatever the other sizes are, but NumPy cannot make an array with absurd ones.
        if unit * repeats != length or min(known, default=0) < 0 or math.prod(filter(None, known)) > 2**40:
            raise self._wrong_size(shape, row, length)
        return tuple(repeats if axis == free else size for axis, size in enumerate(shape))

    def _wrong_size(self, shape: tuple[int, ...], row: int, found: int) -> BadRow:
        unit = abs(math.prod(shape)) * numpy_dtype(self.dtype).itemsize
        expected = f"a multiple of {unit}" if -1 in self.shape else unit
        fix = "Correct the dtype or shape (-1 and features' names may stand in it), or use Image() for JPEG and PNG."
        return BadRow(row, f"expected {expected} bytes for {self.dtype} of shape {shape}, found {found}. {fix}")

    def _gather(self, data: Array, spans: Array, shape: tuple[int, ...], first_row: int = 0) -> Array:
        """Copy spans of one shape into one array. `first_row` is the row of the first span, for errors."""
        values = columns.empty((len(spans), *shape), numpy_dtype("uint8" if self.dtype == "bool" else self.dtype))
        core.gather(data, spans, values.view(np.uint8))
        if self.byteorder == "big":
            values.byteswap(inplace=True)
        if self.dtype == "bool":
            if values.max(initial=0) > 1:
                position = int((values > 1).argmax())
                cause = f"expected bytes of 0 or 1 for bool, found {values.flat[position]}."
                raise BadRow(first_row + position // math.prod(shape), f'{cause} Declare its dtype as "uint8".')
            values = values.view(bool)
        try:
            return cast(values, self.to) if self.to else values
        except DoesNotFit as error:
            raise BadRow(first_row + error.position // math.prod(shape), f"{error}. Use a wider to=.") from None


@dataclass(frozen=True, repr=False)
class Serialized(Element):
    """A tensor that was stored with `tf.io.serialize_tensor`. It comes in its stored shape.

    A batch stacks tensors of one shape, and is a list of them otherwise. Tensors of strings come as nested lists.

    Args:
        dtype: The tensor's dtype, with `"bytes"` or `"str"` for `tf.string`. Another stored dtype is an error.
        shape: If given, every tensor must have this shape, in which -1 or None stands for any size. If only the first
            size is open, as in `(None, 80)`, batches are padded as for `VarLen`.

    Examples:
        >>> features = {"frames": tfr.Serialized("float32", (None, 80))}
        >>> samples = [{"frames": np.ones((length, 80), np.float32)} for length in (3, 5)]
        >>> files = tfr.write_shards("speech", samples, features=features)
        >>> (batch,) = tfr.TFRecordDataset(files, features, batch_size=2)
        >>> batch["frames"].shape, batch["frames_length"]
        (torch.Size([2, 5, 80]), tensor([3, 5]))
    """

    dtype: Any
    shape: Any = None
    encoding = "tensor"

    def __post_init__(self) -> None:
        importlib.import_module("torch_tfrecord.proto")  # now, since a fork hangs while a decoding thread imports
        self._set(dtype=dtype_name(self.dtype, tuple(_TYPES)))
        if self.shape is not None:
            sizes = self.shape if np.iterable(self.shape) else [self.shape]
            self._set(shape=tuple(-1 if size in (None, -1) else checked_shape([size])[0] for size in sizes))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._set(**state)
        self.__post_init__()

    @property
    def element_dtype(self) -> str:
        return str(self.dtype)

    @property
    def element_shape(self) -> tuple[int, ...] | None:
        return None if self.dtype in TEXT else self.shape

    def pad_rule(self) -> PadRule | None:
        if self.dtype in TEXT or not self.shape or self.shape[0] != -1 or -1 in self.shape[1:]:
            return None
        return PadRule(0, 1, self.dtype, self.shape[1:])

    def decode(self, values: Values) -> Column:
        arrays: Any = super().decode(values)
        if self.pad_rule() is None:
            return arrays  # type: ignore[no-any-return]
        nothing = np.empty((0, *self.shape[1:]), numpy_dtype(self.dtype))  # `concatenate` needs at least one array
        return RaggedColumn(np.concatenate([nothing, *arrays]), np.array([len(array) for array in arrays], np.int64))

    def decode_elements(self, values: Values) -> Column:
        alike = self._decode_alike(values.data, values.flat) if len(values.flat) and self.dtype not in TEXT else None
        if alike is not None:
            return alike
        arrays = [self._decode_one(value, row) for row, value in enumerate(core.slices(values.data, values.flat))]
        return [array.tolist() for array in arrays] if self.dtype in TEXT else stack_if_alike(arrays)

    def encode(self, array: Array) -> bytes:
        """Serialize an array as `tf.io.serialize_tensor` does."""
        from torch_tfrecord import proto

        message = proto._Tensor(dtype=_TYPES[self.dtype][0], shape={"dim": [{"size": size} for size in array.shape]})
        if self.dtype in TEXT:
            message.strings.extend(text.encode() if isinstance(text, str) else text for text in array.flat)
        else:
            message.content = array.tobytes()
        return bytes(message.SerializeToString())

    def _decode_alike(self, data: Array, spans: Array) -> Column | None:
        """Decode quickly if every message is the same header and then the array's bytes. Otherwise return None.

        That is the common case. Only the first message is parsed, and the arrays are copied out as `Raw` copies them.
        """
        (value,) = core.slices(data, spans[:1])
        first = self._decode_one(value, 0)
        header = len(value) - first.nbytes
        if not first.size or (spans[:, 1] != len(value)).any() or self.encode(first) != value:
            return None
        if (data[spans[:, :1] + np.arange(header)] != np.frombuffer(value, np.uint8, header)).any():
            return None
        try:
            return Raw(self.dtype, first.shape).arrays(data, spans + np.array([header, -header]), {})
        except BadRow:  # its advice is for a `Raw`, so let `_decode_one` find the fault
            return None

    def _decode_one(self, value: bytes, row: int) -> Array:
        """Parse one message, and check it against the spec."""
        try:
            array, dtype = _parse(value) or (None, None)
        except DoesNotFit as error:
            cause = f"{error}, so tf.io.serialize_tensor did not write this tensor."
            raise BadRow(row, f'{cause} Declare it as "bytes" to get it as it is stored.') from None
        if array is None:
            found = f"{len(value)} bytes that start {value[:8]!r}"
            fix = 'Declare an array\'s bare bytes as Raw, and others as "bytes".'
            raise BadRow(row, f"expected a value of tf.io.serialize_tensor, found {found}. {fix}")
        if dtype != ("bytes" if self.dtype == "str" else self.dtype):
            raise BadRow(row, f'expected a tensor of {self.dtype}, found {dtype}. Declare it as Serialized("{dtype}").')
        if self.shape is not None and not _matches(array.shape, self.shape):
            raise BadRow(row, f"expected shape {self.shape}, found {array.shape}. Put -1 for a size that varies.")
        if self.dtype != "str":
            return array
        try:
            words = decode_text(list(array.flat), 'Declare it as Serialized("bytes").')
        except BadRow as bad:
            raise BadRow(row, bad.cause) from None
        return np.array(words, object).reshape(array.shape)


def _matches(found: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return len(found) == len(shape) and all(size in (-1, other) for size, other in zip(shape, found, strict=True))


def parse_tensor(value: bytes) -> tuple[Array, str] | None:
    """The array in a serialized tensor and the name of its dtype, or None if the bytes are anything else."""
    try:
        return _parse(value)
    except DoesNotFit:
        return None


def _parse(value: bytes) -> tuple[Array, str] | None:
    """Do the work of `parse_tensor`, but raise `DoesNotFit` for a tensor with a number that its dtype cannot hold."""
    from google.protobuf.message import DecodeError

    from torch_tfrecord import proto

    try:
        message = proto._Tensor.FromString(value)
        dtype, shape = _NAMES[message.dtype], [dim.size for dim in message.shape.dim]
        _, field, listed = _TYPES[dtype]
        # If one size is 0, no values fit whatever the other sizes are. Nested lists of absurd sizes would fill memory.
        if not message.HasField("shape") or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > 2**40:
            return None
        if dtype == "bytes":
            fits = math.prod(filter(None, shape)) <= max(len(value), 2**16)
            return (np.array(list(message.strings), object).reshape(shape), dtype) if fits else None
        content = message.content or _listed_bytes(list(getattr(message, field)), listed)
        values = np.frombuffer(bytearray(content), np.uint8 if dtype == "bool" else numpy_dtype(dtype))
        return cast(values, dtype).reshape(shape), dtype
    except DoesNotFit:
        raise
    except (DecodeError, KeyError, ValueError, OverflowError):
        return None


def _listed_bytes(values: list[Any], dtype: str) -> bytes:
    """The bytes of the values that a TensorProto lists. It lists dtypes of under 32 bits as int32."""
    narrow = np.dtype(dtype).itemsize < 4
    return (cast(np.array(values, np.int32), np.dtype(dtype).name) if narrow else np.array(values, dtype)).tobytes()
