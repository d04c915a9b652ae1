"""The CPU time before the first record is read: the import, and a constructor on many shards.

It takes turns with release 1.1.0, in fresh processes. The floor for the constructor is 0.33 of that release's time.
"""

from __future__ import annotations

import compileall
import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.figures import make_parser, show, table
from benchmarks.workloads import REPOSITORY
from torch_tfrecord import write_shards
from torch_tfrecord.index.files import dump_index, parse_index

RELEASE, RECORDS_PER_SHARD = "b6e04a0", 10

# It runs in a fresh process. Its arguments are the shards' folder and, for a release, the commit.
PROGRAM = """
import sys, time
import torch
from benchmarks.releases import import_release

times = [time.process_time()]
if sys.argv[2:]:
    import_release(sys.argv[2])
from torch_tfrecord import TFRecordDataset
times.append(time.process_time())
dataset = TFRecordDataset(sys.argv[1])
times.append(time.process_time())
print([times[1] - times[0], times[2] - times[1]])
"""


def write_copies(folder: Path, shards: int) -> None:
    """Fill the folder with copies of one small shard, and an index of them all."""
    with tempfile.TemporaryDirectory() as scratch:
        samples = ({"label": number} for number in range(RECORDS_PER_SHARD))
        (original,) = write_shards(Path(scratch, "one"), samples, records_per_shard=RECORDS_PER_SHARD)
        content = Path(original).read_bytes()
        index = parse_index(Path(scratch, "one.index.json").read_bytes(), "one.index.json")
    listings = [replace(index.listings[0], name=f"train-{number:06}-of-{shards:06}") for number in range(shards)]
    for listing in listings:
        (folder / listing.name).write_bytes(content)
    (folder / "train.index.json").write_bytes(dump_index(index._replace(listings=listings)))


def measure(*arguments: str) -> list[float]:
    """Return the seconds of the import and of the constructor."""
    return json.loads(subprocess.check_output([sys.executable, "-c", PROGRAM, *arguments], cwd=REPOSITORY))


def main() -> None:
    parser = make_parser("benchmarks.startup", __doc__)
    parser.add_argument("--shards", type=int, default=100_000, help="how many shards to write")
    parser.add_argument("--runs", type=int, default=3, help="how often to measure; the least time counts")
    arguments = parser.parse_args()
    compileall.compile_dir(REPOSITORY / "torch_tfrecord", quiet=1)  # as pip does for the release
    with tempfile.TemporaryDirectory() as folder:
        write_copies(Path(folder), arguments.shards)
        runs = [(measure(folder), measure(folder, RELEASE)) for _ in range(arguments.runs)]
    rows = []
    for step, title in enumerate(["Import, after torch", f"Constructor on {arguments.shards:,} indexed shards"]):
        ours, release = (min(times[step] for times in side) for side in zip(*runs, strict=True))
        rows.append([title, round(ours, 3), round(release, 3), round(ours / release, 2)])
    header = ["Step", "CPU time, s", "Release 1.1.0, s", "Ours to 1.1.0"]
    show(arguments, "startup", __doc__, table(header, rows), f"--shards {arguments.shards} --runs {arguments.runs}")


if __name__ == "__main__":
    main()
