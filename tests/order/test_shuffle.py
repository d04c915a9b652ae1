"""The buffer's law, against TensorFlow's queue and against the geometric law that both should follow."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch

import torch_tfrecord as tfr
from tests.support import ids, open_numbered, write_numbered
from torch_tfrecord.order.shuffle import Picks

COUNT, M = 30_000, 100


def displacements(order):
    """Output place less input place, away from the start and the drain."""
    order = np.asarray(order)
    return (np.arange(len(order)) - order)[(order > len(order) // 10) & (order < len(order) * 9 // 10)]


def distance(first, second):
    """The Kolmogorov-Smirnov distance. For samples of this size from one law it passes 0.02 once in 10,000."""
    points = np.union1d(first, second)
    low, high = (np.searchsorted(np.sort(sample), points, "right") / len(sample) for sample in (first, second))
    return np.abs(low - high).max()


@pytest.fixture(scope="module", params=["dataset", "iterable"])
def order(request, tmp_path_factory):
    if request.param == "iterable":
        return list(tfr.shuffle(range(COUNT), M))
    files = write_numbered(tmp_path_factory.mktemp("law"), [COUNT // 3] * 3, "fixed")
    return ids(open_numbered(files, "fixed", min_after_dequeue=M, shuffle_files=False, batch_size=500))


def tensorflows_order(tf, m):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        queue = tf.compat.v1.RandomShuffleQueue(m + 1, m, [tf.int32], shapes=[[]], seed=1)
        return session.run([queue.dequeue_many(COUNT), queue.enqueue_many([tf.range(COUNT + m)])])[0]


def test_no_record_leaves_more_than_m_places_early(order):
    assert sorted(order) == list(range(COUNT))
    assert (np.arange(COUNT) - order).min() == -M


def test_displacement_is_that_of_tensorflows_queue(order, tf):
    assert distance(displacements(order), displacements(tensorflows_order(tf, M))) < 0.02
    assert distance(displacements(order), displacements(tensorflows_order(tf, M + 10))) > 0.02


def test_displacement_is_geometric(order):
    law = np.random.default_rng(0).geometric(1 / (M + 1), 200_000) - 1 - M
    assert distance(displacements(order), law) < 0.015


@pytest.mark.parametrize("m", [3, 50])
def test_a_buffer_that_holds_everything_makes_all_orders_equally_likely(m):
    counts = Counter(tuple(tfr.shuffle(range(4), m, seed)) for seed in range(1200))
    assert len(counts) == 24
    assert sum((count - 50) ** 2 / 50 for count in counts.values()) < 49.7  # chi-squared at p = 0.001


def test_zero_keeps_the_order():
    assert list(tfr.shuffle("abcdef", 0)) == list("abcdef")
    assert list(tfr.shuffle([], 5)) == []


def test_an_endless_iterable_is_read_only_as_far_as_needed():
    source = itertools.count()
    assert len(set(itertools.islice(tfr.shuffle(source, 10), 25))) == 25
    assert next(source) == 35


@pytest.mark.parametrize(("m", "error"), [(-1, ValueError), (2.5, TypeError), (None, TypeError)])
def test_a_bad_size_is_refused_before_iterating(m, error):
    with pytest.raises(error, match="min_after_dequeue"):
        tfr.shuffle([], m)


def test_a_bad_seed_is_refused():
    with pytest.raises(TypeError, match="seed"):
        tfr.shuffle([], 1, seed=0.5)


def test_global_generators_are_left_alone(tmp_path):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    files, before = write_numbered(tmp_path, [50, 50]), states()
    list(tfr.shuffle(open_numbered(files, min_after_dequeue=10), 10))
    assert states() == before


@pytest.mark.parametrize("m", [1, 7, 200])
@pytest.mark.parametrize("step", [0, 1, 150, 20_000])
def test_the_buffers_contents_at_any_step_follow_from_the_draws(m, step):
    slots = list(range(m + 1))
    for number, pick in enumerate(Picks(5, m).at(0, step).tolist()):
        slots[pick] = m + number
    assert Picks(5, m).residents(step).tolist() == slots[:m]
