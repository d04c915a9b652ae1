"""The queues, alone and beside TensorFlow's."""

import gc
import itertools
import random
import threading
import time
import traceback
import weakref
from concurrent.futures import Future

import pytest

from torch_tfrecord.queues import (
    CancelledError,
    Coordinator,
    EnqueueTimeoutError,
    FIFOQueue,
    OutOfRangeError,
    QueueRunner,
    RandomShuffleQueue,
)

SOON = 20


def in_thread(function, *arguments):
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def wait_until(condition):
    deadline = time.monotonic() + SOON
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class TensorFlowQueue:
    """One of TensorFlow's queues of int64, behind our methods and errors."""

    def __init__(self, capacity, min_after_dequeue=None):
        tf = pytest.importorskip("tensorflow").compat.v1
        self.errors = tf.errors
        with tf.Graph().as_default() as graph:
            if min_after_dequeue is None:
                queue = tf.FIFOQueue(capacity, tf.int64, shapes=[()])
            else:
                queue = tf.RandomShuffleQueue(capacity, min_after_dequeue, tf.int64, shapes=[()])
            self.items, self.n = tf.placeholder(tf.int64, [None]), tf.placeholder(tf.int32, [])
            self.ops = {
                "enqueue_many": queue.enqueue_many([self.items]),
                "dequeue": queue.dequeue(),
                "dequeue_many": queue.dequeue_many(self.n),
                "dequeue_up_to": queue.dequeue_up_to(self.n),
                "size": queue.size(),
                "close": queue.close(),
                "cancel": queue.close(cancel_pending_enqueues=True),
            }
        self.session = tf.Session(graph=graph)

    def run(self, name, feed=None):
        try:
            result = self.session.run(self.ops[name], feed)
        except self.errors.OutOfRangeError:
            raise OutOfRangeError from None
        except self.errors.CancelledError:
            raise CancelledError from None
        return None if result is None else result.tolist()

    def enqueue_many(self, items):
        return self.run("enqueue_many", {self.items: list(items)})

    def dequeue(self):
        return self.run("dequeue")

    def dequeue_many(self, n):
        return self.run("dequeue_many", {self.n: n})

    def dequeue_up_to(self, n):
        return self.run("dequeue_up_to", {self.n: n})

    def size(self):
        return self.run("size")

    def close(self, cancel_pending_enqueues=False):
        # A plain close does not return in TensorFlow until the blocked enqueues have gone through.
        closing = in_thread(self.run, "cancel" if cancel_pending_enqueues else "close")
        if cancel_pending_enqueues:
            closing.result(SOON)
        else:
            try:
                closing.result(1)
            except TimeoutError:
                return


def our_queue(capacity, min_after_dequeue=None):
    if min_after_dequeue is None:
        return FIFOQueue(capacity)
    return RandomShuffleQueue(capacity, min_after_dequeue)


@pytest.fixture(params=[our_queue, TensorFlowQueue], ids=["ours", "tensorflow"])
def make(request):
    """Tests that take this pass on both libraries, so what they expect is TensorFlow's behaviour."""
    return request.param


def outcome(queue, method, *arguments):
    try:
        return getattr(queue, method)(*arguments)
    except (OutOfRangeError, CancelledError) as error:
        return type(error)


@pytest.mark.parametrize("min_after_dequeue", [None, 0, 3])
@pytest.mark.parametrize("seed", range(5))
def test_random_calls_have_the_same_outcomes_as_in_tensorflow(min_after_dequeue, seed):
    theirs, ours = TensorFlowQueue(8, min_after_dequeue), our_queue(8, min_after_dequeue)
    rng, numbers = random.Random(seed), itertools.count()
    for step in range(50):
        if step == 40:
            theirs.close()
            ours.close()
        closed, size = step >= 40, theirs.size()
        assert ours.size() == size
        available = 4 if closed else size - (min_after_dequeue or 0)
        if available <= 0 or rng.random() < 0.4:
            count = 1 if closed else rng.randint(0, 8 - size)
            # A shuffled queue is compared by counts alone, so all its items are the same.
            call = "enqueue_many", [next(numbers) * (min_after_dequeue is None) for _ in range(count)]
        else:
            n = rng.randint(0, available)
            call = rng.choice([("dequeue",), ("dequeue_many", n), ("dequeue_up_to", n)])
        assert outcome(ours, *call) == outcome(theirs, *call), call


@pytest.mark.parametrize("min_after_dequeue", [None, 2])
def test_dequeue_many_takes_more_than_the_capacity(make, min_after_dequeue):
    queue = make(3, min_after_dequeue)
    enqueuing = in_thread(queue.enqueue_many, range(12))
    taken = queue.dequeue_many(10)
    enqueuing.result(SOON)
    queue.close()
    assert sorted(taken + queue.dequeue_up_to(10)) == list(range(12))


def test_min_after_dequeue_holds_until_the_queue_is_closed(make):
    queue = make(10, 3)
    queue.enqueue_many(range(5))
    waiting = in_thread(queue.dequeue_up_to, 9)
    wait_until(lambda: queue.size() == 3)
    with pytest.raises(TimeoutError):
        waiting.result(0.1)
    queue.close()
    assert sorted(waiting.result(SOON)) == list(range(5))


def test_a_dequeue_many_cut_short_by_closing_leaves_its_items(make):
    queue = make(2)
    waiting = in_thread(queue.dequeue_many, 6)
    queue.enqueue_many(range(5))
    queue.close()
    assert isinstance(waiting.exception(SOON), OutOfRangeError)
    assert queue.dequeue_up_to(6) == list(range(5))


@pytest.mark.parametrize("cancel", [False, True])
def test_closing_lets_a_blocked_enqueue_through_unless_it_cancels(make, cancel):
    queue = make(2)
    blocked = in_thread(queue.enqueue_many, range(5))
    wait_until(lambda: queue.size() == 2)
    queue.close(cancel_pending_enqueues=cancel)
    assert queue.dequeue_up_to(9) == list(range(2 if cancel else 5))
    assert isinstance(blocked.exception(SOON), CancelledError if cancel else type(None))


def test_blocked_calls_are_served_whole_and_in_turn(make):
    queue = make(2)
    queue.enqueue_many([0])
    first = in_thread(queue.dequeue_many, 4)
    wait_until(lambda: queue.size() == 0)
    second = in_thread(queue.dequeue_many, 4)
    for item in range(1, 8):
        queue.enqueue_many([item])
    assert (first.result(SOON), second.result(SOON)) == ([0, 1, 2, 3], [4, 5, 6, 7])

    in_thread(queue.enqueue_many, range(10))
    wait_until(lambda: queue.size() == 2)
    in_thread(queue.enqueue_many, range(10, 20))
    assert [queue.dequeue() for _ in range(20)] == list(range(20))


def test_displacement_is_that_of_a_uniform_pick(make):
    pool, count = 51, 20_000
    queue = make(pool, pool - 1)
    in_thread(queue.enqueue_many, range(count + pool))
    moves = [place - item for place, item in enumerate(queue.dequeue_many(count))]
    assert min(moves) == 1 - pool
    assert sum(map(abs, moves)) / count == pytest.approx(0.73 * pool, rel=0.05)


def test_a_seed_fixes_the_order_at_the_least_capacity():
    def order(seed):
        queue = RandomShuffleQueue(11, 10, seed)
        QueueRunner(queue, [range(200)]).start(Coordinator())
        return list(queue)

    assert order(0) == order(0) != order(1)


@pytest.mark.parametrize("arguments", [(0,), (-2,), (5, 5), (5, -1)])
def test_impossible_sizes_are_refused(arguments):
    with pytest.raises(ValueError, match="capacity"):
        our_queue(*arguments)


def test_capacity_minus_one_sets_no_bound():
    queue = RandomShuffleQueue(-1, 10)
    queue.enqueue_many(range(5000), timeout=0)
    assert queue.size() == 5000


def test_calls_that_time_out_lose_nothing():
    queue = FIFOQueue(3)
    with pytest.raises(EnqueueTimeoutError) as caught:
        queue.enqueue_many(iter(range(5)), timeout=0.01)
    with pytest.raises(TimeoutError):
        queue.dequeue_many(4, timeout=0.01)
    assert queue.dequeue_many(3, timeout=0) + caught.value.remaining == list(range(5))


def test_many_producers_and_consumers_pass_each_item_once():
    queue, coordinator = RandomShuffleQueue(16, 5), Coordinator()
    threads = QueueRunner(queue, [range(start, 4000, 4) for start in range(4)]).start(coordinator)
    consumers = [in_thread(list, queue) for _ in range(3)]
    assert sorted(item for consumer in consumers for item in consumer.result(SOON)) == list(range(4000))
    coordinator.join()
    assert [(thread.daemon, thread.is_alive()) for thread in threads] == [(True, False)] * 4


def test_the_end_travels_down_a_chain_of_queues():
    def pairs(source):
        while True:
            yield source.dequeue_many(2)

    first, second, coordinator = FIFOQueue(2), FIFOQueue(2), Coordinator()
    QueueRunner(first, [range(5)]).start(coordinator)
    QueueRunner(second, [pairs(first)]).start(coordinator)
    assert list(second) == [[0, 1], [2, 3]]
    coordinator.join()


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt, SystemExit, GeneratorExit, CancelledError])
def test_a_producers_error_overtakes_queued_items_and_stays(kind):
    def failing():
        yield 1
        raise kind("bad record")

    queue, coordinator = FIFOQueue(4), Coordinator()
    for thread in QueueRunner(queue, [failing(), itertools.count()]).start(coordinator):
        thread.join(SOON)
    depths = []
    for call in [queue.dequeue, queue.dequeue, lambda: list(queue), coordinator.join]:
        with pytest.raises(kind, match="bad record") as caught:
            call()
        frames = [frame.name for frame in traceback.extract_tb(caught.tb)]
        assert frames[-1] == "failing"
        depths.append(len(frames))
    assert depths[0] == depths[1]


def test_an_error_upstream_never_looks_like_the_end_downstream():
    for _ in range(100):
        first, second, coordinator = FIFOQueue(1), FIFOQueue(1), Coordinator()
        QueueRunner(first, [(1 // n for n in (2, 1, 0))]).start(coordinator)
        QueueRunner(second, [first]).start(coordinator)
        with pytest.raises(ZeroDivisionError):
            list(second)


def test_a_stray_stop_iteration_is_an_error():
    class Broken:
        def __iter__(self):
            raise StopIteration

    queue = FIFOQueue(1)
    QueueRunner(queue, [Broken()]).start(Coordinator())
    with pytest.raises(RuntimeError, match="StopIteration"):
        queue.dequeue()


def test_a_stop_cancels_enqueues_and_the_thread_closes_its_generator():
    closed_by = []

    def endless():
        try:
            yield from itertools.count()
        finally:
            closed_by.append(threading.current_thread())

    queue, coordinator, producer = FIFOQueue(2), Coordinator(), endless()
    threads = QueueRunner(queue, [producer]).start(coordinator)
    wait_until(lambda: queue.size() == 2)
    coordinator.request_stop()
    coordinator.join(stop_grace_period_secs=SOON)
    assert closed_by == threads
    assert list(queue) == [0, 1]


def test_a_stop_wakes_consumers_while_the_producer_is_stuck():
    entered, release = threading.Event(), threading.Event()

    def stuck():
        entered.set()
        yield release.wait()

    queue, coordinator = FIFOQueue(1), Coordinator()
    QueueRunner(queue, [stuck()]).start(coordinator)
    consumer = in_thread(queue.dequeue)
    entered.wait(SOON)
    coordinator.request_stop()
    assert isinstance(consumer.exception(SOON), OutOfRangeError)
    with pytest.raises(RuntimeError, match="QueueRunner-0"):
        coordinator.join(stop_grace_period_secs=0.01)
    coordinator.join(stop_grace_period_secs=0.01, ignore_live_threads=True)
    release.set()
    coordinator.join()


def test_a_runner_started_after_the_stop_reads_nothing():
    queue, coordinator, producer = FIFOQueue(1), Coordinator(), iter(range(3))
    coordinator.request_stop()
    QueueRunner(queue, [producer]).start(coordinator)
    coordinator.join()
    assert (list(queue), list(producer)) == ([], [0, 1, 2])


def test_join_waits_for_other_threads_and_raises_the_first_error():
    coordinator = Coordinator()
    coordinator.request_stop(OutOfRangeError())
    late = threading.Timer(0.05, lambda: [coordinator.request_stop(e) for e in (KeyError(), OSError())])
    late.start()
    with pytest.raises(KeyError):
        coordinator.join([late])


def test_a_runner_needs_producers_and_starts_once():
    with pytest.raises(ValueError, match="at least one"):
        QueueRunner(FIFOQueue(1), [])
    runner = QueueRunner(FIFOQueue(1), [[]])
    runner.start(Coordinator())
    with pytest.raises(RuntimeError, match="started before"):
        runner.start(Coordinator())


@pytest.mark.parametrize("ending", ["end", "stop", "error"])
def test_producers_are_freed_without_the_garbage_collector(ending):
    class Producer:
        def __iter__(self):
            yield from itertools.count() if ending == "stop" else [0]
            if ending == "error":
                raise ValueError

    queue, coordinator, producer = FIFOQueue(1), Coordinator(), Producer()
    runner, reference = QueueRunner(queue, [producer]), weakref.ref(producer)
    del producer
    gc.disable()
    try:
        (thread,) = runner.start(coordinator)
        if ending == "stop":
            queue.dequeue()
            coordinator.request_stop()
        thread.join(SOON)
        assert reference() is None
    finally:
        gc.enable()
