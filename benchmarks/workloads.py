"""What is read: each workload's shape, size and place on disk."""

from __future__ import annotations

import os
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from benchmarks.tiny import TINY

REPOSITORY = Path(__file__).resolve().parent.parent
DATA = Path(os.environ.get("TORCH_TFRECORD_BENCH_DATA", REPOSITORY / "build" / "benchmarks"))
if TINY:
    DATA /= "tiny-sizes"
SHARDS = 8
BUCKETS = 1_000_000  # for hashed categories


@dataclass(frozen=True)
class Workload:
    """`records` is a multiple of `SHARDS * batch_size`, so that no contender has a short batch."""

    name: str
    title: str
    kind: Literal["raw", "table", "tokens", "fixed", "csv", "jpeg", "crops", "ragged", "tsv"]
    records: int
    shape: tuple[int, ...] = ()
    floats: int = 0
    ints: int = 0
    lists: int = 0
    categories: int = 0
    gzip: bool = False
    antialias: bool = True
    shuffle_keys: bool = False
    wanted: tuple[str, ...] = ()
    buffer: int = 10_000
    batch_size: int = 256
    threads: int = 1  # the number that release 1.1.0 is given, or tries first

    @property
    def stored_columns(self) -> dict[str, str]:
        """The name and dtype of each scalar feature."""
        floats = {f"float_{number}": "float32" for number in range(self.floats)}
        ints = [*(f"int_{number}" for number in range(self.ints)), "label", *self.category_names]
        return floats | dict.fromkeys(ints, "int64")

    @property
    def is_jpeg(self) -> bool:
        return self.kind in ("jpeg", "crops")

    @property
    def category_names(self) -> list[str]:
        """The scalars that are stored as text, and read as its hash."""
        return [f"category_{number}" for number in range(self.categories)]

    @property
    def list_names(self) -> list[str]:
        """The lists of ids. A batch holds each end to end, beside `"<name>_offsets"`."""
        return [f"list_{number}" for number in range(self.lists)]

    @property
    def columns(self) -> dict[str, str]:
        """The scalar features that are asked for."""
        stored = self.stored_columns
        return {name: stored[name] for name in self.wanted or stored}

    @property
    def folder(self) -> Path:
        """Named after what decides the files' contents, so that a changed workload is written anew."""
        contents = self.records, self.shape, self.floats, self.ints, self.gzip, self.shuffle_keys, self.wanted
        contents += self.lists, self.categories
        return DATA / f"{self.kind}-{zlib.crc32(repr(contents).encode()):08x}"

    @property
    def files(self) -> list[str]:
        return [str(self.folder / "shards" / f"part-{shard:05}-of-{SHARDS:05}") for shard in range(SHARDS)]

    @property
    def offset_files(self) -> list[str]:
        """DALI's indexes. They lie apart from the shards, where no other contender finds them."""
        return [str(self.folder / "dali" / f"{shard}.txt") for shard in range(SHARDS)]

    @property
    def digest_file(self) -> Path:
        """Written last: the workload is complete if this exists."""
        return self.folder / "digest.json"

    @property
    def size(self) -> int:
        return sum(map(os.path.getsize, self.files))


@dataclass(frozen=True)
class Linked(Workload):
    """A workload that is `links` times as long, since each shard has so many names."""

    links: int = 1

    @property
    def files(self) -> list[str]:
        shards = [Path(path).name for path in super().files]
        return [
            str(self.folder / f"links-{self.links}" / f"{link}-{shard}")
            for link in range(self.links)
            for shard in shards
        ]


def shrunk_if_tiny(workload: Workload) -> Workload:
    if not TINY:
        return workload
    shape = tuple(min(side, 1000) for side in workload.shape)
    return replace(workload, records=4 * SHARDS, shape=shape, buffer=8, batch_size=4)


_CROPS = Workload(
    "crops",
    "ImageNet-like JPEGs, cropped at random to 224",
    "crops",
    1_024,
    (3, 224, 224),
    buffer=500,
    batch_size=128,
    threads=2,
)

WORKLOADS = {
    workload.name: shrunk_if_tiny(workload)
    for workload in [
        Workload("raw", "3,072 raw bytes + label", "raw", 61_440, (3, 32, 32)),
        Workload("table", "13 floats + 26 ints + label", "table", 40_960, floats=13, ints=26),
        Workload("tokens", "32 to 512 token ids, padded", "tokens", 61_440),
        Workload("fixed", "Fixed-length, 3,073 bytes", "fixed", 61_440, (3, 32, 32)),
        Workload("csv", "CSV, 17 numeric columns", "csv", 204_800, floats=12, ints=4),
        Workload("ragged", "8 ragged id lists + label", "ragged", 131_072, lists=8),
        Workload(
            "tsv", "TSV, 13 counts + 26 hashed categories", "tsv", 131_072, ints=13, categories=26, batch_size=4096
        ),
        Workload("gzip", "3,072 raw bytes + label, gzip", "raw", 61_440, (3, 32, 32), gzip=True, threads=2),
        Workload("large", "Records of 50 MB", "raw", 16, (50_000_000,), buffer=4, batch_size=2),
        Workload("jpeg", "256-pixel JPEGs, decoded", "jpeg", 4_096, (3, 256, 256), buffer=1_000, threads=2),
        _CROPS,
        replace(_CROPS, name="aliased", title="The same crops without antialiasing (peers only)", antialias=False),
    ]
}
