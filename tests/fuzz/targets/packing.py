"""Best fit, and the numbering of segments. The C core must refuse sizes that do not fit their rows."""

import numpy as np

from tests.fuzz.tools import agree, refuses

_WILD = (-1, -(2**63), 2**62, 2**63 - 1)


def generate(rng):
    width = rng.choice((1, 7, 64))
    lengths = [rng.randint(0, width) for _ in range(rng.randrange(1, 40))]
    if rng.random() < 0.2:
        lengths[rng.randrange(len(lengths))] = rng.choice((*_WILD, width + 1))
    return lengths, width


def check(native, listed, width):
    lengths = np.array(listed, np.int64)
    if not all(0 <= length <= width for length in listed):
        rows = np.zeros((2, len(listed), width), np.int64)
        assert refuses(native.best_fit, lengths, np.array([width]), np.zeros_like(lengths))
        assert refuses(native.number_segments, lengths, np.ones_like(lengths), *rows)
        return False

    def run(core):
        rows = np.zeros_like(lengths)
        core.best_fit(lengths[:, None], np.array([width]), rows)
        by_three = np.zeros_like(lengths)
        needs = np.stack([lengths, lengths[::-1], np.ones_like(lengths)], axis=1)
        core.best_fit(needs, np.array([width, width + 2, 3]), by_three)
        counts = np.bincount(rows)
        ids, positions = np.full((2, len(counts), width), -1)
        core.number_segments(lengths[np.argsort(rows, kind="stable")], counts, ids, positions)
        return rows.tolist(), by_three.tolist(), ids.tolist(), positions.tolist()

    agree(native, run)
    return True
