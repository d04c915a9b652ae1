"""Proof that a contender delivered the records that were written, in whatever order."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.content import Arrays
from benchmarks.workloads import Workload

# In grey levels. Decoders round differently, and the fast inverse DCT darkens blue by about two.
MEAN_TOLERANCE = 3.0
CROP_TOLERANCE = 5.0  # a small crop's mean also strays from its image's, by one or two


@dataclass
class Digest:
    """The number of records, and the sum of their hashes. A JPEG's hash covers only its label and its shape."""

    records: int = 0
    total: int = 0
    channel_means: dict[str, list[float]] = field(default_factory=dict)

    def add(self, workload: Workload, batch: Arrays) -> None:
        count = len(batch["label"])
        parts = [batch[name].astype(dtype, casting="equiv") for name, dtype in workload.columns.items()]
        parts += [_list_hashes(batch[name], batch[f"{name}_offsets"]) for name in workload.list_names]
        if workload.is_jpeg:
            images = batch["image"] if batch["image"].shape[1] == 3 else batch["image"].transpose(0, 3, 1, 2)
            parts.append(np.tile(images.shape[1:], (count, 1)))
            # A quarter of the rows is enough, and the top half alone shows a flipped image too.
            means = images[:, :, : images.shape[2] // 2 : 2].mean(axis=(2, 3))
            self.channel_means.update(zip(map(str, batch["label"].ravel()), means.tolist(), strict=True))
        elif workload.shape:
            parts.append(batch["image"])
        elif workload.kind == "tokens":
            parts.append(np.pad(batch["tokens"], [(0, 0), (0, 512 - batch["tokens"].shape[1])]))
        rows = np.hstack([np.ascontiguousarray(part).reshape(count, -1).view(np.uint8) for part in parts])
        self.records += count
        self.total += sum(int.from_bytes(hashlib.sha256(row).digest()[:8]) for row in rows)

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    def check(self, workload: Workload, contender: str) -> None:
        """Raise unless this matches what was written."""
        written = Digest(**json.loads(workload.digest_file.read_text()))
        where = f"{contender} on {workload.name}"
        if self.records != written.records:
            raise RuntimeError(f"{where}: expected {written.records} records, found {self.records}.")
        if self.total != written.total:
            raise RuntimeError(f"{where}: the records differ from those that were written.")
        tolerance = CROP_TOLERANCE if workload.kind == "crops" else MEAN_TOLERANCE
        for label, expected in written.channel_means.items():
            found = self.channel_means[label]
            if not np.allclose(found, expected, rtol=0, atol=tolerance):
                raise RuntimeError(f"{where}, image {label}: expected channel means {expected}, found {found}.")


def _list_hashes(ids: NDArray[np.int64], offsets: NDArray[np.int64]) -> NDArray[np.uint8]:
    ids = ids.astype(np.int64, casting="equiv")
    hashes = (hashlib.sha256(row).digest() for row in np.split(ids, offsets[1:-1]))
    return np.frombuffer(b"".join(hashes), np.uint8)
