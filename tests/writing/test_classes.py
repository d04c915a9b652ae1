"""A class has the same label in every split of images."""

import json

import pytest
from PIL import Image

import torch_tfrecord as tfr
from torch_tfrecord.writing.converters import convert_images


def split(folder, classes):
    for name in classes:
        (folder / name).mkdir(parents=True)
        Image.new("L", (1, 1)).save(folder / name / "1.png")
    return folder


def labels(files):
    """The label that the samples give each class, and the stored class names joined into one string."""
    dataset = tfr.TFRecordDataset(files)
    return {sample["class_name"]: int(sample["label"]) for sample in dataset}, "".join(dataset.class_names["label"])


def converted(source, out, name="data", **options):
    return labels(convert_images(source, out, name=name, **options)[name])


@pytest.mark.parametrize("remote", [False, True])
def test_a_split_takes_the_classes_of_those_in_the_output_folder(tmp_path, remote):
    out = f"memory://{tmp_path.name}/out" if remote else tmp_path / "out"
    assert converted(split(tmp_path / "one", "abc"), out, "train") == ({"a": 0, "b": 1, "c": 2}, "abc")
    assert converted(split(tmp_path / "two", "ac"), out, "val") == ({"a": 0, "c": 2}, "abc")
    assert labels(out) == ({"a": 0, "b": 1, "c": 2}, "abc")
    assert converted(split(tmp_path / "unrelated", "xy"), out) == ({"x": 0, "y": 1}, "xy")
    assert tfr.TFRecordDataset(out).class_names == {}


@pytest.mark.parametrize("names", [("val", "train", "test"), ("seg_Test", "seg_Training", "seg_valid")])
def test_a_split_takes_the_classes_of_those_beside_its_source(tmp_path, names):
    first, second, third = (split(tmp_path / name, held) for name, held in zip(names, ("c", "bc", "ab"), strict=True))
    split(tmp_path / "other_train", "cd"), split(tmp_path / "dev", ["images"])
    assert converted(first, tmp_path / "1") == ({"c": 2}, "abc")
    assert converted(second, tmp_path / "2") == ({"b": 1, "c": 2}, "abc")
    assert converted(third, tmp_path / "3") == ({"a": 0, "b": 1}, "abc")


@pytest.mark.parametrize(
    "names", [("trainset", "testset"), ("trainSet", "testSet"), ("train", "holdout"), ("x_1", "val")]
)
def test_what_may_be_a_split_by_its_classes_alone_is_asked_about(tmp_path, names):
    whole, part = split(tmp_path / names[0], "abcd"), split(tmp_path / names[1], "bd")
    split(tmp_path / "other_data", "0123456a")
    for name in "0abcd":
        (tmp_path / "notes" / name).mkdir(parents=True)
        (tmp_path / "notes" / name / "1.txt").write_text("no image")
    with pytest.raises(tfr.DataError, match=f'"{names[0]}" beside it has more classes: "a", "c".*--classes'):
        converted(part, tmp_path / "1")
    assert converted(part, tmp_path / "1", classes=list("bd")) == ({"b": 0, "d": 1}, "bd")
    assert converted(whole, tmp_path / "2") == ({"a": 0, "b": 1, "c": 2, "d": 3}, "abcd")


def test_labels_that_would_contradict_another_split_are_refused(tmp_path):
    out, whole = tmp_path / "out", split(tmp_path / "elsewhere" / "whole", "abc")
    convert_images(split(tmp_path / "part", "ac"), out, name="val")
    for classes in None, ["a", "b", "c"]:
        with pytest.raises(tfr.DataError, match=r'val\.index\.json: label 1 is "c" .* would be "b" .*--classes'):
            convert_images(whole, out, name="train", classes=classes)
    assert not list(out.glob("*train*"))
    assert converted(whole, out, "train", classes=["a", "c", "b"]) == ({"a": 0, "c": 1, "b": 2}, "acb")


def test_a_series_does_not_bind_the_one_that_replaces_it(tmp_path):
    convert_images(split(tmp_path / "part", "ac"), tmp_path / "out")
    assert converted(split(tmp_path / "whole", "abc"), tmp_path / "out") == ({"a": 0, "b": 1, "c": 2}, "abc")


def test_an_index_with_no_class_names_opens_and_its_records_give_the_classes(tmp_path):
    out = tmp_path / "out"
    convert_images(split(tmp_path / "one", "abc"), out, name="train", records_per_shard=2, compression="gzip")
    index = json.loads((out / "train.index.json").read_text())
    assert index.pop("class_names") == {"label": ["a", "b", "c"]}
    (out / "train.index.json").write_text(json.dumps(index))
    assert tfr.TFRecordDataset(out, scan=False).class_names == {}
    assert converted(split(tmp_path / "two", "c"), out, "val") == ({"c": 2}, "abc")


@pytest.mark.parametrize(("classes", "told"), [(["a"], 'lacks "b"'), (["a", "b", "a"], "twice"), ("ab", "a list")])
def test_wrong_classes_are_refused(tmp_path, classes, told):
    with pytest.raises((ValueError, TypeError), match=told):
        convert_images(split(tmp_path / "in", "ab"), tmp_path / "out", classes=classes)


def test_reshard_keeps_the_class_names(tmp_path):
    convert_images(split(tmp_path / "in", "b"), tmp_path / "out", classes=["a", "b"])
    assert labels(tfr.reshard(tmp_path / "out", tmp_path / "copy")) == ({"b": 1}, "ab")
