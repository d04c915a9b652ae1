import shutil
import subprocess

import pytest

from tests.fuzz.sanitizers import SOURCE

COMPILER = "aarch64-linux-gnu-gcc"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which(COMPILER), reason="needs Debian's gcc-aarch64-linux-gnu")
def test_the_core_compiles_and_links_for_arm64(tmp_path):
    # The bindings hold nothing that depends on the CPU, and would need the headers of an ARM64 Python.
    sources = [path for path in sorted(SOURCE.glob("*.c")) if '#include "binding.h"' not in path.read_text()]
    library = tmp_path / "core.so"
    flags = ["-O1", "-shared", "-fPIC", "-Werror", "-Wl,--no-undefined"]
    result = subprocess.run([COMPILER, *flags, *sources, "-lm", "-o", library], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    listing = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", library], text=True)
    assert "crc32cx" in listing, "the checksum has lost its instruction"
