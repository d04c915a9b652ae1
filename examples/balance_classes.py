"""Class-balanced batches from imbalanced images, by a mix of filters, in a job that can be stopped and resumed.

    python examples/balance_classes.py [FILES] --checkpoint runs/balanced.pt --stop-after 15
    python examples/balance_classes.py [FILES] --checkpoint runs/balanced.pt

FILES are TFRecord files with an encoded "image" and a "label" from 0 up, as `torch-tfrecord convert images` writes
them. Without them, the images are synthetic.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

import torch_tfrecord as tfr


def has_label(label, batch):
    return batch["label"] == label


def main(files, checkpoint, stop_after):
    images = tfr.TFRecordDataset(files, {"image": tfr.Image(size=16), "label": "int64"}, min_after_dequeue=1000)
    print("stored:", images.statistics(["label"])["label"].top)
    labels = images.vocabulary("label")

    # Each part reads all the files, but with keys= it decodes only its own images. A rare class cycles, and gives all
    # its images before any comes again.
    parts = [images.filter(partial(has_label, label), keys=["label"], batched=True) for label in labels]
    loader = tfr.DataLoader(tfr.mix(parts, [1] * len(parts), epoch_size=len(images)), batch_size=64)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, max(labels) + 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.001)
    job = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint and checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            job[name].load_state_dict(state)

    steps = 0
    for epoch in range(loader.state_dict()["epoch"], 2):
        loader.set_epoch(epoch)
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["image"] / 255 - 0.5), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(f"epoch {epoch}: classes {batch['label'].bincount().tolist()}, loss {loss.item():.4f}")
            if (steps := steps + 1) == stop_after:
                checkpoint.parent.mkdir(parents=True, exist_ok=True)
                torch.save({name: part.state_dict() for name, part in job.items()}, checkpoint)
                return


def draw_images(folder):
    """Three classes, each a tint on noise, of which the rarest has one image in a hundred."""
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 1280, p=[0.9, 0.09, 0.01])
    pixels = rng.integers(128, size=(len(labels), 3, 16, 16)) + 100 * np.eye(3)[labels, :, None, None]
    columns = {"image": pixels.astype(np.uint8), "label": labels}
    return tfr.write_shards(f"{folder}/images", [columns], batched=True, features={"image": tfr.Image()})


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    flags.add_argument("files", nargs="*", metavar="FILES")
    flags.add_argument("--checkpoint", type=Path, metavar="FILE", help="go on from this, if it exists")
    flags.add_argument("--stop-after", type=int, metavar="STEPS", help="save the checkpoint and stop")
    arguments = flags.parse_args()
    if arguments.stop_after and not arguments.checkpoint:
        flags.error("--stop-after needs --checkpoint")
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.files or draw_images(scratch), arguments.checkpoint, arguments.stop_after)
