"""How fast shards are written, beside a tuned loop on TensorFlow's writer.

`write_shards` has `threads=0` unless the case says otherwise. TensorFlow's loop refills one message in place, and
compresses at its fastest level. `write_shards` always syncs its files to the disk, so TensorFlow's are synced too,
except in the last column. The limit writes and syncs bytes that are ready. A shared disk's speed varies so much that
the limit can come out below a writer. From columns, in memory, over a third of the time is the kernel's.
"""

from __future__ import annotations

import functools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf

import torch_tfrecord as tfr
from benchmarks.content import Arrays, generate
from benchmarks.figures import make_parser, show, table
from benchmarks.tiny import sized
from benchmarks.workloads import WORKLOADS

SCALARS, IMAGES = sized((100_000, 30_000), (100, 100))
DISTINCT_IMAGES = sized(2000, 10)
THREADS = os.cpu_count() or 1


class Case(NamedTuple):
    title: str
    records: int
    ours: Callable[[str], Any]
    theirs: Callable[[str], Any]


def scalars_by_tensorflow(columns: Arrays, rows: Callable[[], Iterable[Iterable[Any]]], path: str) -> None:
    """One message is refilled in place, which is several times as fast as building one for each record."""
    example, slots = tf.train.Example(), []
    for name, column in columns.items():
        feature = example.features.feature[name]
        slots.append((feature.float_list if column.dtype.kind == "f" else feature.int64_list).value)
        slots[-1].append(0)
    with tf.io.TFRecordWriter(path) as writer:
        write, serialize = writer.write, example.SerializeToString
        for row in rows():
            for slot, value in zip(slots, row):  # noqa: B905
                slot[0] = value
            write(serialize())


def images_by_tensorflow(samples: Sequence[dict[str, Any]], compression: str, path: str) -> None:
    example = tf.train.Example()
    image, label = (
        example.features.feature["image"].bytes_list.value,
        example.features.feature["label"].int64_list.value,
    )
    image.append(b"")
    label.append(0)
    # At its fastest level, since ours is a fast one too.
    with tf.io.TFRecordWriter(path, tf.io.TFRecordOptions(compression, compression_level=1)) as writer:
        write, serialize = writer.write, example.SerializeToString
        for sample in samples:
            image[0], label[0] = sample["image"].tobytes(), sample["label"]
            write(serialize())


def cases() -> list[Case]:
    columns = generate(WORKLOADS["table"], 0, SCALARS)

    def lines() -> Iterable[Iterable[Any]]:
        for start in range(0, SCALARS, 1024):
            yield from zip(*(column[start : start + 1024].tolist() for column in columns.values()), strict=True)

    dicts = [dict(zip(columns, line, strict=True)) for line in lines()]
    arrays = generate(WORKLOADS["raw"], 0, DISTINCT_IMAGES)
    images = [{"image": arrays["image"][row % DISTINCT_IMAGES].copy(), "label": row % 10} for row in range(IMAGES)]
    few = images[: IMAGES // 5]

    def ours(samples: Any, **options: Any) -> Callable[[str], Any]:
        return lambda path: tfr.write_shards(path, samples, **options)

    scalars = functools.partial(functools.partial, scalars_by_tensorflow, columns)
    pictures = functools.partial(functools.partial, images_by_tensorflow)
    return [
        Case("40 scalars, from dicts", SCALARS, ours(dicts), scalars(lambda: map(dict.values, dicts))),
        Case("40 scalars, from columns", SCALARS, ours([columns], batched=True), scalars(lines)),
        Case("3 kB images, from dicts", IMAGES, ours(images), pictures(images, "")),
        Case("3 kB images, gzip", len(few), ours(few, compression="gzip"), pictures(few, "GZIP")),
        Case(
            f"3 kB images, gzip, `threads={THREADS}`",
            len(few),
            ours(few, compression="gzip", threads=THREADS),
            pictures(few, "GZIP"),
        ),
    ]


def timed(write: Callable[[str], Any], folder: Path) -> tuple[float, float]:
    """Seconds until `write` returns, and until its files are on the disk."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.sync()
    start = time.perf_counter()
    write(str(folder / "data"))
    returned = time.perf_counter()
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    return returned - start, time.perf_counter() - start


def require_same(case: Case, ours: Path, theirs: Path) -> None:
    found, expected = (list(tfr.read_records(folder)) for folder in (ours, theirs))
    pairs = zip(found[::97], expected[::97], strict=True)
    differ = any(tf.train.Example.FromString(one) != tf.train.Example.FromString(other) for one, other in pairs)
    if differ or not len(found) == len(expected) == case.records:
        raise RuntimeError(f"{case.title}: the two writers wrote different records.")


def rates(case: Case, place: str | None, repeats: int) -> list[float]:
    """Return records a second for us, for TensorFlow without and with a sync, and for writing finished bytes."""
    with tempfile.TemporaryDirectory(dir=place) as root:
        ours, theirs, rounds = Path(root, "ours"), Path(root, "theirs"), []
        for _ in range(repeats):
            our_figure = timed(case.ours, ours)[1]
            ready = b"".join(path.read_bytes() for path in ours.iterdir())
            limit = timed(functools.partial(write_ready, ready), theirs)[1]
            rounds.append((our_figure, *timed(case.theirs, theirs), limit))
        require_same(case, ours, theirs)
    return [case.records / statistics.median(seconds) for seconds in zip(*rounds, strict=True)]


def write_ready(data: bytes, path: str) -> None:
    Path(path).write_bytes(data)


def main() -> None:
    parser = make_parser("benchmarks.writers", __doc__)
    parser.add_argument("-r", "--repeats", type=int, default=sized(5, 1))
    parser.add_argument("--disk", help="a folder on a disk; the temporary folder by default")
    parser.add_argument("--memory", default="/dev/shm", help="a folder in memory, where no disk sets the pace")
    arguments, rows = parser.parse_args(), []
    for case in cases():
        for medium, place in ("memory", arguments.memory), ("disk", arguments.disk):
            our_figure, unsynced, synced, limit = rates(case, place, arguments.repeats)
            shown = [int(round(rate, -2)) for rate in (our_figure, synced, limit)]
            rows.append([case.title, medium, *shown, round(our_figure / synced, 1), round(our_figure / unsynced, 1)])
    header = ["Case", "To", *(f"{writer}, records a second" for writer in ("`write_shards`", "TensorFlow", "Limit"))]
    header += ["Ratio to TensorFlow", "Ratio to TensorFlow with no sync"]
    show(arguments, "writers", __doc__, table(header, rows), packages=["tensorflow", "tensorflow-cpu"])


if __name__ == "__main__":
    main()
