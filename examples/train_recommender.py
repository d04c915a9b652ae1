"""Predict clicks from Criteo's logs with hashed categories, and from TFRecords with lists of ids.

python examples/train_recommender.py --data clicks
torchrun --nproc-per-node 2 examples/train_recommender.py --checkpoints runs/recommender

The folder holds either or both of these:
  day_*.gz     rows of a label, 13 counts and 26 categories, between tabs; any but the label may be empty
  histories-*  records of "clicked" (a list of ids), "item" (an id) and "label" (0 or 1)
To resume on another number of ranks, count large logs once with `torch-tfrecord index`.
"""

import gzip
from pathlib import Path

import job
import numpy as np
import torch
from torch import nn

import torch_tfrecord as tfr

COUNTS, CATEGORIES = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
BUCKETS, WIDTH = 1000, 8  # of each category's table
BATCH_SIZE = 256 // job.WORLD_SIZE


def logs_loader(files):
    """The C core parses and hashes. An empty category is a word like any other."""
    features = {
        "label": "float32",
        "counts": tfr.Stack(COUNTS, "float32", default=0),
        "categories": tfr.Stack(CATEGORIES, tfr.Hashed(BUCKETS)),
    }
    dialect = {"names": ["label", *COUNTS, *CATEGORIES], "header": False, "delimiter": "\t"}
    return tfr.DataLoader(tfr.CSVDataset(files, features, **dialect, min_after_dequeue=100_000), BATCH_SIZE)


def histories_loader(files):
    """A batch holds all lists end to end, with their offsets, so one long history pads no other."""
    features = {"clicked": tfr.Ragged("int64"), "item": "int64", "label": "int64"}
    return tfr.DataLoader(tfr.TFRecordDataset(files, features, min_after_dequeue=100_000), BATCH_SIZE)


class LogsModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.Embedding(len(CATEGORIES) * BUCKETS, WIDTH)
        self.register_buffer("starts", torch.arange(len(CATEGORIES)) * BUCKETS)
        self.top = nn.Sequential(nn.Linear(len(COUNTS) + len(CATEGORIES) * WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, batch):
        categories = self.tables(batch["categories"] + self.starts).flatten(1)
        return self.top(torch.cat([batch["counts"].clamp(min=0).log1p(), categories], 1))[:, 0]


class HistoriesModel(nn.Module):
    def __init__(self, items):
        super().__init__()
        self.history, self.item = nn.EmbeddingBag(items, WIDTH, include_last_offset=True), nn.Embedding(items, WIDTH)

    def forward(self, batch):
        return (self.history(batch["clicked"], batch["clicked_offsets"]) * self.item(batch["item"])).sum(1)


def loss_of(model, batch):
    return nn.functional.binary_cross_entropy_with_logits(model(batch), batch["label"].float())


def write_synthetic_clicks(folder, items):
    """In the logs, the first category decides the label. In the histories, a user likes odd items or even ones."""
    rng = np.random.default_rng(0)

    def row():
        words = rng.integers(20, size=len(CATEGORIES))
        cells = [*map(str, rng.poisson(3, len(COUNTS))), *(f"{word * 0xA3779B1:08x}" for word in words)]
        return "\t".join([str(words[0] % 2), *np.where(rng.random(len(cells)) < 0.1, "", cells)]) + "\n"

    def history():
        taste, item = rng.integers(2), rng.integers(items)
        clicked = 2 * rng.integers(items // 2, size=rng.geometric(0.1) - 1) + taste
        return {"clicked": clicked, "item": item, "label": int(item % 2 == taste)}

    for day in range(2):
        (folder / f"day_{day}.gz").write_bytes(gzip.compress("".join(row() for _ in range(3840)).encode(), mtime=0))
    tfr.write_shards(folder / "histories", [history() for _ in range(7680)], num_shards=2)
    return folder


def main(arguments, scratch):
    folder = arguments.data or write_synthetic_clicks(scratch, arguments.items)
    logs, histories = sorted(folder.glob("day_*.gz")), sorted(folder.glob("histories-*"))
    if not logs and not histories:
        raise SystemExit(f"error: {folder} holds neither day_*.gz nor histories-*")
    if logs:
        job.train("logs", LogsModel(), loss_of, logs_loader(logs), arguments, learning_rate=0.01)
    if histories:
        model = HistoriesModel(arguments.items)
        job.train("histories", model, loss_of, histories_loader(histories), arguments, learning_rate=0.03)


if __name__ == "__main__":
    flags = job.parser(__doc__, epochs=2)
    flags.add_argument("--data", type=Path, help="the folder; it is only read")
    flags.add_argument("--items", type=int, default=200, help="one more than the highest id in the histories")
    job.run(main, flags)
