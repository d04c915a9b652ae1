"""Wide tables and lists of ids as writers really store them, with rare oddities: the parser's short cuts."""

from tests import wire
from tests.fuzz.tools import mutate, slack
from torch_tfrecord.native import codes


def _column(rng):
    """A kind, and a function that makes one record's run of values."""
    kind = rng.choice((codes.BYTES, codes.FLOAT, codes.INT64, codes.INT64))
    counts = rng.choice(((1,), (1,), (1,) * 30 + (0, 2), (3,), (0, 1, 2, 5, 17, 33, 70)))
    bits = rng.choice(((7,), (7, 14, 21, 28), (7, 14, 21, 28), (7, 28, 29), (7, 49, 56, 57, 64)))

    def run():
        if kind == codes.INT64:
            return b"".join(wire.varint(rng.getrandbits(rng.choice(bits))) for _ in range(rng.choice(counts)))
        return rng.randbytes(4 * rng.choice(counts))

    return kind, run


def generate(rng):
    stem = rng.choice((b"", b"f", b"feature_", b"a/long/feature/name/"))
    columns = {stem + b"%d" % number: _column(rng) for number in range(rng.choice((1, 8, 9, 20)))}
    if rng.random() < 0.3:
        columns = dict.fromkeys(columns, (codes.INT64, lambda: wire.varint(rng.getrandbits(rng.randint(1, 56)))))
    rare = rng.choice((0, 0, 0.002, 0.02))

    def entry(name, kind, run):
        values = mutate(rng, run()) if rng.random() < rare else run()
        feature = wire.field(kind, wire.field(1, values) if values or rng.random() < 0.2 else b"")
        whole = wire.field(1, wire.field(1, name) + wire.field(2, feature))
        return mutate(rng, whole) if rng.random() < rare else whole

    def payload():
        names = list(columns)
        if rng.random() < 10 * rare:
            names = rng.choices(names, k=len(names))
        return wire.field(1, b"".join(entry(name, *columns[name]) for name in names))

    share = rng.choice((0.5, 1, 1))
    wanted = [(name, kind, False) for name, (kind, _) in columns.items() if rng.random() < share]
    return wanted, False, [payload() for _ in range(rng.choice((1, 2, 5, 35)))], slack(rng)
