"""The native reader, on real files. Wherever it stops, it must have read what the reference finds first."""

import gzip
import os
import random
import tempfile
import zlib

import numpy as np
from isal import igzip_lib

from tests.fuzz.targets import frames, rows
from tests.fuzz.targets.pipeline import contents
from tests.fuzz.tools import mutate
from torch_tfrecord.native import codes, reference
from torch_tfrecord.records import LENGTH, NUMBER, OFFSET, new_table

_WILD = (-1, -(2**63), 2**31, 2**62, 2**63 - 1)
_LONG = 131_056, 131_057, 140_000, 262_145  # around the sizes at which a record is read straight into its slot


def generate(rng):
    kind = rng.choice((codes.TFRECORDS, *range(4)))
    make = frames.generate if kind == codes.TFRECORDS else rows.generate
    data = b"".join(make(rng)[0] for _ in range(rng.choice((1, 3))))
    data = mutate(rng, data) if rng.random() < 0.2 else data
    long = rng.choice(_LONG) if rng.random() < 0.03 else 0
    repeats = 200 if rng.random() < 0.01 else rng.choice((1, 1, 4))
    limit = rng.choice((long or 1, long or 7, 30) if kind == codes.FIXED else (30, 2**30, 2**30))
    framing = kind, 0, 0, limit, rng.choice((limit, limit, 3, 40)), rows.syntax(rng)
    runs = []
    for _ in range(rng.randint(1, 4)):
        start = rng.choice((0, 0, rng.randrange(6), runs[-1][3] if runs else 0))
        stop = start + rng.choice((1, 1, 2, 3, 200))
        runs.append([rng.randrange(2), 0, start, stop, stop + rng.choice((0, 1, 2**61)), 0, 0])
    if rng.random() < 0.1:
        rng.choice(runs)[rng.randrange(5)] = rng.choice(_WILD)
    lies = [rng.choice((*_WILD, rng.randint(0, len(data)))) for _ in range(3)] if rng.random() < 0.1 else None
    packing = rng.randrange(3) if kind == codes.TFRECORDS else 0, rng.getrandbits(32)
    return data, long, repeats, packing, framing, runs, rng.choice((0, 1, 2)), lies, rng.randrange(3)


def _stored(data, compression, seed):
    """The file's bytes, perhaps in two members, and whether they are intact."""
    rng = random.Random(seed)
    if not compression:
        return data, True
    cut, pack = rng.choice((None, rng.randint(0, len(data)))), gzip.compress if compression == 1 else zlib.compress
    stored = pack(data, 1) if cut is None else pack(data[:cut], 1) + pack(data[cut:], 0)
    return (mutate(rng, stored), False) if rng.random() < 0.2 else (stored, True)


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


def _read(pipeline):
    """All that the pipeline reads by itself, and what it then needs."""
    chunks, need = [], None
    while (now := pipeline.wait()) != codes.ENDED:
        if now == codes.READY:
            chunks.append(pipeline.take())
        elif now != codes.WORKING:
            need = now
            pipeline.finish()
    return [record for chunk in chunks for record in contents(*chunk)], need


def check(native, data, long, repeats, packing, framing, runs, stride, lies, threads):
    if long:
        payload = random.Random(long).randbytes(long)
        data = frames.framed(payload) + data + frames.framed(payload)
    data *= repeats
    found = _split(data, *framing)
    stored, is_intact = _stored(data, *packing)
    offsets = lies or ([offset for *_, offset in found[::stride]] if stride else [])
    offsets, count = np.array([] if packing[0] else offsets, np.int64), len(found) if stride == 2 else -1
    assert native.link_isal(os.fsencode(igzip_lib.__file__))
    pipeline = native.Pipeline(1, 0, threads, codes.Cutting(1, 50), None, None)  # each record goes straight on
    with tempfile.NamedTemporaryFile() as file:
        file.write(stored)
        file.flush()
        stat = os.stat(file.name)
        stamp = stat.st_size, stat.st_ino, stat.st_mtime_ns
        pipeline.add_shard(0, os.fsencode(file.name), *stamp, packing[0], framing, count, offsets, stride or 1, True)
        try:
            pipeline.add_runs(np.array(runs, np.int64), 0, 1)
        except IndexError:
            return False
        given, need = _read(pipeline)
    if not lies:
        numbers = [number for _, _, start, end, *_ in runs for number in range(start, min(end, start + len(given) + 1))]
        assert [row[NUMBER - LENGTH] for _, row in given] == numbers[: len(given)]
        assert (need == codes.NEEDS_RUNS) == (len(given) == len(numbers))
        assert need != codes.SHARD_ENDED or numbers[len(given)] >= len(found) or not is_intact
        for (payload, row), number in zip(given, numbers, strict=False):
            start, length, offset = found[number]
            assert (payload, row[OFFSET - LENGTH]) == (data[start : start + length], offset)
            if framing[0] == codes.TFRECORDS:
                assert codes.mask(reference.crc32c(payload)).to_bytes(4, "little") == data[start + length :][:4]
    return need == codes.NEEDS_RUNS
