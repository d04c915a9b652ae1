"""The memory that kept tensors hold, and that is decoded ahead of the first sample."""

from __future__ import annotations

import gc
import io
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
import psutil
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from benchmarks.figures import make_parser, show, table
from benchmarks.processes import Hosts
from benchmarks.tiny import sized

RECORDS, IMAGE_BYTES, BATCH_SIZE = sized(8192, 128), 2**15, 64
SIDE, LARGE_IMAGES = sized((8192, 16), (64, 2))
FRAME, FRAMES, EPISODES = (3, 256, 256), sized(50, 2), sized(40, 2)


def png(shape: tuple[int, ...]) -> bytes:
    file = io.BytesIO()
    PIL.Image.new("RGB", shape[1:]).save(file, "PNG")
    return file.getvalue()


def resident() -> int:
    """Return this process's resident bytes. Pages of shared memory count only once they have been touched."""
    gc.collect()
    return psutil.Process().memory_info().rss


def held_by_kept(files: list[str], name: str, every: int, workers: int) -> tuple[int, int]:
    """Keep the tensor `name` of one batch in `every`. Return their bytes, and how much the process grows by that."""
    features = {"label": "int64", "image": tfr.Raw("uint8", (IMAGE_BYTES,))}
    loader = DataLoader(tfr.TFRecordDataset(files, features), BATCH_SIZE, num_workers=workers)

    def read(keep: bool) -> list:
        kept = []
        for number, batch in enumerate(loader):
            batch["image"].max()
            if keep and number % every == 0:
                kept.append(batch[name])
        return kept

    read(keep=False)  # the heap grows to the size that reading needs
    before = resident()
    kept = read(keep=True)
    return sum(tensor.nbytes for tensor in kept), max(resident() - before, 0)


def first_sample(files: list[str], spec: object, threads: int) -> int:
    return next(iter(tfr.TFRecordDataset(files, {"image": spec}, threads=threads)))["image"].nbytes


def mib(size: int) -> float:
    return round(size / 2**20, 1)


def main() -> None:
    options = make_parser("benchmarks.memory", __doc__).parse_args()
    from benchmarks import memory as this  # a host imports the functions by name

    with tempfile.TemporaryDirectory() as folder, Hosts() as hosts:
        samples = ({"label": n, "image": np.ones(IMAGE_BYTES, np.uint8)} for n in range(RECORDS))
        files, rows = tfr.write_shards(Path(folder, "small"), samples), []
        for title, name, every in ("Every batch's labels", "label", 1), ("Every fourth batch's images", "image", 4):
            for workers in 0, 2:
                tensor_bytes, held = hosts.call(this.__name__, this.held_by_kept, files, name, every, workers)
                rows.append([title, workers, mib(tensor_bytes), mib(held)])
        about = f"How much the process grows when it keeps some tensors of {RECORDS * IMAGE_BYTES >> 20} MiB of images."
        show(options, "memory.kept", about, table(["Kept", "Workers", "Own size, MiB", "Growth, MiB"], rows))

        large = tfr.write_shards(Path(folder, "large"), [{"image": png((3, SIDE, SIDE))}] * LARGE_IMAGES)
        episodes = tfr.write_shards(Path(folder, "episodes"), [{"image": [png(FRAME)] * FRAMES}] * EPISODES)
        rows = []
        for title, files, spec in [
            (f"{LARGE_IMAGES} PNGs of {SIDE} by {SIDE}", large, tfr.Image()),
            (f"{EPISODES} episodes of {FRAMES} frames", episodes, tfr.VarLen(tfr.Image())),
        ]:
            for threads in 0, 2:
                tensor_bytes, memory = hosts.watch(this.__name__, this.first_sample, files, spec, threads)
                rows.append([title, threads, mib(tensor_bytes), mib(memory.growth)])
        header = ["The first sample of", "Threads", "Own size, MiB", "Peak growth, MiB"]
        show(options, "memory.first", "How much the process grows to give its first sample.", table(header, rows))


if __name__ == "__main__":
    main()
