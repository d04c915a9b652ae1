"""The speed and memory of `reshard` on one sorted gzip file, at the usual size and at ten times that.

The file holds records of 3 kB that are sorted into 10 classes. The classes in a batch show how well they are mixed.
"""

from __future__ import annotations

import itertools
import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import torch_tfrecord as tfr
from benchmarks.figures import make_parser, show, table
from benchmarks.tiny import sized

RECORDS, RECORD_BYTES, CLASSES, BATCH = sized(64_000, 128), 3072, 10, 128


def write_sorted(path: Path, records: int) -> None:
    """Each payload starts with its number."""
    bodies = itertools.cycle(np.random.default_rng(0).integers(0, 16, (1000, RECORD_BYTES - 8), np.uint8))
    with tfr.TFRecordWriter(path, "gzip") as writer:
        for number, body in zip(range(records), bodies, strict=False):
            writer.write(number.to_bytes(8, "little") + body.tobytes())


def _peak_mb() -> float:
    """Return the peak resident memory from /proc, since getrusage's figure includes the time before an exec."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000


def measure(source: Path, prefix: Path, shuffle: bool) -> tuple[float, float]:
    """Return the seconds that `reshard` takes, and its peak MB beyond what the imports took."""
    reshard, before, start = tfr.reshard, _peak_mb(), time.perf_counter()
    reshard(source, prefix, num_shards=16, shuffle=shuffle)
    return time.perf_counter() - start, _peak_mb() - before


def classes_in_a_batch(folder: Path, records: int) -> float:
    numbers = np.array([int.from_bytes(payload[:8], "little") for payload in tfr.read_records(folder)])
    if not np.array_equal(np.sort(numbers), np.arange(records)):
        raise RuntimeError("The shards do not hold each record once.")
    return float(np.mean([len(set(batch)) for batch in (numbers * CLASSES // records).reshape(-1, BATCH).tolist()]))


def main() -> None:
    parser = make_parser("benchmarks.resharding", __doc__)
    parser.add_argument("--folder", help="where to write, with 6 GB free; the temporary folder by default")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory(dir=options.folder) as root:
        source, out = Path(root, "sorted.gz"), Path(root, "out")
        for records in RECORDS, 10 * RECORDS:
            write_sorted(source, records)
            for shuffle in False, True:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    seconds, peak = pool.submit(measure, source, out / "data", shuffle).result()
                size, mixed = records * RECORD_BYTES / 1e6, classes_in_a_batch(out, records)
                rows.append([round(size), shuffle, round(size / seconds), round(peak), round(mixed, 1)])
                shutil.rmtree(out)
    header = ["Records, MB", "`shuffle`", "MB a second", "Peak over imports, MB", f"Classes in a batch of {BATCH}"]
    show(options, "resharding", __doc__, table(header, rows))


if __name__ == "__main__":
    main()
