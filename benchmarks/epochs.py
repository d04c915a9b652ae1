"""The cost of starting each short epoch at another place in the data. Release 1.1.0 always began at the start."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

from benchmarks.comparing import add_method_options
from benchmarks.contenders import OURS, RELEASE
from benchmarks.processes import Hosts
from benchmarks.report import markdown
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
    "The same, in a job's first": ("uncounted", lambda read: _batches(read, RECORDS // 4)),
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
    parser = argparse.ArgumentParser(prog="python -m benchmarks.epochs", description=__doc__)
    add_method_options(parser)
    repeats, table = parser.parse_args().repeats, []
    with Hosts() as hosts:
        if not (FOLDER / "done").exists():
            hosts.call(OURS, write)
        for row in ROWS:
            rounds = [[hosts.call(host, measure, row) for host in (RELEASE, OURS)] for _ in range(repeats)]
            ratios = [ours[0] / before[0] for before, ours in rounds]
            (_, before), (_, ours) = rounds[0]
            reading = [f"{share:.2f}" for share in (statistics.mean(before), statistics.mean(ours), max(ours))]
            table.append([row, *reading, f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"])
    print(markdown(["Epoch", "Shards read, 1.1.0", "Now", "Now, at most", "Time, to 1.1.0"], table))


if __name__ == "__main__":
    main()
