"""Classify ImageNet's TFRecords, cropped, flipped and distorted to 299 by 299.

python examples/train_imagenet.py --data imagenet --workers 8
torchrun --nproc-per-node 2 examples/train_imagenet.py --checkpoints runs/imagenet

The folder holds train-* and validation-*, with a JPEG in "image/encoded" and 1 to 1000 in "image/class/label".
"""

import io
import random

import job
import torch
from PIL import Image, ImageDraw
from torch import nn
from torchvision.transforms import v2

import torch_tfrecord as tfr

IMAGE, LABEL = "image/encoded", "image/class/label"
BATCH_SIZE = 100 // job.WORLD_SIZE


def training_loader(folder, workers):
    """The buffer holds JPEG bytes, and only the part of an image that its crop needs is decoded."""
    features = {IMAGE: tfr.RandomResizedCrop(299, flip=True), LABEL: "int64"}
    crops = tfr.TFRecordDataset(f"{folder}/train-*", features, min_after_dequeue=10_000)
    # torchvision takes a sample's first tensor for the image. With seed_globals, a resume repeats its choices.
    distorted = crops.map(v2.ColorJitter(brightness=0.125, contrast=0.3, saturation=0.5), seed_globals=True)
    # A worker that is forked after a gloo collective can hang.
    spawned = {"multiprocessing_context": "spawn", "persistent_workers": True} if workers else {}
    return tfr.DataLoader(distorted, BATCH_SIZE, num_workers=workers, **spawned)


def validation_loader(folder):
    """No Python code runs for each image, so threads are enough. No record is repeated to make the ranks even."""
    features = {IMAGE: tfr.CenterCrop(299, resize=342), LABEL: "int64"}
    return tfr.DataLoader(tfr.TFRecordDataset(f"{folder}/validation-*", features, remainder="keep"), 100)


def network(classes):
    layers = []
    for inputs, outputs, stride in (3, 16, 8), (16, 32, 2), (32, 64, 2):
        layers += [nn.Conv2d(inputs, outputs, max(stride, 3), stride), nn.GroupNorm(4, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def loss_of(model, batch):
    return nn.functional.cross_entropy(model(batch[IMAGE] / 255 - 0.5), batch[LABEL])


@torch.no_grad()
def evaluate(model, loader):
    counts = torch.zeros(2, dtype=torch.int64, device=job.DEVICE)
    for batch in map(job.on_device, loader):
        counts[0] += (model(batch[IMAGE] / 255 - 0.5).argmax(1) == batch[LABEL]).sum()
        counts[1] += len(batch[LABEL])
    right, images = job.total(counts).tolist()
    job.say(f"validation on {images} images: {loader.stats()}")
    job.say(f"test accuracy {right / images:.3f}")


def draw_images(folder):
    """A disc of its class's colour on grey, in an image of any size. Every rank makes the same ones."""
    rng = random.Random(0)

    def record():
        label, colour = rng.choice([(1, "red"), (2, "green"), (3, "blue")])
        image = Image.new("RGB", (rng.randint(40, 160), rng.randint(40, 160)), (rng.randrange(256),) * 3)
        ImageDraw.Draw(image).ellipse((rng.randint(0, 15), rng.randint(0, 15), *image.size), colour)
        image.save(encoded := io.BytesIO(), "JPEG")
        return {IMAGE: encoded.getvalue(), LABEL: label}

    for split, count in ("train", 300), ("validation", 75):
        tfr.write_shards(folder / split, [record() for _ in range(count)], num_shards=4)
    return folder


def main(arguments, scratch):
    folder = arguments.data or draw_images(scratch)
    model = network(classes=1001 if arguments.data else 4)  # class 0 is the background, which no record has
    job.train("imagenet", model, loss_of, training_loader(folder, arguments.workers), arguments)
    evaluate(model, validation_loader(folder))


if __name__ == "__main__":
    flags = job.parser(__doc__, epochs=3)
    flags.add_argument("--data", help="the folder or URL of the shards; it is only read")
    flags.add_argument("--workers", type=int, default=0, help="processes that crop and distort, on each rank")
    job.run(main, flags)
