"""Arrays that are stored as their bytes."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_tfrecord import columns as memory
from torch_tfrecord.columns import PIECE_BYTES, Column, Pieces
from torch_tfrecord.dtypes import COMPLEX, FLOATS, INTEGERS, Array, DoesNotFit, cast, dtype_name, numpy_dtype
from torch_tfrecord.errors import BadRow, CorruptRecordError
from torch_tfrecord.features.arguments import checked_shape
from torch_tfrecord.features.base import Item
from torch_tfrecord.features.values import Values
from torch_tfrecord.native import core
from torch_tfrecord.records import Records

MAX_INFLATED_BYTES = 2**28  # where the shape does not give the size


@dataclass(frozen=True, repr=False)
class Raw(Item):
    """An array stored as its bytes: `Raw("uint8", (3, 32, 32))`.

    An entry of `shape` may be -1, or the name of a feature that holds the size. `to` casts the result.
    """

    dtype: Any
    shape: Any = ()
    to: Any = None
    byteorder: str = "little"
    encoding = "raw"

    def __post_init__(self) -> None:
        self._set(dtype=dtype_name(self.dtype, INTEGERS + FLOATS + COMPLEX), shape=checked_shape(self.shape, True))
        if self.to is not None:
            self._set(to=dtype_name(self.to, COMPLEX if self.dtype in COMPLEX else INTEGERS + FLOATS + COMPLEX))
        if self.byteorder not in ("little", "big"):
            raise ValueError(f'byteorder must be "little" or "big", not {self.byteorder!r}.')

    @property
    def sized_by(self) -> tuple[str, ...]:
        return tuple(size for size in self.shape if isinstance(size, str))

    @property
    def item_dtype(self) -> str:
        return str(self.to or self.dtype)

    @property
    def item_shape(self) -> tuple[int, ...]:
        return tuple(-1 if isinstance(size, str) else size for size in self.shape)

    @property
    def nbytes(self) -> int | None:
        """The size of one stored array, unless its shape depends on the record."""
        return None if -1 in self.item_shape else math.prod(self.item_shape) * numpy_dtype(self.dtype).itemsize

    def decode(self, values: Values) -> Column:
        if self.slow or self.sized_by or values.steps is not None:
            return super().decode(values)
        values.require(1, self)
        return self.arrays(values.data, values.flat, {}, values.parsed.batch_size)

    def decode_items(self, values: Values) -> Column:
        sizes = {name: column[values.owners()] for name, column in values.sizes.items()}
        return self.arrays(values.data, values.flat, sizes)

    def arrays(self, data: Array, spans: Array, sizes: Mapping[str, Array], batch_size: int = 0) -> Column:
        """One array for each span. `sizes` holds the features that `shape` names."""
        lengths, expected = spans[:, 1], self.nbytes
        if expected is not None:
            if (lengths != expected).any():
                row = int((lengths != expected).argmax())
                raise self._wrong_size(self.shape, row, lengths[row])
            if batch_size >= len(spans) or batch_size * expected < PIECE_BYTES:
                return self._gather(data, spans, self.shape)
            starts = range(0, len(spans), batch_size)
            return Pieces([self._gather(data, spans[row : row + batch_size], self.shape, row) for row in starts])
        named = {name: column.tolist() for name, column in sizes.items()}
        shapes = [
            self._shape(tuple(named[size][row] if size in named else size for size in self.shape), row, length)
            for row, length in enumerate(lengths.tolist())
        ]
        if len(set(shapes)) == 1:
            return self._gather(data, spans, shapes[0])
        return [self._gather(data, spans[row : row + 1], shape, row)[0, ...] for row, shape in enumerate(shapes)]

    def _shape(self, shape: tuple[int, ...], row: int, length: int) -> tuple[int, ...]:
        free = self.shape.index(-1) if -1 in self.shape else None
        known = [size for axis, size in enumerate(shape) if axis != free]
        unit = math.prod(known) * numpy_dtype(self.dtype).itemsize
        repeats = 1 if free is None else length // max(unit, 1)
        # Beside a size of 0 any others suit an empty array, but NumPy cannot describe one with absurd sizes.
        if unit * repeats != length or min(known, default=0) < 0 or math.prod(filter(None, known)) > 2**40:
            raise self._wrong_size(shape, row, length)
        return tuple(repeats if axis == free else size for axis, size in enumerate(shape))

    def _wrong_size(self, shape: tuple[int, ...], row: int, found: int) -> BadRow:
        unit = abs(math.prod(shape)) * numpy_dtype(self.dtype).itemsize
        expected = f"a multiple of {unit}" if -1 in self.shape else unit
        fix = "Correct the dtype or shape (-1 and features' names may stand in it), or use Image() for JPEG and PNG."
        return BadRow(row, f"expected {expected} bytes for {self.dtype} of shape {shape}, found {found}. {fix}")

    def _gather(self, data: Array, spans: Array, shape: tuple[int, ...], first_row: int = 0) -> Array:
        values = memory.empty((len(spans), *shape), numpy_dtype("uint8" if self.dtype == "bool" else self.dtype))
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
class Deflated(Raw):
    """A TFDS tensor with `encoding="zlib"`."""

    private = "has an encoding of TFDS's, which only features=None decodes"
    writable = False
    slow = True

    def decode_items(self, values: Values) -> Column:
        arrays = []
        for row, item in enumerate(core.slices(values.data, values.flat)):
            arrays.append(_inflate(item, self.nbytes or MAX_INFLATED_BYTES, row))
            values.spend(len(arrays[-1]))
        inflated = Records.of(arrays)
        return self.arrays(inflated.data, inflated.spans, {})


def _inflate(item: bytes, limit: int, row: int) -> bytes:
    stream, fix = zlib.decompressobj(), 'Declare it as "bytes" to get it as it is stored.'
    try:
        inflated = stream.decompress(item, limit + 1)
    except zlib.error as error:
        raise BadRow(row, f"the zlib stream is damaged ({error}). {fix}", CorruptRecordError) from None
    if len(inflated) > limit:
        raise BadRow(row, f"it inflates past the limit of {limit} bytes. {fix}")
    if not stream.eof or stream.unused_data:
        raise BadRow(row, f"the zlib stream is cut, or has bytes after it. {fix}", CorruptRecordError)
    return inflated
