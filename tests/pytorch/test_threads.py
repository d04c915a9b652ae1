"""threads= changes no order, and leaves no thread or open file behind."""

import gc
import itertools
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.conftest import ROOT
from tests.support import FORMATS, ids, native_threads, open_numbered, steps, write_numbered

THREADS = 0, None, 1, 4


@pytest.fixture
def files(tmp_path):
    return write_numbered(tmp_path, [900, 0, 700, 400], compression="gzip")


@pytest.fixture
def assert_nothing_left(tmp_path):
    """The garbage collector is off, so nothing is closed by luck."""
    gc.collect()  # an earlier test's reader would keep the native threads, which all readers share
    before, native_before = set(threading.enumerate()), set(native_threads())

    def check():
        assert set(threading.enumerate()) <= before
        assert set(native_threads()) <= native_before
        assert [file.path for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))] == []

    gc.disable()
    yield check
    gc.enable()


def doubled(item):
    item["id"] = item["id"] * 2
    return item


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_threads_never_change_the_order(tmp_path, format, compression):
    files = write_numbered(tmp_path, [300, 1, 200], format, compression)
    orders = [ids(open_numbered(files, format, min_after_dequeue=40, num_epochs=2, threads=n)) for n in THREADS]
    assert orders == [orders[0]] * len(THREADS)


@pytest.mark.parametrize("options", [{}, {"batch_size": 33, "batch_transform": doubled}])
@pytest.mark.parametrize("workers", [0, 2])
def test_transforms_and_filters_keep_their_order_inside_workers_too(files, options, workers):
    def read(threads):
        functions = {"transform": doubled, "filter": lambda sample: sample["id"] % 3}
        dataset = open_numbered(files, min_after_dequeue=40, threads=threads, **functions, **options)
        return steps(DataLoader(dataset, None if options else 33, num_workers=workers))

    assert read(3) == read(0)


def test_transforms_run_side_by_side_in_other_threads(files):
    have_met, met = threading.Event(), set()
    both = threading.Barrier(2, have_met.set, timeout=60)

    def meet(sample):
        if not have_met.is_set():
            both.wait()
            met.add(threading.current_thread())
        return sample

    assert len(list(open_numbered(files, transform=meet, threads=2))) == 2000
    assert len(met - {threading.current_thread()}) == 2


def test_no_more_functions_run_at_once_than_there_are_threads(files):
    inside, overlaps = threading.Lock(), []

    def alone(sample):
        if inside.acquire(blocking=False):
            os.sched_yield()
            inside.release()
        else:
            overlaps.append(sample)
        return sample

    assert len(list(open_numbered(files, threads=1).map(alone).filter(alone).map(alone))) == 2000
    assert not overlaps


@pytest.mark.parametrize("threads", [0, 2])
def test_ctrl_c_does_not_wait_for_a_later_buffer_to_fill(files, threads, assert_nothing_left):
    calls, buffer = itertools.count(1), 200_000

    def interrupt(sample):
        if next(calls) == 1000:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return sample

    samples = open_numbered(files, threads=threads, num_epochs=None).map(interrupt).shuffle(buffer)
    chain = (samples if threads else tfr.mix([samples, open_numbered(files, threads=2)], [1, 0])).map(doubled)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            next(iter(chain))
    finally:
        signal.signal(signal.SIGINT, handler)
    assert next(calls) < buffer
    assert_nothing_left()


def test_reading_ahead_is_bounded(files):
    calls, too_far = itertools.count(), threading.Event()

    def count(batch):
        if next(calls) > 10:
            too_far.set()
        return batch

    iterator = iter(open_numbered(files, batch_size=10, batch_transform=count, threads=2, num_epochs=None))
    next(iterator)
    assert not too_far.wait(0.5)


@pytest.mark.parametrize("threads", [0, None, 3])
@pytest.mark.parametrize(
    "options", [{}, {"batch_size": 7}, {"transform": doubled}, {"batch_size": 7, "transform": doubled}]
)
class TestNothingIsLeft:
    @pytest.fixture
    def dataset(self, files, threads, options):
        return open_numbered(files, min_after_dequeue=30, threads=threads, **options)

    def test_before_the_first_sample_and_after_the_last(self, dataset, assert_nothing_left):
        iterator = iter(dataset)
        assert_nothing_left()
        list(iterator)
        assert_nothing_left()
        assert list(iterator) == []

    def test_after_a_break(self, dataset, assert_nothing_left):
        for _ in DataLoader(dataset, None):
            break
        assert_nothing_left()

    def test_after_a_break_out_of_a_mix(self, dataset, assert_nothing_left):
        for number, _ in enumerate(tfr.mix([dataset, dataset], [1, 1])):
            if number == 20:
                break
        assert_nothing_left()

    def test_after_close(self, dataset, assert_nothing_left):
        iterator = iter(dataset)
        next(iterator)
        iterator.close()
        assert_nothing_left()
        with pytest.raises(ValueError, match="closed"):
            next(iterator)

    def test_after_damage(self, dataset, tmp_path, assert_nothing_left):
        (tmp_path / "part-002").write_bytes((tmp_path / "part-002").read_bytes()[:2000])
        iterator = iter(dataset)
        for _ in range(2):
            with pytest.raises(tfr.CorruptRecordError, match="part-002"):
                list(iterator)
            assert_nothing_left()


class Falsy(Exception):
    def __len__(self):
        return 0


@pytest.mark.parametrize("threads", [0, 3])
@pytest.mark.parametrize("stage", ["transform", "batch_transform", "filter"])
@pytest.mark.parametrize(("raised", "seen"), [(KeyError, KeyError), (StopIteration, RuntimeError), (Falsy, Falsy)])
def test_a_functions_error_comes_in_its_turn(files, threads, stage, raised, seen, assert_nothing_left):
    def fail(item):
        if (item["id"] == 500).any():
            raise raised
        return item

    batches = []
    with pytest.raises(seen):
        batches.extend(open_numbered(files, batch_size=10, threads=threads, **{stage: fail}))
    assert ids(batches) == list(range(500))
    assert_nothing_left()


def test_workers_fork_safely_while_the_parent_reads_with_threads(files):
    dataset = open_numbered(files, threads=2, transform=doubled, batch_size=50)
    iterator = iter(dataset)
    first = next(iterator)
    assert ids(DataLoader(dataset, None, num_workers=1)) == ids([first, *iterator])


@pytest.mark.slow
def test_ctrl_c_leaves_nothing_and_a_live_iterator_does_not_hold_up_the_exit(files):
    code = """
import signal, sys, threading, time
from tests.support import open_numbered
signal.signal(signal.SIGINT, signal.default_int_handler)
def slowly(sample):
    time.sleep(0.001)
    return sample
dataset = open_numbered(sys.argv[1], threads=3, transform=slowly, num_epochs=None, min_after_dequeue=50)
for _ in range(10):
    try:
        for number, _ in enumerate(dataset):
            if number == 40:
                print("ready", flush=True)
    except KeyboardInterrupt:
        print(threading.active_count(), flush=True)
alive = iter(dataset)
next(alive)
import torch_tfrecord as tfr
loading = iter(tfr.DataLoader(open_numbered(sys.argv[1], threads=2, num_epochs=None), 10))
next(loading)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code, files], cwd=ROOT, **pipes) as process:
        try:
            for _ in range(10):
                assert process.stdout.readline() == "ready\n"
                process.send_signal(signal.SIGINT)
                assert process.stdout.readline() == "1\n"
            assert process.communicate(timeout=120) == ("", "")
            assert process.returncode == 0
        finally:
            process.kill()
