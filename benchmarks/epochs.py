"""The cost of starting each short epoch at another place in the data.

It reads epochs 1 to 8 of 32,768 shuffled records of 3 kB in 8 shards, with no threads. All 8 shards are open at once,
which is the worst case: of many shards, a reader enters only the first 16 midway. A job's first short epoch of
uncounted shards also counts them. The baseline is release 1.1.0, which begins every epoch at the start of the data.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

from benchmarks.comparing import add_method_options
from benchmarks.contenders import OURS, RELEASE
from benchmarks.figures import make_parser, show, table
from benchmarks.processes import Hosts
from benchmarks.tiny import sized
from benchmarks.workloads import DATA, SHARDS

FOLDER = DATA / "epochs"
RECORDS, BUFFER, BATCH_SIZE = sized((32_768, 1000, 256), (128, 8, 4))
EPOCHS = range(1, sized(9, 2))  # epoch 0 begins at the start of the data in both releases
KINDS = ("plain", "gzip", "uncounted")  # the last is gzip with no index


def write() -> None:
    import torch_tfrecord as tfr  # only in a host

    for kind in KINDS:
        rng = np.random.default_rng(0)
        samples = ({"image": rng.integers(0, 16, 3072, np.uint8).tobytes(), "label": n % 10} for n in range(RECORDS))
        tfr.write_shards(
            FOLDER / kind,
            samples,
            records_per_shard=RECORDS // SHARDS,
            compression="none" if kind == "plain" else "gzip",
        )
    (FOLDER / "uncounted.index.json").unlink()
    (FOLDER / "done").touch()


def _mix(*parts: Any, **options: Any) -> Any:
    import torch_tfrecord as tfr

    return tfr.mix(parts, [1] * len(parts), **options).batch(BATCH_SIZE)


def _batches(read: Any, count: int) -> Any:
    return read().batch(BATCH_SIZE).with_epoch_size(count // BATCH_SIZE)


# For each row: the kind of shards, and a function that builds the chain.
# A name that ends in "first" gets a new dataset in each epoch.
ROWS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "Whole, plain": ("plain", lambda read: read(batch_size=BATCH_SIZE)),
    "Whole, gzip": ("gzip", lambda read: read(batch_size=BATCH_SIZE)),
    "Whole, uncounted gzip": ("uncounted", lambda read: read(batch_size=BATCH_SIZE)),
    "Whole by its size, gzip": ("gzip", lambda read: _batches(read, RECORDS)),
    "Whole, a mix of one, gzip": ("gzip", lambda read: _mix(read())),
    "A quarter, plain": ("plain", lambda read: _batches(read, RECORDS // 4)),
    "A quarter, gzip": ("gzip", lambda read: _batches(read, RECORDS // 4)),
    "A quarter in a mix, gzip": ("gzip", lambda read: _mix(read(), epoch_size=RECORDS // 4)),
    "A quarter, uncounted gzip": ("uncounted", lambda read: _batches(read, RECORDS // 4)),
    "A quarter, uncounted gzip, in a job's first": ("uncounted", lambda read: _batches(read, RECORDS // 4)),
}


def measure(row: str) -> tuple[float, list[float]]:
    """Return the seconds for all the epochs and, for each epoch, the bytes that it read over the shards' size."""
    import torch_tfrecord as tfr

    (kind, make), process = ROWS[row], psutil.Process()
    features = {"image": tfr.Raw("uint8", (3072,)), "label": "int64"}
    size = sum(path.stat().st_size for path in FOLDER.glob(f"{kind}-*"))

    def read(**options: Any) -> Any:
        options |= {"min_after_dequeue": BUFFER, "scan": False, "threads": 0}
        return tfr.TFRecordDataset(FOLDER / f"{kind}-*", features, **options)

    chain, seconds, shares = make(read), 0.0, []
    for epoch in EPOCHS[-1], *EPOCHS:  # the first warms up
        chain = make(read) if row.endswith("first") else chain
        chain.set_epoch(epoch)
        before, start = process.io_counters().read_chars, time.perf_counter()
        for _ in chain:
            pass
        seconds += (time.perf_counter() - start) * bool(shares)
        shares.append((process.io_counters().read_chars - before) / size)
    return seconds, shares[1:]


def main() -> None:
    parser = make_parser("benchmarks.epochs", __doc__)
    add_method_options(parser)
    options, rows = parser.parse_args(), []
    with Hosts() as hosts:
        if not (FOLDER / "done").exists():
            hosts.call(OURS, write)
        for row in ROWS:
            rounds = [[hosts.call(host, measure, row) for host in (RELEASE, OURS)] for _ in range(options.repeats)]
            ratios = [ours[0] / before[0] for before, ours in rounds]
            (_, before), (_, ours) = rounds[0]
            reading = statistics.mean(ours), max(ours), statistics.mean(before)
            times = statistics.median(ratios), min(ratios), max(ratios)
            rows.append([row, *(round(figure, 2) for figure in (*reading, *times))])
    header = ["Epoch", "Times the shards are read, mean", "Times the shards are read, at most", "The mean of 1.1.0"]
    header += ["Time to 1.1.0, median", "Time to 1.1.0, least", "Time to 1.1.0, most"]
    show(options, "epochs", __doc__, table(header, rows))


if __name__ == "__main__":
    main()
