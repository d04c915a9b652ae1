"""Whether the C core may call the libjpeg-turbo that Pillow has loaded."""

from __future__ import annotations

import functools
import io
import os
import warnings

import numpy as np
import PIL._imaging
import PIL.Image
import PIL.PpmImagePlugin  # saving an image would import it, perhaps in one of our threads

from torch_tfrecord.features.images import pictures, windows
from torch_tfrecord.native import backend, core

_HEIGHT, _WIDTH = 56, 72  # so that the middle starts past the first block of 16 by 16


def link() -> bool:
    return backend() == "native" and core.link_libjpeg(os.fsencode(getattr(PIL._imaging, "__file__", "")))


@functools.cache
def agrees_with_pillow() -> bool:
    """The library's struct is declared by hand, and the library checks only its size. So known images are tried."""
    pattern = (np.arange(_HEIGHT * _WIDTH * 3) ** 2 % 251).astype(np.uint8).reshape(_HEIGHT, _WIDTH, 3)
    for progressive in (False, True):
        file = io.BytesIO()
        PIL.Image.fromarray(pattern).save(file, "JPEG", progressive=progressive)
        if not _decodes_alike(file.getbuffer()):
            cause = "The C core and Pillow decode a known JPEG differently, so Pillow decodes all of them, more slowly."
            warnings.warn(f"{cause} Pillow's own wheels have a libjpeg that suits.", RuntimeWarning, stacklevel=2)
            return False
    return True


def _decodes_alike(image: memoryview) -> bool:
    """Its size, the whole of it in colour and in grey, and a resized crop."""
    data, spans, sizes = (
        np.frombuffer(image, np.uint8),
        np.array([[0, len(image)]], np.int64),
        np.zeros((1, 2), np.int64),
    )
    core.jpeg_sizes(data, spans, sizes)
    if sizes.tolist() != [[_HEIGHT, _WIDTH]]:
        return False
    whole, middle = windows.whole(sizes), windows.central(sizes, (8, 8), 40)
    for mode, window in ("RGB", whole), ("L", whole), ("RGB", middle):
        expected = np.atleast_3d(pictures.through(pictures.in_mode(image, mode), window[0])).transpose(2, 0, 1)
        found, done = np.zeros(expected.shape, np.uint8), np.zeros(1, bool)
        core.decode_jpegs(data, spans, window, len(mode), found, done)
        if not (done[0] and np.array_equal(found, expected)):
            return False
    return True
