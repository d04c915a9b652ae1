"""Arrays that are stored as their bytes."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping

import numpy as np

from torch_tfrecord import memory
from torch_tfrecord.columns import Column
from torch_tfrecord.dtypes import Array, DoesNotFit, cast, numpy_dtype
from torch_tfrecord.errors import BadRow, CorruptRecordError
from torch_tfrecord.features import Deflated, Raw, shape_varies
from torch_tfrecord.native import core
from torch_tfrecord.records import Records

MAX_INFLATED_BYTES = 2**28  # where the shape does not give the size


def raw_bytes(spec: Raw) -> int | None:
    """The size of one array, unless its shape depends on the record."""
    if shape_varies(spec):
        return None
    return int(math.prod(spec.shape)) * numpy_dtype(spec.dtype).itemsize


def decode_raw(spec: Raw, data: Array, spans: Array, sizes: Mapping[str, Array]) -> Column:
    """One array for each span. `sizes` holds the features that `spec.shape` names."""
    expected = raw_bytes(spec)
    if isinstance(spec, Deflated):
        limit = expected or MAX_INFLATED_BYTES
        inflated = Records.of([_inflate(item, limit, row) for row, item in enumerate(core.slices(data, spans))])
        data, spans = inflated.data, inflated.spans
    lengths = spans[:, 1]
    if expected is not None:
        if (lengths != expected).any():
            row = int((lengths != expected).argmax())
            raise _wrong_size(spec, spec.shape, row, lengths[row])
        return _arrays(spec, data, spans, spec.shape)
    named = {name: sizes[name].tolist() for name in spec.shape if isinstance(name, str)}
    shapes = [
        _shape(spec, tuple(named[size][row] if size in named else size for size in spec.shape), row, length)
        for row, length in enumerate(lengths.tolist())
    ]
    if len(set(shapes)) == 1:
        return _arrays(spec, data, spans, shapes[0])
    return [_arrays(spec, data, spans[row : row + 1], shape, row)[0, ...] for row, shape in enumerate(shapes)]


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


def _shape(spec: Raw, shape: tuple[int, ...], row: int, length: int) -> tuple[int, ...]:
    free = spec.shape.index(-1) if -1 in spec.shape else None
    known = [size for axis, size in enumerate(shape) if axis != free]
    unit = math.prod(known) * numpy_dtype(spec.dtype).itemsize
    repeats = 1 if free is None else length // max(unit, 1)
    # Beside a size of 0 any others suit an empty array, but NumPy cannot describe one with absurd sizes.
    if unit * repeats != length or min(known, default=0) < 0 or math.prod(filter(None, known)) > 2**40:
        raise _wrong_size(spec, shape, row, length)
    return tuple(repeats if axis == free else size for axis, size in enumerate(shape))


def _wrong_size(spec: Raw, shape: tuple[int, ...], row: int, found: int) -> BadRow:
    unit = abs(math.prod(shape)) * numpy_dtype(spec.dtype).itemsize
    expected = f"a multiple of {unit}" if -1 in spec.shape else unit
    fix = "Correct the dtype or shape (-1 and features' names may stand in it), or use Image() for JPEG and PNG."
    return BadRow(row, f"expected {expected} bytes for {spec.dtype} of shape {shape}, found {found}. {fix}")


def _arrays(spec: Raw, data: Array, spans: Array, shape: tuple[int, ...], first_row: int = 0) -> Array:
    values = memory.empty((len(spans), *shape), numpy_dtype("uint8" if spec.dtype == "bool" else spec.dtype))
    core.gather(data, spans, values.view(np.uint8))
    if spec.byteorder == "big":
        values.byteswap(inplace=True)
    if spec.dtype == "bool":
        values = values != 0
    try:
        return cast(values, spec.to) if spec.to else values
    except DoesNotFit as error:
        raise BadRow(first_row + error.position // math.prod(shape), f"{error}. Use a wider to=.") from None
