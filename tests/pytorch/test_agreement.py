"""Ranks with different numbers of items end together. They are threads here; tests/engines has real ones."""

import datetime
import itertools
from collections import Counter

import pytest
from hypothesis import given, strategies as st
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.conftest import examples
from tests.pytorch.cluster import run_together, shared_store
from tests.stages import chains
from tests.support import ids, open_numbered, steps, write_numbered
from torch_tfrecord.pytorch import agreement

layouts = st.tuples(st.integers(2, 4), st.integers(0, 2))


def valid_tokens(ranks):
    items = (item for own in ranks for item in own)
    return [token for item in items for token in item["tokens"][item["_valid"]].flatten().tolist() if token]


@examples(120)
@given(
    sizes=st.lists(st.integers(0, 25), min_size=1, max_size=3),
    chain=chains.random_steps(),
    slots=st.sampled_from([0, 5]),
    scan=st.sampled_from([None, None, False]),
    mixed=st.sampled_from([False, False, True]),
    layout=layouts,
    other=layouts,
    epoch=st.integers(0, 2),
    data=st.data(),
)
def test_each_item_is_valid_once_in_equal_steps_and_any_step_resumes(
    tmp_path_factory, sizes, chain, slots, scan, mixed, layout, other, epoch, data
):
    folder = tmp_path_factory.mktemp("agree")
    files, more = chains.write_tokens(folder, sizes), chains.write_tokens(folder, [9], 100, "more")
    numbers = [*range(sum(sizes)), *(range(100, 109) if mixed else ())]
    expected = sorted(itertools.chain.from_iterable(chains.model(numbers, chain)))

    def make(rank, ranks):
        options = {"rank": rank, "world_size": ranks, "remainder": "mask", "min_after_dequeue": slots, "scan": scan}
        parts = [chains.build(tfr.TFRecordDataset(one, chains.SPECS, **options), chain) for one in (files, more)]
        return tfr.mix(parts) if mixed else parts[0]

    whole, _ = run_together(make, *layout, None, epoch=epoch)
    assert len({len(own) for own in whole}) == 1
    assert sorted(valid_tokens(whole)) == expected
    assert all(any(item["_valid"].any() for item in step) for step in zip(*whole, strict=True)) or mixed

    stop = data.draw(st.integers(0, len(whole[0])))
    first, state = run_together(make, *layout, None, steps=stop, epoch=epoch)
    rest, _ = run_together(make, *layout, None, state, epoch=epoch)
    assert [chains.plain(a + b) for a, b in zip(first, rest, strict=True)] == list(map(chains.plain, whole))
    if scan is None:
        resized, _ = run_together(make, *other, None, state, epoch=epoch)
        before, after = valid_tokens(first), valid_tokens(resized)
        assert len({len(own) for own in resized}) == 1
        assert sorted({*before, *after}) == expected
        assert len(after) == len(set(after))
        if all(
            step.name not in ("flat_map", "pack", "few segments") for step in chain
        ):  # which may have delivered part of a record
            assert sorted(before + after) == expected


@pytest.fixture
def lopsided(tmp_path):
    """On two ranks, the first has 10 batches and the second has 2."""
    files = write_numbered(tmp_path, [200])

    def loader(rank, **options):
        dataset = open_numbered(files, rank=rank, world_size=2, **{"remainder": "mask"} | options)
        return tfr.DataLoader(dataset.filter(lambda sample: sample["id"] < 120), 10)

    return loader


def test_many_epochs_and_a_peek_on_one_rank(lopsided):
    def train(rank):
        loader = lopsided(rank, min_after_dequeue=5, shuffle_files=False)
        if rank == 0:
            next(iter(loader))
        return [list(loader) for _ in range(4)]

    with shared_store() as (side_by_side, _):
        first, second = side_by_side(train, 2)
    for one, other in zip(first, second, strict=True):
        assert len(one) == len(other) == 10
        assert sorted(n for batch in one + other for n in batch["id"][batch["_valid"]].tolist()) == list(range(120))
    assert len({tuple(ids(epoch[2:])) for epoch in second}) == 4


def test_ranks_may_all_leave_at_the_same_step_and_begin_again(lopsided):
    def train(rank):
        loader = lopsided(rank)
        return [len(list(itertools.islice(loader, count))) for count in (5, 10, None, 3, None)]

    with shared_store() as (side_by_side, _):
        assert side_by_side(train, 2) == [[5, 10, 10, 3, 10]] * 2


def test_a_rank_that_has_items_never_waits(lopsided):
    with shared_store():
        assert ids(itertools.islice(lopsided(0), 10)) == list(range(100))


def test_unshuffled_repeats_are_not_given_in_silence(lopsided):
    with shared_store() as (side_by_side, _), pytest.warns(UserWarning, match='Rank 1 has run out.*"mask"'):
        first, second = side_by_side(lambda rank: steps(lopsided(rank, remainder=None)), 2)
    assert len(first) == len(second) == 10


def test_a_rank_that_leaves_its_loop_gives_the_others_an_error(lopsided):
    with shared_store() as (side_by_side, _), pytest.raises(RuntimeError, match="rank 0 has left its loop"):
        side_by_side(lambda rank: list(itertools.islice(lopsided(rank), None if rank else 4)), 2)


def test_a_rank_that_falls_silent_gives_the_others_an_error(lopsided, monkeypatch):
    monkeypatch.setattr(agreement, "SILENCE_SECONDS", 0.2)
    with shared_store() as (side_by_side, _), pytest.raises(RuntimeError, match="rank 0 has died or left"):
        side_by_side(lambda rank: list(itertools.islice(lopsided(rank), None if rank else 1)), 2)


@pytest.mark.parametrize("batches", [0, 3])
def test_a_slow_rank_is_waited_for_until_the_groups_timeout(lopsided, monkeypatch, batches):
    monkeypatch.setattr(agreement, "SILENCE_SECONDS", 0.5)
    with shared_store() as (side_by_side, store):
        store.set_timeout(datetime.timedelta(seconds=1.5))
        slow = iter(lopsided(0))
        assert len(list(itertools.islice(slow, batches))) == batches
        with pytest.raises(RuntimeError, match=r"rank 0 has not come as far.*1\.5 s"):
            side_by_side(lambda _: list(lopsided(1)), 1)


def test_an_error_comes_after_the_batches_before_it_and_reaches_the_other_ranks(tmp_path):
    files, seen = write_numbered(tmp_path, [200]), []

    def keep(sample):
        if sample["id"] == 55:
            raise KeyError("mine")
        return sample["id"] < 100

    def train(rank):
        with pytest.raises((KeyError, RuntimeError)[rank], match=("mine", "rank 0 has left its loop, or met")[rank]):
            seen.extend(
                (rank, batch)
                for batch in tfr.DataLoader(
                    open_numbered(files, rank=rank, world_size=2, remainder="pad").filter(keep), 10
                )
            )

    with shared_store() as (side_by_side, _):
        side_by_side(train, 2)
    assert ids(batch for rank, batch in seen if rank == 0) == list(range(50))


def test_a_sparse_part_of_a_mix_is_counted_once_and_skipped_records_too(tmp_path):
    (tmp_path / "a.csv").write_text("id\n" + "".join("x\n" if n % 25 == 3 else f"{n}\n" for n in range(100)))

    def train(rank):
        options = {"rank": rank, "world_size": 2, "remainder": "mask", "on_error": "skip"}
        table = tfr.CSVDataset(tmp_path / "a.csv", {"id": "int64"}, **options)
        loader = tfr.DataLoader(tfr.mix([table.filter(lambda row: row["id"] < 60), table.filter(lambda _: False)]), 4)
        batches = list(loader)
        return [n for batch in batches for n in batch["id"][batch["_valid"]].tolist()], loader.stats()["skipped"]

    with shared_store() as (side_by_side, _), pytest.warns(UserWarning, match="Skipped"):
        (first, skipped), (second, also_skipped) = side_by_side(train, 2)
    assert Counter(first + second) == Counter(n for n in range(60) if n % 25 != 3)
    assert (skipped, also_skipped) == (4, 4)


@pytest.mark.parametrize("kind", [DataLoader, tfr.DataLoader])
def test_without_our_loader_and_a_group_the_error_names_them_first(tmp_path, kind):
    files = write_numbered(tmp_path, [20])
    for chain in (
        open_numbered(files, rank=0, world_size=2, scan=False),
        open_numbered(files, rank=0, world_size=2).filter(bool),
    ):
        with pytest.raises(ValueError, match=r"steps\. Use tfr\.DataLoader after init_process_group.*with_epoch_size"):
            list(kind(chain, 2))


def test_drop_is_refused(lopsided):
    with shared_store(), pytest.raises(ValueError, match=r'Leave out remainder="drop".*tfr\.DataLoader'):
        iter(lopsided(0, remainder="drop"))
