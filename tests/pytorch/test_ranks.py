"""The split among ranks, one rank after another in this process. tests/trainers has real ones."""

import copy
import itertools
import pickle
from collections import Counter

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from tests.support import ids, open_numbered, steps, worker_iterator, write_numbered


def on_ranks(files, ranks, format="tfrecord", **options):
    return [open_numbered(files, format, rank=rank, world_size=ranks, **options) for rank in range(ranks)]


@pytest.mark.parametrize("ranks", [10, 16])
@pytest.mark.parametrize("m", [0, 50])
def test_ranks_are_disjoint_but_for_the_padding(tmp_path, ranks, m):
    files = write_numbered(tmp_path, [63] * 8 + [62] * 8)
    seen = [steps(DataLoader(dataset, 8)) for dataset in on_ranks(files, ranks, min_after_dequeue=m, remainder="pad")]
    assert len({tuple(map(len, share)) for share in seen}) == 1
    everything = [number for share in seen for step in share for number in step]
    assert set(everything) == set(range(1000))
    assert len(everything) == {10: 1000, 16: 1008}[ranks]


@pytest.mark.parametrize(
    ("remainder", "sizes", "distinct"),
    [("pad", [26] * 4, 101), ("mask", [26] * 4, 101), ("drop", [25] * 4, 100), ("keep", [26, 25, 25, 25], 101)],
)
def test_each_remainder_with_real_workers(tmp_path, remainder, sizes, distinct):
    datasets = on_ranks(write_numbered(tmp_path, [1, 90, 10]), 4, remainder=remainder, min_after_dequeue=10)
    seen = [list(DataLoader(dataset, 8, num_workers=2)) for dataset in datasets]
    assert [len(ids(share)) for share in seen] == [len(dataset) for dataset in datasets] == sizes
    assert len(set(ids(itertools.chain(*seen)))) == distinct
    assert all(("_valid" in batch) == (remainder == "mask") for share in seen for batch in share)


@pytest.mark.parametrize("remainder", ["mask", "keep"])
@pytest.mark.parametrize("transform", [None, lambda sample: {"id": sample["id"]}])
def test_a_metric_over_ranks_equals_one_processs(tmp_path, remainder, transform):
    datasets = on_ranks(write_numbered(tmp_path, [101]), 2, remainder=remainder, transform=transform)
    batches = [batch for dataset in datasets for batch in DataLoader(dataset, 16)]
    values = torch.cat([batch["id"][batch.get("_valid", slice(None))] for batch in batches])
    assert sorted(values.tolist()) == list(range(101))


@pytest.mark.parametrize(("format", "compression"), [("tfrecord", None), ("tfrecord", "gzip"), ("csv", None)])
def test_one_big_file_splits_evenly_and_mixes(tmp_path, format, compression):
    files, seen = write_numbered(tmp_path, [12_000], format, compression), []
    for dataset in on_ranks(files, 3, format, min_after_dequeue=200, batch_size=100):
        for worker in range(2):
            share = ids(worker_iterator(dataset, worker, 2))
            assert len(share) == 2000
            assert len({number // 3000 for number in share}) == 4
            seen += share
    assert sorted(seen) == list(range(12_000))


def test_ranks_may_have_different_numbers_of_workers(tmp_path):
    first, second = on_ranks(write_numbered(tmp_path, [77, 123]), 2, min_after_dequeue=10)
    assert sorted(ids(DataLoader(first, 8)) + ids(DataLoader(second, 8, num_workers=2))) == list(range(200))


def test_a_peek_on_one_rank_does_not_make_ranks_overlap(tmp_path):
    first, second = on_ranks(write_numbered(tmp_path, [77, 123]), 2, min_after_dequeue=10)
    next(iter(first))
    assert sorted(ids(first) + ids(second)) == list(range(200))


def test_set_epoch_assigns_the_records_anew(tmp_path):
    datasets, assignments = on_ranks(write_numbered(tmp_path, [77, 123]), 2, min_after_dequeue=10), set()
    for epoch in range(3):
        for dataset in datasets:
            dataset.set_epoch(epoch)
        first, second = map(ids, datasets)
        assert sorted(first + second) == list(range(200))
        assignments.add(frozenset(first))
    assert len(assignments) == 3


@pytest.mark.parametrize("travel", [lambda x: x, copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("workers", [0, 1])
def test_the_rank_is_read_late_wherever_the_dataset_was_made(tmp_path, monkeypatch, travel, workers):
    files = write_numbered(tmp_path, [20])
    dataset = travel(open_numbered(files))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert len(dataset) == 10
    assert ids(DataLoader(dataset, 4, num_workers=workers)) == list(range(10, 20))
    assert ids(open_numbered(files, rank=0, world_size=1)) == list(range(20))


def test_variables_that_name_no_rank_never_drop_records(tmp_path, monkeypatch):
    files = write_numbered(tmp_path, [20])
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "-1", "":
        monkeypatch.setenv("RANK", rank)
        assert ids(open_numbered(files)) == list(range(20))
    monkeypatch.setenv("RANK", "2")
    with pytest.raises(ValueError, match="RANK=2 and WORLD_SIZE=2"):
        iter(open_numbered(files))
    assert len(open_numbered(files, rank=0, world_size=1)) == 20


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_reader_opens_only_its_assigned_shards_and_few_at_a_time(tmp_path, compression):
    files = write_numbered(tmp_path, [4] * 400, compression=compression)
    dataset = open_numbered(files, rank=3, world_size=8, min_after_dequeue=2, batch_size=4)
    dataset.set_epoch(0)
    expected, process = steps(dataset), psutil.Process()
    for shard in set(range(400)) - {number // 4 for step in expected for number in step}:
        (tmp_path / f"part-{shard:03}").unlink()
    before = process.num_fds()
    for batch, step in zip(dataset, expected, strict=True):
        assert batch["id"].tolist() == step
        assert process.num_fds() - before <= 16


@pytest.mark.parametrize("m", [0, 5])
def test_a_small_epoch_size_meets_every_record_over_epochs(tmp_path, m):
    datasets = on_ranks(write_numbered(tmp_path, [45, 55]), 2, epoch_size=20, min_after_dequeue=m)
    assert [len(dataset) for dataset in datasets] == [10, 10]
    seen = [number for _ in range(5 if m == 0 else 60) for dataset in datasets for number in ids(dataset)]
    assert set(seen) == set(range(100))


def test_a_large_epoch_size_cycles_evenly(tmp_path):
    datasets = on_ranks(write_numbered(tmp_path, [45, 55]), 2, epoch_size=250, min_after_dequeue=5)
    times = Counter(number for dataset in datasets for number in ids(DataLoader(dataset, 8, num_workers=2)))
    assert Counter(times.values()) == {2: 50, 3: 50}


@pytest.mark.parametrize(
    ("options", "words"), [({"scan": False}, "not counted.*scan=True"), ({"filter": bool}, "With filter=")]
)
def test_what_could_hang_is_refused_with_the_fix(tmp_path, options, words):
    files = write_numbered(tmp_path, [10, 30])
    with pytest.raises(ValueError, match=f'{words}.*epoch_size=.*remainder="keep"'):
        iter(on_ranks(files, 2, **options)[0])
    assert [len(ids(dataset)) for dataset in on_ranks(files, 2, epoch_size=40, **options)] == [20, 20]
    kept = on_ranks(files, 2, remainder="keep", **options)
    assert sorted(ids(itertools.chain(*kept))) == list(range(40))


@pytest.mark.parametrize(
    ("options", "words"),
    [({"scan": False}, "scan=True"), ({"filter": bool}, "epoch_size="), ({"num_epochs": None}, "epoch_size=")],
)
def test_an_unknown_length_is_a_type_error_that_says_how_to_get_one(tmp_path, options, words):
    with pytest.raises(TypeError, match=words):
        len(open_numbered(write_numbered(tmp_path, [10]), **options))


def test_more_ranks_than_records(tmp_path):
    seen = [ids(dataset) for dataset in on_ranks(write_numbered(tmp_path, [3]), 8, remainder="pad")]
    assert [len(share) for share in seen] == [1] * 8
    assert set(itertools.chain(*seen)) == {0, 1, 2}
