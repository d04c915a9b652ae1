"""Splitting text into lines, and CSV into rows."""

from tests.fuzz.tools import agree, exact
from torch_tfrecord.native import codes
from torch_tfrecord.records import new_table

_PIECES = (b'"', b'""', b'"a,\nb"', b"\n", b"\n", b"\r\n", b"\r", b" ", b"\t", b"x", b"eight888", b"\0", b"\xa2\x8a#!")


def generate(rng):
    delimiter = rng.choice(b",,,;\t |")
    data = b"".join(rng.choices([*_PIECES, *[bytes([delimiter])] * 5], k=rng.randrange(16)))
    return (
        data,
        rng.choice((0, 1, 20, 20)),
        rng.choice((0, 5, 99, 99)),
        rng.random() < 0.5,
        delimiter,
        rng.random() < 0.5,
    )


def check(native, data, room, limit, final, delimiter, keep_bare):
    def run(core):
        rows, lines = new_table(room), new_table(room)
        return (
            core.split_csv(exact(data), rows, limit, final, delimiter, keep_bare),
            core.split_lines(exact(data), lines, limit, final),
            rows.tolist(),
            lines.tolist(),
        )

    return agree(native, run)[0][2] == codes.FINE
