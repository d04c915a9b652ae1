"""Convert MNIST's idx files to TFRecord shards, and train a fully connected network on them.

python examples/train_mnist.py --data mnist
"""

import argparse
import pathlib
import random
import struct
import tempfile

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import nn

import torch_tfrecord as tfr
from torch_tfrecord.writing.converters import convert_mnist

FEATURES = {"image_raw": tfr.Raw("uint8", ("height", "width", "depth"), to="float32"), "label": "int64"}


def open_datasets(data, scratch):
    shards = convert_mnist(data, scratch)
    if len(shards) == 2:
        train_set = tfr.TFRecordDataset(shards["train"], FEATURES, min_after_dequeue=1000)
        return train_set, tfr.TFRecordDataset(shards["test"], FEATURES)
    print("There is only one split, so its last fifth is held out.")
    dataset = tfr.TFRecordDataset(scratch, FEATURES, min_after_dequeue=1000)
    return dataset.subset(0, 0.8), dataset.subset(0.8, 1)


def draw_digits(folder):
    """Printed digits, moved and turned a little, as idx files."""
    font = ImageFont.load_default(22)
    for stem, count in ("train", 4000), ("t10k", 500):
        labels, pixels = random.choices(range(10), k=count), []
        for label in labels:
            image = Image.new("L", (28, 28))
            ImageDraw.Draw(image).text((random.randint(6, 10), random.randint(-1, 3)), str(label), 255, font)
            pixels.append(image.rotate(random.uniform(-20, 20)).tobytes())
        header = struct.pack(">4I", 0x803, count, 28, 28)
        pathlib.Path(folder, f"{stem}-images-idx3-ubyte").write_bytes(header + b"".join(pixels))
        pathlib.Path(folder, f"{stem}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, count) + bytes(labels))
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="the folder with train-images-idx3-ubyte.gz and the rest; it is only read")
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.data is None:
            print("No --data, so these digits are synthetic. For the real ones, pass the folder of MNIST's idx files.")
        train_set, test_set = open_datasets(arguments.data or draw_digits(scratch), scratch)
        layers = nn.Linear(28 * 28, 128), nn.ReLU(), nn.Linear(128, 32), nn.ReLU(), nn.Linear(32, 10)
        model = nn.Sequential(nn.Flatten(), *layers)
        optimizer = torch.optim.Adam(model.parameters(), 0.003)
        for epoch in range(arguments.epochs):
            for batch in tfr.DataLoader(train_set, batch_size=100):
                loss = nn.functional.cross_entropy(model(batch["image_raw"] / 255), batch["label"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            print(f"epoch {epoch + 1}/{arguments.epochs}: loss {loss.item():.3f}")
        with torch.no_grad():
            batches = tfr.DataLoader(test_set, batch_size=500)
            hits = torch.cat([model(batch["image_raw"] / 255).argmax(1) == batch["label"] for batch in batches])
        print(f"test accuracy {hits.float().mean():.3f}")


if __name__ == "__main__":
    try:
        main()
    except tfr.DataError as error:
        raise SystemExit(f"error: {error}") from None
