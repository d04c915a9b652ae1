"""Values as Examples, and payloads as frames. The C core may hand back any value, but what it takes must match."""

import math
import struct

import numpy as np

from tests.fuzz.tools import agree, exact
from torch_tfrecord.native import codes, reference

_WHOLE = ("b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")
_DTYPES = {
    codes.INT64: _WHOLE,
    codes.FLOAT: ("f4", "f8"),
    codes.BYTES: (*_WHOLE, "f2", "f4", "f8", "c8", "c16", "S0", "S0", "U0", "U0"),
}
_EDGES = [sign * 2**power + step for power in (0, 7, 8, 15, 24, 31, 53, 63) for sign in (1, -1) for step in (-1, 0, 1)]
_REALS = (0.1, math.inf, math.nan, 1e300, 3.4028235677973362e38, 3.4028235677973366e38, 2**24 + 0.5, 1e-50)


def _number(rng, dtype):
    if dtype[0] == "f":
        return ("float", struct.pack("<d", rng.choice((rng.random(), rng.choice(_REALS), rng.choice(_EDGES)))))
    if dtype[0] == "b":
        return rng.random() < 0.5
    return rng.choice((rng.randrange(2), rng.randrange(128), rng.getrandbits(rng.randint(1, 63)), rng.choice(_EDGES)))


def _value(rng, dtype, shape):
    if rng.random() < 0.03:
        dtype = rng.choice(_DTYPES[codes.BYTES])
    if rng.random() < 0.02:
        shape = rng.choice((shape[1:], (*shape, 1), (2, *shape[1:])))
    if dtype[0] not in "SU" and rng.random() < 0.5:
        size = math.prod(shape) * int(dtype[1:])
        data = bytes(rng.choices(b"\0\1", k=size)) if dtype == "b1" or rng.random() < 0.3 else rng.randbytes(size)
        return ("array", dtype, shape, data)
    if shape:
        return [_value(rng, dtype, shape[1:]) for _ in range(shape[0])]
    size = rng.choice((0, 1, 5, rng.randrange(90, 130), 17_000 * (rng.random() < 0.05)))
    if dtype[0] == "U":
        return "".join(rng.choices("a\0é猫\ud800", [50, 1, 5, 5, 0.01], k=size))
    return rng.randbytes(size) if dtype[0] == "S" else _number(rng, dtype)


def generate(rng):
    features, rows = [], rng.randint(1, 3)
    for number in range(rng.randint(1, 3)):
        kind = rng.choice(list(_DTYPES))
        dtype, casts = rng.choice(_DTYPES[kind]), rng.random() < 0.5
        shape = rng.choice(((), (), (rng.randint(1, 3),), (rng.randrange(40),), (rng.randrange(3), 2)))
        given = rng.choice(_DTYPES[codes.BYTES]) if casts and rng.random() < 0.5 else dtype
        name = str(number).ljust(rng.choice((1, 1, rng.randrange(50), rng.randrange(100, 140))), "k")
        usual = (-1, *shape[1:]) if shape and (not shape[0] or rng.random() < 0.5) else shape
        features.append((name, (kind, dtype[0], int(dtype[1:]), usual, casts), _value(rng, given, (rows, *shape))))
    return features, rng.randrange(5), rng.choice((0, 1, 17, 100, 10**5))


def _built(value):
    match value:
        case ("float", data):
            return struct.unpack("<d", data)[0]
        case ("array", dtype, shape, data):
            return exact(data).view(dtype).reshape(shape)
        case list():
            return [_built(item) for item in value]
    return value


def _has_nan(value):
    """A NaN's payload does not survive protobuf's Python floats."""
    if isinstance(value, list):
        return any(map(_has_nan, value))
    return not isinstance(value, str | bytes) and bool(np.any(value != value))


def check(native, features, records, enough):
    values = {name: _built(value) for name, _, value in features}
    ours, reference_rules = (
        {name: core.Rule(name.encode(), *rule) for name, rule, _ in features} for core in (native, reference)
    )
    rowed = {name: value for name, value in values.items() if isinstance(value, list) or np.ndim(value)}
    payloads, refused = [b""], []
    with np.errstate(all="ignore"):
        for row in range(min(map(len, rowed.values()), default=0)):
            sample, refused = {name: value[row] for name, value in rowed.items()}, []
            payload = native.encode_example(
                sample, ours, lambda name, _, to=refused: to.append(name) or b"", payloads[0]
            )
            taken = {name: value for name, value in sample.items() if name not in refused}
            expected = reference.encode_example(taken, reference_rules, None, payloads[0])
            assert payload == expected or (len(payload) == len(expected) and _has_nan(list(taken.values())))
            payloads.insert(0, payload if not _has_nan(list(taken.values())) else b"")
        arrays = {name: value for name, value in rowed.items() if isinstance(value, np.ndarray)}
        if len(counts := set(map(len, arrays.values()))) == 1 and (rows := counts.pop()):
            found = native.encode_columns(tuple(arrays.values()), tuple(map(ours.get, arrays)), rows)
            if isinstance(found, list) and not _has_nan(list(arrays.values())):
                assert found == reference.encode_columns(
                    tuple(arrays.values()), tuple(map(reference_rules.get, arrays)), rows
                )

    def run(core):
        left = iter(payloads)
        return core.frame(left, records, enough), list(left)

    agree(native, run)
    return not refused
