"""Examples and SequenceExamples: every legal oddity of the wire format, and damage at each level of nesting."""

import numpy as np

from tests import wire
from tests.fuzz import tables
from tests.fuzz.tools import agree, comparable, mutate, records, slack
from torch_tfrecord.formats.inference import ExampleStatistics
from torch_tfrecord.native import codes

_NAMES = (
    b"",
    b"a",
    b"b",
    b"\xff\x00",
    b"a\0",
    b"eight888",
    b"eight8888",
    b"a/name/of/19/bytes.",
    b"a/name/oF/19/bytes.",
)


class _Writer:
    def __init__(self, rng, kinds):
        self.rng, self.kinds = rng, kinds
        self.bits = rng.choice(((1, 7, 14, 21, 35, 56, 57, 64), (7, 14, 21), (7, 14, 21, 28, 28, 29), (7, 42, 56)))
        self.odd, self.damaged = rng.choice((0, 0.05, 0.3)), rng.choice((0, 0, 0.01, 0.05))

    def is_odd(self):
        return self.rng.random() < self.odd

    def some(self, make, usual=1):
        return [make() for _ in range(self.rng.randrange(4) if self.is_odd() else usual)]

    def unknown(self):
        rng = self.rng
        number = rng.choice((1, 2, 3, 4, 15, 16, 2**29 - 1))
        match rng.randrange(6):
            case 0:
                return wire.tag(number, wire.VARINT) + self.integer()
            case 1:
                return wire.tag(number, wire.FIXED64) + rng.randbytes(8)
            case 2:
                return wire.tag(number, wire.FIXED32) + rng.randbytes(4)
            case 3:
                return wire.field(max(number, 4), rng.randbytes(rng.randrange(4)))
            case 4 if rng.random() < 0.1:
                depth = rng.randrange(95, 103)
                return wire.tag(number, wire.GROUP_START) * depth + wire.tag(number, wire.GROUP_END) * depth
            case _:
                return wire.group(number, self.body([]))

    def body(self, parts):
        while self.is_odd():
            parts.insert(self.rng.randint(0, len(parts)), self.unknown())
        if self.is_odd():
            self.rng.shuffle(parts)
        return self.worn(b"".join(parts))

    def worn(self, data):
        return mutate(self.rng, data) if self.rng.random() < self.damaged else data

    def padding(self):
        return self.rng.choice((1, 1, 1, 2, 3, 4, 5, 9)) if self.rng.random() < self.odd / 8 else 0

    def field(self, number, body):
        head = wire.varint(number << 3 | wire.DELIMITED, self.padding())
        return head + wire.varint(len(body), self.padding()) + body

    def integer(self):
        return wire.varint(self.rng.getrandbits(self.rng.choice(self.bits)), self.padding())

    def run(self, kind):
        rng, count = self.rng, self.rng.choice((0, 1, 1, 2, 3, 40, 40, 130))
        if kind == codes.BYTES:
            return self.field(1, rng.randbytes(4 * count))
        if kind == codes.FLOAT and self.is_odd():
            return wire.tag(1, wire.FIXED32) + rng.randbytes(4)
        if self.is_odd():
            return wire.tag(1, wire.VARINT) + self.integer()
        values = rng.randbytes(4 * count) if kind == codes.FLOAT else b"".join(self.integer() for _ in range(count))
        return self.field(1, self.worn(values))

    def feature(self, usual):
        def values():
            kind = self.rng.randint(1, 3) if self.rng.random() < self.odd / 3 else usual
            return self.field(kind, self.body(self.some(lambda: self.run(kind))))

        return self.body(self.some(values))

    def steps(self, kind):
        return self.body([self.field(1, self.feature(kind)) for _ in range(self.rng.randrange(3))])

    def entry(self, value):
        name = self.rng.choice(list(self.kinds))
        keys, values = self.some(lambda: self.field(1, name)), self.some(lambda: self.field(2, value(self.kinds[name])))
        return self.field(1, self.body(keys + values))

    def section(self, number, value):
        return self.field(number, self.body([self.entry(value) for _ in range(self.rng.randrange(4))]))

    def payload(self):
        context = self.some(lambda: self.section(1, self.feature))
        return self.body(context + self.some(lambda: self.section(2, self.steps), self.rng.randrange(2)))


def generate(rng):
    if rng.random() < 0.4:
        return tables.generate(rng)
    kinds = {name: rng.randint(1, 3) for name in rng.sample(_NAMES, rng.randint(1, 4))}
    sections, share = rng.choice(((False,), (False, True), (False, True))), rng.choice((0.6, 1))
    wanted = [
        (name, kind if rng.random() < 0.97 else rng.randrange(4), in_lists)
        for name, kind in kinds.items()
        for in_lists in sections
        if rng.random() < share
    ]
    writer = _Writer(rng, kinds)
    payloads = [writer.payload() for _ in range(rng.choice((0, 1, 1, 1, 2, 3, 3, 18)))]
    if payloads and rng.random() < 0.2:  # so that an order of keys is learned from an odd record, and tried on others
        payloads = [writer.worn(rng.choice(payloads) if row > 12 else payloads[0]) for row in range(20)]
    return wanted, rng.random() < 0.2, payloads, slack(rng)


def check(native, wanted, strict, payloads, after):
    data, table = records(payloads, after)

    def values(core, buffer, kind):
        if kind == codes.BYTES:
            return core.slices(data, np.frombuffer(buffer, np.int64).reshape(-1, 2))
        return comparable(np.frombuffer(buffer, np.float32)) if kind == codes.FLOAT else buffer

    def run(core):
        try:
            outputs = core.Parser(wanted, strict).parse(data, table)
        except ValueError as error:
            return error.args
        return [
            (values(core, found, kind), *rest) for (found, *rest), (_, kind, _) in zip(outputs, wanted, strict=True)
        ]

    few = table[:3]  # the reference takes far longer over this than over parsing
    agree(native, lambda core: [core.first_foreign(data, few[row:]) for row in range(len(few))])
    accepted = isinstance(agree(native, run), list)
    if strict:
        statistics = ExampleStatistics()
        refused = list(statistics.add(records(payloads)))
        assert len(refused) + statistics.records == len(payloads)
    return accepted
