"""`a + b` is a chain: one part after another, with a length, a state and epochs."""

import functools
import operator
from collections import Counter

import pytest
from hypothesis import given, strategies as st
from torch.utils.data import ChainDataset, DataLoader, IterableDataset

import torch_tfrecord as tfr
from tests.conftest import examples
from tests.pytorch import cluster
from tests.stages import chains
from tests.support import ids, open_numbered, steps, write_numbered


def parts_of(folder, sizes):
    firsts = [sum(sizes[:place]) for place in range(len(sizes))]
    return [
        chains.write_tokens(folder, [size], first, f"at{place}")
        for place, (size, first) in enumerate(zip(sizes, firsts, strict=True))
    ]


def summed(files, **options):
    return functools.reduce(operator.add, [tfr.TFRecordDataset(one, chains.SPECS, **options) for one in files])


def test_each_part_comes_in_its_own_order_and_follows_its_epoch(tmp_path):
    a, b = (tfr.TFRecordDataset(one, chains.SPECS, min_after_dequeue=9) for one in parts_of(tmp_path, [20, 13]))
    both = a + b
    assert isinstance(both, tfr.Chain) and len(both) == 33 and ids(both) != ids(both)
    a.set_epoch(3)
    b.set_epoch(3)
    assert ids(both) == ids(DataLoader(both, 4)) == ids(tfr.DataLoader(both, 4)) == ids(a) + ids(b)
    assert steps(a.batch(8) + b.batch(5)) == steps(a.batch(8)) + steps(b.batch(5))


@examples(40)
@given(
    sizes=st.lists(st.integers(0, 25), min_size=2, max_size=3),
    layouts=st.tuples(*[st.tuples(st.integers(1, 3), st.integers(0, 3))] * 2),
    batch_size=st.integers(1, 5),
    stop=st.integers(0, 12),
)
def test_a_sum_has_its_length_and_resumes_on_any_layout(tmp_path_factory, sizes, layouts, batch_size, stop):
    files = parts_of(tmp_path_factory.mktemp("sum"), sizes)

    def make(rank, ranks):
        return summed(files, rank=rank, world_size=ranks, min_after_dequeue=4, remainder="mask")

    def valid(*runs):
        return sorted(n for run in runs for own in run for batch in own for n in batch["id"][batch["_valid"]].tolist())

    whole, _ = cluster.run(make, *layouts[0], batch_size)
    assert valid(whole) == list(range(sum(sizes)))
    assert set(map(len, whole)) == {len(tfr.DataLoader(make(0, layouts[0][0]), batch_size))}
    stop = min(stop, max(len(whole[0]) - 1, 0))
    begun, states = cluster.run(make, *layouts[0], batch_size, steps=stop)
    rest, _ = cluster.run(make, *layouts[0], batch_size, states[0])
    assert [steps(a + b) for a, b in zip(begun, rest, strict=True)] == list(map(steps, whole))
    assert valid(begun, cluster.run(make, *layouts[1], batch_size, states)[0]) == list(range(sum(sizes)))


def test_a_sum_has_the_same_global_batches_on_any_layout_and_seeks(tmp_path):
    files = parts_of(tmp_path, [31, 0, 42])

    def make(rank, ranks):
        return summed(files, rank=rank, world_size=ranks, min_after_dequeue=12)

    whole = cluster.run_streams(make, 1, 0, 6, global_batch_size=6).steps
    assert {row["id"] for step in whole for row in step} == set(range(73))
    for step in 0, 5, 6, 7, len(whole) - 1:
        assert cluster.run_streams(make, 3, 0, 2, seek=step, global_batch_size=6).steps == whole[step:]


def test_short_epochs_of_a_sum_come_to_every_record(tmp_path):
    chain = summed(parts_of(tmp_path, [60, 20])).with_epoch_size(20)
    assert Counter(number for _ in range(40) for number in ids(chain)).keys() == set(range(80))


def test_a_long_sum_does_not_nest(tmp_path):
    whole = open_numbered(write_numbered(tmp_path, [400]))
    assert ids(functools.reduce(operator.add, [whole.subset(n / 400, (n + 1) / 400) for n in range(400)])) == ids(whole)


def test_what_can_be_no_chain_is_still_added_up_by_torch(tmp_path):
    class Other(IterableDataset):
        def __iter__(self):
            return iter(dataset)

    dataset = open_numbered(write_numbered(tmp_path, [3]))
    for other in Other(), dataset.batch(2), open_numbered(tmp_path / "part-*", remainder="mask"):
        both = dataset + other
        both.set_epoch(1)
        assert isinstance(both, ChainDataset) and ids(both) == [0, 1, 2] * 2
        with pytest.raises(TypeError, match=r"a . b is a chain if"):
            tfr.DataLoader(both)


@pytest.mark.parametrize("step", ["shuffle", "bucket", "best fit"])
def test_a_stage_that_holds_items_of_a_finished_part_resumes_on_any_layout(tmp_path, step):
    files = parts_of(tmp_path, [30, 21])

    def make(rank, ranks):
        return chains.Step(step, 15).on(summed(files, rank=rank, world_size=ranks, remainder="keep"))

    (whole,), _ = cluster.run(make, 1, 0, None)
    for stop in range(1, len(whole), 3):
        (begun,), states = cluster.run(make, 1, 0, None, steps=stop)
        assert chains.plain(begun + cluster.run(make, 1, 0, None, states)[0][0]) == chains.plain(whole)
        rest = [item for own in cluster.run(make, 2, 2, None, states)[0] for item in own]
        assert sorted(chains.all_tokens(chains.plain(begun + rest))) == sorted(chains.all_tokens(chains.plain(whole)))


def test_a_sum_of_filtered_parts_keeps_pace_in_a_mix(tmp_path):
    x, y, z = (tfr.TFRecordDataset(one, chains.SPECS) for one in parts_of(tmp_path, [400, 400, 600]))
    found = ids(tfr.mix([x.filter(chains.is_wanted) + y.filter(chains.is_wanted), z]))
    assert all(70 < sum(number >= 800 for number in found[at : at + 200]) < 130 for at in range(0, 1200, 200))


def test_a_part_keeps_its_random_numbers_and_a_longer_sum_follows_a_shorter(tmp_path):
    a, b = (
        tfr.TFRecordDataset(one, chains.SPECS).map(chains.with_noise, rng=True) for one in parts_of(tmp_path, [4, 3])
    )
    both = a + b
    three = both + a
    both.set_epoch(5)
    found = chains.plain(three)
    a.set_epoch(5)
    b.set_epoch(5)
    assert found == chains.plain(a) + chains.plain(b) + chains.plain(a)


@pytest.mark.parametrize("has_state", [True, False], ids=["today's", "release 1.1's, which only counts batches"])
def test_torchdatas_checkpoint_of_a_sum_resumes(tmp_path, has_state):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")
    files = parts_of(tmp_path, [50, 33])

    def loader():
        chain = summed(files, min_after_dequeue=9)
        chain.set_epoch(2)
        return stateful.StatefulDataLoader(chain, batch_size=4)

    begun, resumed = loader(), loader()
    batches = iter(begun)
    for _ in range(15):
        next(batches)
    state = begun.state_dict()
    if not has_state:
        state["fetcher_state"]["dataset_iter_state"] = None
    resumed.load_state_dict(state)
    assert steps(resumed) == steps(batches) != []
