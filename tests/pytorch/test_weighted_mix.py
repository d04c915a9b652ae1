"""A mix with weights takes each item from a random part. Its parts must agree in dtypes and pads."""

import itertools
import json
import warnings
from collections import Counter

import pytest
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.support import encode, ids, open_numbered, steps


@pytest.fixture
def pair(tmp_path):
    """Records 0 to 99 as TFRecord, and 1000 to 1029 as CSV."""
    (tmp_path / "a").write_bytes(encode("tfrecord", range(100)))
    (tmp_path / "b").write_bytes(encode("csv", range(1000, 1030)))
    return lambda **options: [open_numbered(tmp_path / "a", **options), open_numbered(tmp_path / "b", "csv", **options)]


def sources(items):
    return [number // 1000 for number in ids(items)]


def test_batches_that_a_flat_map_takes_apart_count_as_samples(pair):
    first, second = pair()
    apart = first.batch(5).flat_map(lambda batch: [{"id": number} for number in batch["id"]])
    mixed = tfr.mix([apart, second.map(lambda sample: {"id": sample["id"]})], [1, 1], epoch_size=100)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert [len(batch["id"]) for batch in tfr.DataLoader(mixed, 25)] == [25] * 4
        assert ids(tfr.DataLoader(apart, 7)) == list(range(100))


def test_parts_that_pad_differently_are_refused_unless_they_have_padded_already(tmp_path):
    files = tfr.write_shards(tmp_path / "a", [{"t": [1]}, {"t": [1, 2]}])
    plain, padded = tfr.TFRecordDataset(files), tfr.TFRecordDataset(files, pad={"t": -100})
    for other in padded, tfr.mix([padded], [1]), tfr.TFRecordDataset(files, {"t": tfr.Ragged("int64")}):
        with pytest.raises(ValueError, match='pad "t" differently'):
            tfr.mix([plain, other], [1, 1])
    assert {batch["t"][0, 1].item() for batch in tfr.mix([plain.batch(2), padded.batch(2)])} == {0, -100}
    assert {row["t"][3].item() for row in tfr.mix([plain.pack(4), padded.pack(4)])} == {0, -100}
    with pytest.raises(ValueError, match='pad "t" differently'):
        next(iter(tfr.mix([plain, padded.map(dict)], [10**6, 1])))


def test_parts_of_different_dtypes_are_refused_unless_they_never_share_a_batch_or_may_have_been_converted(tmp_path):
    whole = tfr.TFRecordDataset(tfr.write_shards(tmp_path / "a", [{"x": 2**24 + 1}]))
    real = tfr.TFRecordDataset(tfr.write_shards(tmp_path / "b", [{"x": 0.5}]))
    for other in real, real.shuffle(2), tfr.mix([real], [1]):
        with pytest.raises(ValueError, match='give "x" as int64 and as float32'):
            tfr.mix([whole, other], [1, 1])
    assert {batch["x"].item() for batch in tfr.mix([whole.batch(2), real.batch(2)])} == {2**24 + 1, 0.5}
    (batch,) = tfr.mix([whole, real.map(lambda sample: {"x": sample["x"].long()})]).batch(2)
    assert sorted(batch["x"].tolist()) == [0, 2**24 + 1]


@pytest.mark.parametrize(
    "shape", [dict, lambda one: (one["x"],), lambda one: {"x": one["x"].item()}, lambda one: {"x": [one["x"].item()]}]
)
def test_dtypes_that_differ_after_a_map_are_refused_before_the_first_item(tmp_path, shape):
    whole = tfr.TFRecordDataset(tfr.write_shards(tmp_path / "a", [{"x": 2**24 + 1}]))
    real = tfr.TFRecordDataset(tfr.write_shards(tmp_path / "b", [{"x": 0.5}]))
    with pytest.raises(ValueError, match=r"as int\d* and as float"):
        next(iter(tfr.mix([whole.map(shape), real.map(shape)], [10**6, 1])))


def test_a_key_that_only_a_rare_part_has_is_refused_before_the_first_batch(tmp_path):
    web = tfr.TFRecordDataset(tfr.write_shards(tmp_path / "a", [{"t": [1]}, {"t": [1, 2]}]))
    chat = web.map(lambda sample: sample | {"learn": sample["t"] > 1})
    for parts in [web, chat], [chat, web]:
        mixed = tfr.mix(parts, [10**6, 1], epoch_size=100)
        for chain in mixed.batch(2, pad={"t": 0, "learn": 0}), mixed.pack(4).batch(1, pad={"t": 0, "learn": 0}):
            with pytest.raises(ValueError, match='"learn"'):
                next(iter(chain))
        assert list(next(iter(mixed.pack(4, ["t"])))) == ["t", "segment_ids", "positions"]


def test_samples_come_by_weight_and_each_dataset_cycles_evenly(pair):
    mixed = tfr.mix(pair(), [3, 1], epoch_size=4000)
    times = Counter(ids(mixed))
    assert len(mixed) == times.total() == 4000
    assert sum(times[number] for number in range(100)) == pytest.approx(3000, abs=110)  # four sigma
    for numbers in range(100), range(1000, 1030):
        assert max(times[number] for number in numbers) - min(times[number] for number in numbers) <= 1


def test_an_epoch_is_as_long_as_the_datasets_by_default(pair):
    assert len(tfr.mix(pair(), [1, 1])) == 130
    assert set(sources(tfr.mix(pair(), [0, 1]))) == {1}
    endless = tfr.mix(pair(num_epochs=None), [1, 1])
    assert len(list(itertools.islice(endless, 500))) == 500
    with pytest.raises(TypeError, match="epoch_size="):
        len(endless)


def test_the_order_follows_seed_and_epoch(pair):
    def epochs(seed):
        mixed = tfr.mix(pair(min_after_dequeue=5), [1, 1], seed=seed)
        return [tuple(ids(mixed)) for _ in range(2)], mixed

    orders, mixed = epochs(0)
    assert epochs(0)[0] == orders
    assert len({*orders, *epochs(1)[0]}) == 4
    mixed.set_epoch(0)
    assert tuple(ids(mixed)) == orders[0]


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize("options", [{}, {"scan": False}, {"filter": lambda sample: sample["id"] % 2}])
def test_ranks_stay_in_step_and_take_from_the_same_dataset(pair, size, options):
    loaders = [
        DataLoader(
            tfr.mix(pair(rank=rank, world_size=2, batch_size=size, **options), [4, 1], epoch_size=41, by_rank=False),
            None if size else 4,
            num_workers=2,
        )
        for rank in range(2)
    ]
    first, second = map(list, loaders)
    assert len(first) == len(second) == len(loaders[0]) == 6
    assert sources(first) == sources(second)
    assert set(ids(first)).isdisjoint(number for number in ids(second) if number < 100)


@pytest.mark.parametrize(("m", "size"), [(0, None), (0, 4), (5, 4)])
def test_short_epochs_come_to_every_record(pair, m, size):
    mixed = tfr.mix(pair(min_after_dequeue=m, batch_size=size), [1, 1], epoch_size=40)
    assert len({number for _ in range(50) for number in ids(mixed)}) == 130


@pytest.mark.parametrize(
    "options", [{}, {"batch_size": 2, "min_after_dequeue": 7, "threads": 1}, {"batch_size": 4, "scan": False}]
)
def test_any_step_resumes(pair, options):
    def make():
        return tfr.mix(pair(**options), [2, 1], epoch_size=20)

    mixed = make()
    list(mixed)
    iterator, items = iter(mixed), []
    states = [json.dumps(iterator.state_dict())]
    for item in iterator:
        items.append(item)
        states.append(json.dumps(iterator.state_dict()))
    following = steps(mixed)
    for step, state in enumerate(states):
        other = make()
        resumed = iter(other)
        resumed.load_state_dict(json.loads(state))
        assert steps(resumed) == steps(items[step:])
        assert steps(other) == following


def test_a_stateful_loader_resumes_a_mix(pair):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    loader, resumed = (stateful(tfr.mix(pair(min_after_dequeue=7), [2, 1]), 8, num_workers=2) for _ in range(2))
    batches = iter(loader)
    list(itertools.islice(batches, 5))
    resumed.load_state_dict(loader.state_dict())
    assert steps(resumed) == steps(batches)
    assert steps(resumed) == steps(loader)


def test_other_weights_or_another_kind_of_state_are_refused(pair):
    state = iter(tfr.mix(pair(), [2, 1])).state_dict()
    with pytest.raises(ValueError, match="weights="):
        iter(tfr.mix(pair(), [1, 1])).load_state_dict(state)
    with pytest.raises(ValueError, match="not the state"):
        iter(pair()[0]).load_state_dict(state)


@pytest.mark.parametrize("weights", [[1], [0, 0], [-1, 2], [1, float("nan")], [1, float("inf")]])
def test_bad_weights_are_refused(pair, weights):
    with pytest.raises(ValueError, match="weights must hold 2 numbers"):
        tfr.mix(pair(), weights)


def test_datasets_that_cannot_be_mixed_are_refused(pair):
    with pytest.raises(ValueError, match="same batch_size="):
        tfr.mix([pair()[0], pair(batch_size=2)[1]], [1, 1])
    with pytest.raises(ValueError, match="mix needs epoch_size="):
        tfr.mix(pair(scan=False), [1, 1])
    with pytest.raises(TypeError, match="this package's datasets"):
        tfr.mix([range(3)], [1])
    with pytest.raises(tfr.DataError, match="no records"):
        list(tfr.mix([pair()[0], pair()[1].subset(0, 0)], [1, 1]))
