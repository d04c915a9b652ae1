"""python -m tests.fuzz.fences COUNT: crashes if a parser loads a byte before a record, or over 64 after one.

Each record gets pages of its own, between pages that cannot be read.
"""

import ctypes
import mmap
import random
import sys

import numpy as np

from tests.fuzz.targets import cells, examples
from torch_tfrecord.native import _core, codes
from torch_tfrecord.records import Records, new_table

OVERREAD = 64  # as in core.h
_NO_ACCESS = 0
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def fenced(payloads, at_start):
    """Put each record straight after a fence, or else OVERREAD bytes before one."""
    room = -(-(max(map(len, payloads), default=0) + OVERREAD) // mmap.PAGESIZE) * mmap.PAGESIZE
    stride = mmap.PAGESIZE + room
    data = np.frombuffer(mmap.mmap(-1, len(payloads) * stride + mmap.PAGESIZE), np.uint8)
    table = Records.of(payloads).table
    for row, payload in enumerate(payloads):
        start = row * stride + mmap.PAGESIZE + (0 if at_start else room - OVERREAD - len(payload))
        data[start : start + len(payload)] = np.frombuffer(payload, np.uint8)
        table[row, 0] = start
    for fence in range(0, len(data), stride):
        assert _mprotect(data.ctypes.data + fence, mmap.PAGESIZE, _NO_ACCESS) == 0
    return data, table


def parse_examples(rng):
    wanted, strict, payloads, _ = examples.generate(rng)
    _core.Parser(wanted, strict).parse(*fenced(payloads, rng.random() < 0.2))


def parse_csv(rng):
    text, _, types, rules, *dialect = cells.generate(rng)
    found, syntax = new_table(32), codes.Syntax(*rules)
    count, _, _ = _core.split_csv(text, found, len(text), True, syntax)
    rows = [text[start : start + length] for start, length, *_ in found[:count].tolist()]
    _core.parse_csv(*fenced(rows, rng.random() < 0.2), types, syntax, *dialect)


def main(count):
    rng, refused = random.Random(0), 0
    for parse in [parse_examples, parse_csv] * count:
        try:
            parse(rng)
        except ValueError:
            refused += 1
    assert 0 < refused < 2 * count


if __name__ == "__main__":
    main(int(sys.argv[1]))
