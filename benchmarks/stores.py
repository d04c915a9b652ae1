"""How fast we read a store with latency, beside a plain pool of threads that only fetches the same bytes.

The store is simulated on local files of 3 kB records. Each request waits 30 ms, and then gets 90 MB a second.
"""

from __future__ import annotations

import functools
import itertools
import os
import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
from fsspec.implementations.local import LocalFileSystem

import torch_tfrecord as tfr
from benchmarks.figures import make_parser, show, table
from benchmarks.tiny import sized

LATENCY, BYTES_A_SECOND = sized(0.03, 0.001), 90e6
POOL_THREADS, POOL_REQUEST = 16, 4 * 2**20
RECORDS, SHARDS, SERIES = sized((2**17, 24, 100), (256, 4, 3))
FEATURES = {"image": tfr.Raw("uint8", (3, 32, 32)), "label": "int64"}
READERS = {
    "Counted, in order": ("counted", {}),
    "Counted, `min_after_dequeue=100`": ("counted", {"min_after_dequeue": 100}),
    "Counted, `min_after_dequeue=1000`": ("counted", {"min_after_dequeue": 1000}),
    "Counted, `min_after_dequeue=10_000`": ("counted", {"min_after_dequeue": 10_000}),
    "Not counted, in order": ("uncounted", {}),
    "Not counted, `min_after_dequeue=10_000`": ("uncounted", {"min_after_dequeue": 10_000}),
}


class SlowFileSystem(fsspec.AbstractFileSystem):
    """Local files. Each request waits for the latency, and for its bytes."""

    protocol, root_marker = "slow", "/"

    def ls(self, path: str, detail: bool = True, **_: Any) -> Any:
        time.sleep(LATENCY)
        return LocalFileSystem().ls(self._strip_protocol(path), detail)

    def info(self, path: str, **_: Any) -> Any:
        time.sleep(LATENCY)
        return LocalFileSystem().info(self._strip_protocol(path))

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> Any:
        data = LocalFileSystem().cat_file(self._strip_protocol(path), start, end)
        time.sleep(LATENCY + len(data) / BYTES_A_SECOND)
        return data


def write(folder: Path) -> list[Path]:
    """The same shards with and without their index, and many small series that each have one."""
    image = np.random.default_rng(0).integers(0, 256, (3, 32, 32), np.uint8)
    samples = ({"image": image, "label": number} for number in range(RECORDS))
    paths = tfr.write_shards(folder / "counted" / "part", samples, records_per_shard=-(-RECORDS // SHARDS))
    (folder / "uncounted").mkdir()
    for path in map(Path, paths):
        os.link(path, folder / "uncounted" / path.name)
    for number in range(SERIES):
        tfr.write_shards(folder / "series" / str(number) / "part", [{"image": image, "label": number}])
    return list(map(Path, paths))


def fetch_with_pool(paths: list[Path]) -> None:
    system, sizes = SlowFileSystem(), {str(path): path.stat().st_size for path in paths}
    requests = [(path, start) for path, size in sizes.items() for start in range(0, size, POOL_REQUEST)]

    def fetch(request: tuple[str, int]) -> int:
        return len(system.cat_file(*request, request[1] + POOL_REQUEST))

    with ThreadPoolExecutor(POOL_THREADS) as pool:
        if sum(pool.map(fetch, requests)) != sum(sizes.values()):
            raise RuntimeError("The pool lost bytes.")


def read_epoch(dataset: Any) -> None:
    labels = np.concatenate([batch["label"].numpy().copy() for batch in dataset])
    if not np.array_equal(np.sort(labels), np.arange(RECORDS)):
        raise RuntimeError("The epoch did not give each record once.")


def count(files: str | list[str]) -> None:
    if len(tfr.TFRecordDataset(files, FEATURES)) != SERIES:
        raise RuntimeError("The indexes did not give the count.")


def seconds(task: Callable[[], object]) -> float:
    start = time.perf_counter()
    task()
    return time.perf_counter() - start


def peak_bytes(task: Callable[[], object]) -> int:
    tracemalloc.start()
    task()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def main() -> None:
    parser = make_parser("benchmarks.stores", __doc__)
    parser.add_argument("-r", "--repeats", type=int, default=sized(3, 1))
    arguments = parser.parse_args()
    fsspec.register_implementation("slow", SlowFileSystem)
    with tempfile.TemporaryDirectory() as folder:
        paths = write(Path(folder))
        tasks = {f"A pool of {POOL_THREADS} threads": functools.partial(fetch_with_pool, paths)}
        for title, (name, options) in READERS.items():
            dataset = tfr.TFRecordDataset(f"slow://{folder}/{name}", FEATURES, batch_size=256, **options)
            tasks[title] = functools.partial(read_epoch, dataset)
        # In turns, so that a busy moment of the machine slows all alike.
        times: dict[str, list[float]] = {title: [] for title in tasks}
        for _, title in itertools.product(range(arguments.repeats), tasks):
            times[title].append(seconds(tasks[title]))
        size = sum(path.stat().st_size for path in paths)
        rates = {title: size / statistics.median(taken) for title, taken in times.items()}
        pool = next(iter(rates.values()))
        rows = [
            [title, round(rate / 1e6), round(100 * rate / pool), peak_bytes(tasks[title]) >> 20]
            for title, rate in rates.items()
        ]
        patterns = [f"slow://{folder}/series/{number}/part-*" for number in range(SERIES)]
        named = {"One glob": f"slow://{folder}/series/*/part-*", f"{SERIES} globs": patterns}
        openings = [
            [title, round(seconds(functools.partial(count, files)) / LATENCY)] for title, files in named.items()
        ]
    header = ["Reader", "MB a second", "Of the pool, %", "Peak memory, MiB"]
    show(arguments, "stores.reading", __doc__, table(header, rows))
    about = f"Opening {SERIES} folders with an index each, on a simulated store."
    show(arguments, "stores.opening", about, table(["Named by", "Time, in round trips"], openings))


if __name__ == "__main__":
    main()
