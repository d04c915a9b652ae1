"""Teach a robot arm its next actions from its last camera frames, on a mix of RLDS datasets.

python examples/train_robot.py --data bridge_dataset my_kitchen
python examples/train_robot.py --data bridge_dataset my_kitchen --weights 3 1 --windows 1000000
torchrun --nproc-per-node 2 examples/train_robot.py --checkpoints runs/robot

--data names TFDS folders. A record is an episode, with 7 floats a step in "steps/action" and images in
"steps/observation".
"""

import functools
import io
import json

import job
import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

import torch_tfrecord as tfr

HISTORY, HORIZON = 2, 4  # the frames that the policy sees, and the actions that it gives
ACTION, SIZE, SHIFT = "steps/action", 64, 4


def windows_of(episode, camera):
    for now in range(HISTORY, len(episode[ACTION]) - HORIZON + 2):
        yield {"frames": episode[camera][now - HISTORY : now], "actions": episode[ACTION][now - 1 : now - 1 + HORIZON]}


def decode_and_shift(window, rng):
    """Decodes a window's frames, and shifts them all by the same random offset."""
    frames = torch.stack([tfr.decode_image(frame, size=SIZE + SHIFT) for frame in window["frames"]])
    top, left = rng.integers(SHIFT + 1, size=2)
    return {"frames": frames[..., top : top + SIZE, left : left + SIZE], "actions": window["actions"]}


def training_loader(folders, splits, weights, camera, windows):
    """Frames stay encoded until they have left the shuffle buffer.

    Without weights an epoch has every window once. Weights count windows, not episodes.
    """
    features = {camera: tfr.VarLen("bytes"), ACTION: tfr.VarLen("float32", (7,))}
    sources = []
    for folder, split in zip(folders, splits, strict=True):
        episodes = tfr.TFRecordDataset(folder, features, split=split, min_after_dequeue=16, threads=2)
        sources.append(episodes.flat_map(functools.partial(windows_of, camera=camera)).shuffle(1000))
    mixed = tfr.mix(sources, weights, epoch_size=windows)
    return tfr.DataLoader(mixed.map(decode_and_shift, rng=True), batch_size=32 // job.WORLD_SIZE)


def policy():
    seeing = nn.Conv2d(3 * HISTORY, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 16, 4, 4), nn.ReLU(), nn.Flatten()
    acting = nn.Linear(16 * (SIZE // 16) ** 2, HORIZON * 7), nn.Unflatten(1, (HORIZON, 7))
    return nn.Sequential(nn.Flatten(1, 2), *seeing, *acting)


def loss_of(model, batch):
    return nn.functional.l1_loss(model(batch["frames"] / 255), batch["actions"])


def draw_episodes(folder, colour, count, camera):
    """A TFDS folder of episodes in which a disc is steered to the middle. Every rank makes the same one."""
    rng = np.random.default_rng(count)

    def frame(place):
        image, (x, y) = Image.new("RGB", (96, 96)), 48 + 40 * place
        ImageDraw.Draw(image).ellipse((x - 12, y - 12, x + 12, y + 12), colour)
        image.save(encoded := io.BytesIO(), "JPEG")
        return encoded.getvalue()

    def episode():
        places = rng.uniform(-1, 1, 2) * 0.95 ** np.arange(rng.integers(8, 20))[:, None]
        return {camera: [frame(place) for place in places], ACTION: np.pad(-places, [(0, 0), (0, 5)]).ravel().tolist()}

    folder.mkdir()
    with tfr.TFRecordWriter(folder / "arm-train.tfrecord-00000-of-00001") as writer:
        for _ in range(count):
            writer.write(episode())
    splits = [{"name": "train", "shardLengths": [str(count)]}]
    (folder / "dataset_info.json").write_text(json.dumps({"name": "arm", "splits": splits}))
    return folder


def main(arguments, scratch):
    camera, folders = f"steps/observation/{arguments.camera}", arguments.data
    if folders is None:
        folders = [draw_episodes(scratch / colour, colour, n, camera) for colour, n in [("red", 60), ("yellow", 20)]]
    splits, weights = arguments.splits or ["train"] * len(folders), arguments.weights
    if not len(folders) == len(splits) == len(weights or folders):
        raise SystemExit(f"error: --splits and --weights need a value for each of the {len(folders)} folders")
    if weights and not arguments.windows:
        raise SystemExit("error: folders that are mixed by --weights cycle without end, so they need --windows")
    loader = training_loader(folders, splits, weights, camera, arguments.windows)
    job.train("robot", policy(), loss_of, loader, arguments)


if __name__ == "__main__":
    flags = job.parser(__doc__, epochs=2)
    flags.add_argument("--data", nargs="+", metavar="FOLDER", help="they are only read")
    flags.add_argument("--splits", nargs="+", help="one for each folder, such as train[:90%%]; by default train")
    flags.add_argument("--weights", nargs="+", type=float, help="one for each folder; by default their sizes")
    flags.add_argument("--camera", default="image_0", help="the name under steps/observation")
    flags.add_argument("--windows", type=int, help="in an epoch, over all ranks; by default all, once")
    job.run(main, flags)
