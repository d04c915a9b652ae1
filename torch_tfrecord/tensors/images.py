"""Decoding one image outside a dataset."""

from __future__ import annotations

import torch

from torch_tfrecord.errors import BadRow
from torch_tfrecord.features.image_decoding import decode_one
from torch_tfrecord.features.images import Image


def decode_image(data: bytes, mode: str | None = "RGB", size: int | tuple[int, int] | None = None) -> torch.Tensor:
    """What `Image(mode, size)` makes of one encoded image: uint8 `[C, H, W]`.

    steps.shuffle(20_000).map(lambda step: {**step, "image": decode_image(step["image"])})
    """
    spec = Image(mode, size)
    try:
        return torch.from_numpy(decode_one(data, spec.mode, spec.size))
    except BadRow as bad:
        raise bad.kind(bad.cause) from None
