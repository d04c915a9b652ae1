"""The resize that CPUs without AVX2 run, built here so that every machine tests it."""

import ctypes
import os
import random
import shutil
import subprocess

import numpy as np
import PIL.Image
import pytest

from tests.fuzz.sanitizers import SOURCE
from tests.fuzz.targets import jpegs
from torch_tfrecord.features import image_files
from torch_tfrecord.features.image_decoding import KEPT


class Bytes(ctypes.Structure):
    _fields_ = (("at", ctypes.c_void_p), ("end", ctypes.c_void_p))


class Window(ctypes.Structure):
    _fields_ = (("axes", ctypes.c_int64 * 12),)


@pytest.mark.skipif(not shutil.which("gcc"), reason="there is no gcc")
def test_the_portable_loops_give_pillows_pixels(tmp_path):
    sources = [path for path in SOURCE.glob("*.c") if '"binding.h"' not in path.read_text()]
    subprocess.run(["gcc", "-shared", "-fPIC", "-DPORTABLE_RESAMPLE", *sources, "-o", tmp_path / "a.so"], check=True)
    library = ctypes.CDLL(str(tmp_path / "a.so"))
    library.link_libjpeg.restype = library.decode_jpeg.restype = ctypes.c_bool
    library.decode_jpeg.argtypes = Bytes, Window, ctypes.c_size_t, ctypes.c_void_p
    if not library.link_libjpeg(os.fsencode(PIL.Image.core.__file__)):
        pytest.skip("this Pillow does not export its libjpeg-turbo")
    rng = random.Random(0)
    for jpeg, listed, mode, sound in (jpegs.generate(rng) for _ in range(300)):
        if sound:
            data, window = np.frombuffer(jpeg, np.uint8), np.array(listed)
            planes = np.zeros((len(mode), *window[:, KEPT]), np.uint8)
            image = Bytes(data.ctypes.data, data.ctypes.data + len(data))
            assert library.decode_jpeg(image, Window.from_buffer(window), len(mode), planes.ctypes.data)
            expected = image_files.apply_window(image_files.in_mode(memoryview(jpeg), mode), window)
            assert np.array_equal(planes, np.atleast_3d(expected).transpose(2, 0, 1))
