"""TFDS folders, against TFDS itself."""

import json
import ntpath
import os
import random
import shutil

import fsspec
import pytest

import torch_tfrecord as tfr
from tests.index.folders import write_folder
from tests.storage.reading import no_warning
from tests.support import encode, ids, worker_iterator

SPLITS = {"train": [50, 0, 55, 20], "test": [10], "extra-1": [3, 4]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("numbers") / "1.0.0", SPLITS)


@pytest.fixture(scope="module")
def builder(tfds, folder):
    return tfds.builder_from_directory(folder)


def random_split(rng):
    def term():
        unit = rng.choice(["", "%", "%", "shard"])
        reach = {"": 130, "%": 104, "shard": 5}[unit]
        edges = [rng.randint(-reach, reach) + (unit == "%") * rng.choice([0, 0, 0.5]) for _ in range(2)]
        start, stop = (rng.choice(["", f"{edge}{unit}", f"{edge}{unit}"]) for edge in edges)
        selector = rng.choice([f"[{start}:{stop}]"] * 6 + ["", f"[{edges[0]}{unit}]"]).replace("[:]", "")
        return rng.choice(["train", "train", "test", "extra-1", "all"]) + selector

    return rng.choice(["+", " + "]).join(term() for _ in range(rng.choice([1, 1, 2, 3])))


@pytest.mark.parametrize(
    "split",
    ["train[:80%]", "train[100:120]", "test+train", "all", "train[-10:]", "train[2%:-30%]", "train[:9]+train[5:60]"],
)
def test_a_split_string_gives_the_records_that_tfds_reads(tfds, builder, folder, split):
    in_order = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    expected = [int(sample["id"]) for sample in builder.as_dataset(split, read_config=in_order)]
    with no_warning():
        dataset = tfr.TFRecordDataset(folder, split=split)
    assert (ids(dataset), len(dataset)) == (expected, len(expected))


def test_random_split_strings_select_or_fail_as_in_tfds(tfds, builder, folder):
    stored = {str(path): ids(tfr.TFRecordDataset(path, {"id": "int64"})) for path in folder.glob("numbers-*")}
    rng, refused = random.Random(0), 0
    for _ in range(300):
        split = random_split(rng)
        try:
            for one in tfds.core.splits.AbstractSplit.from_spec(split).to_absolute(builder.info.splits):
                if one.to is not None and (one.from_ or 0) > one.to:
                    raise ValueError("it ends before it starts, which TFDS does not always notice")
            files = builder.info.splits[split].file_instructions
        except (ValueError, NotImplementedError, KeyError):
            refused += 1
            with pytest.raises(tfr.DataError, match="split="):
                tfr.TFRecordDataset(folder, split=split)
            continue
        expected = [n for file in files for n in stored[file.filename][file.skip :][: file.take]]
        assert ids(tfr.TFRecordDataset(folder, split=split, scan=False)) == expected, split
    assert 50 < refused < 220


def test_a_list_of_splits_is_their_sum(folder):
    assert ids(tfr.TFRecordDataset(folder, split=["test"])) == list(range(125, 135))
    assert ids(tfr.TFRecordDataset(folder, split=("test[:2]", "train[:1]"))) == [125, 126, 0]
    for split in [], 3, ["train", None]:
        with pytest.raises(TypeError, match="split must be a string"):
            tfr.TFRecordDataset(folder, split=split)


@pytest.mark.parametrize("scan", [None, False])
def test_a_slice_is_shuffled_divided_and_resumed_like_any_dataset(folder, scan):
    expected = [*range(7, 20), *range(40, 110), *range(130, 135)]
    options = {"split": "train[7:20]+train[40:110]+test[50%:]", "scan": scan, "min_after_dequeue": 9}
    ranks = [tfr.TFRecordDataset(folder, rank=rank, world_size=2, **options) for rank in range(2)]
    assert sorted(n for one in ranks for worker in range(3) for n in ids(worker_iterator(one, worker, 3))) == expected
    unbroken = iter(tfr.TFRecordDataset(folder, **options))
    for _ in range(30):
        next(unbroken)
    resumed = iter(tfr.TFRecordDataset(folder, **options))
    resumed.load_state_dict(unbroken.state_dict())
    assert ids(resumed) == ids(unbroken)
    dataset = tfr.TFRecordDataset(folder, **options)
    assert ids(dataset.indexed()[place] for place in range(len(expected))) == expected
    assert sorted(ids(dataset.subset(0.5, 1))) == expected[44:]


def test_a_slice_needs_only_its_own_shards(tmp_path):
    write_folder(tmp_path, {"train": [5, 5]})
    (tmp_path / "numbers-train.tfrecord-00001-of-00002").unlink()
    assert ids(tfr.TFRecordDataset(tmp_path, split="train[2:5]")) == [2, 3, 4]
    with pytest.raises(FileNotFoundError, match="00001-of-00002"):
        tfr.TFRecordDataset(tmp_path, split="train[2:6]")


def test_a_slice_of_shards_that_lost_their_counts_is_never_read_whole(tmp_path):
    info = write_folder(tmp_path, {"train": [9]}) / "dataset_info.json"
    info.write_text(info.read_text().replace('"shardLengths"', '"numBytes": 1, "shardLengths"'))
    with pytest.warns(UserWarning, match="ignored"), pytest.raises(tfr.DataError, match="scan=True"):
        tfr.TFRecordDataset(tmp_path, split="train[:3]", scan=False)


def test_the_commands_take_slices(run, tmp_path):
    write_folder(tmp_path, {"train": [5, 5, 5]})
    split = "--split", "train[1:2]+train[3:7]"
    assert run("inspect", tmp_path, *split, "--json").json["records"] == 5
    shown = run("head", tmp_path, *split, "-n", 9, "--json").out.splitlines()
    assert [json.loads(line)["id"] for line in shown] == [1, 3, 4, 5, 6]
    assert run("verify", tmp_path, *split, "--json").json["records"] == 10
    assert run("index", tmp_path, *split, "--json").json["indexes"][0]["shards"] == 2
    assert ids(tfr.TFRecordDataset(tmp_path, split=split[1])) == [1, 3, 4, 5, 6]


def test_a_single_version_is_entered(tmp_path):
    write_folder(tmp_path / "1.0.0", {"train": [3]})
    (tmp_path / "2.0.0.incomplete0AB").mkdir()
    assert ids(tfr.TFRecordDataset(tmp_path)) == [0, 1, 2]
    (tmp_path / "own").write_bytes(encode("tfrecord", [7]))
    assert ids(tfr.TFRecordDataset(tmp_path)) == [7]
    assert ids(tfr.TFRecordDataset(tmp_path, split="train")) == [0, 1, 2]
    shutil.copytree(tmp_path / "1.0.0", tmp_path / "1.1.0")
    with pytest.raises(tfr.DataError, match=r'several versions.*"1\.0\.0", "1\.1\.0"'):
        tfr.TFRecordDataset(tmp_path, split="train")


def test_a_template_may_put_each_split_in_a_folder(tfds, tmp_path):
    write_folder(tmp_path, {"train": [3], "test": [2]}, "{SPLIT}/data.{FILEFORMAT}-{SHARD_X_OF_Y}")
    expected = [int(sample["id"]) for sample in tfds.builder_from_directory(tmp_path).as_dataset("test")]
    dataset = tfr.TFRecordDataset(tmp_path, split="test", scan=False)
    assert (ids(dataset), len(dataset), list(dataset.features)) == (expected, 2, ["id"])
    assert len(tfr.TFRecordDataset(f"{tmp_path}/", split="all", scan=False)) == 5


@pytest.mark.parametrize("formats", [("parquet", "tfrecord"), ("array_record", "tfrecord")], ids="+".join)
def test_an_alternative_format_is_read(tmp_path, formats):
    write_folder(tmp_path, {"train": [3, 2]}, formats=formats)
    dataset = tfr.TFRecordDataset(tmp_path, scan=False, with_keys=True)
    assert (ids(dataset), len(dataset), list(dataset.features)) == ([0, 1, 2, 3, 4], 5, ["id"])
    assert ".tfrecord-" in next(iter(dataset))["_key"]


def test_the_format_whose_files_are_there_is_read(tmp_path):
    write_folder(tmp_path, {"train": [3]}, formats=("tfrecord", "array_record"))
    (tmp_path / "numbers-train.tfrecord-00000-of-00001").unlink()
    assert ids(tfr.TFRecordDataset(tmp_path)) == [0, 1, 2]


def test_a_format_that_we_do_not_read_is_named(tmp_path):
    with pytest.raises(tfr.DataError, match=r'stored as "parquet".*file_format='):
        tfr.TFRecordDataset(write_folder(tmp_path, {"train": [1]}, formats=("parquet",)))


def test_object_keys_are_joined_with_slashes_on_windows_too(folder, tmp_path, monkeypatch):
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe({f"{url}/1.0.0/{path.name}": path.read_bytes() for path in folder.iterdir()})
    assert len(tfr.TFRecordDataset(url, split="test")) == 10  # and every module is imported
    with monkeypatch.context() as patch:
        patch.setattr(os, "path", ntpath)
        dataset = tfr.TFRecordDataset(url, split="test")
        with pytest.raises(tfr.DataError, match="split= as one of"):
            tfr.TFRecordDataset(url)
    assert (ids(dataset), len(dataset)) == (list(range(125, 135)), 10)


def test_class_names_are_those_of_tfds(tfds, tmp_path):
    label = tfds.features.ClassLabel
    objects = tfds.features.Sequence({"kind-of": label(names=["é", "b c"]), "a/b": label(names=["x"])})
    features = {"label": label(names=["cat", "dog"]), "digit": label(num_classes=3), "objects": objects}
    tfds.features.FeaturesDict(features | {"text": tfds.features.Text()}).save_config(write_folder(tmp_path, SPLITS))
    theirs = tfds.builder_from_directory(tmp_path).info.features
    expected = {name: theirs[name].names for name in ("label", "digit")}
    expected |= {f"objects/{name}": theirs["objects"][name].names for name in ("kind-of", "a/b")}
    assert class_names(tfr.TFRecordDataset(tmp_path, split="test")) == expected
    assert class_names(tfr.TFRecordDataset(tmp_path / "*-test.*", {"id": "int64"})) == expected
    (tmp_path / "features.json").write_text(json.dumps([1]))
    assert class_names(tfr.TFRecordDataset(tmp_path, {"id": "int64"}, split="test"))["label"] == ["cat", "dog"]


def class_names(dataset):
    return dataset.class_names


def test_real_folders(real_data):
    mnist = tfr.TFRecordDataset(real_data / "tfds/mnist", split="test[:1%]")
    assert (len(mnist), class_names(mnist)) == (100, {"label": list("0123456789")})
    assert len(list(tfr.TFRecordDataset(real_data / "cases/tfds/splits", split="train[:80%]+test"))) == 94
