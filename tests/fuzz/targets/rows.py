"""Splitting text into lines, and CSV into rows."""

from tests.fuzz.tools import agree, exact, mutate
from torch_tfrecord.native import codes
from torch_tfrecord.records import new_table

_PIECES = (b'"', b'""', b'"a,\nb"', b"\n", b"\n", b"\r\n", b"\r", b" ", b"\t", b"x", b"eight888", b"\0", b"\xa2\x8a#!")
_MORE_PIECES = (b"\\", b"\\", b"'", b"\xff", b"sixteen bytes or more")


def syntax(rng):
    return codes.Syntax(
        rng.choice((*b",,,;\t |", codes.NO_MARK, codes.NO_MARK)),
        rng.choice((*b'"""\'', codes.NO_MARK)),
        rng.choice((ord("\\"), codes.NO_MARK)),
        rng.random() < 0.3,
        rng.random() < 0.5,
        rng.randrange(4),
        rng.random() < 0.3,
    )


def _table_with_stray_quotes(rng, delimiter, width):
    rows = [
        rng.choices((b"1", b"a b", b"", b" x", b'"q"'), (5, 3, 1, 1, 0.2), k=width) for _ in range(rng.randint(2, 5))
    ]
    first, last = sorted(rng.sample(range(len(rows)), 2))
    opening, closing = rng.randrange(width), rng.randrange(width)
    rows[first][opening] = b'"' + rows[first][opening]
    rows[last][closing] += b'"'
    data = rng.choice((b"\n", b"\r\n")).join(map(delimiter.join, rows))
    return mutate(rng, data, b'"\n\\ ' + delimiter) if rng.random() < 0.5 else data


def generate(rng):
    rules = syntax(rng)
    delimiter = b" " if rules.delimiter == codes.NO_MARK else bytes([rules.delimiter])
    if rng.random() < 0.3:
        data = _table_with_stray_quotes(rng, delimiter, rules.width or 1)
    else:
        data = b"".join(rng.choices([*_PIECES, *_MORE_PIECES, *[delimiter] * 5], k=rng.randrange(16)))
    return data, rng.choice((0, 1, 20, 20)), rng.choice((0, 5, 99, 99)), rng.random() < 0.5, tuple(rules)


def check(native, data, room, limit, final, rules):
    def run(core):
        rows, lines = new_table(room), new_table(room)
        return (
            core.split_csv(exact(data), rows, limit, final, codes.Syntax(*rules)),
            core.split_lines(exact(data), lines, limit, final),
            rows.tolist(),
            lines.tolist(),
        )

    return agree(native, run)[0][2] == codes.FINE
