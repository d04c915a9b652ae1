"""Copies into columns. The C core must also refuse spans and lengths that do not fit their buffers."""

import numpy as np

from tests.fuzz.tools import agree, exact, refuses
from torch_tfrecord.native import codes

_WILD = (-1, -(2**63), 2**31, 2**62, 2**63 - 1)


def generate(rng):
    data = rng.randbytes(rng.choice((0, 1, 12, 60, 300, 3000)))
    starts = [rng.randint(0, len(data)) for _ in range(rng.randrange(5))]
    spans = [[start, rng.randint(0, len(data) - start)] for start in starts]
    if spans and rng.random() < 0.3:
        rng.choice(spans)[rng.randrange(2)] = rng.choice((*_WILD, len(data) + 1))
    return data, spans, rng.randint(1, 4)


def check(native, data, listed, channels):
    spans = np.array(listed, np.int64).reshape(-1, 2)
    lengths = spans[:, 1].copy()
    if not all(0 <= start <= start + length <= len(data) for start, length in listed):
        table = np.pad(spans, ((0, 0), (0, 4)))
        assert refuses(native.slices, exact(data), spans)
        assert refuses(native.gather, exact(data), spans, exact(data))
        assert refuses(native.Parser([], False).parse, exact(data), table)
        pipeline = native.Pipeline(1, 9, 0, codes.Cutting(1, 1), None, None)
        pipeline.add_runs(np.array([[0, 0, 0, 1, 1, 0, 0]], np.int64), 0, 1)
        assert refuses(pipeline.put, exact(data), np.pad(spans, ((0, 0), (0, 5))))
        refuses(native.pad_rows, exact(data), lengths, channels, exact(data))
        return False

    def run(core):
        joined = np.zeros(lengths.sum(), np.uint8)
        core.gather(exact(data), spans, joined)
        padded = np.zeros((len(spans), lengths.max(initial=0), channels), np.uint8)
        core.pad_rows(np.repeat(joined[:, None], channels, axis=1), lengths, channels, padded)
        planes = np.zeros((channels, 1, len(data) // channels), np.uint8)
        core.to_planes(exact(data[: planes.size]), channels, planes)
        return core.slices(exact(data), spans), joined.tobytes(), padded.tobytes(), planes.tobytes()

    agree(native, run)
    return True
