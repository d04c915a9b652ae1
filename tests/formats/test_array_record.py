"""ArrayRecord shards, written by the `array-record` package."""

import os
import pickle
import random
import sys

import pytest

import torch_tfrecord as tfr
from tests.cli.conftest import run  # noqa: F401
from tests.index.folders import write_array_record, write_folder
from tests.storage.reading import flipped, frames, load, no_warning, opened, read, until_error
from tests.support import ids, worker_iterator
from torch_tfrecord.formats import array_record

RECORDS = [b"", *(random.Random(number).randbytes(number % 50 + 8) for number in range(299))]


def write_series(folder, options="group_size:1"):
    for shard, part in enumerate([RECORDS[:200], [], RECORDS[200:]]):
        write_array_record(folder / f"part-{shard}", part, options)
    return folder


@pytest.fixture(scope="module", params=["group_size:1", "group_size:64,brotli:1", "group_size:1000,uncompressed"])
def series(request, tmp_path_factory):
    return write_series(tmp_path_factory.mktemp("series"), request.param)


def test_shards_are_counted_without_a_scan_and_read_in_order(series):
    with no_warning():
        dataset = opened(series, scan=False)
    assert (len(dataset), read(dataset)) == (300, RECORDS)
    assert list(tfr.read_records(series)) == RECORDS


@pytest.mark.parametrize("large_group", [2**22, 1])
@pytest.mark.parametrize("threads", [0, 2])
def test_shuffling_ranks_resume_and_views(series, monkeypatch, threads, large_group):
    monkeypatch.setattr(array_record, "_LARGE_GROUP", large_group)
    options = {"min_after_dequeue": 20, "threads": threads}
    ranks = [opened(series, rank=rank, world_size=3, **options) for rank in range(3)]
    found = [record for one in ranks for worker in range(2) for record in read(worker_iterator(one, worker, 2))]
    assert sorted(found) == sorted(RECORDS) and found != RECORDS
    unbroken, resumed = iter(opened(series, **options)), iter(opened(series, **options))
    for _ in range(130):
        next(unbroken)
    resumed.load_state_dict(unbroken.state_dict())
    assert read(resumed) == read(unbroken)
    places = random.Random(0).choices(range(300), k=50)
    view = opened(series).indexed()
    assert read(view[place] for place in places) == [RECORDS[place] for place in places]
    assert read(opened(series).subset(0.5, 0.9)) == RECORDS[150:270]


@pytest.mark.xfail(raises=RuntimeError, reason="array-record has a thread whose lock may crash a forked child")
def test_workers_after_the_parent_has_read(tmp_path):
    dataset = opened(write_series(tmp_path))
    assert read(dataset) == RECORDS
    assert sorted(read(load(dataset, 2))) == sorted(RECORDS)
    assert read(dataset) == RECORDS


def test_a_dataset_that_has_been_read_can_be_sent_to_a_spawned_worker(tmp_path):
    view = opened(write_series(tmp_path)).indexed()
    assert view[5]["record"] == pickle.loads(pickle.dumps(view))[5]["record"] == RECORDS[5]


def test_a_tfds_folder_gives_what_tfds_gives(tf, tmp_path):
    tfds = pytest.importorskip("tensorflow_datasets", reason="TFDS, the oracle, is not installed")
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    write_folder(tmp_path, {"train": [30, 25], "test": [5]}, formats=("array_record",))
    split = "train[20%:70%]+test"
    expected = [int(sample["id"]) for sample in tfds.builder_from_directory(tmp_path).as_data_source(split)]
    with no_warning():
        dataset = tfr.TFRecordDataset(tmp_path, split=split)
    assert (ids(dataset), len(dataset), list(dataset.features)) == (expected, len(expected), ["id"])
    assert ids(tfr.TFRecordDataset(tmp_path / "*-test.*")) == [55, 56, 57, 58, 59]


def test_a_real_tfds_folder(real_data):
    pytest.importorskip("array_record", reason="array-record is not installed")
    assert sorted(ids(tfr.TFRecordDataset(real_data / "cases/tfds/array_record"))) == [0, 1, 2, 3, 4]


def test_without_the_extra_the_format_and_the_fix_are_named(tmp_path, monkeypatch):
    write_folder(tmp_path, {"train": [3]}, formats=("array_record",))
    monkeypatch.setitem(sys.modules, "array_record.python.array_record_module", None)
    for files in tmp_path, tmp_path / "numbers-*":
        with pytest.raises(tfr.DataError, match=r"ArrayRecord.*torch_tfrecord\[array-record\]") as caught:
            tfr.TFRecordDataset(files, on_error="skip")
        assert not isinstance(caught.value, tfr.CorruptRecordError)


def test_damage_costs_its_group_of_records(tmp_path):
    path = write_array_record(tmp_path / "a", RECORDS, "group_size:10,uncompressed")
    path.write_bytes(flipped(path.read_bytes(), path.read_bytes().index(RECORDS[125])))
    seen, error = until_error(opened(path))
    assert (seen, error.record, error.offset) == (RECORDS[:120], 120, None)
    assert isinstance(error, tfr.CorruptRecordError) and 'on_error="skip"' in str(error)
    dataset = opened(path, on_error="skip", min_after_dequeue=7)
    with pytest.warns(UserWarning, match="[Ss]kipped"):
        assert sorted(read(dataset)) == sorted(RECORDS[:120] + RECORDS[130:])
    assert dataset.skipped == 10


def test_a_cut_shard_is_an_error_or_is_skipped(tmp_path):
    os.truncate(write_series(tmp_path) / "part-2", 70_000)
    seen, error = until_error(opened(tmp_path))
    assert seen == RECORDS[:200] and "part-2" in str(error) and "cut short" in str(error)
    with pytest.warns(UserWarning, match="Skipped"):
        assert read(opened(tmp_path, on_error="skip")) == RECORDS[:200]


def test_a_record_over_the_limit_is_refused_alone(tmp_path):
    path = write_array_record(tmp_path / "a", [b"a", b"long" * 9, b"b", b"c"], "group_size:4")
    assert "max_record_bytes=9" in str(until_error(opened(path, max_record_bytes=9))[1])
    with pytest.warns(UserWarning, match="Skipped"):
        assert read(opened(path, max_record_bytes=9, on_error="skip")) == [b"a", b"b", b"c"]


def test_a_shard_that_is_not_as_counted_is_an_error(tmp_path):
    write_folder(tmp_path, {"train": [3]}, formats=("array_record",))
    before = opened(tmp_path)
    (path,) = tmp_path.glob("numbers-*")
    os.utime(write_array_record(path, [b"x"] * 4), (1, 1))
    assert "changed" in str(until_error(before)[1])
    assert "holds 4 records" in str(until_error(opened(tmp_path))[1])


def test_tfrecord_shards_among_them_are_not_called_corrupt(tmp_path):
    (write_series(tmp_path) / "part-3").write_bytes(frames(RECORDS))
    with pytest.raises(tfr.DataError, match=r"part-3: it is not a local ArrayRecord file.*Narrow"):
        opened(tmp_path, on_error="skip")


def test_the_commands(run, tmp_path):  # noqa: F811
    write_folder(tmp_path, {"train": [30, 25]}, formats=("array_record",))
    assert run("inspect", tmp_path, "--json").json["records"] == 55
    assert run("head", tmp_path, "-n", 1, "--json").json["id"] == 0
    assert run("verify", tmp_path, "--json").json["records"] == 55
    indexed = run("index", tmp_path, "--json")
    assert (indexed.status, indexed.json, "need no index" in indexed.err) == (0, {"indexes": []}, True)
    path = tmp_path / "numbers-train.array_record-00001-of-00002"
    path.write_bytes(flipped(path.read_bytes(), 110))
    (problem,) = run("verify", tmp_path, "--json").json["problems"]
    assert (problem["path"], problem["record"], problem["offset"]) == (str(path), 0, None)
