"""The shuffle buffer's slots: fill, exchange into trays that may be too small, and drain."""

import numpy as np

from tests.fuzz.tools import agree, records
from torch_tfrecord.records import OFFSET, new_table


def generate(rng):
    def payloads(count):
        return [rng.randbytes(rng.choice((0, 1, 5, 33, 34, 70, 200))) for _ in range(count)]

    capacity, rounds = rng.choice((0, 1, 3, 20)), []
    for _ in range(rng.randrange(4)):
        count, draining = rng.randrange(10), capacity and rng.random() < 0.3
        picks = [rng.randrange(capacity + (not draining)) for _ in range(count)]
        room = rng.choice((0, 5, 100, 2000))
        rounds.append((payloads(0 if draining else count), picks, room, rng.choice((0, rng.randint(0, room)))))
    return payloads(capacity), rng.sample(range(capacity), capacity), rounds


def _labelled(payloads):
    data, table = records(payloads)
    table[:, OFFSET:] = np.arange(table[:, OFFSET:].size).reshape(table[:, OFFSET:].shape) + len(data)
    return data, table


def check(native, first, places, rounds):
    def run(core):
        slots, results = core.Slots(), []
        slots.store(*_labelled(first), np.array(places, np.int64))
        for arriving, picks, room, used in rounds:
            tray, table = np.zeros(room, np.uint8), new_table(len(picks))
            outcome = slots.exchange(*_labelled(arriving), np.array(picks, np.int64), tray, table, used)
            results.append((outcome, tray.tobytes(), table.tolist(), slots.held_bytes()))
        return results

    agree(native, run)
    return True
