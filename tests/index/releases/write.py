"""What the folders beside this file hold. Each was written by the release that it is named after: never write it again.

To add a release, run this module with that release first on the path.
"""

import bz2
from pathlib import Path

import numpy as np

import torch_tfrecord as tfr
from torch_tfrecord.cli.main import main

FOLDER = Path(__file__).parent
COUNT = 5


def sample(n):
    """Each value has the dtype and shape in which it should come back."""
    return {
        "label": np.array(n),
        "raw": np.full((2, 2), n, np.int16),
        "exact": np.array(n / 3),
        "tokens": np.arange(n),
        "shaped": np.full((n + 1, n + 2), n, np.uint8),
        "image": np.full((1, 2, 3), n, np.uint8),
        "mask": np.full((2, 3), 300 + n, np.int32),
        "serialized": np.full((n + 1, 2), n, np.float32),
        "steps": np.array([[n, 1]] * (n + 1)),
    }


def _write(folder):
    features = {
        "image": tfr.Image("L"),
        "mask": tfr.Mask("int32"),
        "serialized": tfr.Serialized("float32"),
        "steps": tfr.Sequence(tfr.Fixed("int64", (2,))),
    }
    for name, compression in ("plain", None), ("gzip", "gzip"):
        samples = map(sample, range(COUNT))
        tfr.write_shards(folder / name, samples, records_per_shard=3, features=features, compression=compression)
    table = "label;half\n" + "".join(f"{n};{n},5\n" for n in range(COUNT))
    (folder / "table.csv").write_text(table)
    (folder / "packed.csv.bz2").write_bytes(bz2.compress(table.encode()))
    for name in "table.csv", "packed.csv.bz2":
        assert main(["index", str(folder / name)]) == 0


if __name__ == "__main__":
    _write(FOLDER / tfr.__version__)
