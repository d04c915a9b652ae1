"""From an unknown table to a trained model: look, split by a key, normalise, build a vocabulary, train and predict.

    torchrun --nproc-per-node 2 examples/predict_fares.py [FILES] [--out PREFIX]

FILES are TFRecord files of taxi trips, with the features of Chicago's that are named below. Without them, the trips
are synthetic. It also runs with plain `python`, on one rank.
"""

import argparse
import os
import tempfile

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import torch_tfrecord as tfr

NUMBERS, COMPANY, AREA, FARE = ["trip_miles", "trip_seconds"], "company", "pickup_community_area", "fare"


def main(files, out):
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    say = print if rank == 0 else lambda text: None

    # Look. Every rank gets the same answers, since each sees all the data.
    trips = tfr.TFRecordDataset(files)
    say(trips.take(1))
    say(trips.statistics())

    def split(features, **options):
        """Trips from one area stay together, so validation shows how the model does in areas that are new to it."""
        return tfr.TFRecordDataset(files, features, **options).split([0.8, 0.2], by=AREA)

    # Measure the training part alone, or the validation part would leak into the model.
    features = {
        "x": tfr.Stack(NUMBERS, "float32"),
        COMPANY: tfr.Fixed("str", default=""),
        AREA: "int64",
        FARE: "float32",
    }
    train, _ = split(features)
    x, fare = train.statistics(["x", FARE]).values()
    companies = train.vocabulary(COMPANY, max_size=20)
    features[COMPANY] = tfr.Fixed(tfr.Lookup(companies, unknown=len(companies)), default=len(companies))

    def inputs(batch):
        return torch.cat([(batch["x"] - x.mean) / x.std, nn.functional.one_hot(batch[COMPANY], len(companies) + 1)], 1)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(len(NUMBERS) + len(companies) + 1, 32), nn.ReLU(), nn.Linear(32, 1), nn.Flatten(0))
    shared = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    train, _ = split(features, min_after_dequeue=10_000)
    loader = tfr.DataLoader(train, batch_size=32)
    for epoch in range(10):
        loader.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.l1_loss(shared(inputs(batch)), (batch[FARE] - fare.mean) / fare.std).backward()
            optimizer.step()

    @torch.no_grad()
    def predict(batch):
        predicted = model(inputs(batch)) * fare.std + fare.mean
        return {"key": batch["_key"], "predicted": predicted, "error": (predicted - batch[FARE]).abs()}

    # Each rank writes the predictions for its own records. `torch-tfrecord head KEY` shows the trip that one is for.
    _, validation = split(features, with_keys=True, rank=rank, world_size=world_size, remainder="keep")
    tfr.write_shards(f"{out}-part{rank}", validation.batch(256).map(predict), batched=True)
    if dist.is_initialized():
        dist.barrier()
    predictions = tfr.TFRecordDataset([f"{out}-part{part}-*" for part in range(world_size)])
    error = predictions.statistics(["error"])["error"]
    say(f"{error.count} predictions, off by {error.mean:.2f} on average. Fares deviate by {fare.std:.2f}.")


def draw_trips(folder, count=2000):
    rng = np.random.default_rng(0)
    miles = rng.exponential(3, count).astype(np.float32)
    seconds = (miles * rng.uniform(100, 400, count)).astype(np.int64)
    columns = dict(zip(NUMBERS, [miles, seconds], strict=True)) | {
        COMPANY: rng.choice(["Blue", "Checker", "Yellow"], count).tolist(),
        AREA: rng.integers(1, 78, count),
        FARE: (3.25 + 2.25 * miles + seconds / 180).astype(np.float32),
    }
    return tfr.write_shards(f"{folder}/trips", [columns], batched=True)


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("files", nargs="*", metavar="FILES")
    flags.add_argument("--out", default="predictions/fares", metavar="PREFIX")
    arguments = flags.parse_args()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.files or draw_trips(scratch), arguments.out)
    if dist.is_initialized():
        dist.barrier()  # without it, gloo can abort the process at exit
        dist.destroy_process_group()
