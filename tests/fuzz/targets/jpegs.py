"""JPEGs cropped and resized in the C core, against the decoding in Python that any other image gets."""

import io
import os

import numpy as np
import PIL.Image

from tests.fuzz.tools import exact, mutate
from torch_tfrecord.features import image_files
from torch_tfrecord.features.images import KEPT

_WILD = (-1, 0, -(2**63), 2**31, 2**62, 2**63 - 1)


def _axis(rng, side, only_cut):
    start = rng.randrange(side)
    length = rng.randint(1, side - start)
    resized = length if only_cut else rng.randint(1, 70)
    offset = rng.randrange(resized)
    return [start, length, resized, offset, rng.randint(1, resized - offset), 0]


def generate(rng):
    longest, mode = rng.choice((4, 30, 90)), rng.choice(("RGB", "RGB", "RGB", "L"))
    height, width = rng.randint(1, longest), rng.randint(1, longest)
    file = io.BytesIO()
    PIL.Image.frombytes(mode, (width, height), rng.randbytes(height * width * len(mode))).save(
        file, "JPEG", subsampling=rng.randrange(3), progressive=rng.random() < 0.3, restart_marker_rows=rng.randrange(2)
    )
    only_cut, sound = rng.random() < 0.3, rng.random() < 0.6
    window = [_axis(rng, height, only_cut), _axis(rng, width, only_cut)]
    window[1][-1] = rng.randrange(2)
    if not sound and rng.random() < 0.3:
        rng.choice(window)[rng.randrange(KEPT)] = rng.choice((*_WILD, height, width))
    jpeg = file.getvalue() if sound else mutate(rng, file.getvalue(), b"\0\1\2\x11\x22\x41\xc0\xc2\xd0\xd9\xda\xff")
    return jpeg, window, rng.choice(("RGB", "L")), sound


def check(native, jpeg, listed, mode, sound):
    if not native.link_libjpeg(os.fsencode(PIL.Image.core.__file__)):
        return sound
    data, spans, window = exact(jpeg), np.array([[0, len(jpeg)]]), np.array(listed)
    sizes, done = np.zeros((1, 2), np.int64), np.zeros(1, bool)
    native.jpeg_sizes(data, spans, sizes)
    if sizes.prod() > 2**22:
        return False
    planes = np.zeros((len(mode), *window[:, KEPT]), np.uint8)
    native.decode_jpegs(data, spans, window, len(mode), planes, done)
    assert done[0] or not sound, "a sound JPEG was left to Python"
    if not done[0]:
        return False
    try:
        picture = image_files.in_mode(memoryview(jpeg), mode)
        expected = np.atleast_3d(image_files.apply_window(picture, window)).transpose(2, 0, 1)
    except image_files.DAMAGE:
        assert not sound  # the C core stops after its window, so it may take an image whose later bytes are bad
        return False
    assert sizes[0].tolist() == [picture.height, picture.width] and np.array_equal(planes, expected), (
        "the back ends differ"
    )
    return True
