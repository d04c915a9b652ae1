"""Convert CIFAR-10 to TFRecord shards, and train a small convolutional network on them.

python examples/train_cifar10.py --data cifar-10-batches-bin --epochs 6
torchrun --nproc-per-node 2 examples/train_cifar10.py --data cifar-10-batches-bin
"""

import argparse
import glob
import os
import tempfile

import torch
import torch.distributed as dist
from torch import nn
from tqdm import tqdm

import torch_tfrecord as tfr
from torch_tfrecord.writing.converters import convert_cifar10

RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
DEVICE = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
BATCH_SIZE = 64  # over all ranks
SYNTHETIC = """No --data, so these images are synthetic. For the real ones, unpack the binary version from
https://www.cs.toronto.edu/~kriz/cifar.html and pass --data cifar-10-batches-bin."""


def open_datasets(data, scratch, direct):
    """Each rank gets its own share of the records. Batches hold uint8 [B, 3, 32, 32] and int64 [B]."""
    training = {"min_after_dequeue": 10_000, "batch_size": BATCH_SIZE // WORLD_SIZE, "drop_last": True}
    training |= {"batch_transform": augment, "threads": 1}
    testing = {"batch_size": 250, "remainder": "keep"}  # no record is repeated to make the ranks even
    if direct:
        features, folder = (
            {"label": tfr.Raw("uint8", to="int64"), "image": tfr.Raw("uint8", (3, 32, 32))},
            glob.escape(data),
        )
        return (
            tfr.FixedLengthDataset(f"{folder}/data_batch_*.bin", features, **training),
            tfr.FixedLengthDataset(f"{folder}/test_batch.bin", features, **testing),
        )
    shards = convert_cifar10(data, scratch)
    features = {"image": tfr.Raw("uint8", (3, 32, 32)), "label": "int64"}
    return (
        tfr.TFRecordDataset(shards["train"], features, **training),
        tfr.TFRecordDataset(shards["test"], features, **testing),
    )


def augment(batch):
    """Shift each image by up to two pixels, and mirror half of them."""
    count = len(batch["image"])
    crops = nn.functional.pad(batch["image"], (2, 2, 2, 2), value=128).unfold(2, 32, 1).unfold(3, 32, 1)
    images = crops[torch.arange(count), :, torch.randint(5, (count,)), torch.randint(5, (count,))]
    return {**batch, "image": torch.where(torch.rand(count, 1, 1, 1) < 0.5, images.flip(3), images)}


def network():
    def convolution(inputs, outputs, *pooling):
        return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), *pooling, nn.BatchNorm2d(outputs), nn.ReLU()

    layers = []
    for inputs, outputs in (3, 32), (32, 64), (64, 128):
        layers += [*convolution(inputs, outputs, nn.MaxPool2d(2)), *convolution(outputs, outputs)]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    return model.to(DEVICE, memory_format=torch.channels_last)


def loader_of(dataset):
    """For a GPU, batches are pinned, so that the copy does not block."""
    return tfr.DataLoader(dataset, batch_size=None, pin_memory=DEVICE.type == "cuda")


def batches(loader):
    """Images and labels on the device."""
    for batch in loader:
        yield batch["image"].to(DEVICE, non_blocking=True), batch["label"].to(DEVICE, non_blocking=True)


def normalise(images):
    return images.to(torch.float32, memory_format=torch.channels_last) / 64 - 2


def train(model, dataset, epochs):
    model = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, epochs * len(dataset), anneal_strategy="linear")
    loader = loader_of(dataset)
    for epoch in range(epochs):
        loader.set_epoch(epoch)
        label, total = f"epoch {epoch + 1}/{epochs}", 0.0
        for images, labels in tqdm(batches(loader), label, len(loader), leave=False, disable=RANK > 0 or None):
            loss = nn.functional.cross_entropy(model(normalise(images)), labels, label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.detach()
        stats = loader.stats()
        timing = f"{stats['seconds']:.0f} s, waited for data {stats['waiting']:.1%} of the time"
        say(f"{label}: loss {total / stats['batches']:.3f}, {timing}")


@torch.no_grad()
def accuracy(model, dataset):
    model.eval()
    counts = torch.zeros(2, device=DEVICE)
    for images, labels in batches(loader_of(dataset)):
        counts[0] += (model(normalise(images)).argmax(1) == labels).sum()
        counts[1] += len(labels)
    if dist.is_initialized():
        dist.all_reduce(counts)
    return float(counts[0] / counts[1])


def draw_images(folder):
    """Noisy stripes of five widths and two directions, in CIFAR-10's format. Every rank makes the same ones."""
    for name, count in ("data_batch_1.bin", 960), ("test_batch.bin", 500):
        labels = torch.randint(10, (count, 1, 1, 1))
        across = torch.where(labels < 5, torch.arange(32), torch.arange(32)[:, None])
        stripes = torch.sin(across * (labels % 5 + 1) * 0.3 + 6.3 * torch.rand(count, 1, 1, 1))
        images = 128 + 30 * torch.rand(count, 3, 1, 1) * stripes + 40 * torch.randn(count, 3, 32, 32)
        records = torch.cat([labels.flatten(1), images.clamp(0, 255).flatten(1)], dim=1)
        records.byte().numpy().tofile(os.path.join(folder, name))
    return folder


def say(text):
    if RANK == 0:
        print(text, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="the folder with data_batch_*.bin and test_batch.bin; it is only read")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--direct", action="store_true", help="read the binary files with FixedLengthDataset")
    arguments = parser.parse_args()
    if arguments.epochs < 1:
        parser.error("--epochs must be 1 or more")
    if DEVICE.type == "cuda":
        torch.cuda.set_device(DEVICE)
    if WORLD_SIZE > 1:
        dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.data is None:
            say(SYNTHETIC)
        train_set, test_set = open_datasets(arguments.data or draw_images(scratch), scratch, arguments.direct)
        say(f"training on {DEVICE}: {WORLD_SIZE} x {len(train_set)} steps an epoch, {tfr.backend()} back end")
        model = network()
        torch.manual_seed(RANK)  # each rank augments in its own way
        train(model, train_set, arguments.epochs)
        say(f"test accuracy {accuracy(model, test_set):.3f}")
    if dist.is_initialized():
        dist.barrier()  # without it, gloo can abort the process at exit
        dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except tfr.DataError as error:
        raise SystemExit(f"error: {error}") from None
