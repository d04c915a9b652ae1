"""Every CPU path that this machine has. The core chooses one as it loads, so each runs in a process of its own."""

import functools
import os
import subprocess
import sys

import pytest

from tests.fuzz.sanitizers import ROOT
from tests.fuzz.test_fuzzer import takes_long_lengths
from torch_tfrecord.native import CPU_PATHS

pytest.importorskip("torch_tfrecord.native._core", reason="the C core is not built")


def python(path, *arguments):
    variables = os.environ | {"TORCH_TFRECORD_CPU": path}
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=variables, capture_output=True, text=True)


@functools.cache
def best_path():
    return python("", "-m", "tests.fuzz.seeded").stdout.strip()


@pytest.fixture(params=CPU_PATHS)
def path(request):
    if CPU_PATHS.index(request.param) > CPU_PATHS.index(best_path()):
        pytest.skip(f"this CPU's best path is {best_path()}")
    return request.param


def test_a_path_agrees_with_the_reference(path):
    targets = ["frames=200", "cells=100", "copies=100", "jpegs=150", "native_reader=30"]
    targets += [] if takes_long_lengths() else ["examples=80", "batches=60"]
    result = python(path, "-m", "tests.fuzz.seeded", *targets)
    assert (result.returncode, result.stdout.strip()) == (0, path), result.stderr


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
@pytest.mark.parametrize("ceiling", ["portable", "avx512"])
def test_the_parsers_load_at_most_64_bytes_past_a_record(ceiling):
    result = python(ceiling, "-X", "faulthandler", "-m", "tests.fuzz.fences", "100")
    assert result.returncode == 0, result.stderr


def test_an_unknown_path_is_an_error_at_import():
    error = python("sse2", "-c", "import torch_tfrecord.native").stderr
    assert "ValueError: TORCH_TFRECORD_CPU must be unset or one of portable, sse4, avx2, avx512, not 'sse2'." in error
