"""Batches that a plan builds, against the formats' decoders. The C core may decline one, but not get it wrong."""

import functools
from contextlib import ExitStack
from unittest import mock

import numpy as np

from tests import wire
from tests.fuzz.targets import cells, examples
from tests.fuzz.tools import comparable, mutate, records
from torch_tfrecord import features as specs
from torch_tfrecord.columns import RaggedColumn
from torch_tfrecord.errors import BadRow
from torch_tfrecord.features import categories
from torch_tfrecord.formats import example, plan
from torch_tfrecord.formats.base import Request
from torch_tfrecord.formats.csv.decoding import ColumnMapping, RowDecoder
from torch_tfrecord.formats.csv.dialect import Dialect
from torch_tfrecord.formats.fixed import FixedLengthFormat
from torch_tfrecord.native import codes
from torch_tfrecord.padding import Pad, with_pads
from torch_tfrecord.records import NUMBER

_INTEGERS = "int64", "int64", "int64", "int32", "int8", "uint8", "uint16", "uint32", "uint64", "int16", "bool"
_WORDS = b"", b"cat", b"dog", b"caf\xc3\xa9", b"\xf0\x9f\x90\x88 and a long tail", b"\xed\xa0\x80", b"\xc0\x80", b"\xff"
_CATEGORIES = "Hashed(7)", "Lookup(['cat', 'dog', ''])", "Lookup(['cat'], unknown=-1)"


def _raw(rng):
    """A spec, and its size in bytes."""
    dtype, shape = rng.choice(("uint8", "int16", "uint32", "int64", "float32")), rng.choice(((), (3,), (2, 300)))
    to = rng.choice((None, None, "float64") if dtype == "float32" else (None, None, "int64", "float32", "int8"))
    return f"Raw({dtype!r}, {shape}, to={to!r})", np.dtype(dtype).itemsize * int(np.prod(shape))


def _stored(rng, kind, count, size, bits):
    if kind == codes.BYTES:
        words = _WORDS[: rng.choice((3, 5, 5, 5, 5, 8))] if bits > 7 else _WORDS[:3]
        return b"".join(wire.field(1, rng.choice(words) if size is None else rng.randbytes(size)) for _ in range(count))
    numbers = b"".join(wire.varint(rng.getrandbits(bits)) for _ in range(count))
    return wire.field(1, rng.randbytes(4 * count) if kind == codes.FLOAT else numbers) if count else b""


def _example_feature(rng, name):
    """A spec, and a function that gives the stored features for it in one record."""
    kind, size, bits = (
        rng.choice((codes.INT64, codes.INT64, codes.FLOAT, codes.BYTES)),
        None,
        rng.choice((1, 1, 7, 20, 64)),
    )
    dtype = repr(rng.choice(_INTEGERS if kind == codes.INT64 else ("float32", "float32", "float64")))
    shape, default, names = rng.choice(((), (), (2,), (1, 3))), rng.choice((None, 1)), [name]
    counts = [int(np.prod(shape))] * 3 + [0] * (default is not None)
    form = rng.choice(("Fixed", "Fixed", "VarLen", "Ragged", "Stack"))
    if kind == codes.BYTES:
        dtype = rng.choice(_CATEGORIES)
        if rng.random() < 0.3:
            (dtype, size), shape, form, counts = _raw(rng), (), rng.choice(("", "VarLen")), [1]
        elif rng.random() < 0.4:
            dtype, shape, form, default = rng.choice(("'str'", "'bytes'")), (), "Fixed", default and "'none'"
            counts = [1, 1, int(not default)]
    if form == "Stack":
        names, counts = [name, f"{name}2", "a"][: rng.randint(1, 3)], [1, 1, 1, int(not default)]
        code = f"Stack({names}, {dtype}, {default})"
    elif form in ("VarLen", "Ragged"):
        counts = rng.choice(([0, 1, 2, 3, 9, 70], [1], [0], [2])) if size is None else [0, 1, 2]
        counts = [count * int(np.prod(shape)) for count in counts]
        code = f"{form}({dtype}, {shape}, max_len={rng.choice((None, None, 2))})"
    else:
        code = f"Fixed({dtype}, {shape}, {default})" if form else dtype
    return code, lambda: {key: (kind, _stored(rng, kind, rng.choice(counts), size, bits)) for key in names}


def _examples(rng, rows):
    made = {name: _example_feature(rng, name) for name in rng.sample(("a", "b", "c", "a_length"), rng.randint(1, 3))}

    def payload():
        stored = {key: value for _, make in made.values() for key, value in make().items()}
        entries = [wire.field(1, key.encode()) + wire.field(2, wire.field(*value)) for key, value in stored.items()]
        return wire.field(1, b"".join(wire.field(1, entry) for entry in entries))

    payloads = [payload() for _ in range(rows)]
    if rng.random() < 0.1:
        payloads[-1] = rng.choice(examples.generate(rng)[2] or [b"\x08\x01"])
    return {name: code for name, (code, _) in made.items()}, payloads


def _csv(rng, rows):
    def column():
        dtype = rng.choice((*map(repr, _INTEGERS), "'float32'", "'float32'", "'float64'", "'str'", *_CATEGORIES))
        texts = ["0", "1"] * 4 + {"'float32'": ["-2.5", "1e-3", "nan", "16777217"], "'str'": ["café", '"a,b"']}.get(
            dtype, []
        )
        return dtype, rng.choice((texts, [*texts, ""], [*texts, "-300"], [*texts, cells.short_cell(rng)]))

    columns = [column() for _ in range(rng.choice((1, 3, 12)))]
    features = {}
    for field, (dtype, _) in enumerate(columns):
        default = rng.choice((None, "'x'" if dtype == "'str'" else 1))
        stacks = dtype != "'str'" and rng.random() < 0.2
        if not field or rng.random() < 0.8:
            features[str(field)] = (
                f"Stack({[str(field)] * 2}, {dtype}, {default})" if stacks else f"Fixed({dtype}, (), {default})"
            )
    return (
        features,
        [",".join([*(rng.choice(texts) for _, texts in columns)]).encode() for _ in range(rows)],
        len(columns),
    )


def generate(rng):
    framing, rows, width = (
        rng.choice((codes.TFRECORDS,) * 3 + (codes.CSV_ROWS, codes.FIXED)),
        rng.choice((1, 3, 20, 40)),
        0,
    )
    if framing == codes.TFRECORDS:
        features, payloads = _examples(rng, rows)
    elif framing == codes.CSV_ROWS:
        features, payloads, width = _csv(rng, rows)
    else:
        parts = [_raw(rng) for _ in range(rng.randint(1, 3))]
        features = {str(place): code for place, (code, _) in enumerate(parts)}
        payloads = [rng.choice((rng.randbytes, bytes))(sum(size for _, size in parts)) for _ in range(rows)]
    if framing != codes.FIXED and rng.random() < 0.15:
        payloads[0] = (
            mutate(rng, payloads[0]).replace(b"\n", b"\0").replace(b"\r", b"\0") if width else mutate(rng, payloads[0])
        )
    pad = rng.choice((None, (), (), (1, None), (0, 3), (1, 80)))
    return framing, features, payloads, width, rng.random() < 0.3, pad


class _Format:
    def __init__(self, framing, codes_of_features, width, strict):
        self.features = {name: eval(code, vars(specs)) for name, code in codes_of_features.items()}
        if framing == codes.CSV_ROWS:
            fields = tuple(tuple(map(int, spec.storage.names or [name])) for name, spec in self.features.items())
            mapping = ColumnMapping(Dialect(","), tuple(map(str, range(width))), fields)
            decoder = RowDecoder(mapping, self.features, self.features if strict else (), ())
            self.decode = decoder.decode
        else:
            is_fixed = framing == codes.FIXED
            make = functools.partial(FixedLengthFormat, [], self.features, None, 0, 0, None, 2**30)
            decoder = make() if is_fixed else example.ExampleDecoder(self.features, strict)
            self.decode = lambda records: decoder.decode(records, Request())
        self.parsing = decoder.parsing


class _Capsule:
    def __init__(self, capsule):
        self._capsule = capsule

    def __dlpack__(self, **_):
        return self._capsule


def _build(native, compiled, payloads):
    cutting = codes.Cutting(len(payloads), len(payloads), 1, 0, True)
    pipeline = native.Pipeline(1, 0, 0, cutting, compiled.native, lambda capsule: np.from_dlpack(_Capsule(capsule)))
    pipeline.add_runs(np.array([[0, 0, 0, len(payloads), len(payloads), 1, 0]], np.int64), 0, 1)
    data, table = records(payloads)
    table[:, NUMBER] = range(len(payloads))
    pipeline.put(data, table)
    while pipeline.wait() != codes.READY:
        pass
    built, *_ = pipeline.take()
    return built[0]() if isinstance(built, list) else None


def _expected(columns, padding):
    batch = {}
    for name, column in columns.items():
        rule = padding and padding.get(name)
        if not isinstance(column, RaggedColumn):
            batch[name] = column
        elif not rule:
            batch[name], batch[name,] = column.items, column.lengths
        elif rule.offsets:
            batch[name], batch[f"{name}_offsets"] = column.items, np.cumsum([0, *column.lengths])
        else:
            shape = len(column), rule.length or column.lengths.max(), *column.items.shape[1:]
            batch[name], batch[f"{name}_length"] = np.full(shape, rule.value, column.items.dtype), column.lengths
            batch[name][np.arange(shape[1]) < column.lengths[:, None]] = column.items
    return batch


def _plain(batch):
    def plain(value):
        if isinstance(value, list):
            return value
        return value.dtype, value.shape, comparable(value) if value.dtype.kind == "f" else value.tobytes()

    return [(key, plain(value)) for key, value in batch.items()]


def check(native, framing, features, payloads, width, strict, pad):
    try:
        reference = _Format(framing, features, width, strict)
    except ValueError:  # two specs read one stored feature as different kinds
        return False
    padding = None if pad is None else specs.padding(reference.features)
    if pad:
        padding = with_pads(padding, {name: Pad(pad[0], length=pad[1]) for name, rule in padding.items() if rule})
    with ExitStack() as stack:
        for module in plan, example, categories:
            stack.enter_context(mock.patch.object(module, "core", native))
        stack.enter_context(mock.patch.object(plan, "backend", lambda: "native"))
        compiled = plan.plan_for(_Format(framing, features, width, strict), padding)
    built = compiled and _build(native, compiled, payloads)
    if built:
        try:
            with np.errstate(invalid="ignore"):  # for signalling NaNs
                expected = _expected(reference.decode(records(payloads)), padding)
        except BadRow as bad:
            raise AssertionError(f"it built a batch with a bad record: {bad.cause}") from None
        assert _plain(built) == _plain(expected), f"built:    {built}\nexpected: {expected}"
    return bool(built)
