"""features= as a list of names, and as TensorFlow's own specs."""

import subprocess
import sys

import numpy as np
import pytest

import torch_tfrecord as tfr
from tests.payloads import one_batch, plain, write
from torch_tfrecord import FeatureError, Fixed, Ragged, Sequence, VarLen


def test_names_pick_from_the_records_whatever_the_others_hold(tmp_path):
    path = write(tmp_path / "data", [({"a": [1], "b": [1.5], "odd": [1]}, {"s": [[1]]}), {"a": [2], "odd": [b"x"]}])
    dataset = tfr.TFRecordDataset(path, ["s", "b", "a"])
    assert list(dataset.features.items()) == [("s", Sequence("int64")), ("b", VarLen("float32")), ("a", Fixed("int64"))]
    assert plain(list(dataset)) == [{"s": [1], "b": [1.5], "a": 1}, {"s": [], "b": [], "a": 2}]
    with pytest.raises(FeatureError, match='"odd": it is stored as both'):
        tfr.TFRecordDataset(path, ["odd"])


def test_names_pick_from_the_index_and_from_tfds(tmp_path, real_data):
    tfr.write_shards(tmp_path / "a", [{"x": np.ones((2, 3), "int16"), "y": 1}])
    assert tfr.TFRecordDataset(tmp_path, ("x",)).features == {"x": tfr.Raw("int16", (2, 3))}
    picked = tfr.TFRecordDataset(real_data / "tfds/bridge_dataset/1.0.0", ["steps/observation/image_0"], split="train")
    assert picked.features == {"steps/observation/image_0": VarLen(tfr.Image())}


@pytest.mark.parametrize("names", [["lable"], ["id", "lable"]])
def test_a_name_that_is_not_there_lists_those_that_are(tmp_path, names):
    with pytest.raises(FeatureError, match=r'names "lable", but the data has only: "id", "label"'):
        tfr.TFRecordDataset(write(tmp_path / "data", [{"id": [1], "label": [2]}]), names)


@pytest.mark.parametrize("features", [[], ["a", 1], "a", {"a"}])
def test_anything_else_is_refused(tmp_path, features):
    with pytest.raises(ValueError, match="features must be"):
        tfr.TFRecordDataset(write(tmp_path / "data", [{"a": [1]}]), features)


def test_the_specs_of_parse_example_give_its_values(tf, tmp_path):
    full = {"id": [1], "box": [1.0, 2.0], "name": [b"x"], "tags": [b"a"], "ids": [3, 4], "pairs": [1, 2, 3, 4]}
    path = write(tmp_path / "data", [full, {"id": [2], "pairs": [5, 6]}])
    specs = {
        "id": tf.io.FixedLenFeature([], tf.int64),
        "box": tf.io.FixedLenFeature(tf.TensorShape([2]), tf.float32, tf.constant([7.0, 8.0])),
        "name": tf.io.FixedLenFeature((), tf.string, "?"),
        "tags": tf.io.VarLenFeature(tf.string),
        "ids": tf.io.RaggedFeature(tf.int64),
        "again": tf.io.RaggedFeature(tf.int64, value_key="ids"),
        "pairs": tf.io.FixedLenSequenceFeature([2], tf.int64, allow_missing=True, default_value=-1),
    }
    theirs, ours = tf.io.parse_example(list(tfr.read_records(path)), specs), plain(one_batch(path, specs))
    for name in ("id", "box", "name", "pairs"):
        assert ours[name] == theirs[name].numpy().tolist()
    for name in ("ids", "again"):
        assert (ours[name], ours[f"{name}_offsets"]) == (list(theirs[name].values), list(theirs[name].row_splits))
    assert ours["tags"] == tf.RaggedTensor.from_sparse(theirs["tags"]).to_list()
    assert tfr.TFRecordDataset(path, specs).features["ids"] == Ragged("int64")


def test_the_specs_of_parse_sequence_example_read_feature_lists(tf, tmp_path):
    path = write(tmp_path / "data", [({"c": [1]}, {name: [[1], [2]] for name in "abrv"})])
    specs = {
        "a": tf.io.FixedLenSequenceFeature([], tf.int64),
        "b": tf.io.FixedLenSequenceFeature([1], tf.int64, allow_missing=True),
        "r": tf.io.RaggedFeature(tf.int64),
        "v": tf.io.VarLenFeature(tf.int64),
        "c": tf.io.VarLenFeature(tf.int64),
    }
    steps = [[1], [2]]
    assert plain(list(tfr.TFRecordDataset(path, specs))) == [
        {"a": [1, 2], "b": steps, "r": steps, "v": steps, "c": [1]}
    ]


def test_specs_that_join_features_are_refused(tf, tmp_path):
    partitioned = tf.io.RaggedFeature(tf.int64, partitions=[tf.io.RaggedFeature.RowLengths("n")])
    for spec in (partitioned, tf.io.SparseFeature("i", "v", tf.int64, 5)):
        with pytest.raises(ValueError, match=r'feature "a": .*Declare each of them'):
            tfr.TFRecordDataset(write(tmp_path / "data", [{"a": [1]}]), {"a": spec})


def test_the_specs_do_not_import_tensorflow():
    program = "import sys, torch_tfrecord.features; assert not {'tensorflow', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
