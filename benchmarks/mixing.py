"""How well the CIFAR-10 example trains when its images are stored one class to a file.

It trains the example's network for 6 epochs, once for each order. `shuffle_files=False` leaves the buffer alone to mix.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

import torch_tfrecord as tfr
from benchmarks.figures import make_parser, show, table
from benchmarks.tiny import sized
from examples import train_cifar10 as example

FEATURES = {"label": tfr.Raw("uint8", to="int64"), "image": tfr.Raw("uint8", (3, 32, 32))}
ORDERS = {
    "A full shuffle": ({"min_after_dequeue": 50_000}, 0),
    "`min_after_dequeue=1000`, 8 workers": ({"min_after_dequeue": 1000}, 8),
    "`min_after_dequeue=1000`, no workers": ({"min_after_dequeue": 1000}, 0),
    "The same with `shuffle_files=False`": ({"min_after_dequeue": 1000, "shuffle_files": False}, 0),
}


def main() -> None:
    parser = make_parser("benchmarks.mixing", __doc__)
    parser.add_argument("data", type=Path, help="the folder with data_batch_*.bin and test_batch.bin")
    arguments = parser.parse_args()
    data = arguments.data
    samples = list(tfr.FixedLengthDataset(sorted(data.glob("data_batch_*.bin")), FEATURES))
    test_set = tfr.FixedLengthDataset(data / "test_batch.bin", FEATURES, batch_size=250)
    rows = []
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        for label in range(10):
            tfr.write_shards(Path(folder, str(label)), (sample for sample in samples if sample["label"] == label))
        for title, (options, workers) in ORDERS.items():
            batching = {"batch_size": example.BATCH_SIZE, "drop_last": True, "batch_transform": example.augment}
            torch.manual_seed(0)
            model = example.network()
            loader_of = functools.partial(tfr.DataLoader, batch_size=None, num_workers=workers)
            with mock.patch.object(example, "loader_of", loader_of):
                example.train(model, tfr.TFRecordDataset(folder, **options, **batching), epochs=sized(6, 1))
            rows.append([title, len(samples), round(example.accuracy(model, test_set), 3)])
    show(arguments, "mixing", __doc__, table(["Order", "Images", "Test accuracy"], rows), "FOLDER")


if __name__ == "__main__":
    main()
