"""What the options that every dataset takes do, and how bad ones are refused."""

import inspect
import itertools
import re
import typing
from collections import Counter

import pytest
import torch
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.support import FORMATS, ids, open_numbered, steps, write_numbered


@pytest.mark.parametrize("scan", [None, False])
def test_passes_have_exact_totals_and_mix_in_the_buffer(tmp_path, scan):
    dataset = open_numbered(write_numbered(tmp_path, [30, 70]), num_epochs=3, min_after_dequeue=40, scan=scan)
    order = ids(dataset)
    assert Counter(order) == dict.fromkeys(range(100), 3)
    assert len(set(order[:100])) < 100
    assert Counter(ids(DataLoader(dataset, 8, num_workers=2))) == Counter(order)


@pytest.mark.parametrize("scan", [None, False])
@pytest.mark.parametrize("passes", [3, None])
def test_files_are_reshuffled_for_each_pass(tmp_path, scan, passes):
    dataset = open_numbered(write_numbered(tmp_path, [1] * 12), num_epochs=passes, shuffle_files=True, scan=scan)
    order = ids(itertools.islice(dataset, 36))
    orders = {tuple(order[start : start + 12]) for start in (0, 12, 24)}
    assert [sorted(order) for order in orders] == [list(range(12))] * 3


def test_the_short_batch_comes_once_after_all_passes(tmp_path):
    files = write_numbered(tmp_path, [5])
    assert steps(open_numbered(files, num_epochs=2, batch_size=4)) == [[0, 1, 2, 3], [4, 0, 1, 2], [3, 4]]
    assert len(steps(open_numbered(files, num_epochs=2, batch_size=4, drop_last=True))) == 2


@pytest.mark.parametrize("scan", [None, False])
@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("options", [{"num_epochs": None}, {"epoch_size": 5}])
def test_cycling_over_nothing_is_an_error_and_not_a_spin(tmp_path, scan, threads, options):
    options = options | {"scan": scan, "threads": threads, "min_after_dequeue": 4}
    with pytest.raises(tfr.DataError, match="no records"):
        list(open_numbered(write_numbered(tmp_path, [0, 0]), **options))
    with pytest.raises(tfr.DataError, match="No record gets past filter="):
        list(open_numbered(write_numbered(tmp_path, [9, 9]), filter=lambda _: False, **options))


def test_an_empty_dataset_is_an_empty_epoch(tmp_path):
    dataset = open_numbered(write_numbered(tmp_path, [0, 0]), min_after_dequeue=4, num_epochs=2)
    assert (len(dataset), list(DataLoader(dataset, 4, num_workers=2))) == (0, [])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("scan", [None, False])
def test_a_key_names_the_file_and_the_record(tmp_path, format, scan):
    files = write_numbered(tmp_path, [30, 20], format)
    dataset = open_numbered(files, format, with_keys=True, min_after_dequeue=9, scan=scan)
    batches = list(DataLoader(dataset, 8, num_workers=2))
    keys = dict(zip(ids(batches), (key for batch in batches for key in batch["_key"]), strict=True))
    assert keys == {number: f"{tmp_path}/part-00{number // 30}:{number % 30}" for number in range(50)}


def test_filter_sees_the_sample_before_transform_and_batches_stay_full(tmp_path):
    dataset = open_numbered(
        write_numbered(tmp_path, [30]),
        filter=lambda sample: sample["id"] % 3 == 0,
        transform=lambda sample: {"id": sample["id"] + 1},
        batch_size=4,
        batch_transform=lambda batch: {"id": -batch["id"]},
    )
    assert steps(dataset) == [[-1, -4, -7, -10], [-13, -16, -19, -22], [-25, -28]]


@pytest.mark.parametrize("size", [None, 4])
def test_a_transform_may_return_a_tuple(tmp_path, size):
    dataset = open_numbered(
        write_numbered(tmp_path, [4]), transform=lambda s: (s["id"] * 0.5, s["id"]), batch_size=size
    )
    ((halves, labels),) = DataLoader(dataset, None if size else 4, num_workers=1)
    assert (halves.tolist(), labels.dtype) == ([0, 0.5, 1, 1.5], torch.int64)


@pytest.mark.parametrize("stage", ["transform", "batch_transform"])
def test_a_transform_that_forgets_to_return_is_named(tmp_path, stage):
    with pytest.raises(TypeError, match=f"^{stage}= returned None"):
        list(open_numbered(write_numbered(tmp_path, [4]), batch_size=2, **{stage: lambda _: None}))


def test_seeds_and_epochs_do_not_stand_in_for_each_other(tmp_path):
    files, orders = write_numbered(tmp_path, [40]), set()
    for seed, epoch in itertools.product([-1, 0, 1, 2**63], range(3)):
        dataset = open_numbered(files, min_after_dequeue=5, seed=seed)
        dataset.set_epoch(epoch)
        orders.add(tuple(ids(dataset)))
    assert len(orders) == 12


def test_a_huge_buffer_costs_only_what_it_holds(tmp_path):
    dataset = open_numbered(write_numbered(tmp_path, [50]), min_after_dequeue=10**12)
    iterator, again = iter(dataset), iter(dataset)
    head = ids(itertools.islice(iterator, 20))
    again.load_state_dict(iterator.state_dict())
    assert sorted(head + ids(again)) == list(range(50))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"min_after_dequeue": -1}, ValueError, "min_after_dequeue must be 0 or more"),
        ({"batch_size": 0}, ValueError, "batch_size must be 1 or more"),
        ({"num_epochs": 0}, ValueError, "num_epochs must be 1 or more"),
        ({"epoch_size": 1e3}, TypeError, "epoch_size must be a whole number"),
        ({"seed": None}, TypeError, "seed must be a whole number"),
        ({"threads": True}, TypeError, "threads must be a whole number"),
        ({"remainder": "wrap"}, ValueError, "remainder must be one of"),
        ({"on_error": "ignore"}, ValueError, "on_error must be one of"),
        ({"transform": "flip"}, TypeError, "transform must be a function"),
        ({"drop_last": True}, ValueError, "need batch_size="),
        ({"batch_transform": dict}, ValueError, "need batch_size="),
        ({"rank": 1}, ValueError, "both rank= and world_size="),
        ({"rank": 2, "world_size": 2}, ValueError, "below world_size"),
        ({"shuffle": True}, TypeError, "no argument 'shuffle'.*min_after_dequeue"),
    ],
)
def test_a_bad_option_is_refused_at_once(tmp_path, options, error, words):
    with pytest.raises(error, match=words):
        open_numbered(write_numbered(tmp_path, [4]), **options)


@pytest.mark.parametrize(("epoch", "error"), [(-1, ValueError), (2**63, ValueError), (1.0, TypeError)])
def test_a_bad_epoch_is_refused(tmp_path, epoch, error):
    with pytest.raises(error, match="epoch must be"):
        open_numbered(write_numbered(tmp_path, [4])).set_epoch(epoch)


@pytest.mark.parametrize(
    "kind", [tfr.RecordDataset, tfr.TFRecordDataset, tfr.FixedLengthDataset, tfr.CSVDataset, tfr.TextLineDataset]
)
def test_an_editor_sees_every_option_and_help_explains_it(kind):
    (options,) = typing.get_args(typing.get_type_hints(kind.__init__)["options"])
    explained = re.findall(r"^    (\w+): ", inspect.getdoc(kind), re.MULTILINE)
    assert "min_after_dequeue" in options.__annotations__
    assert set(options.__annotations__) <= set(explained)
