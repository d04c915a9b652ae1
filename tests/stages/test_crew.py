import itertools
import random
import threading
from concurrent.futures import CancelledError

import pytest

from torch_tfrecord.threads import Crew


def numbers(count, fail_at=None, log=None):
    try:
        for number in range(count):
            if number == fail_at:
                raise OSError("drawing")
            if log is not None:
                log.append(number)
            yield number
    finally:
        if log is not None:
            log.append("closed")


@pytest.mark.parametrize("seed", range(30))
def test_results_and_the_first_error_come_in_order(seed):
    rng = random.Random(seed)
    size, ahead, bad_draw, bad_work = rng.randint(1, 4), rng.randint(1, 6), rng.randrange(400), rng.randrange(400)

    def square(number):
        if number == bad_work:
            raise OSError("working")
        return sum(itertools.repeat(number, number))

    made, cause = [], None
    try:
        made.extend(Crew(square, numbers(200, bad_draw), size, lambda: ahead).results())
    except OSError as error:
        cause = str(error)
    stop = min(200, bad_draw, bad_work)
    assert made == [number**2 for number in range(stop)]
    assert cause == (None if stop == 200 else "drawing" if stop == bad_draw else "working")


def test_the_caller_works_while_the_only_thread_draws():
    worked, workers = threading.Event(), []

    def items():
        yield 0
        assert worked.wait(60)

    def note(number):
        workers.append(threading.current_thread())
        worked.set()

    assert list(Crew(note, items(), 1, lambda: 3).results()) == [None]
    assert workers == [threading.current_thread()]


def test_it_works_ahead_as_far_as_it_may_and_closes_the_items():
    drawn, worked = [], threading.Semaphore(0)
    results = Crew(lambda _: worked.release(), numbers(100, log=drawn), 2, lambda: 3).results()
    next(results)
    assert all(worked.acquire(timeout=60) for _ in range(4))
    assert not worked.acquire(timeout=0.2)
    results.close()
    assert drawn == [0, 1, 2, 3, "closed"]


def test_stopping_at_any_moment_leaves_no_thread_and_never_passes_for_the_end():
    before = set(threading.enumerate())
    for turn in range(300):
        drawn = []
        crew = Crew(str, numbers(100, log=drawn), 4, lambda: 6)
        results = crew.results()
        assert list(itertools.islice(results, 1 + turn % 7))[-1] == str(turn % 7)
        crew.stop()
        assert drawn[-1] == "closed"
        assert set(threading.enumerate()) <= before
        with pytest.raises(CancelledError):
            next(results)
