"""The pipeline's runs, shuffle buffer and slots, against the reference. Chunks are kept while slots are reused."""

import numpy as np

from tests.fuzz.tools import agree, records
from torch_tfrecord.native import codes
from torch_tfrecord.records import DAMAGE, LENGTH, NUMBER, OFFSET, PASS, SHARD, WIDTH, Records

_SIZES = (0, 1, 63, 64, 200), (0, 1, 63, 64, 200), (5, 1023, 1024, 1025, 1087, 2200), (5, 32640, 32705, 70_000)


def _runs(rng):
    runs, places = [], {}
    for _ in range(rng.randrange(8)):
        handle, shard = rng.randrange(3), rng.randrange(2)
        start = places.get((handle, shard), 0) + rng.choice((0, 0, 0, 2))
        stop, closes = start + rng.choice((1, 2, 3, 9)), rng.random() < 0.2
        places[handle, shard] = 0 if closes else stop
        runs.append([handle, shard, start, stop, stop + rng.randrange(3), int(closes), rng.randrange(2)])
    return runs, rng.randrange(3), rng.choice((1, 1, 1, 3)), rng.choice((2**62, 2**62, rng.randrange(30)))


def generate(rng):
    capacity = rng.choice((0, 1, 3, 20, 50_000))  # so large a buffer is written past the cache
    least, discarded = rng.choice((1, 1, 3)), rng.choice((0, 0, 1, 7))
    cutting = least, least * rng.choice((1, 4)), rng.choice((1, 64)), rng.choice((0, 2**20)), False
    places = rng.sample(range(capacity), capacity) if capacity == 3 and rng.random() < 0.5 else []
    passes = [_runs(rng) for _ in range(rng.randint(1, 3))]
    if places:  # the slots of a resumed buffer always fill
        passes[0] = [[0, 0, 0, 9, 9, 1, 0], *passes[0][0]], 0, 1, 2**62
    start = rng.getrandbits(64), rng.getrandbits(40), places, discarded, rng.randint(-1, discarded)
    stop_after = rng.choice((None, None, rng.randrange(4)))
    return capacity, rng.randrange(3), cutting, start, passes, rng.choice(_SIZES), stop_after


def contents(data, table, checksum, size):
    """The payload and the rest of the row, for each record of a chunk that was not built."""
    taken = Records(np.frombuffer(data, np.uint8), np.frombuffer(table, np.int64).reshape(-1, WIDTH))
    assert taken.table[:, LENGTH].sum() == size
    return [(taken.payload(row), taken.table[row, LENGTH:].tolist()) for row in range(taken.size)]


def _put(pipeline, shard, pass_number, sizes):
    """How many records come at once differs from place to place, but each record is always the same."""
    start, _, _ = pipeline.awaited()
    numbers = range(start, start + 1 + start * 7 % 5)
    rngs = [np.random.default_rng([shard, number]) for number in numbers]
    data, table = records([rng.bytes(rng.choice(sizes)) for rng in rngs])
    table[:, NUMBER], table[:, SHARD], table[:, PASS] = numbers, shard, pass_number
    table[:, OFFSET], table[:, DAMAGE] = 3 * table[:, NUMBER], table[:, NUMBER] % 11 == 10
    pipeline.put(data, table)


def check(native, capacity, threads, cutting, start, passes, sizes, stop_after):
    held, _ = native.pooled_bytes()

    def run(core, stop_after=None):
        pipeline, chunks = core.Pipeline(2, capacity, threads, codes.Cutting(*cutting), None, None), []
        key, draw, places, *discarding = start
        pipeline.begin(key, draw, np.array(places, np.int64), *discarding)

        def go_on(runs):
            while (need := pipeline.wait()) in (codes.WORKING, codes.READY, codes.NEEDS_RECORDS):
                if need == codes.READY and len(chunks) == stop_after:
                    return False
                if need == codes.READY:
                    chunks.append(pipeline.take())
                elif need == codes.NEEDS_RECORDS:
                    _, shard, *_, pass_number = runs[-pipeline.status()[1]]
                    _put(pipeline, shard, pass_number, sizes)
            return True

        for runs, residue, step, limit in passes:
            pipeline.stop_at(pipeline.status()[2] + limit)
            pipeline.add_runs(np.array(runs, np.int64).reshape(-1, 7), residue, step)
            if not go_on(runs):
                return None
            for handle in range(3):
                pipeline.end_shard(handle)
            pipeline.drain(np.random.default_rng(key).permutation(pipeline.status()[3]), key := key // 3)
        pipeline.finish()
        go_on([])
        _, *status = pipeline.status()
        pipeline.close()
        return [record for chunk in chunks for record in contents(*chunk)], status

    run(native, stop_after)  # which drops a pipeline in the middle of its work
    agree(native, run)
    assert native.pooled_bytes()[0] <= held
    return True
