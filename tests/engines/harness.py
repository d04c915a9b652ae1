"""Two real ranks on the loopback interface, and a spy on what their models are fed."""

import contextlib
import functools
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

import torch_tfrecord as tfr
from tests.conftest import ROOT
from tests.test_docs import script

TRAIN, VALIDATION = 10_000, 101
_SCALE = 2**14
_LOCAL = {
    "PYTHONPATH": str(ROOT),
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "ACCELERATE_USE_CPU": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def needs(*packages):
    """Skips without importing: only the ranks need these, and they take seconds to load."""
    missing = [package for package in packages if not importlib.util.find_spec(package)]
    return [pytest.mark.slow, pytest.mark.skipif(bool(missing), reason=f"not installed: {missing}")]


def set_up(folder, recipe):
    """The recipe from the docs, and the data that it reads. A record's `x` tells its number."""
    (folder / recipe).write_text(script(recipe))
    for name, count in ("train", TRAIN), ("val", VALIDATION):
        samples = ({"x": [number / _SCALE, number % 2, 0.0, 1.0], "y": number % 2} for number in range(count))
        tfr.write_shards(folder / "data" / name, samples, records_per_shard=4321)


class Preempted(Exception):
    pass


def spy(log, stop_after=None):
    """From now on, log the record numbers of each step to `<log>-<rank>`. Returns the hook, a context manager."""
    steps = 0

    def record(module, inputs, keywords, _):
        nonlocal steps
        if isinstance(module, torch.nn.Linear):
            training = torch.is_grad_enabled()
            if training and steps == stop_after:
                raise Preempted
            steps += training
            numbers = (inputs[0] if inputs else keywords["x"])[:, 0] * _SCALE
            with open(f"{log}-{torch.distributed.get_rank()}", "a") as file:
                print(json.dumps([training, numbers.long().tolist()]), file=file)

    return torch.nn.modules.module.register_module_forward_hook(record, with_kwargs=True)


def seen(log, training=True):
    """Each rank's steps."""
    logs = (map(json.loads, Path(f"{log}-{rank}").read_text().splitlines()) for rank in range(2))
    return [[numbers for mode, numbers in lines if mode == training] for lines in logs]


def assert_whole_epochs(ranks, epochs, steps=157):
    assert [len(own) for own in ranks] == [epochs * steps] * 2
    orders = [
        tuple(number for own in ranks for step in own[start : start + steps] for number in step)
        for start in range(0, epochs * steps, steps)
    ]
    assert len(set(orders)) == epochs
    for order in orders:
        assert set(order) == set(range(TRAIN))
        assert len(order) == TRAIN


def pause_before_forks():
    """A child of CPython 3.11.7 hangs inside `fork` if another thread was starting or ending at that moment."""
    os.register_at_fork(before=lambda: time.sleep(0.02))


def calling(function, *arguments):
    """The command that runs a test module's function in a new process."""
    code = f"from {function.__module__} import {function.__name__}; {function.__name__}(*{arguments!r})"
    return [sys.executable, "-c", f"from {__name__} import pause_before_forks; pause_before_forks(); {code}"]


def run_ranks(folder, function, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    local = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    return run(folder, [*torchrun, *local, *calling(function, *arguments)])


@functools.cache
def private_network():
    """Where the system allows, a network of loopback alone: torch's store listens on every interface, and asks
    the name server about its clients."""
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    works = shutil.which("unshare") and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    return prefix if works else []


def run(folder, command, **variables):
    """Returns the program's output. If the test times out, the program and its children are ended."""
    with open(folder / "output.txt", "w+") as output:
        streams = {"stdout": output, "stderr": output, "stdin": subprocess.DEVNULL}
        process = psutil.Popen(private_network() + command, cwd=folder, env=os.environ | _LOCAL | variables, **streams)
        try:
            code = process.wait()
        except BaseException:
            for member in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            raise
        output.seek(0)
        text = output.read()
    assert code == 0, text[-8000:]
    return text
