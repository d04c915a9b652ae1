"""Real ranks on the loopback interface, and a spy on what their models are fed."""

import contextlib
import functools
import gc
import importlib.util
import json
import multiprocessing
import os
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

import torch_tfrecord as tfr
from tests.conftest import ROOT
from tests.support import encode, free_port, write_numbered
from tests.test_docs import script

TRAIN, VALIDATION = 10_000, 101
_SCALE = 2**14
_FORKED = "forked-beside-gloo"
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
_LOCAL = {
    "PYTHONPATH": str(ROOT),
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "ACCELERATE_USE_CPU": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_IMPORTS = {"torch": [], "lightning": ["lightning.pytorch"], "transformers": ["transformers.trainer"]}
_launchers = {}  # by trainer. Each ends when this process closes its input.


def needs(*packages):
    """Skips without importing: only the ranks need these, and they take seconds to load."""
    missing = [package for package in packages if not importlib.util.find_spec(package)]
    return [pytest.mark.slow, pytest.mark.skipif(bool(missing), reason=f"not installed: {missing}")]


def set_up(folder, recipe):
    """The recipe from the docs, and the data that it reads. A record's `x` tells its number."""
    (folder / recipe).write_text(script(recipe))
    for name, count in ("train", TRAIN), ("val", VALIDATION):
        samples = (
            {"x": [number / _SCALE, number % 2, 0.0, 1.0], "y": number % 2, "tokens": [1] * (1 + number // 7 % 50)}
            for number in range(count)
        )
        tfr.write_shards(folder / "data" / name, samples, records_per_shard=4321)


def write_damaged(folder, damaged):
    """100 numbered records in `folder`, where those in `damaged` have a wrong checksum."""
    folder.mkdir()
    write_numbered(folder, [100])
    path = folder / "part-000"
    data = bytearray(path.read_bytes())
    for number in damaged:
        data[len(encode("tfrecord", range(number + 1))) - 1] ^= 1
    path.write_bytes(data)


def as_input(numbers):
    """What the spy reads these record numbers from."""
    return numbers[:, None].expand(-1, 4) / _SCALE


def numbers_in(x):
    return (x[:, 0] * _SCALE).long().tolist()


def spy(log, kill_after=None):
    """From now on, log the record numbers of each step to `<log>-<rank>`. Returns the hook, a context manager.

    Rank 1 gets SIGKILL in the step that follows `kill_after` others."""
    steps = 0

    def record(module, inputs, keywords, _):
        nonlocal steps
        if isinstance(module, torch.nn.Linear):
            training, rank = torch.is_grad_enabled(), torch.distributed.get_rank()
            if training and steps == kill_after and rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            steps += training
            numbers = numbers_in(inputs[0] if inputs else keywords["x"])
            with open(f"{log}-{rank}", "a") as file:
                print(json.dumps([training, numbers]), file=file)

    return torch.nn.modules.module.register_module_forward_hook(record, with_kwargs=True)


def seen(log, training=True):
    """Each rank's steps."""
    logs = (map(json.loads, path.read_text().splitlines()) for path in sorted(log.parent.glob(f"{log.name}-?")))
    return [[numbers for mode, numbers in lines if mode == training] for lines in logs]


def records(ranks, start=0, stop=None):
    """Those of some steps of all ranks."""
    return [number for own in ranks for step in own[start:stop] for number in step]


def run_recipe(recipe, log, kill_after=None):
    with spy(log, kill_after):
        runpy.run_path(recipe, run_name="__main__")


def kill_and_resize(folder, recipe, **launching):
    """Kills the recipe on 2 ranks, 20 steps after its checkpoint at step 100, and runs it to the end on 3.

    Returns the records that the checkpoint had seen, each new rank's steps, and the output."""
    set_up(folder, recipe)
    assert "SIGKILL" in run_ranks(folder, run_recipe, recipe, "killed", 120, fails=True, **launching)
    killed = seen(folder / "killed")
    assert [len(killed), len(killed[1])] == [2, 120]
    output = run_ranks(folder, run_recipe, recipe, "resized", ranks=3, **launching)
    return records(killed, 0, 100), seen(folder / "resized"), output


def assert_two_epochs_after_resize(before, ranks):
    """The first has 3,600 records left, or 38 steps. The second takes 105, and pads the ranks with 2 repeats."""
    assert [len(own) for own in ranks] == [38 + 105] * 3
    assert sorted(before + records(ranks, 0, 38)) == list(range(TRAIN))
    assert set(records(ranks, 38)) == set(range(TRAIN))
    assert len(records(ranks, 38)) == TRAIN + 2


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


def note_forks():
    """A fork beside gloo's threads hangs only now and then, so `run` fails on any."""

    def note():
        if torch.distributed.is_initialized():
            Path(_FORKED).touch()

    os.register_at_fork(before=note)


def workers(count):
    """A loader's options for workers that start quickly, and are not forks of the rank."""
    multiprocessing.set_forkserver_preload(["torch_tfrecord.pytorch.loader", __name__])
    return {"num_workers": count, "multiprocessing_context": "forkserver" if count else None}


def leave_group():
    """A DistributedDataParallel that outlives the group joins gloo's threads while it holds the GIL, and can hang.

    So the caller must hold none."""
    gc.collect()
    torch.distributed.barrier()  # without it, gloo can abort the process at exit
    torch.distributed.destroy_process_group()


def calling(function, *arguments):
    """The arguments with which Python runs a test module's function."""
    code = f"from {function.__module__} import {function.__name__}; {function.__name__}(*{arguments!r})"
    return ["-c", f"from {__name__} import note_forks; note_forks(); {code}"]


def run_ranks(folder, function, *arguments, ranks=2, **launching):
    return run(folder, calling(function, *arguments), ranks, **launching)


def run(folder, arguments, ranks=None, fails=False, trainer="torch", fresh=False, **variables):
    """Runs Python with `arguments`, alone or on a number of `ranks`, and returns the output.

    A `fresh` program starts as a user starts it, with torchrun for its ranks. Any other is a fork of a launcher that
    has imported `trainer`, which is much quicker."""
    arguments, output = list(map(str, arguments)), folder / "output.txt"
    output.write_text("")
    port = free_port()
    if fresh:
        code = _start_afresh(folder, output, [*_torchrun(ranks, port), sys.executable, *arguments], variables)
    else:
        processes = [variables | own for own in _as_from_torchrun(ranks, port)]
        request = {"folder": str(folder), "output": str(output), "arguments": arguments, "variables": processes}
        code = _launch(trainer, request)
    text = output.read_text() + (f"\nEnded by {signal.Signals(-code).name}" if code < 0 else "")
    assert bool(code) == fails, text[-8000:]
    assert not (folder / _FORKED).exists()
    return text


def _torchrun(ranks, port):
    local = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}", "--no-python"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *local] if ranks else []


def _as_from_torchrun(ranks, port):
    """The variables of each process."""
    if not ranks:
        return [{}]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCHELASTIC_RUN_ID": "none", "GROUP_RANK": "0"}
    shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]


def _start_afresh(folder, output, command, variables):
    with open(output, "a") as file:
        streams = {"stdout": file, "stderr": file, "stdin": subprocess.DEVNULL}
        process = psutil.Popen(private_network() + command, cwd=folder, env=os.environ | _LOCAL | variables, **streams)
    with _ended_on_timeout(process):
        return process.wait()


def _launch(trainer, request):
    if trainer not in _launchers or _launchers[trainer].poll() is not None:
        command = [sys.executable, "-m", "tests.trainers.launcher", "pytest", "torch._dynamo", *_IMPORTS[trainer]]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        _launchers[trainer] = psutil.Popen(private_network() + command, cwd=ROOT, env=os.environ | _LOCAL, **pipes)
    launcher = _launchers[trainer]
    with _ended_on_timeout(launcher):
        print(json.dumps(request), file=launcher.stdin, flush=True)
        return int(launcher.stdout.readline())


@contextlib.contextmanager
def _ended_on_timeout(process):
    """If the test times out or is interrupted, ends the process and its children."""
    try:
        yield
    except BaseException:
        for member in [*process.children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
        raise


@functools.cache
def private_network():
    """Where the system allows, a network of loopback alone: torch's store listens on every interface, and asks
    the name server about its clients."""
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    works = shutil.which("unshare") and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0
    return prefix if works else []
