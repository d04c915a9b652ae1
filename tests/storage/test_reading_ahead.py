"""Requests that are made ahead and side by side. Barriers show that they overlap, so nothing is timed."""

import gc
import itertools
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import torch_tfrecord as tfr
from tests.conftest import ROOT
from tests.storage.reading import opened, payloads, read, until_error
from tests.support import FORMATS, ids, open_numbered, worker_iterator, write_numbered
from torch_tfrecord.storage import streams
from torch_tfrecord.threads import FETCH_THREAD, THREAD_PREFIX, map_in_threads, read_ahead

RECORDS = payloads(2000, size=1000)


def store_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith(FETCH_THREAD)]


class Meeting:
    """Holds the first calls from our threads until `size` of them are under way."""

    def __init__(self, size):
        self.barrier, self.arrivals, self.met = threading.Barrier(size, timeout=10), itertools.count(), False

    def attend(self):
        if threading.current_thread() in store_threads() and next(self.arrivals) < self.barrier.parties:
            with suppress(threading.BrokenBarrierError):
                self.barrier.wait()
                self.met = True


@pytest.fixture
def small_requests(monkeypatch):
    monkeypatch.setattr(streams, "REQUEST_BYTES", 10_000)


@pytest.mark.parametrize("shards", [1, 4, 250])
@pytest.mark.parametrize("counted", [True, False], ids=["counted", "uncounted"])
@pytest.mark.parametrize("buffer", [0, 100], ids=["in order", "shuffled"])
def test_sixteen_requests_are_under_way_at_once(tmp_path, watched, small_requests, shards, counted, buffer):
    tfr.write_shards(tmp_path / "h/t", RECORDS, records_per_shard=2000 // shards)
    if not counted:
        (tmp_path / "h/t.index.json").unlink()
    dataset, meeting = opened("watched://h/t-*", min_after_dequeue=buffer, compression="none"), Meeting(16)
    watched(lambda _, kind, *place: kind == "read" and meeting.attend())
    assert sorted(read(dataset)) == sorted(RECORDS)
    assert meeting.met


def test_what_is_fetched_ahead_is_bounded_and_nothing_is_fetched_twice(tmp_path, watched, small_requests):
    tfr.write_shards(tmp_path / "h/t", RECORDS * 10, records_per_shard=1000)
    dataset, sizes = opened("watched://h/t-*", batch_size=100), []
    watched(lambda _, kind, path, start=0, end=0: sizes.append(end - start))
    for number, _ in enumerate(dataset):
        # The records that the reader is decoding are ahead of those that it has delivered.
        assert sum(sizes) <= 1016 * 100 * number + 2**22 + 10_000 * (streams.REQUESTS_AHEAD + 2)
    assert sum(sizes) == 1016 * 20_000


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("ending", ["closed", "dropped", "exhausted"])
def test_no_thread_runs_before_iteration_or_after_it(tmp_path, watched, small_requests, threads, ending):
    tfr.write_shards(tmp_path / "h/t", RECORDS * 8, records_per_shard=8000)
    gc.collect()
    samples = iter(opened("watched://h/t-*", threads=threads))
    assert not store_threads()
    next(samples)
    assert threads or store_threads()
    if ending == "closed":
        samples.close()
    elif ending == "dropped":
        del samples
    else:
        list(samples)
    assert not store_threads()


COLLECTED_IN_AN_INFLATER = """
import gc, os, sys, threading, time, weakref
from concurrent.futures import Future
import torch_tfrecord as tfr
from torch_tfrecord.storage import streams

streams.REQUEST_BYTES = 10_000
tfr.write_shards("memory://t", (os.urandom(10_000) for _ in range(8000)), records_per_shard=1000, compression="gzip")
before = threading.active_count()
gc.disable()
dataset = tfr.TFRecordDataset("memory://t-*", parse=False, threads=2, num_epochs=None)
cycle = [iter(tfr.DataLoader(dataset) if sys.argv[1] == "loader" else dataset)]
cycle.append(cycle)
next(cycle[0])
reader, make = weakref.ref(cycle[0]), Future.__init__
turn, waiting, dropped = threading.Condition(), [], []


def make_and_collect(future):  # a thread that inflates does this with the fetcher's and its executor's locks
    make(future)
    if threading.current_thread().name in ("torch_tfrecord_0", "torch_tfrecord_1") and reader():
        with turn:
            waiting.append(future)
            if turn.wait_for(lambda: dropped, 0.2):  # not for ever: the next sample may need this very request
                gc.collect()
            waiting.remove(future)


Future.__init__ = make_and_collect
while not dropped:
    next(cycle[0])
    with turn:
        if waiting:
            del cycle
            dropped.append(True)
            turn.notify_all()
deadline = time.monotonic() + 20
while threading.active_count() > before and time.monotonic() < deadline:
    time.sleep(0.01)
print(reader() is None, threading.active_count() - before, flush=True)
os._exit(0)
"""


@pytest.mark.parametrize("reader", ["dataset", "loader"])
def test_a_reader_that_is_collected_inside_one_of_its_own_threads_ends_them_all(reader):
    command = [sys.executable, "-c", COLLECTED_IN_AN_INFLATER, reader]
    assert subprocess.check_output(command, cwd=ROOT, text=True, timeout=120) == "True 0\n"


def test_the_thread_that_reads_records_waits_for_what_it_closes():
    started, release, closed = threading.Event(), threading.Event(), []

    def pieces():
        try:
            started.set()
            release.wait(10)
            yield b"a"
        finally:
            closed.append(True)

    with ThreadPoolExecutor(1, THREAD_PREFIX) as pool, ThreadPoolExecutor(1, THREAD_PREFIX) as reader:
        source = pieces()
        ahead = read_ahead(source, pool, 1)
        started.wait(10)
        closing = reader.submit(ahead.close)
        release.set()
        closing.result()
        assert closed


@pytest.mark.parametrize("seed", range(24))
def test_fetching_ahead_changes_no_order_and_resumes(tmp_path, watched, monkeypatch, seed):
    rng = random.Random(seed)
    format, sizes = FORMATS[seed % 4], [rng.choice([1, 30, 200]) for _ in range(rng.choice([1, 3, 20]))]
    write_numbered(tmp_path / "h", sizes, format, rng.choice([None, None, "gzip"]))
    options = {
        "min_after_dequeue": rng.choice([0, 50]),
        "scan": rng.random() < 0.6,
        "num_epochs": rng.choice([1, 2]),
    }
    dataset = open_numbered("watched://h/part-*", format, threads=rng.choice([0, 2]), **options)
    dataset.set_epoch(0)
    monkeypatch.setattr(streams, "REQUEST_BYTES", 700)
    with monkeypatch.context() as patch:
        patch.setattr(streams.Fetcher, "fetch", lambda _, extent: streams.fetch_on_demand(extent))
        expected = [ids(worker_iterator(dataset, worker, 2)) for worker in range(2)]
    assert sorted(itertools.chain(*expected)) == sorted([*range(sum(sizes))] * options["num_epochs"])
    samples = worker_iterator(dataset, 0, 2)
    first = ids(itertools.islice(samples, len(expected[0]) // 2))
    assert first + ids(worker_iterator(dataset, 0, 2, samples.state_dict())) == expected[0]
    assert ids(worker_iterator(dataset, 1, 2)) == expected[1]
    samples.close()


def test_an_error_ahead_comes_after_the_records_before_it(tmp_path, watched, small_requests):
    paths = tfr.write_shards(tmp_path / "h/t", RECORDS[:100], records_per_shard=20)
    dataset = opened("watched://h/t-*", batch_size=1)
    os.remove(paths[3])
    seen, error = until_error(dataset)
    assert isinstance(error, FileNotFoundError)
    assert error.path.endswith("t-00003-of-00005")
    assert [record for (record,) in seen] == RECORDS[:60]


def test_an_object_that_is_replaced_under_an_earlier_request_is_noticed(tmp_path, watched, small_requests):
    (tmp_path / "h/a").write_bytes(b"old\n" * 10_000)
    dataset, last_came = tfr.TextLineDataset("watched://h/a"), threading.Event()

    def hook(_, kind, path, start=None, end=None):
        if start == 30_000:
            last_came.set()
        elif start == 10_000:
            last_came.wait(10)
            (tmp_path / "h/b").write_bytes(b"new\n" * 10_001)
            os.replace(tmp_path / "h/b", tmp_path / "h/a")

    watched(hook)
    with pytest.raises(tfr.DataError, match="changed while in use"):
        list(dataset)


@pytest.mark.parametrize("asked", ["info", "ls", "read"])
def test_many_patterns_and_their_indexes_are_fetched_side_by_side(tmp_path, watched, asked):
    for number in range(20):
        tfr.write_shards(tmp_path / f"h/{number}/t", payloads(2))
    meeting = Meeting(20)
    watched(lambda _, kind, *place: kind == asked and meeting.attend())
    assert len(opened([f"watched://h/{number}/t-*" for number in range(20)])) == 40
    assert meeting.met


def test_mapping_in_threads_keeps_the_order_of_results_and_errors_and_takes_items_lazily():
    results = map_in_threads(lambda number: 1 / (100 - number), itertools.count())
    assert list(itertools.islice(results, 100)) == [1 / (100 - number) for number in range(100)]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert not store_threads()


@pytest.mark.parametrize("limit", [1, 5])
def test_read_ahead_stays_within_its_limit_and_shares_one_thread(limit):
    made, closed = [0, 0], []

    def numbers(which):
        try:
            for number in range(50):
                made[which] += 1
                yield bytes([number])
            raise KeyError
        finally:
            closed.append(which)

    with ThreadPoolExecutor(1) as pool:
        first, second = (read_ahead(numbers(which), pool, limit) for which in range(2))
        pool.submit(int).result()
        assert made == [limit, limit]
        for number in range(50):
            assert next(first) == bytes([number])
            assert made[0] <= number + 1 + limit
        with pytest.raises(KeyError):
            next(first)
        second.close()
    assert (closed, made[1]) == ([0, 1], limit)
