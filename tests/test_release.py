"""The package as users get it: built, installed in an environment without TensorFlow, and run outside the checkout."""

import configparser
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.conftest import ROOT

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


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The wheel is built from the sdist, so a file that the sdist lacks is missed."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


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
    assert "-cp311-abi3-" in wheel.name
    names = zipfile.ZipFile(wheel).namelist()
    assert {f"torch_tfrecord/{name}" for name in ("py.typed", "native/_core.pyi", "native/_core.abi3.so")} <= set(names)
    assert any(name.endswith("LICENSE") for name in names)
    assert all(name.startswith("torch_tfrecord") for name in names)
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith(".so")]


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
def test_an_install_runs_the_main_job_without_tensorflow(source, dist, install, programs, tmp_path):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    install(dist[1] if source == "wheel" else f"git+{ROOT.as_uri()}")
    assert run(programs / "python", "-c", ROUND_TRIP, cwd=tmp_path).stdout == "native\n"
    run(programs / "torch-tfrecord", "verify", "data", cwd=tmp_path)
    shutil.copy(ROOT / "examples/train_cifar10.py", tmp_path)
    last_line = run(programs / "python", "train_cifar10.py", cwd=tmp_path).stdout.splitlines()[-1]
    assert float(re.fullmatch(r"test accuracy (\d\.\d{3})", last_line)[1]) > 0.5


def test_an_install_with_no_compiler_works_and_says_that_it_is_slow(dist, install, programs, tmp_path):
    install(dist[0], CC=str(tmp_path / "no-compiler"))
    result = run(programs / "python", "-c", ROUND_TRIP, cwd=tmp_path)
    assert result.stdout == "reference\n"
    assert result.stderr.count("correct but slow") == 1


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="the oldest NumPy has no build for this Python")
def test_the_oldest_dependencies_that_we_admit_work(dist, install, programs, tmp_path):
    settings = configparser.ConfigParser()
    settings.read(ROOT / "setup.cfg")
    ranges = settings["options"]["install_requires"].strip().splitlines()
    install(dist[1], *(line.replace(">=", "==") for line in ranges if not line.startswith("torch")))
    for backend in ("native", "reference"):
        result = run(programs / "python", "-c", ROUND_TRIP, cwd=tmp_path, TORCH_TFRECORD_BACKEND=backend)
        assert result.stdout == f"{backend}\n"
