"""Whose state fits whom. Ranks are threads here; tests/trainers/test_shared_ranks.py has real ones."""

import itertools

import pytest

import torch_tfrecord as tfr
from tests.pytorch.cluster import shared_store
from tests.support import ids, open_numbered, write_numbered


@pytest.fixture
def make(tmp_path):
    files = write_numbered(tmp_path, [200])

    def loader(rank, workers=0, min_after_dequeue=9):
        dataset = open_numbered(files, rank=rank, world_size=2, min_after_dequeue=min_after_dequeue)
        return tfr.DataLoader(dataset, 10, num_workers=workers)

    return loader


def begin(loaders, peeking=()):
    for rank in peeking:
        next(iter(loaders[rank]))
    return [number for loader in loaders for number in ids(itertools.islice(loader, 4))]


def finish(loaders, state):
    for loader in loaders:
        loader.load_state_dict(state)
    return [number for loader in loaders for number in ids(loader)]


@pytest.mark.parametrize(("peeking", "slots"), [((), 9), ((0, 1), 9), ((0,), 0)])
def test_one_state_serves_ranks_that_read_in_the_same_order(make, peeking, slots):
    with shared_store():
        first, second = ([make(rank, min_after_dequeue=slots) for rank in range(2)] for _ in range(2))
        seen = begin(first, peeking)
        assert sorted(seen + finish(second, first[0].state_dict())) == list(range(200))


@pytest.mark.parametrize(("peeking", "workers"), [((0,), 0), ((1,), 0), ((), 2)])
def test_one_state_is_refused_by_ranks_that_read_in_another_order(make, peeking, workers):
    with shared_store():
        first, second = ([make(0), make(1, workers)] for _ in range(2))
        seen = begin(first, peeking)
        with pytest.raises(ValueError, match=r"rank 0's, and it fits no other.*all_ranks=True"):
            second[1].load_state_dict(first[0].state_dict())
        for old, new in zip(first, second, strict=True):
            seen += finish([new], old.state_dict())
    assert sorted(seen) == list(range(200))


def test_a_list_may_hold_the_states_of_processes_that_did_not_read(make):
    readers, idle = [make(0), make(1)], [make(0).state_dict(), make(1).state_dict()]
    seen, states = begin(readers), [loader.state_dict() for loader in readers]
    for listed in idle + states, states + idle + states:
        assert sorted(seen + finish([make(0), make(1)], listed)) == list(range(200))
    peeker = make(0)
    next(iter(peeker))
    with pytest.raises(ValueError, match="several states of rank 0"):
        make(0).load_state_dict([*states, peeker.state_dict()])
