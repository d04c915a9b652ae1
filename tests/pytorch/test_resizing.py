"""An epoch that goes on through other numbers of ranks and workers, and other batch sizes."""

import inspect
import itertools
import json
from collections import Counter

import pytest
import torch
from hypothesis import given, strategies as st

import torch_tfrecord as tfr
from tests.conftest import examples
from tests.pytorch.cluster import now_and_then, run
from tests.stages import chains
from tests.support import ids, open_numbered, steps, write_numbered

layouts = st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(1, 5))


def flat(ranks):
    return [batch for batches in ranks for batch in batches]


@examples(80)
@given(
    sizes=st.lists(st.integers(0, 40), min_size=1, max_size=3),
    compression=st.sampled_from([None, None, "gzip"]),
    slots=st.sampled_from([0, 3, 20]),
    later_slots=st.sampled_from([0, 0, 4]),
    passes=st.sampled_from([1, 1, 2]),
    stops=st.lists(st.tuples(layouts, st.integers(0, 5)), min_size=1, max_size=3),
    last=layouts,
    real=now_and_then,
    data=st.data(),
)
def test_one_ranks_state_gives_each_record_once_in_equal_steps(
    tmp_path_factory, sizes, compression, slots, later_slots, passes, stops, last, real, data
):
    files = write_numbered(tmp_path_factory.mktemp("resize"), sizes, compression=compression)

    def make(rank, ranks):
        options = {"min_after_dequeue": slots, "num_epochs": passes, "remainder": "mask"}
        dataset = open_numbered(files, rank=rank, world_size=ranks, **options)
        return dataset.shuffle(later_slots) if later_slots else dataset

    state, seen = None, Counter()
    for layout, count in [*stops, (last, None)]:
        ranks, states = run(make, *layout, state, count, epoch=3, real_workers=real)
        assert len({len(batches) for batches in ranks}) == 1
        assert sum(int((~batch["_valid"]).sum()) for batch in flat(ranks)) < layout[0]
        seen.update(number for batch in flat(ranks) for number in batch["id"][batch["_valid"]].tolist())
        state = data.draw(st.sampled_from([*states, states]))
        if states[0]["epoch"] == 4:
            break
    assert seen == dict.fromkeys(range(sum(sizes)), passes)
    assert steps(flat(run(make, *last, state, epoch=4)[0])) == steps(flat(run(make, *last, epoch=4)[0]))


@examples(70)
@given(
    sizes=st.lists(st.integers(0, 30), min_size=1, max_size=3),
    chain=chains.random_steps(),
    slots=st.sampled_from([0, 5]),
    stops=st.lists(st.tuples(layouts, st.integers(0, 6)), min_size=1, max_size=2),
    last=layouts,
    real=now_and_then,
)
def test_any_chain_loses_nothing_and_repeats_only_what_was_partly_delivered(
    tmp_path_factory, sizes, chain, slots, stops, last, real
):
    files = chains.write_tokens(tmp_path_factory.mktemp("resize"), sizes)
    expected = set(itertools.chain.from_iterable(chains.model(range(sum(sizes)), chain)))

    def make(rank, ranks):
        options = {"rank": rank, "world_size": ranks, "remainder": "keep", "min_after_dequeue": slots}
        return chains.build(tfr.TFRecordDataset(files, chains.SPECS, **options), chain)

    state, seen, done = None, set(), set()
    for (ranks, workers, _), count in [*stops, (last, None)]:
        batches, state = run(make, ranks, workers, None, state, count, real_workers=real)
        tokens = chains.all_tokens(chains.plain(flat(batches)))
        assert len(tokens) == len(set(tokens))
        assert done.isdisjoint(token // 100 for token in tokens)
        seen |= set(tokens)
        done |= {token // 100 for token in tokens} - {token // 100 for token in expected - set(tokens)}
        if all(one["epoch"] for one in state):
            break
    assert seen == expected


@examples(30)
@given(
    sizes=st.lists(st.integers(1, 20), min_size=1, max_size=2),
    slots=st.sampled_from([0, 3]),
    stops=st.lists(st.tuples(layouts, st.integers(0, 12)), min_size=1, max_size=3),
    real=now_and_then,
)
def test_an_endless_dataset_has_each_record_once_in_each_pass(tmp_path_factory, sizes, slots, stops, real):
    """A record's noise tells its pass."""
    files = chains.write_tokens(tmp_path_factory.mktemp("endless"), sizes)

    def make(rank, ranks):
        options = {"rank": rank, "world_size": ranks, "min_after_dequeue": slots, "num_epochs": None}
        return tfr.TFRecordDataset(files, {"id": "int64"}, **options).map(chains.with_noise, rng=True)

    def noises(ranks):
        return [noise for batch in flat(ranks) for noise in batch["noise"].tolist()]

    state, seen = None, []
    for layout, count in [*stops, ((1, 1, 100), 7)]:
        ranks, state = run(make, *layout, state, count, real_workers=real)
        seen += noises(ranks)
    assert len(seen) == len(set(seen))
    assert set(noises(run(make, 1, 1, 100, None, 5)[0])) <= set(seen)


def test_an_endless_datasets_state_forgets_the_layouts_that_have_no_records_left(tmp_path):
    files, state, sizes = write_numbered(tmp_path, [30]), None, []

    def make(rank, ranks):
        return open_numbered(files, rank=rank, world_size=ranks, min_after_dequeue=2, num_epochs=None)

    seen = Counter()
    for ranks in [2, 3] * 4:
        batches, state = run(make, ranks, 1, 50, state, 4)
        seen.update(ids(flat(batches)))
        sizes.append(len(json.dumps(state[0])))
    assert sizes[-1] < sizes[2] + 40
    assert max(seen.values()) - min(seen.values()) <= 4


@pytest.mark.parametrize("weights", [[3, 1], [0, 1]])
def test_a_packed_mix_goes_on_with_new_weights(tmp_path, weights):
    corpora = [chains.write_tokens(tmp_path, [150, 150], 1000 * at, name) for at, name in enumerate("ab")]

    def mixed(weights):
        def make(rank, ranks):
            options = {"rank": rank, "world_size": ranks, "num_epochs": None, "min_after_dequeue": 4}
            rows = [tfr.TFRecordDataset(files, chains.SPECS, **options).pack(16) for files in corpora]
            return tfr.mix(rows, weights, by_rank=True)

        return make

    first, state = run(mixed([1, 1]), 4, 2, 2, None, 5)
    second, state = run(mixed(weights), 3, 1, 4, state, 3)
    third, state = run(mixed([1, 1]), 1, 1, 8, state, 25)
    times = Counter(chains.all_tokens(chains.plain(flat(first + second))))
    assert {token // 100_000 for token in chains.all_tokens(chains.plain(flat(second)))} == {1, int(not weights[0])}
    assert len({token // 100 for token, count in times.items() if count > 1}) <= 8 * 2
    everything = {token for number in (*range(300), *range(1000, 1300)) for token in chains.tokens_of(number)}
    assert set(times) | set(chains.all_tokens(chains.plain(flat(third)))) == everything


@pytest.mark.parametrize("kind", ["records", "filtered", "mix"])
def test_an_epoch_keeps_its_size(tmp_path, kind):
    files = write_numbered(tmp_path, [70, 60])

    def make(rank, ranks):
        dataset = open_numbered(files, rank=rank, world_size=ranks, min_after_dequeue=5)
        if kind == "mix":
            return tfr.mix([dataset.subset(0, 0.5), dataset.subset(0.5, 1)], [1, 1], epoch_size=60, by_rank=True)
        return (dataset.filter(chains.is_wanted) if kind == "filtered" else dataset).with_epoch_size(60).shuffle(4)

    first, state = run(make, 4, 2, 3, None, 2)
    second, _ = run(make, 3, 1, 4, state)
    assert [len(ids(batches)) for batches in second] == [12] * 3
    assert len(set(ids(flat(first + second)))) == 60


def test_skipped_damage_loses_nothing_more(tmp_path):
    (tmp_path / "a.csv").write_text("id\n" + "".join("x\n" if n % 10 == 3 else f"{n}\n" for n in range(200)))

    def make(rank, ranks):
        options = {"rank": rank, "world_size": ranks, "on_error": "skip", "min_after_dequeue": 6}
        return tfr.CSVDataset(tmp_path / "a.csv", {"id": "int64"}, **options)

    first, state = run(make, 2, 2, 5, None, 7)
    second, _ = run(make, 3, 1, 4, state)
    assert len({len(batches) for batches in second}) == 1
    assert set(ids(flat(first + second))) == {n for n in range(200) if n % 10 != 3}
    with pytest.raises(ValueError, match=r"needs all ranks' states.*all_ranks=True"):
        run(make, 3, 1, 4, state[0])
    with pytest.raises(ValueError, match=r"rank 0's, and this is rank 1.*all_ranks=True"):
        run(make, 2, 2, 5, state[0])


def test_uncounted_records_resume_on_their_own_layout_alone(tmp_path):
    files = write_numbered(tmp_path, [30, 30])

    def make(rank, ranks):
        return open_numbered(files, rank=rank, world_size=ranks, scan=False, epoch_size=60, min_after_dequeue=3)

    first, state = run(make, 2, 2, 4, None, 3)
    rest, ended = run(make, 2, 2, 4, state[0])
    assert [steps(a + b) for a, b in zip(first, rest, strict=True)] == list(map(steps, run(make, 2, 2, 4)[0]))
    with pytest.raises(ValueError, match="torch-tfrecord index"):
        run(make, 3, 2, 4, state)
    assert len(ids(flat(run(make, 3, 1, 4, ended, epoch=1)[0]))) == 60


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_rank_that_has_peeked_speaks_only_for_itself_and_all_ranks_states_still_serve(tmp_path, ranks):
    files = write_numbered(tmp_path, [200])

    def loaders(ranks):
        return [
            tfr.DataLoader(open_numbered(files, rank=n, world_size=ranks, min_after_dequeue=9), 10)
            for n in range(ranks)
        ]

    first, second = loaders(2), loaders(ranks)
    next(iter(first[0]))
    seen = [number for loader in first for number in ids(itertools.islice(loader, 4))]
    states = [loader.state_dict() for loader in first]
    with pytest.raises(ValueError, match=r"rank 0's, and it fits no other.*left an iteration early.*set_epoch"):
        second[1].load_state_dict(states[0])
    for loader in second:
        loader.load_state_dict(states)
        seen += ids(loader)
    assert sorted(seen) == list(range(200))


def test_workers_out_of_order_need_all_ranks_states(tmp_path):
    if "in_order" not in inspect.signature(torch.utils.data.DataLoader).parameters:
        pytest.skip("this torch has no in_order=")
    dataset = open_numbered(write_numbered(tmp_path, [200]), rank=0, world_size=2)
    loader = tfr.DataLoader(dataset, 10, num_workers=2, in_order=False)
    next(iter(loader))
    state = loader.state_dict()
    with pytest.raises(ValueError, match="needs all ranks' states"):
        tfr.DataLoader(dataset, 10).load_state_dict(state)


def test_a_rest_that_is_mostly_damage_does_not_give_up(tmp_path):
    (tmp_path / "a.csv").write_text("id\n" + "".join("x\n" if 195 <= n < 199 else f"{n}\n" for n in range(200)))

    def make(rank, ranks):
        return tfr.CSVDataset(tmp_path / "a.csv", {"id": "int64"}, on_error="skip")

    _, state = run(make, 1, 1, 5, None, 39)
    assert ids(flat(run(make, 1, 1, 4, state)[0])) == [199]


def test_an_epoch_of_shuffled_batches_keeps_its_size(tmp_path):
    files = write_numbered(tmp_path, [200])

    def make(rank, ranks):
        return open_numbered(files, rank=rank, world_size=ranks).batch(4).with_epoch_size(40).shuffle(5)

    first, state = run(make, 2, 1, None, None, 4)
    assert len(flat(first + run(make, 4, 1, None, state)[0])) == 40


def test_episodes_that_come_again_do_not_take_the_place_of_others(tmp_path):
    files = write_numbered(tmp_path, [200])

    def make(rank, ranks):
        episodes = open_numbered(files, rank=rank, world_size=ranks, min_after_dequeue=20)
        ten = episodes.flat_map(lambda episode: ({"id": episode["id"] * 10 + step} for step in range(10)))
        return ten.shuffle(200).with_epoch_size(2000)

    first, state = run(make, 2, 1, 50, None, 10)
    second, _ = run(make, 4, 1, 50, state)
    assert len({len(batches) for batches in second}) == 1
    assert set(ids(flat(first + second))) == set(range(2000))
