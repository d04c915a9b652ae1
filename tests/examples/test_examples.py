"""Each example runs as a user runs it."""

import os
import re
import shutil
import socket
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tests.support import free_port
from tests.trainers.harness import private_network

pytestmark = pytest.mark.slow


def start(name, *arguments, cwd, launcher=()):
    # One thread, since OpenMP's spinning is ruinous where other tests share the cores.
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # the loopback interface
    command = [sys.executable, *launcher, ROOT / "examples" / f"train_{name}.py", *map(str, arguments)]
    return subprocess.run(private_network() + command, cwd=cwd, env=environment, capture_output=True, text=True)


def accuracy(result):
    assert result.returncode == 0, result.stderr
    return float(re.fullmatch(r"test accuracy ([01]\.\d{3})", result.stdout.splitlines()[-1])[1])


def test_cifar10_learns_images_that_it_draws_and_says_so(tmp_path):
    result = start("cifar10", "--epochs", 3, cwd=tmp_path)
    assert accuracy(result) >= 0.6
    assert all(told in result.stdout for told in ("synthetic", "--data", "epoch 3/3", "waited for data"))
    assert os.listdir(tmp_path) == []


def test_cifar10_reads_the_binary_files_directly_on_two_ranks(tmp_path):
    port = free_port()
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    result = start("cifar10", "--epochs", 3, "--direct", cwd=tmp_path, launcher=[*torchrun, "--local-addr=127.0.0.1"])
    assert accuracy(result) >= 0.6
    assert "2 x 15 steps" in result.stdout  # 960 images, 64 a step over both ranks
    assert result.stdout.count("test accuracy") == 1


def test_cifar10_learns_real_images_and_leaves_their_folder_alone(real_data, tmp_path):
    """A fifth of the images for one epoch. The test below is the full run."""
    names = ["data_batch_1.bin", "test_batch.bin"]
    for name in names:
        shutil.copyfile(real_data / "cifar10" / name, tmp_path / name)
    assert accuracy(start("cifar10", "--data", tmp_path, "--epochs", 1, cwd=tmp_path)) >= 0.25
    assert sorted(os.listdir(tmp_path)) == names


def test_cifar10_reaches_its_accuracy(real_data, tmp_path):
    assert accuracy(start("cifar10", "--data", real_data / "cifar10", "--epochs", 6, cwd=tmp_path)) >= 0.68


def test_iris_mixes_the_classes_of_three_files_in_batches_of_five(tmp_path):
    result = start("iris", cwd=tmp_path)
    assert accuracy(result) >= 0.85
    batches = [labels.split(", ") for labels in re.findall(r"labels \[(.*)\]", result.stdout)]
    assert {len(labels) for labels in batches} == {5}
    assert sum(len(set(labels)) for labels in batches) >= 2 * len(batches)


def test_iris_learns_the_real_flowers(real_data, tmp_path):
    rows = (real_data / "csv" / "iris.data").read_text().split()
    for start_row in 0, 50, 100:
        (tmp_path / f"{start_row}.csv").write_text("\n".join(rows[start_row : start_row + 50]))
    assert accuracy(start("iris", "--data", *tmp_path.iterdir(), cwd=tmp_path)) >= 0.9


def test_mnist_learns_digits_that_it_draws(tmp_path):
    assert accuracy(start("mnist", cwd=tmp_path)) >= 0.9


def test_mnist_learns_the_real_digits(real_data, tmp_path):
    result = start("mnist", "--data", real_data / "mnist", cwd=tmp_path)
    assert accuracy(result) >= 0.9
    assert "held out" in result.stdout
