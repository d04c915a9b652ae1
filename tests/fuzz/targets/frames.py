"""Checksums, TFRecord framing, and the search for the next header."""

import struct

from tests.fuzz.tools import agree, exact, mutate
from torch_tfrecord.native import codes, reference
from torch_tfrecord.records import new_table


def _with_crc(data):
    return data + struct.pack("<I", codes.mask(reference.crc32c(data)))


def framed(payload):
    return _with_crc(struct.pack("<Q", len(payload))) + _with_crc(payload)


def _frame(rng):
    size = rng.choice((0, 1, rng.randrange(40), rng.randrange(40), rng.randrange(2400)))
    size = rng.randrange(11_000, 26_000) if rng.random() < 0.02 else size  # past the longest stride of any CRC loop
    lies = (size + 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1, 2**63, 2**64 - 16, 2**64 - 1)
    length = rng.choice(lies) if rng.random() < 0.05 else size
    return _with_crc(struct.pack("<Q", length)) + _with_crc(rng.randbytes(size))


def generate(rng):
    data = b"".join(_frame(rng) for _ in range(rng.randrange(5)))
    data = mutate(rng, data) if rng.random() < 0.6 else data
    return data, rng.choice((0, 1, 8, 8)), rng.choice((0, 30, 2**30, 2**30, 2**63 - 1)), rng.random() < 0.8


def check(native, data, room, limit, checked):
    def run(core):
        table = new_table(room)
        split = core.split_tfrecords(exact(data), table, limit, checked)
        return split, table.tolist(), core.find_header(exact(data[1:])), core.crc32c(exact(data))

    (_, _, status), _, _, crc = agree(native, run)
    assert native.crc32c_portable(exact(data)) == crc
    return status == codes.FINE
