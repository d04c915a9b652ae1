"""On ARM64, as under `make test-arm64`: the other tests would pass even if the checksum had lost its instruction."""

import ctypes
import platform

import numpy as np
import pytest

from tests.native.test_cpu_paths import best_path

pytestmark = pytest.mark.skipif(platform.machine() != "aarch64", reason="this is not Linux on ARM64")
AT_HWCAP, HWCAP_CRC32 = 16, 1 << 7
CRC32CX, REGISTERS = 0x9AC05C00, 0x001F03FF


def test_the_core_holds_the_crc_instruction():
    core = pytest.importorskip("torch_tfrecord.native._core", reason="the C core is not built")
    words = np.fromfile(core.__file__, "<u4")
    assert CRC32CX | REGISTERS in words | REGISTERS


def test_the_core_chooses_the_crc_instruction_if_the_cpu_has_it():
    has_it = ctypes.CDLL(None).getauxval(AT_HWCAP) & HWCAP_CRC32
    assert best_path() == ("sse4" if has_it else "portable")
