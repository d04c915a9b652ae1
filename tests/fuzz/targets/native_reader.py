"""The native reader, on real files. Wherever it stops, it must have read what the reference finds first."""

import os
import tempfile

import numpy as np

from tests.fuzz.targets import frames, rows
from tests.fuzz.targets.slots import contents
from tests.fuzz.tools import mutate
from torch_tfrecord.native import codes, reference
from torch_tfrecord.records import LENGTH, NUMBER, OFFSET, new_table

_WILD = (-1, -(2**63), 2**31, 2**62, 2**63 - 1)


def generate(rng):
    kind = rng.randrange(4)
    make = frames.generate if kind == codes.TFRECORDS else rows.generate
    data = b"".join(make(rng)[0] for _ in range(rng.choice((1, 3)))) * (
        200 if rng.random() < 0.01 else rng.choice((1, 1, 4))
    )
    data = mutate(rng, data) if rng.random() < 0.2 else data
    limit = rng.choice((1, 7, 30) if kind == codes.FIXED else (30, 2**30, 2**30))
    framing = kind, 0, 0, limit, rng.choice((limit, 3, 40)), rows.syntax(rng)
    runs = []
    for _ in range(rng.randint(1, 4)):
        start = rng.choice((0, 0, rng.randrange(6)))
        stop = start + rng.choice((0, 1, 1, 2, 3, 200))
        runs.append([rng.randrange(2), 0, start, stop, stop + rng.randrange(2), 0, 0])
    if rng.random() < 0.1:
        rng.choice(runs)[rng.randrange(5)] = rng.choice(_WILD)
    lies = [rng.choice((*_WILD, rng.randint(0, len(data)))) for _ in range(3)] if rng.random() < 0.1 else None
    return data, framing, runs, rng.choice((0, 1, 2)), lies, rng.choice((0, 0, rng.getrandbits(20)))


def _split(data, kind, start, footer, limit, hop, syntax):
    """The start, length and offset of each record."""
    if kind == codes.FIXED:
        return [[at, limit, at] for at in range(0, len(data) - limit + 1, hop)]
    table = new_table(len(data) + 1)
    if kind == codes.CSV_ROWS:
        count, _, _ = reference.split_csv(data, table, limit, False, syntax)
    else:
        split = reference.split_tfrecords if kind == codes.TFRECORDS else reference.split_lines
        count, _, _ = split(data, table, limit, False)
    return table[:count, : OFFSET + 1].tolist()


def check(native, data, framing, runs, stride, lies, dropped):
    found = _split(data, *framing)
    offsets = np.array(lies or ([offset for *_, offset in found[::stride]] if stride else []), np.int64)
    slots, reader = native.Slots(0), native.NativeReader(1)  # with no slots, each record goes straight on
    picks = np.array([-(dropped >> place & 1) for place in range(500)], np.int64)
    count = len(found) if stride == 2 else -1
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        stat = os.stat(file.name)
        stamp = stat.st_size, stat.st_ino, stat.st_mtime_ns
        reader.add_shard(0, os.fsencode(file.name), *stamp, framing, count, offsets, stride or 1, True)
        finished, moved = reader.read(np.array(runs, np.int64), 0, slots, picks)
    given = contents(*slots.take(500, 500, 0))
    if not lies:
        numbers = [number for _, _, start, end, *_ in runs for number in range(start, min(end, start + moved))]
        kept = [number for number, pick in zip(numbers[:moved], picks, strict=False) if pick >= 0]
        assert [row[NUMBER - LENGTH] for _, row in given] == kept
        assert finished < len(runs) or moved == sum(run[3] - run[2] for run in runs)
        for (payload, row), number in zip(given, kept, strict=True):
            start, length, offset = found[number]
            assert (payload, row[OFFSET - LENGTH]) == (data[start : start + length], offset)
            if framing[0] == codes.TFRECORDS:
                assert codes.mask(reference.crc32c(payload)).to_bytes(4, "little") == data[start + length :][:4]
    return finished == len(runs)
