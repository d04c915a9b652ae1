"""A mix without weights gives every item of every part once, evenly mixed."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.pytorch.cluster import run
from tests.stages import chains
from tests.support import ids, open_numbered, steps, write_numbered

NUMBERS = [*range(1500), *range(10_000, 10_500)]


@pytest.fixture
def pair(tmp_path):
    files = chains.write_tokens(tmp_path, [900, 600], 0, "a"), chains.write_tokens(tmp_path, [500], 10_000, "b")
    return lambda **options: [tfr.TFRecordDataset(one, chains.SPECS, **options) for one in files]


@pytest.mark.parametrize("options", [{}, {"min_after_dequeue": 50}, {"scan": False}])
@pytest.mark.parametrize(
    "stages",
    [
        lambda part: part,
        lambda part: part.filter(lambda sample: sample["id"] % 4 == 0),
        lambda part: part.flat_map(lambda sample: [sample] * 5),
        lambda part: part.flat_map(lambda sample: [sample] * 5).shuffle(2000),
    ],
)
def test_the_parts_keep_pace_from_start_to_end(pair, options, stages):
    large, small = pair(**options)
    expected, order = ids(large) + ids(stages(small)), ids(tfr.mix([large, stages(small)]))
    assert Counter(order) == Counter(expected)
    shares = [(fifth >= 10_000).mean() for fifth in np.array_split(np.array(order), 5)]
    assert shares == pytest.approx([1 - 1500 / len(order)] * 5, rel=0.25)


@pytest.mark.parametrize("batch_size", [None, 16])
def test_ranks_and_workers_take_equal_steps_and_the_length_is_exact(pair, batch_size):
    valid, shapes = [], set()
    for rank in range(3):
        mixed = tfr.mix(pair(rank=rank, world_size=3, remainder="mask", min_after_dequeue=9, batch_size=batch_size))
        batches = list(loader := DataLoader(mixed, None if batch_size else 16, num_workers=2))
        assert len(batches) == len(loader)
        shapes.add(
            tuple(len(step) for step in steps(batches))
            + tuple(step[0] // 10_000 for step in steps(batches) if batch_size)
        )
        valid += [number for batch in batches for number in batch["id"][batch["_valid"]].tolist()]
    assert sorted(valid) == NUMBERS
    assert len(shapes) == 1


@settings(max_examples=50)
@given(
    sizes=st.lists(st.integers(0, 30), min_size=1, max_size=3),
    slots=st.sampled_from([0, 5]),
    remainder=st.sampled_from(["mask", "keep"]),
    stops=st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 4), st.integers(0, 6)), max_size=3),
)
def test_each_record_comes_once_through_any_layouts(tmp_path_factory, sizes, slots, remainder, stops):
    folder = tmp_path_factory.mktemp("even")
    files = [chains.write_tokens(folder, [size], 100 * at, f"part{at}") for at, size in enumerate(sizes)]

    def make(rank, ranks):
        options = {"rank": rank, "world_size": ranks, "min_after_dequeue": slots, "remainder": remainder}
        first, *others = (tfr.TFRecordDataset(one, {"id": "int64"}, **options) for one in files)
        return tfr.mix([first, tfr.mix(others)] if others else [first])

    state, seen = None, []
    for *layout, count in [*stops, (2, 2, 3, None)]:
        ranks, state = run(make, *layout, state, count, epoch=1)
        assert remainder == "keep" or len({len(batches) for batches in ranks}) == 1
        seen += [n for batch in itertools.chain(*ranks) for n in batch["id"][batch.get("_valid", ...)].tolist()]
        if all(one["epoch"] == 2 for one in state):
            break
    assert sorted(seen) == [100 * at + number for at, size in enumerate(sizes) for number in range(size)]


def test_each_epoch_has_another_order(pair):
    mixed = tfr.mix(pair())
    assert len({tuple(ids(mixed)) for _ in range(3)}) == 3


def test_with_a_size_it_cycles_through_all_parts_together(pair):
    order = ids(tfr.mix(pair(min_after_dequeue=50), epoch_size=5000))
    assert sorted(order[:2000]) == sorted(order[2000:4000]) == NUMBERS
    assert len(set(order[4000:])) == 1000


def test_a_part_may_be_a_mix_with_weights_or_have_a_size(pair):
    large, small = pair()
    order = ids(tfr.mix([tfr.mix([large], [1], epoch_size=300), small.filter(bool).with_epoch_size(100)]))
    assert Counter(number // 10_000 for number in set(order)) == {0: 300, 1: 100}


def test_a_parts_size_sets_its_pace_when_the_mix_cycles(pair):
    large, small = pair(remainder="keep")
    order = ids(tfr.mix([large.with_epoch_size(100), small], epoch_size=1200))
    assert Counter(number // 10_000 for number in order) == {0: 200, 1: 1000}


def test_an_uncounted_part_whose_shards_are_mostly_empty_keeps_its_pace(pair, tmp_path):
    sparse = open_numbered(write_numbered(tmp_path, [0, 0, 500, 0, 0], compression="gzip"), scan=False)
    order = ids(tfr.mix([sparse, pair()[1]], epoch_size=1000))
    assert sum(number < 500 for number in order) == pytest.approx(500, rel=0.05)


def test_the_size_of_a_part_cannot_be_resumed_on_another_layout(pair):
    def make(rank, ranks):
        large, small = pair()
        return tfr.mix([tfr.mix([large], [1], epoch_size=300), small])

    _, state = run(make, 1, 1, 10, None, 5)
    assert len(run(make, 1, 1, 10, state)[0][0]) == 75
    with pytest.raises(ValueError, match="how much is left of the size that a part"):
        run(make, 1, 2, 10, state)


@pytest.mark.filterwarnings("ignore:Skipped", "ignore:This reader skipped")
def test_one_parts_skipped_records_are_not_held_against_another(tmp_path):
    for name, rows in ("large", 5000), ("small", 50):
        (tmp_path / name).write_text("id\n" + "".join("x\n" if n % 50 == 7 else f"{n}\n" for n in range(rows)))
    mixed = tfr.mix([tfr.CSVDataset(tmp_path / name, {"id": "int64"}, on_error="skip") for name in ("large", "small")])
    assert (len(ids(mixed)), mixed.skipped) == (4949, 101)


def test_what_has_no_whole_epoch_is_refused(pair):
    with pytest.raises(ValueError, match="one part has no end"):
        tfr.mix(pair(num_epochs=None))
    with pytest.raises(ValueError, match="same remainder="):
        tfr.mix([pair()[0], pair(remainder="keep")[1]])
    with pytest.raises(ValueError, match="500 unshuffled records do not divide"):
        iter(tfr.mix(pair(rank=0, world_size=3)))
    with pytest.raises(ValueError, match=r"With filter\(\).*tfr\.DataLoader"):
        iter(tfr.mix([part.filter(bool) for part in pair(rank=0, world_size=2)]))


@pytest.mark.parametrize("stage", [lambda kept: kept.flat_map(chains.in_pairs), lambda kept: kept.pack(2, ["tokens"])])
def test_the_order_does_not_depend_on_where_chunks_end_among_dropped_records(pair, monkeypatch, stage):
    orders = []
    for rows in 3, 50, 4096:
        monkeypatch.setattr("torch_tfrecord.stages.decoding.MOST_ROWS", rows)
        mixed = tfr.mix([stage(part.filter(lambda sample: sample["id"] % 7 == 0)) for part in pair()])
        orders.append([sample["tokens"].tolist() for sample in mixed])
    assert orders[0] == orders[1] == orders[2]
