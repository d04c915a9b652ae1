"""Small inputs that claim to be huge are refused by a process that may use only 2 GB."""

import struct
import subprocess
import sys
import zlib

import pytest

from tests import wire
from tests.payloads import encoded, noise, write

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")

# Without torch, whose builds for GPUs map more than the cap before they do anything.
PROGRAM = """
import os, resource, sys
os.environ["OPENBLAS_NUM_THREADS"] = "1"
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))
from torch_tfrecord.errors import BadRow
from torch_tfrecord.features import *
from torch_tfrecord.formats.example import ExampleDecoder
from torch_tfrecord.formats.tfrecord import read_records
from torch_tfrecord.formats.base import Request
from torch_tfrecord.records import Records
try:
    ExampleDecoder({"a": eval(sys.argv[2])}, False).decode(Records.of(list(read_records(sys.argv[1]))), Request())
except BadRow as bad:
    print(bad.cause)
"""


def png_that_claims(height, width):
    png = encoded(noise(2, 2, 3))
    header = b"IHDR" + struct.pack(">II", width, height) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


def jpeg_that_claims(height, width):
    jpeg = encoded(noise(8, 8, 3), "JPEG")
    at = jpeg.index(b"\xff\xc0") + 5
    return jpeg[:at] + struct.pack(">HH", height, width) + jpeg[at + 4 :]


def zeros_deflated(megabytes):
    stream = zlib.compressobj()
    first, more = (stream.compress(bytes(2**20)) + stream.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    return first + more * megabytes


def groups(depth):
    return wire.tag(7, wire.GROUP_START) * depth + wire.tag(7, wire.GROUP_END) * depth


CASES = {
    "png": (lambda: {"a": [png_that_claims(2**30, 2**30)]}, "Image()", "over the limit of 67108864 pixels"),
    "png, just over": (lambda: {"a": [png_that_claims(8193, 8192)]}, "Image(size=8)", "8193 by 8192"),
    "jpeg": (lambda: {"a": [jpeg_that_claims(65000, 65000)]}, "Image()", "over the limit"),
    "png at the limit": (lambda: {"a": [png_that_claims(8192, 8192)]}, "Image()", "damaged"),
    "zlib": (lambda: {"a": [zeros_deflated(3000)]}, "Deflated('uint8', -1)", "inflates past the limit"),
    "shape": (lambda: {"a": [b"x"], "n": [2**20]}, "Raw('uint8', ('n', 'n'))", "expected 1099511627776 bytes"),
    "groups": (lambda: wire.example({"a": [1]}) + groups(10**6), "Fixed('int64')", "not an Example"),
    "groups in a list": (
        lambda: wire.field(1, wire.entry(b"a", wire.field(3, groups(10**6)))),
        "Fixed('int64')",
        "not an Example",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_is_refused_under_the_cap(tmp_path, case):
    record, spec, message = CASES[case]
    command = [sys.executable, "-c", PROGRAM, write(tmp_path / "data", [record()]), spec]
    result = subprocess.run(command, capture_output=True, text=True)
    assert message in result.stdout, result.stderr
