"""Synthetic JPEGs that cost what ImageNet's do.

A sample of 500 of its training images averages 110 kB and 198,000 pixels. Of those, 76% are stored as 4:4:4, 21% as
4:2:0 and 2% as grey, and none is progressive. The shapes and the quality here are chosen to give the same averages.
"""

from __future__ import annotations

import functools
import io

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from benchmarks.tiny import sized

# Height and width, or the sampling of colour, and the share of the images that have it.
SHAPES = {
    (375, 500): 0.44,
    (333, 500): 0.2,
    (500, 375): 0.12,
    (500, 333): 0.06,
    (500, 500): 0.05,
    (240, 320): 0.06,
    (480, 640): 0.05,
    (768, 1024): 0.02,
}
SAMPLINGS = {"4:4:4": 0.76, "4:2:0": 0.21, "4:2:2": 0.01, "grey": 0.02}
QUALITY = 94
CANVAS = sized(2048, 1080)


def photograph(rng: np.random.Generator) -> tuple[bytes, NDArray[np.uint8]]:
    """A JPEG and its mean colour. Every crop has nearly that mean too, which lets the digest check a random one."""
    height, width = rng.choice(list(SHAPES), p=list(SHAPES.values()))
    sampling = rng.choice(list(SAMPLINGS), p=list(SAMPLINGS.values()))
    top, left = rng.integers(0, [CANVAS - height, CANVAS - width])
    texture = rng.uniform(6, 22) * _texture()[top : top + height, left : left + width]
    colour = rng.integers(70, 186, 3, np.uint8)
    file = io.BytesIO()
    picture = PIL.Image.fromarray(np.rint(texture + colour).clip(0, 255).astype(np.uint8))
    if sampling == "grey":
        picture.getchannel(0).save(file, "JPEG", quality=QUALITY)
        return file.getvalue(), colour[[0, 0, 0]]
    picture.save(file, "JPEG", quality=QUALITY, subsampling=str(sampling))
    return file.getvalue(), colour


@functools.cache
def _texture() -> NDArray[np.float32]:
    """Noise with the spectrum of photographs, less its slowest waves, which cost a decoder nothing."""
    frequency = np.hypot(np.fft.fftfreq(CANVAS)[:, None], np.fft.rfftfreq(CANVAS))
    noise = np.fft.rfft2(np.random.default_rng(0).standard_normal((4, CANVAS, CANVAS)))
    fields = np.fft.irfft2(noise * (frequency > 1 / 20) / np.maximum(frequency, 1 / 20) ** 1.3)
    texture = np.stack([fields[0] + 0.25 * field for field in fields[1:]], axis=2)
    return (texture / texture.std()).astype(np.float32)
