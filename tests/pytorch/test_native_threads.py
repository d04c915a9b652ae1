"""The C core's threads: how many there are, that they sleep, and that nothing can leave them behind."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.conftest import ROOT
from tests.support import ids, native_threads, open_numbered, write_numbered
from torch_tfrecord import threads

pytestmark = pytest.mark.skipif(tfr.backend() != "native", reason="the reference back end has no threads")


@pytest.fixture
def files(tmp_path):
    return write_numbered(tmp_path, [900, 0, 700, 400])


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Sets the cores of the machine, those that this process may use, its cgroup's files, and variables."""

    def set_up(total, allowed=None, cgroup=None, **variables):
        monkeypatch.setattr(os, "cpu_count", lambda: total)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed or total))
        monkeypatch.setattr(threads, "_CGROUPS", tmp_path / "cgroup")
        monkeypatch.setattr(threads, "_OWN_CGROUPS", tmp_path / "cgroup" / "own")
        for name, text in (cgroup or {}).items():
            (path := tmp_path / "cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        threads._quota.cache_clear()

    yield set_up
    threads._quota.cache_clear()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def in_new_process(code, *arguments):
    """Runs the code beside `tests.support`'s names, with no reader of another test's alive."""
    command = [sys.executable, "-W", "ignore", "-c", f"from tests.support import *\nimport os, sys\n{code}", *arguments]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


VERSION_1 = {"own": "3:cpu,cpuacct:/job\n", "cpu,cpuacct/job/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("setting", "world_size", "workers", "expected"),
    [
        ({"total": 64}, 1, 1, 64),
        ({"total": 64, "allowed": 6}, 1, 2, 3),
        ({"total": 64, "LOCAL_WORLD_SIZE": "8"}, 32, 1, 8),
        ({"total": 64, "LOCAL_WORLD_SIZE": "8"}, 32, 4, 2),
        ({"total": 64, "allowed": 16, "LOCAL_WORLD_SIZE": "8"}, 8, 1, 2),
        ({"total": 64, "allowed": 8, "SLURM_STEP_TASKS_PER_NODE": "8(x2)", "SLURM_STEP_NUM_TASKS": "16"}, 16, 1, 8),
        ({"total": 64, "SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_STEP_NUM_TASKS": "2"}, 16, 1, 8),
        ({"total": 64, "OMPI_COMM_WORLD_LOCAL_SIZE": "4", "OMPI_COMM_WORLD_SIZE": "16"}, 16, 1, 16),
        ({"total": 64}, 4, 1, 16),
        ({"total": 64, "WORLD_SIZE": "256"}, 1, 1, 8),
        ({"total": 2, "LOCAL_WORLD_SIZE": "8"}, 8, 3, 1),
        ({"total": 64, "cgroup": {"cpu.max": "450000 100000\n"}}, 1, 1, 4),
        ({"total": 64, "cgroup": {"cpu.max": "max 100000\n"}}, 1, 1, 64),
        ({"total": 64, "cgroup": {"own": "0::/a/b\n", "a/cpu.max": "1600000 100000"}}, 8, 1, 2),
        ({"total": 64, "cgroup": VERSION_1 | {"cpu,cpuacct/job/cpu.cfs_quota_us": "300000\n"}}, 1, 1, 3),
        ({"total": 64, "cgroup": VERSION_1 | {"cpu,cpuacct/job/cpu.cfs_quota_us": "-1\n"}}, 1, 1, 64),
    ],
)
def test_a_reader_takes_its_share_of_the_cores(machine, setting, world_size, workers, expected):
    machine(**setting)
    assert threads.fair_cores(world_size, workers) == expected


@pytest.mark.parametrize(("threads", "expected"), [(None, 2), (0, 0), (5, 5)])
def test_a_worker_of_one_of_8_ranks_starts_a_thread_for_each_of_its_cores_but_one(machine, files, threads, expected):
    machine(48, LOCAL_WORLD_SIZE="8")

    def count(batch):
        eventually(lambda: len(native_threads()) >= expected)  # each names itself once it runs
        return len(native_threads())

    dataset = open_numbered(files, batch_size=10, threads=threads, num_epochs=None)
    loader = DataLoader(dataset, None, collate_fn=count, num_workers=2, multiprocessing_context="fork")
    assert list(itertools.islice(loader, 4)) == [expected] * 4


def test_by_default_a_function_runs_in_the_callers_thread(machine, files):
    machine(8)
    used = set()
    assert len(ids(open_numbered(files).map(lambda sample: used.add(threading.current_thread()) or sample))) == 2000
    assert used == {threading.current_thread()}


def test_idle_threads_sleep(files):
    def activity():
        statuses = [(task / "status").read_text().splitlines() for task in tasks]
        return [[line for line in lines if "ctxt" in line or "State" in line] for lines in statuses]

    def is_still():
        before = activity()
        time.sleep(0.2)
        return activity() == before and all("sleeping" in state for state, *_ in before)

    batches = iter(open_numbered(files, batch_size=10, threads=2, num_epochs=None))
    next(batches)
    eventually(lambda: len(native_threads()) >= 2)
    tasks = native_threads()
    eventually(is_still)
    assert len(next(batches)["id"]) == 10


def test_many_readers_share_the_threads_and_the_open_files(machine, tmp_path):
    machine(4)
    files, threads_before = write_numbered(tmp_path, [9000] * 16, compression="gzip"), len(native_threads())
    readers = [iter(open_numbered(files, min_after_dequeue=50, seed=seed, num_epochs=None)) for seed in range(40)]
    python_threads = threading.active_count()
    for reader in readers * 3:
        assert len(list(itertools.islice(reader, 100))) == 100
    assert len(native_threads()) <= max(3, threads_before)
    assert threading.active_count() <= python_threads
    assert 16 <= sum(file.path.startswith(str(tmp_path)) for file in psutil.Process().open_files()) <= 64


def test_the_datasets_of_a_large_mix_share_pythons_threads_too(machine, tmp_path):
    machine(2)
    files, before = write_numbered(tmp_path, [300] * 4, "text", "gzip"), threading.active_count()
    parts = [tfr.TextLineDataset(files, min_after_dequeue=20, seed=seed) for seed in range(40)]
    samples = iter(tfr.mix(parts, [1] * 40))
    assert len(list(itertools.islice(samples, 3000))) == 3000
    assert threading.active_count() - before <= 8


def test_ctrl_c_interrupts_a_buffer_that_takes_long_to_fill(files):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    samples = iter(open_numbered(files, num_epochs=None, threads=1, min_after_dequeue=10**12))
    threading.Timer(0.1, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            next(samples)
    finally:
        signal.signal(signal.SIGINT, handler)


@pytest.mark.slow
def test_forks_and_the_exit_while_the_threads_are_at_work(files):
    code = """
def read(**options):
    return iter(open_numbered(sys.argv[1], batch_size=5, min_after_dequeue=300, threads=2, **options))
expected = ids(read())
batches = read(num_epochs=None)
for _ in range(100):
    kept = [next(batches) for _ in range(20)]
    if not (child := os.fork()):
        numbers = ids(kept)
        try:
            list(batches)
        except RuntimeError as error:
            is_refused = "forked" in str(error)
        del batches
        os._exit(not (is_refused and ids(read()) == expected and ids(kept) == numbers))
    assert os.waitpid(child, 0)[1] == 0
del batches
print(len(native_threads()))
alive = [read(num_epochs=None) for _ in range(5)]
kept = [next(reader) for reader in alive]
"""
    assert in_new_process(code, files) == ["0"]
