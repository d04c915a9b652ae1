"""A misspelt name is an error, and a feature that is simply absent keeps its default."""

import pytest

import torch_tfrecord as tfr
from tests.payloads import one_batch, plain, write

DEFAULT = tfr.Fixed("int64", default=-1)


def pairs(text):
    return [pair.split("=") for pair in text.split()]


@pytest.mark.parametrize(
    ("declared", "stored"),
    pairs("""
        lable=label labels=label label=labels Label=label lebel=label labl=label abel=label labell=label lables=label
        id=ids box=boxes category=categories input_id=input_ids input-ids=input_ids inputIds=input_ids
        inputids=input_ids input_isd=input_ids atention_mask=attention_mask image/class/lable=image/class/label
        steps.action=steps/action f12=f_12 featrue_12=feature_12 größe=grösse
    """),
)
def test_a_name_that_is_nearly_a_stored_one_is_refused(tmp_path, declared, stored):
    path = write(tmp_path / "data", [{stored: [1], "other": [2]}])
    with pytest.raises(tfr.FeatureError, match=f'data: feature "{declared}": .* has "{stored}". Correct the name'):
        tfr.TFRecordDataset(path, {declared: DEFAULT, "other": "int64"})


@pytest.mark.parametrize(
    ("declared", "stored"),
    pairs("""
        f_12=f_13 f_12=f_21 f_1=f_12 f_1_2=f_12 label2=label sentence1=sentence2 x=y pos_x=pos_z gyrox=gyroy
        bbox/xmin=bbox/ymin min=xmin lat_min=lat_max weight=height image/weight=image/height text_b=text_a colA=colB
        mask=task mask=mark age=page lang_de=lang_da user_id=item_id encoder_ids=decoder_ids label=label_mask
        label=objects/label t+1=t-1
    """),
)
def test_a_feature_that_is_simply_absent_keeps_its_default(tmp_path, declared, stored):
    assert plain(one_batch(write(tmp_path / "data", [{stored: [1]}]), {declared: DEFAULT})) == {declared: [-1]}


@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize(
    "features",
    [
        {"tokns": tfr.VarLen("int64")},
        {"tokns": tfr.Ragged("int64")},
        {"tokns": tfr.VarLen(tfr.Image())},
        {"tokns": tfr.Fixed(tfr.Hashed(5), default="")},
        {"a": tfr.Stack(["id", "tokns"], "int64", default=0)},
        {"a": tfr.VarLen(tfr.Stack(["tokns"], "int64"))},
        {"frame": tfr.Sequence("int64")},
        {"frame": tfr.Sequence(tfr.VarLen("int64"))},
        {"frame": tfr.VarLen("int64")},
    ],
    ids=str,
)
def test_every_spec_that_allows_absence_is_checked(tmp_path, features, on_error):
    path = write(tmp_path / "data", [({"id": [1], "tokens": [1]}, {"frames": [[1]]})])
    with pytest.raises(tfr.FeatureError, match=r'but the data has "(tokens|frames)"'):
        tfr.TFRecordDataset(path, features, on_error=on_error)


def test_tensorflows_specs_are_checked(tf, tmp_path):
    path = write(tmp_path / "data", [{"label": [1]}])
    for features in (
        {"lable": tf.io.FixedLenFeature([], tf.int64, 0)},
        {"lable": tf.io.VarLenFeature(tf.int64)},
        {"a": tf.io.RaggedFeature(tf.int64, value_key="lable")},
    ):
        with pytest.raises(tfr.FeatureError, match='but the data has "label"'):
            tfr.TFRecordDataset(path, features)


def test_two_near_names_can_both_be_right(tmp_path):
    path = write(tmp_path / "data", [{"label": [1]}])
    assert plain(one_batch(path, {"labels": DEFAULT, "label": "int64"})) == {"labels": [-1], "label": [1]}
    for last in [2], None:  # a value, or a key with no kind
        path = write(tmp_path / "data", [{"label": [1]}] * 3000 + [{"labels": last}])
        assert one_batch(path, {"labels": DEFAULT})["labels"][-1] == (2 if last else -1)


def test_a_payload_that_is_no_example_is_left_for_reading_to_report(tmp_path):
    dataset = tfr.TFRecordDataset(write(tmp_path / "data", [{"id": [1]}, b"\x0a\xff"]), {"weight": DEFAULT})
    with pytest.raises(tfr.CorruptRecordError, match="record 1"):
        list(dataset)


def test_stored_specs_know_the_names_beyond_the_sample(tmp_path, monkeypatch):
    monkeypatch.setattr("torch_tfrecord.formats.base.INFER_ALL_BYTES", 0)
    samples = [{"label": 1}] * 6 + [{"label": 1, "labels": 2, "weight": 3}] + [{"label": 1}] * 30
    paths = tfr.write_shards(tmp_path / "data", samples, records_per_shard=2)
    assert one_batch(paths, {"labels": DEFAULT})["labels"].tolist() == [-1] * 6 + [2] + [-1] * 30
    with pytest.raises(tfr.FeatureError, match='but the data has "weight"'):
        tfr.TFRecordDataset(paths, {"wieght": DEFAULT})


def test_the_words_of_a_sparse_vocabulary_are_not_misspellings_of_each_other(tmp_path):
    words = [f"word_{a}{b}rd" for a in "abcdefghijkl" for b in "abcdefghijkl"]
    path = write(tmp_path / "data", [{word: [1], "label": [0]} for word in words])
    assert one_batch(path, {"word_cards": DEFAULT})["word_cards"].tolist() == [-1] * len(words)
    with pytest.raises(tfr.FeatureError, match='but the data has "label"'):
        tfr.TFRecordDataset(path, {"lable": DEFAULT})


@pytest.mark.parametrize(
    "features", [{"frames": DEFAULT}, {"a": tfr.Stack(["id", "frames"], "int64", default=0)}], ids=str
)
def test_a_feature_list_never_reads_as_a_default(tmp_path, features):
    with pytest.raises(tfr.FeatureError, match='"frames": it is a feature list'):
        one_batch(write(tmp_path / "data", [({"id": [1]}, {"frames": [[1]]})]), features)
