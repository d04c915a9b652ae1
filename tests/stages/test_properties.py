"""Random chains, shard sizes, ranks, workers and stopping points, against the same chains over plain lists."""

import itertools
import json
from collections import Counter

import pytest
from hypothesis import given, strategies as st

import torch_tfrecord as tfr
from tests.conftest import examples
from tests.stages import chains
from tests.support import worker_iterator


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    """A reader that cycles over one or two records would otherwise open its file 4,096 times for a single chunk."""
    monkeypatch.setattr("torch_tfrecord.stages.decoding.MOST_ROWS", 256)


@examples(80)
@given(
    sizes=st.lists(st.integers(0, 25), min_size=1, max_size=3),
    steps=chains.random_steps(),
    ranks=st.integers(1, 3),
    workers=st.integers(1, 3),
    slots=st.sampled_from([0, 5]),
    scan=st.sampled_from([None, None, False]),
    size=st.none() | st.integers(1, 60),
    data=st.data(),
)
def test_any_chain_gives_each_item_once_and_resumes(
    tmp_path_factory, sizes, steps, ranks, workers, slots, scan, size, data
):
    files = chains.write_tokens(tmp_path_factory.mktemp("chain"), sizes)
    expected = Counter(itertools.chain.from_iterable(chains.model(range(sum(sizes)), steps)))
    size = size if expected else None

    def make(rank, threads=0):
        options = {"rank": rank, "world_size": ranks, "remainder": "keep", "scan": scan, "threads": threads}
        chain = chains.build(tfr.TFRecordDataset(files, chains.SPECS, min_after_dequeue=slots, **options), steps)
        chain = chain.with_epoch_size(size) if size else chain
        chain.set_epoch(1)
        return chain

    readers = list(itertools.product(range(ranks), range(workers)))
    items = {(rank, worker): chains.plain(worker_iterator(make(rank), worker, workers)) for rank, worker in readers}
    counts = [sum(len(items[rank, worker]) for worker in range(workers)) for rank in range(ranks)]
    found = Counter(chains.all_tokens(itertools.chain.from_iterable(items.values())))
    if size:
        assert counts == [-(-size // ranks)] * ranks == [len(make(rank)) for rank in range(ranks)]
        assert found.keys() <= expected.keys()
    else:
        assert found == expected
        if chains.is_even(steps) and scan is None:
            assert counts == [len(make(rank)) for rank in range(ranks)]

    rank, worker = data.draw(st.sampled_from(readers))
    stops = sorted(data.draw(st.lists(st.integers(0, len(items[rank, worker])), min_size=2, max_size=2)))
    state, seen = None, []
    for stop, threads in zip([*stops, None], (0, 2, 0), strict=True):
        iterator = worker_iterator(make(rank, threads), worker, workers, state)
        seen += chains.plain(itertools.islice(iterator, None if stop is None else stop - len(seen)))
        state = json.loads(json.dumps(iterator.state_dict()))
        assert len(json.dumps(state)) < 2000
    assert seen == items[rank, worker]
