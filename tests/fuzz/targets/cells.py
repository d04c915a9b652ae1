"""CSV cells to values, in rows that the splitter gave."""

import math
import struct
from decimal import Context, Decimal

import numpy as np

from tests.fuzz.targets import rows
from tests.fuzz.tools import agree, comparable, mutate, records, slack
from torch_tfrecord.native import codes
from torch_tfrecord.records import new_table

_WORDS = ("", "NA", "?", "nan", "-NaN", "inf", "-Infinity", "true", "FALSE", "-0", "+", ".", "1e", 'a ""b""', "1_0")
_WORDS += ('a \\"b', "\\N", "a\\,b\\\\", "'c'")
_FLOATS = {codes.AS_FLOAT32: np.float32, codes.AS_FLOAT64: np.float64, codes.AS_PROBE: np.float64}
_EXACT = Context(prec=2000)


def _midpoint(rng):
    """Halfway between two neighbouring floats, or just beside it: where rounding twice goes wrong."""
    code, size = rng.choice((("<f", 4), ("<d", 8)))
    bits = rng.getrandbits(8 * size - 1)
    low, high = (struct.unpack(code, each.to_bytes(size, "little"))[0] for each in (bits, bits + 1))
    if not math.isfinite(high + low):
        return "1e999"
    middle = _EXACT.divide(_EXACT.add(Decimal(low), Decimal(high)), 2)
    context = Context(prec=rng.choice((9, 17, 19, 40, 900)))
    return str(rng.choice((context.plus, context.next_plus, context.next_minus))(middle))


def _number(rng):
    def digits():
        return "".join(rng.choices("00123456789", k=rng.choice((0, 1, 1, 2, 3, 4, 7, 8, 9, 16, 19, 20))))

    match rng.randrange(6):
        case 0:
            return rng.choice(_WORDS)
        case 1:
            return str(rng.choice((1, -1)) * 2 ** rng.choice((24, 53, 63, 64)) + rng.randint(-2, 2))
        case 2:
            return _midpoint(rng)
        case 3:
            return rng.choice(("", "-", "+")) + digits()
        case 4:
            return f"{rng.choice(('', '-'))}{digits()}.{digits()}"
        case _:
            exponent = rng.choice((rng.randint(-50, 50), rng.randint(-350, 350), digits()))
            return f"{digits()}.{digits()}{rng.choice('eE')}{exponent}"


def short_cell(rng):
    """What the loop over four cells at once takes, and what it must leave."""
    if rng.random() < 0.2:
        return "".join(rng.choices("019.- x", k=rng.randrange(10)))
    digits = "".join(rng.choices("0123456789", k=rng.randint(1, 9)))
    point = rng.randint(0, len(digits))
    return rng.choice(("", "", "-")) + digits[:point] + rng.choice(("", ".")) + digits[point:]


def generate(rng):
    delimiter, decimal = rng.choice((",.", ",.", ";,", "\t.", " .", ",,", "-.", "1."))
    syntax = rows.syntax(rng)._replace(keep_bare=True, width=0)
    syntax = syntax if syntax.delimiter == codes.NO_MARK else syntax._replace(delimiter=ord(delimiter))
    delimiter = rng.choice((" ", " \t ")) if syntax.delimiter == codes.NO_MARK else delimiter
    is_plain = rng.random() < 0.15
    width = rng.choice((1, 3, 9, 20)) if is_plain else rng.randint(1, 4)
    types = bytes(rng.randrange(codes.AS_PROBE + 1) for _ in range(width))

    def cell():
        if is_plain and rng.random() < 0.99:
            return short_cell(rng)
        return rng.choice(("{}", "{}", "{}", "{}", '"{}"', " {}\t", ' " {} " ')).format(_number(rng))

    def row():
        count = rng.randint(1, width) if syntax.short_rows and rng.random() < 0.2 else width
        return delimiter.join(cell().replace(".", decimal) for _ in range(count))

    data = "\n".join(row() for _ in range(rng.choice((4, 9, 22) if is_plain else (1, 1, 3)))).encode()
    data = mutate(rng, data, b'",; \t.eE+-09\0\xff\\') if rng.random() < 0.3 else data
    always = rng.choice((b"", b"", b"?\0", b"?\0-0\0", b"1.0\0inf\x009007199254740993\0"))
    return data, slack(rng), types, tuple(syntax), ord(decimal), always, rng.choice((b"", b"NA\0nan\0"))


def check(native, text, after, types, rules, *dialect):
    found, syntax = new_table(32), codes.Syntax(*rules)
    count, _, _ = native.split_csv(text, found, len(text), True, syntax)
    data, table = records([text[start : start + length] for start, length, *_ in found[:count].tolist()], after)

    def run(core):
        try:
            *columns, states = core.parse_csv(data, table, types, syntax, *dialect)
        except ValueError as error:
            return error.args
        return [
            comparable(np.frombuffer(column, _FLOATS[kind])) if kind in _FLOATS else column
            for column, kind in zip(columns, types, strict=True)
        ] + [states]

    return isinstance(agree(native, run), list)
