"""Every benchmark runs once at a tiny size, so that none can break unseen."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

from tests.conftest import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")]

PROGRAMS = sorted(path.stem for path in ROOT.glob("benchmarks/*.py") if '__name__ == "__main__"' in path.read_text())
ARGUMENTS = {"mixing": ["{folder}"], "startup": ["--shards", "50", "--runs", "1"]}
TABLE = re.compile(r"^\|( ?--- ?\|)+\n\|.*\d", re.MULTILINE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The data folder, with a few images in CIFAR-10's format and a compiler that does not spend time on optimising."""
    folder = tmp_path_factory.mktemp("benchmarks")
    for name, count in ("data_batch_1.bin", 64), ("test_batch.bin", 10):
        (np.arange(count, dtype=np.uint8) % 10).repeat(1 + 3072).tofile(folder / name)
    (folder / "cc").write_text('#!/bin/sh\nexec cc "$@" -O0 -g0\n')
    (folder / "cc").chmod(0o755)
    return folder


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_benchmark_prints_its_table(program, folder):
    arguments = [argument.format(folder=folder) for argument in ARGUMENTS.get(program, [])]
    command = [sys.executable, "-m", f"benchmarks.{program}".removesuffix(".__main__"), *arguments]
    variables = {"TORCH_TFRECORD_BENCH_TINY": "1", "TORCH_TFRECORD_BENCH_DATA": str(folder), "CC": str(folder / "cc")}
    result = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert TABLE.search(result.stdout), result.stdout
