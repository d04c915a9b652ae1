"""Wide tables and lists of ids as writers really store them, with rare oddities: the parser's short cuts."""

from tests import wire
from tests.fuzz.tools import mutate, slack
from torch_tfrecord.native import codes


def _column(rng):
    """A kind, and a function that makes one record's run of values."""
    kind = rng.choice((codes.BYTES, codes.FLOAT, codes.INT64, codes.INT64))
    counts = rng.choice(((1,), (1,), (1,) * 30 + (0, 2), (3,), (0, 1, 2, 5, 17, 33, 70), (0, 1, 4) * 9 + (300,)))
    bits = rng.choice(((7,), (7, 14, 21, 28), (7, 14, 21, 28), (7, 28, 29), (7, 49, 56, 57, 64)))
    varints = [wire.varint(rng.getrandbits(rng.choice(bits))) for _ in range(12)]

    def run():
        if kind == codes.INT64:
            return b"".join(rng.choices(varints, k=rng.choice(counts)))
        return rng.randbytes(4 * rng.choice(counts))

    return kind, run


def _names(rng):
    """Names of any one size, which differ only in a number that may lie anywhere in them."""
    stem = b"a/long/feature/name/" * 5
    stem = stem[: rng.choice((0, 1, rng.randrange(8), rng.randrange(26), rng.randrange(26), rng.randrange(100)))]
    at = rng.randint(0, len(stem))
    return [stem[:at] + b"%d" % number + stem[at:] for number in range(rng.choice((1, 2, 2, 3, 3, 8, 9, 17)))]


def _nudge(rng, data):
    """Change one byte a little, and keep the size. The lengths around it then stay right."""
    at = rng.randrange(len(data))
    return data[:at] + bytes([(data[at] + rng.choice((1, -1, 2, -2, 8, 128))) % 256]) + data[at + 1 :]


def generate(rng):
    """The parser learns the order of keys only from 16 records or more, and with 64 bytes after them."""
    columns = {name: _column(rng) for name in _names(rng)}
    if rng.random() < 0.3:
        columns = dict.fromkeys(columns, (codes.INT64, lambda: wire.varint(rng.getrandbits(rng.randint(1, 56)))))
    count = rng.choice((1, 5, 16, 17, 35, 35, 100) if len(columns) < 8 else (1, 16, 17, 35))
    # The first error hides all later ones, so a table has only one or two faults of each sort.
    rare, disorder = rng.choice((0, 0.3, 0.3, 1)) / (count * len(columns)), rng.choice((0, 0, 0.05, 0.3, 1))

    def worn(data):
        if rng.random() >= rare:
            return data
        return _nudge(rng, data) if data and rng.random() < 0.6 else mutate(rng, data)

    def entry(name, kind, run):
        values = worn(run())
        feature = wire.field(kind, wire.field(1, values) if values or rng.random() < 0.2 else b"")
        return worn(wire.field(1, wire.field(1, worn(name)) + wire.field(2, worn(feature))))

    def features(names):
        entries = b"".join(entry(name, *columns[name]) for name in names)
        if rng.random() < rare:  # the last entry's end then lies outside the features, but is still there
            return wire.field(1, entries[:-1]) + entries[-1:]
        return wire.field(1, entries)

    def payload():
        names = list(columns)
        if rng.random() >= disorder:
            return features(names)
        match rng.randrange(4):
            case 0:
                return features(rng.choices(names, k=len(names)))
            case 1:
                return features([name for name in names if rng.random() < 0.8])
            case 2:
                return features(names + rng.choices(names))
            case _:
                return features(names) + features(rng.choices(names))

    share = rng.choice((0.5, 1, 1))
    wanted = [(name, kind, False) for name, (kind, _) in columns.items() if rng.random() < share]
    return wanted, rng.random() < 0.1, [payload() for _ in range(count)], slack(rng) + bytes(rng.choice((0, 64)))
