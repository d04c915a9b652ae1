"""The package as users get it: built, installed in an environment without TensorFlow, and run outside the checkout."""

import configparser
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from email import message_from_bytes
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.conftest import ROOT
from torch_tfrecord import __version__
from torch_tfrecord.native import CPU_PATHS

pytestmark = pytest.mark.slow

ROUND_TRIP = """
import importlib.util, numpy as np, torch_tfrecord as tfr
from torch.utils.data import DataLoader

assert importlib.util.find_spec("tensorflow") is None
assert "site-packages" in tfr.__file__
samples = [{"id": n, "x": np.full(3, n, np.float32), "tokens": list(range(n % 4 + 1))} for n in range(100)]
tfr.write_shards("data/train", samples, records_per_shard=30, compression="gzip")
dataset = tfr.TFRecordDataset("data/train-*", min_after_dequeue=20)
batches = list(DataLoader(dataset, batch_size=16, num_workers=2))
assert sorted(n for batch in batches for n in batch["id"].tolist()) == list(range(100))
assert all((batch["x"] == batch["id"][:, None]).all() for batch in batches)
assert all((batch["tokens_length"] == batch["id"] % 4 + 1).all() for batch in batches)
first = tfr.proto.Example.FromString(next(tfr.read_records("data/train-*")))
assert list(first.features.feature["id"].int64_list.value) == [0]
chained = tfr.DataLoader(dataset.batch(16), None, num_workers=2)
assert sorted(n for batch in chained for n in batch["id"].tolist()) == list(range(100))
print(tfr.backend())
"""


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "TORCH_TFRECORD_BACKEND"}
    result = subprocess.run(command, cwd=cwd, env=environment | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def dependencies():
    """The lines of setup.cfg that name them, but for torch's."""
    settings = configparser.ConfigParser()
    settings.read(ROOT / "setup.cfg")
    return [line for line in settings["options"]["install_requires"].strip().splitlines() if "torch" not in line]


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """What `make dist` builds. The wheel is built from the sdist, so a file that the sdist lacks is missed."""
    folder = tmp_path_factory.mktemp("dist")
    run("make", "dist", f"DIST={folder}", cwd=ROOT)
    (sdist,), (wheel,) = folder.glob("*.tar.gz"), folder.glob("*.whl")
    return sdist, wheel


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The bin folder of a new environment that holds torch alone."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    run(folder / "bin/pip", "install", "--no-compile", f"torch=={metadata.version('torch').split('+')[0]}", cwd=folder)
    yield folder / "bin"
    shutil.rmtree(folder)


@pytest.fixture
def install(programs, tmp_path):
    def install(*requirements, **variables):
        run(programs / "pip", "uninstall", "--yes", "torch_tfrecord", cwd=tmp_path)
        run(programs / "pip", "install", "--no-cache-dir", "--no-compile", *requirements, cwd=tmp_path, **variables)

    return install


def test_the_wheel_is_abi3_and_typed_and_holds_the_package_alone(dist):
    sdist, wheel = dist
    assert "-cp311-abi3-" in wheel.name and f"manylinux_2_17_{platform.machine()}" in wheel.name
    names = zipfile.ZipFile(wheel).namelist()
    assert {f"torch_tfrecord/{name}" for name in ("py.typed", "native/_core.pyi", "native/_core.abi3.so")} <= set(names)
    assert any(name.endswith("LICENSE") for name in names)
    assert all(name.startswith("torch_tfrecord") for name in names)
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith(".so")]


def test_the_wheels_core_keeps_every_cpu_path_and_no_trace_of_where_it_was_built(dist, tmp_path):
    core = zipfile.ZipFile(dist[1]).extract("torch_tfrecord/native/_core.abi3.so", tmp_path)
    listing = run("objdump", "--private-headers", "--disassemble", core, cwd=tmp_path).stdout
    assert not re.search("RPATH|RUNPATH", listing)
    marks = {"x86_64": ["\tcrc32", "%ymm", "%zmm"], "aarch64": ["\tcrc32cx"]}[platform.machine()]
    assert [mark for mark in marks if mark not in listing] == []


def test_the_metadata_is_full(dist):
    fields = message_from_bytes(zipfile.ZipFile(dist[1]).read(f"torch_tfrecord-{__version__}.dist-info/METADATA"))
    assert all(fields[name] for name in ("Summary", "Keywords", "Requires-Python", "Description-Content-Type"))
    assert fields["License-Expression"] == "MIT" and fields["Author"] in (ROOT / "LICENSE").read_text()
    assert "Typing :: Typed" in fields.get_all("Classifier")
    assert fields.get_payload().startswith("# torch_tfrecord")


def test_no_wheel_is_made_if_the_core_does_not_compile(tmp_path):
    result = subprocess.run(["make", "dist", f"DIST={tmp_path}", "CC=false"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode != 0 and "not look like a platform wheel" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_the_sdist_holds_every_file_that_building_and_testing_need(dist):
    tracked = set(run("git", "ls-files", cwd=ROOT).stdout.splitlines())
    with tarfile.open(dist[0]) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    assert tracked - held == {".ci/run", ".gitignore"}


def test_the_oldest_versions_that_are_tested_are_all_the_oldest_that_we_admit():
    settings = configparser.ConfigParser()
    settings.read(ROOT / "setup.cfg")
    lists = settings["options"]["install_requires"], *settings["options.extras_require"].values()
    required = [Requirement(line) for lines in lists for line in lines.strip().splitlines()]
    least = {f"{one.name}=={end.version}" for one in required for end in one.specifier if end.operator != "<"}
    planned = run("make", "--dry-run", "--always-make", "test-oldest", cwd=ROOT).stdout.split()
    assert len(least) > 10 and least <= set(planned)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_main_job_without_tensorflow(source, dist, install, programs, tmp_path, monkeypatch):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    if source == "wheel":  # there is no compiler for the dependencies either, of which crcmod has only an sdist
        monkeypatch.setenv("PATH", str(programs))
        monkeypatch.delenv("CC", raising=False)
        run(programs / "pip", "uninstall", "--yes", *dependencies(), cwd=tmp_path)
    install(dist[1] if source == "wheel" else f"git+{ROOT.as_uri()}")
    assert run(programs / "python", "-c", ROUND_TRIP, cwd=tmp_path).stdout == "native\n"
    run(programs / "torch-tfrecord", "verify", "data", cwd=tmp_path)
    shutil.copy(ROOT / "examples/train_cifar10.py", tmp_path)
    last_line = run(programs / "python", "train_cifar10.py", cwd=tmp_path).stdout.splitlines()[-1]
    assert float(re.fullmatch(r"test accuracy (\d\.\d{3})", last_line)[1]) > 0.5


def test_the_wheels_core_agrees_with_the_reference_on_every_path(dist, install, programs, tmp_path):
    install(dist[1])
    shutil.copytree(ROOT / "tests", tmp_path / "tests")
    targets = "frames=100", "cells=50", "examples=50", "batches=30", "jpegs=50", "native_reader=20"
    best = run(sys.executable, "-m", "tests.fuzz.seeded", cwd=ROOT, TORCH_TFRECORD_CPU="").stdout.strip()
    for path in CPU_PATHS[: CPU_PATHS.index(best) + 1]:
        result = run(programs / "python", "-m", "tests.fuzz.seeded", *targets, cwd=tmp_path, TORCH_TFRECORD_CPU=path)
        assert result.stdout == f"{path}\n"


def test_an_install_with_no_compiler_works_and_says_that_it_is_slow(dist, install, programs, tmp_path):
    install(dist[0], CC=str(tmp_path / "no-compiler"))
    result = run(programs / "python", "-c", ROUND_TRIP, cwd=tmp_path)
    assert result.stdout == "reference\n"
    assert result.stderr.count("correct but slow") == 1


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="the oldest NumPy has no build for this Python")
def test_the_oldest_dependencies_that_we_admit_work(dist, install, programs, tmp_path):
    install(dist[1], *(line.replace(">=", "==") for line in dependencies()))
    for backend in ("native", "reference"):
        result = run(programs / "python", "-c", ROUND_TRIP, cwd=tmp_path, TORCH_TFRECORD_BACKEND=backend)
        assert result.stdout == f"{backend}\n"
