import itertools
import random
import threading
from concurrent.futures import CancelledError

import pytest

from torch_tfrecord.threads import OrderedMap, map_in_threads


def numbers(count, fail_at=None, log=None):
    try:
        for number in range(count):
            if number == fail_at:
                raise OSError("taking")
            if log is not None:
                log.append(number)
            yield number
    finally:
        if log is not None:
            log.append("closed")


@pytest.mark.parametrize("seed", range(30))
def test_results_and_the_first_error_come_in_order(seed):
    rng = random.Random(seed)
    size, ahead, bad_take, bad_work = rng.randint(1, 4), rng.randint(1, 6), rng.randrange(400), rng.randrange(400)

    def square(number):
        if number == bad_work:
            raise OSError("working")
        return sum(itertools.repeat(number, number))

    made, cause = [], None
    try:
        made.extend(OrderedMap(square, numbers(200, bad_take), size, lambda: ahead).results())
    except OSError as error:
        cause = str(error)
    stop = min(200, bad_take, bad_work)
    assert made == [number**2 for number in range(stop)]
    assert cause == (None if stop == 200 else "taking" if stop == bad_take else "working")


def test_the_caller_works_while_the_only_thread_takes_an_item():
    worked, workers = threading.Event(), []

    def items():
        yield 0
        assert worked.wait(60)

    def note(number):
        workers.append(threading.current_thread())
        worked.set()

    assert list(OrderedMap(note, items(), 1, lambda: 3).results()) == [None]
    assert workers == [threading.current_thread()]


def test_it_works_ahead_as_far_as_it_may_and_closes_the_items():
    taken, worked = [], threading.Semaphore(0)
    results = OrderedMap(lambda _: worked.release(), numbers(100, log=taken), 2, lambda: 3).results()
    next(results)
    assert all(worked.acquire(timeout=60) for _ in range(4))
    assert not worked.acquire(timeout=0.2)
    results.close()
    assert taken == [0, 1, 2, 3, "closed"]


def test_stopping_at_any_moment_leaves_no_thread_and_never_passes_for_the_end():
    before = set(threading.enumerate())
    for turn in range(300):
        taken = []
        mapping = OrderedMap(str, numbers(100, log=taken), 4, lambda: 6)
        results = mapping.results()
        assert list(itertools.islice(results, 1 + turn % 7))[-1] == str(turn % 7)
        mapping.stop(join=True)
        assert taken[-1] == "closed"
        assert set(threading.enumerate()) <= before
        with pytest.raises(CancelledError):
            next(results)


@pytest.mark.parametrize("count", [1, 10])
def test_a_stop_iteration_from_the_function_does_not_pass_for_the_end(count):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(map_in_threads(lambda number: next(iter(range(count - 1 - number))), range(count)))
