"""The shuffle buffer's slots: put, drain and take. Taken records are kept while the memory around them is reused."""

import numpy as np

from tests.fuzz.tools import agree, records
from torch_tfrecord.records import LENGTH, OFFSET, WIDTH, Records

_WILD = (-1, -(2**63), 2**31, 2**63 - 1)


def generate(rng):
    capacity = rng.choice((0, 1, 3, 20, 50_000))  # so large a buffer is written past the cache
    sizes = rng.choice(((0, 1, 63, 64, 200), (0, 1, 63, 64, 200), (5, 1023, 1024, 1025, 1087, 2200), (5, 32767, 32768)))

    def picks():
        return [
            rng.choice(_WILD) if rng.random() < 0.1 else rng.randint(0, min(capacity, 20))
            for _ in range(rng.randrange(10))
        ]

    def step():
        match rng.randrange(6):
            case 0:
                return "drain", picks()
            case 1 | 2:
                return "take", rng.randrange(12), rng.randrange(4), rng.choice((0, 100, 2**20)), rng.randrange(3)
            case _:
                return "put", [(pick, rng.choice(sizes), rng.getrandbits(32)) for pick in picks()]

    return capacity, [step() for _ in range(rng.randrange(14))]


def _put(slots, arriving):
    data, table = records([np.random.default_rng(seed).bytes(size) for _, size, seed in arriving])
    table[:, OFFSET:] = np.arange(table[:, OFFSET:].size).reshape(table[:, OFFSET:].shape) + len(data)
    slots.put(data, table, np.array([pick for pick, *_ in arriving], np.int64))


def contents(data, table, size):
    """The payload and the rest of the row, for each record that `Slots.take` gave."""
    taken = Records(np.frombuffer(data, np.uint8), np.frombuffer(table, np.int64).reshape(-1, WIDTH))
    assert taken.table[:, LENGTH].sum() == size
    return [(taken.payload(row), taken.table[row, LENGTH:].tolist()) for row in range(taken.size)]


def check(native, capacity, steps):
    def run(core):
        slots, kept, results = core.Slots(capacity), {}, []
        for action, *arguments in steps:
            if action == "put":
                _put(slots, *arguments)
            elif action == "drain":
                slots.drain(np.array(*arguments, np.int64))
            else:
                *limits, holder = arguments
                kept[holder] = slots.take(*limits)
            results.append((slots.resting, slots.resting_bytes, slots.waiting, slots.waiting_bytes))
            results += [contents(*taken) for taken in kept.values()]
        del slots
        return results + [contents(*taken) for taken in kept.values()]

    agree(native, run)
    return True
