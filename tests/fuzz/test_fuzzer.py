"""The fuzzer can fail: faults planted in a copy of the C core are found."""

import random
import re
import shutil
import subprocess
import sys

import pytest
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError

from tests.fuzz.sanitizers import ROOT, SOURCE, NoSanitizers, runtime
from tests.fuzz.targets import TARGETS

FAULTS = {
    "overread": ("examples", "wire.h", "readable - run.at >= 8", "readable - run.at >= 1", "READ of size 8"),
    "wrong answer": ("frames", "framing.c", "if (check && masked", "if (!check && masked", "the back ends differ"),
    "freed slot": (
        "pipeline",
        "pipeline.c",
        "pack(batch);",
        "(slots_give_back(batch->records, 1), pack(batch));",
        "use-after-poison",
    ),
}


def takes_long_lengths():
    try:
        Empty.FromString(b"\x0a\x80\x80\x80\x80\x80\x00")
    except DecodeError:
        return False
    return True


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_makes_valid_inputs_and_finds_nothing_in_the_installed_core(name):
    native = pytest.importorskip("torch_tfrecord.native._core", reason="the C core is not built")
    if name == "examples" and takes_long_lengths():
        pytest.skip("this protobuf takes lengths of over five bytes, which later ones and the C core call malformed")
    target, rng = TARGETS[name], random.Random(0)
    assert sum(target.check(native, *target.generate(rng)) for _ in range(200)) > 20


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found_and_its_input_saved(fault, tmp_path, monkeypatch):
    try:
        runtime()
    except NoSanitizers as error:
        pytest.skip(str(error))
    target, name, right, wrong, report = FAULTS[fault]
    file = shutil.copytree(SOURCE, tmp_path / "src") / name
    assert right in file.read_text()
    file.write_text(file.read_text().replace(right, wrong))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-m", "tests.fuzz", "--seed", "0", "--target", target, "--source", file.parent]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1
    assert report in result.stderr
    with open(re.search(r"--replay (.+)", result.stderr)[1]) as saved:
        assert saved.read().startswith(f"('{target}', ")
