"""Train on images of different sizes, which background threads crop, flip and distort to 299 by 299.

python examples/train_images.py --data photos    # photos/cat/1.jpg, photos/dog/1.jpg, ...
"""

import argparse
import pathlib
import random
import tempfile

import torch
from PIL import Image, ImageDraw
from torch import nn
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from torch_tfrecord.writing.converters import convert_images

SIZE = 299
FEATURES = {"image": tfr.Raw("uint8", ("height", "width", "channels")), "label": "int64"}


def resize(pixels):
    """From uint8 [H, W, 3] to floats from 0 to 1, [3, SIZE, SIZE]."""
    return nn.functional.interpolate(pixels.permute(2, 0, 1)[None] / 255, SIZE, mode="bilinear", antialias=True)[0]


def distort(sample):
    """Runs after the shuffle, so the buffer holds 10,000 records and not 10,000 times 1 MB of floats."""
    pixels = sample["image"]
    for axis in 0, 1:
        length = max(round(pixels.shape[axis] * random.uniform(0.6, 1)), 1)
        pixels = pixels.narrow(axis, random.randint(0, pixels.shape[axis] - length), length)
    image = resize(pixels.flip(1) if random.random() < 0.5 else pixels)
    image = image.mean(0).lerp(image, random.uniform(0.5, 1.5))  # saturation
    image = image.mean().lerp(image, random.uniform(0.7, 1.3))  # contrast
    return {"image": image.add_(random.uniform(-0.1, 0.1)).clamp_(0, 1), "label": sample["label"]}  # and brightness


def only_resize(sample):
    return {"image": resize(sample["image"]), "label": sample["label"]}


def network(classes):
    layers = []
    for inputs, outputs, stride in (3, 16, 8), (16, 32, 2), (32, 64, 2):
        layers += [nn.Conv2d(inputs, outputs, max(stride, 3), stride), nn.GroupNorm(4, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def draw_images(folder):
    """A disc of its class's colour on grey, in an image of any size."""
    for colour in "red", "green", "blue":
        pathlib.Path(folder, colour).mkdir(parents=True)
        for number in range(125):
            image = Image.new("RGB", (random.randint(40, 160), random.randint(40, 160)), (random.randrange(256),) * 3)
            ImageDraw.Draw(image).ellipse((random.randint(0, 15), random.randint(0, 15), *image.size), colour)
            image.save(pathlib.Path(folder, colour, f"{number}.jpg"))
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="a folder that holds a folder of images for each class; it is only read")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    random.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.data is None:
            print("No --data, so these images are synthetic. For your own, pass a folder with a folder for each class.")
        shards = convert_images(arguments.data or draw_images(f"{scratch}/drawn"), scratch, raw=True)["data"]
        classes = 1 + max(int(sample["label"]) for sample in tfr.TFRecordDataset(shards, {"label": "int64"}))
        options = {"batch_size": 100, "threads": arguments.threads}
        # The converter stores the images in a shuffled order, so the last fifth holds every class.
        train_set = tfr.TFRecordDataset(shards, FEATURES, min_after_dequeue=10_000, transform=distort, **options)
        test_set = tfr.TFRecordDataset(shards, FEATURES, transform=only_resize, **options)
        train_set, test_set = train_set.subset(0, 0.8), test_set.subset(0.8, 1)
        model = network(classes).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for epoch in range(arguments.epochs):
            for batch in DataLoader(train_set, batch_size=None):
                loss = nn.functional.cross_entropy(model(batch["image"].to(device) - 0.5), batch["label"].to(device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                print(f"epoch {epoch + 1}/{arguments.epochs}: {list(batch['image'].shape)}, loss {loss.item():.3f}")
        with torch.no_grad():
            batches = DataLoader(test_set, batch_size=None)
            hits = [model(batch["image"].to(device) - 0.5).argmax(1).cpu() == batch["label"] for batch in batches]
        print(f"test accuracy {torch.cat(hits).float().mean():.3f}" if hits else "too few images to hold any out")


if __name__ == "__main__":
    try:
        main()
    except tfr.DataError as error:
        raise SystemExit(f"error: {error}") from None
