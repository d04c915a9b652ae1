"""A pipeline's lanes, against separate shuffle buffers whose records are laid end to end in Python."""

import numpy as np

from tests.fuzz.targets.pipeline import contents
from tests.fuzz.tools import records
from torch_tfrecord.native import codes
from torch_tfrecord.order.shuffle import Picks, _shuffled
from torch_tfrecord.records import NUMBER, SHARD


def generate(rng):
    part, lanes = rng.randint(1, 5), rng.randint(1, 4)
    kept = [sorted(rng.sample(range(part + 1), 2)) if rng.random() < 0.4 else [0, part] for _ in range(lanes)]
    each, workers = rng.randint(1, 4), rng.randint(1, 3)
    worker = rng.randrange(workers)
    own = rng.choice([(0, 0, 0, 0), (-rng.randrange(5), worker * each, (worker + 1) * each, workers * each)])
    sizes = [(rng.randrange(1, 25), rng.randrange(8), rng.randrange(4)) for _ in range(lanes)]
    least = rng.choice((1, 3))
    return kept, (part, rng.randint(1, 8), *own), sizes, rng.choice((0, 1, 6)), rng.randrange(3), least


def _expected(kept, turns, sizes, capacity):
    """Each lane has `shuffled` records, then `plain` ones, and leaves out its first `discarded`."""
    part, steps, first, own_start, own_stop, period = turns
    orders = [
        [*_shuffled(iter(range(shuffled)), capacity, Picks(lane, capacity)), *range(shuffled, shuffled + plain)][
            discarded:
        ]
        for lane, (shuffled, plain, discarded) in enumerate(sizes)
    ]
    found = []
    for step, lane in np.ndindex(steps, len(kept)):
        numbers = orders[lane][step * part : (step + 1) * part]
        found += [(lane, number) for number in numbers[slice(*kept[lane])]]
        if len(numbers) < part:
            break
    places = enumerate(found, first)
    return [one for place, one in places if not period or (place >= 0 and own_start <= place % period < own_stop)]


def check(native, kept, turns, sizes, capacity, threads, least):
    held, _ = native.pooled_bytes()
    all_turns = codes.Turns(np.array(kept, np.int64), *turns)
    pipeline = native.Pipeline(len(kept), capacity, threads, codes.Cutting(least, 4 * least), None, None, all_turns)
    lanes, found = list(map(pipeline.lane, range(len(kept)))), []
    for number, (lane, (shuffled, plain, discarded)) in enumerate(zip(lanes, sizes, strict=True)):
        lane.begin(number, 0, np.empty(0, np.int64), discarded, -1)
        lane.stop_at(shuffled)
        lane.add_runs(np.array([[0, number, 0, shuffled + plain + 1, 99, 1, 0]], np.int64), 0, 1)
    del pipeline  # each lane keeps it alive
    drained = set()
    while (need := lanes[0].wait()) != codes.ENDED:
        turn = lanes[0].turn()
        if need == codes.READY:
            found += [(payload[0], payload[1]) for payload, _ in contents(*lanes[0].take())]
        elif need == codes.NEEDS_RECORDS:
            numbers = range(start := lanes[turn].awaited()[0], start + 1 + start % 3)
            data, table = records([bytes([turn, number]) * (1 + number * 9) for number in numbers])
            table[:, NUMBER], table[:, SHARD] = numbers, turn
            lanes[turn].put(data, table)
        elif need == codes.AT_LIMIT and turn in drained:
            lanes[turn].finish()
        elif need == codes.AT_LIMIT:
            drained.add(turn)
            lanes[turn].drain(Picks(turn, capacity).drain(lanes[turn].status()[3]), 0)
            lanes[turn].stop_shuffling()
            lanes[turn].stop_at(sum(sizes[turn][:2]))
    assert found == _expected(kept, turns, sizes, capacity), "the lanes give other records"
    del lanes, lane
    assert native.pooled_bytes()[0] <= held
    return True
