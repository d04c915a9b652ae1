"""`Hashed`, `Lookup` and a `Stack` of floats, on features that store whole numbers."""

import numpy as np
import pytest

import torch_tfrecord as tfr
from torch_tfrecord.features import Unsigned

NUMBERS = [7, -3, 0, 2**63 - 1, -(2**63), 1234567, 7]


@pytest.fixture(params=["with stored specs", "without"])
def write(request, tmp_path):
    def written(samples):
        if request.param == "with stored specs":
            return tfr.write_shards(tmp_path / "a", samples)
        with tfr.TFRecordWriter(tmp_path / "a") as writer:
            for sample in samples:
                writer.write(sample)
        return tmp_path / "a"

    return written


def column(dataset, key):
    return [sample[key].tolist() for sample in dataset]


def test_numbers_are_hashed_as_tensorflow_hashes_their_digits(tf, write, tmp_path):
    expected = (
        tf.strings.to_hash_bucket_fast(tf.strings.as_string(tf.constant(NUMBERS, tf.int64)), 1000).numpy().tolist()
    )
    files = write([{"id": number, "ids": NUMBERS[:place]} for place, number in enumerate(NUMBERS)])
    dataset = tfr.TFRecordDataset(files, {"id": tfr.Hashed(1000), "ids": tfr.Ragged(tfr.Hashed(1000))})
    assert column(dataset, "id") == column(dataset.batch(9), "id")[0] == expected
    assert column(dataset, "ids") == [expected[:place] for place in range(7)]
    (tmp_path / "a.csv").write_text("id\n" + "\n".join(map(str, NUMBERS)))
    assert column(tfr.CSVDataset(tmp_path / "a.csv", {"id": tfr.Hashed(1000)}), "id") == expected


def test_numbers_are_looked_up(write):
    files = write([{"id": number} for number in NUMBERS] + [{"other": 1}])
    lookup = tfr.Lookup(np.array([-3, 7, -(2**63)]), unknown=9)
    assert column(tfr.TFRecordDataset(files, {"id": tfr.Fixed(lookup, default=5)}), "id") == [1, 0, 9, 9, 2, 9, 1, 5]
    with pytest.raises(tfr.FeatureError, match=r'record 1 .*"id": -3 is not in the vocabulary'):
        list(tfr.TFRecordDataset(files, {"id": tfr.Lookup([7])}))
    for vocabulary, message in (
        ([7, 7], "has 7 twice"),
        ([7, "a"], "or else of whole numbers"),
        ([0.5], "whole numbers"),
    ):
        with pytest.raises(ValueError, match=message):
            tfr.Lookup(vocabulary)


def test_a_number_in_a_table_is_looked_up_however_it_is_spelt(tmp_path):
    (tmp_path / "a.csv").write_text('id,x\n7,a\n7.0,a\n 7,a\n"7",a\n,a\n8,a\n')
    spec = tfr.Fixed(tfr.Lookup([3, 7], unknown=2), default=-1)
    assert column(tfr.CSVDataset(tmp_path / "a.csv", {"id": spec}), "id") == [1, 1, 1, 1, -1, 2]


def test_the_vocabulary_of_a_column_of_booleans_looks_it_up(tmp_path):
    (tmp_path / "a.csv").write_text("paid,x\ntrue,1\nFalse,2\nTRUE,3\n")
    lookup = tfr.Lookup(tfr.CSVDataset(tmp_path / "a.csv").vocabulary("paid"))
    assert column(tfr.CSVDataset(tmp_path / "a.csv", {"paid": lookup}), "paid") == [0, 1, 0]


def test_the_vocabulary_of_whole_floats_looks_them_up(write):
    files = write([{"id": number, "ids": [number, -3.0]} for number in (7.0, 2.0**40, 7.0, -0.0)])
    dataset = tfr.TFRecordDataset(files)
    features = {"id": tfr.Lookup(dataset.vocabulary("id")), "ids": tfr.VarLen(tfr.Lookup(dataset.vocabulary("ids")))}
    assert column(tfr.TFRecordDataset(files, features), "id") == [0, 2, 0, 1]
    assert column(tfr.TFRecordDataset(files, features), "ids") == [[1, 0], [3, 0], [1, 0], [2, 0]]


def test_a_float_that_is_not_whole_is_in_no_vocabulary(write):
    files = write([{"id": np.float32(number)} for number in (7, 7.5, np.nan, -np.inf, 1e30)])
    assert column(tfr.TFRecordDataset(files, {"id": tfr.Lookup([0, 7], unknown=2)}), "id") == [1, 2, 2, 2, 2]
    with pytest.raises(tfr.FeatureError, match=r'record 1 .*"id": 7\.5 is not in the vocabulary'):
        list(tfr.TFRecordDataset(files, {"id": tfr.Lookup([7])}))


@pytest.mark.parametrize("vocabulary", [[7, 2**24, 2**24 + 1], [7, 123456789]])
def test_a_float_that_cannot_hold_its_number_is_not_taken_for_another(write, vocabulary):
    files = write([{"id": np.float32(number)} for number in (7, vocabulary[-1])])
    with pytest.raises(tfr.FeatureError, match=r'record 1 .*"id": it is stored as float32.* Store it as int64'):
        list(tfr.TFRecordDataset(files, {"id": tfr.Lookup(vocabulary, unknown=-1)}))


def test_the_vocabulary_of_tfds_s_uint64_looks_them_up(write):
    files = write([{"id": bits} for bits in (-1, 7, -(2**63))])
    vocabulary = tfr.TFRecordDataset(files, {"id": tfr.Fixed(Unsigned())}).vocabulary("id")
    assert vocabulary == [7, 2**63, 2**64 - 1]
    assert column(tfr.TFRecordDataset(files, {"id": tfr.Lookup(vocabulary, unknown=-1)}), "id") == [2, 0, 1]


def test_a_lookup_says_that_it_cannot_read_raw_numbers(tmp_path):
    files = tfr.write_shards(tmp_path / "a", [{"id": np.uint64(7)}])
    with pytest.raises(tfr.FeatureError, match="declare it as Raw, and look its numbers up in a map"):
        list(tfr.TFRecordDataset(files, {"id": tfr.Lookup([7])}))


def test_a_number_that_may_be_a_value_or_an_id_is_refused(tmp_path):
    with pytest.raises(tfr.FeatureError, match='Store whole numbers as "int64"'):
        tfr.write_shards(tmp_path / "a", [{"id": 1}], features={"id": tfr.Lookup([1, 0])})
    with pytest.raises(ValueError, match='write "10001"'):
        tfr.Fixed(tfr.Lookup([94110, 10001]), default=10001)
    files = tfr.write_shards(tmp_path / "a", [{"id": 94110}, {"other": 1}])
    spec = tfr.Fixed(tfr.Lookup([94110, 10001]), default="10001")
    assert column(tfr.TFRecordDataset(files, {"id": spec}), "id") == [0, 1]


def test_a_stack_of_floats_takes_whole_numbers_that_fit_exactly(write):
    files = write([{"x": 0.5, "n": n, "xs": [0.5] * 2, "ns": [n, 1]} for n in (3, 2**24, 2**24 + 1)])
    features = {
        "both": tfr.Stack(["x", "n"], "float64"),
        "n": "int64",
        "rows": tfr.VarLen(tfr.Stack(["xs", "ns"], "float64")),
    }
    (batch,) = tfr.TFRecordDataset(files, features, batch_size=3)
    assert batch["both"].tolist() == batch["rows"][:, 0].tolist() == [[0.5, n] for n in batch["n"].tolist()]
    with pytest.raises(tfr.FeatureError, match=r'record 2 .*"n": the value 16777217 does not fit in float32'):
        list(tfr.TFRecordDataset(files, {"both": tfr.Stack(["x", "n"], "float32")}))
