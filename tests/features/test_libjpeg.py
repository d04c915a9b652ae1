"""The C core uses the libjpeg that Pillow has loaded only if the two give the same pixels."""

import subprocess
import sys

import pytest

import torch_tfrecord as tfr
from tests.conftest import ROOT

# Each fault is tried in a child of its own, since the library is checked once in a process.
PROGRAM = """
import io, os, warnings
import numpy as np, PIL.Image
import torch_tfrecord as tfr
from torch_tfrecord.native import core

decode_image, decode_jpegs, jpeg_sizes = tfr.decode_image, core.decode_jpegs, core.jpeg_sizes
file = io.BytesIO()
PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)).save(file, "JPEG")
expected = np.asarray(PIL.Image.open(file)).transpose(2, 0, 1)

def other_colours(data, spans, windows, channels, out, done):
    decode_jpegs(data, spans, windows, channels, out, done)
    out[...] = out[..., ::-1, :, :].copy()

def other_sizes(data, spans, sizes):
    jpeg_sizes(data, spans, sizes)
    sizes[:] = sizes[:, ::-1].copy()

for name, function in ("decode_jpegs", decode_jpegs), ("decode_jpegs", other_colours), ("jpeg_sizes", other_sizes):
    if os.fork() == 0:
        setattr(core, name, function)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            right = [np.array_equal(decode_image(file.getvalue()).numpy(), expected) for _ in range(2)]
        print(all(right), sum("more slowly" in str(warning.message) for warning in caught), flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.mark.skipif(tfr.backend() != "native" or sys.platform == "win32", reason="the C core does not use libjpeg")
def test_pillow_decodes_where_the_library_gives_other_pixels_or_sizes():
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["True 0", "True 1", "True 1"], done.stderr
