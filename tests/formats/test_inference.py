import pickle

import pytest

import torch_tfrecord as tfr
from tests import wire
from tests.payloads import one_batch, plain, write
from torch_tfrecord import FeatureError, Fixed, Sequence, VarLen

EVENT = wire.tag(1, wire.FIXED64) + bytes(8) + wire.field(3, b"brain.Event:2")


@pytest.fixture
def infer(tmp_path):
    return lambda records, **options: tfr.TFRecordDataset(write(tmp_path / "data", records), **options).features


@pytest.fixture
def sampled(tmp_path, monkeypatch):
    """Data that counts as large, and whose shard 1 of 20 is not among those sampled."""
    monkeypatch.setattr("torch_tfrecord.formats.base.INFER_ALL_BYTES", 0)

    def make(usual, odd, **options):
        for shard in range(20):
            write(tmp_path / f"part-{shard:02}", [usual, odd if shard == 1 else usual])
        return tfr.TFRecordDataset(tmp_path, **options)

    return make


@pytest.mark.parametrize(
    ("rows", "spec"),
    [
        ([[1], [2]], Fixed("int64")),
        ([[1.0, 2.0], [3.0, 4.0]], Fixed("float32", (2,))),
        ([[b"text"], [b""]], Fixed("bytes")),
        ([[1], [1, 2]], VarLen("int64")),
        ([None, [1.0]], VarLen("float32")),
        ([[1], int], VarLen("int64")),
        ([float, float], VarLen("float32")),
        ([None, None], VarLen("bytes")),
    ],
)
def test_a_spec_suits_every_record(infer, rows, spec):
    assert infer([{"id": [0], "a": row} for row in rows])["a"] == spec


@pytest.mark.parametrize(
    ("rows", "spec"),
    [
        ([[[1], [2]], []], Fixed("int64")),
        ([[[1, 2]], [[3, 4]]], Fixed("int64", (2,))),
        ([[[1, 2]], [[3]]], VarLen("int64")),
        ([[None], [[b"x"]]], VarLen("bytes")),
    ],
)
def test_a_feature_list_is_a_sequence(infer, rows, spec):
    assert infer([({}, {"a": steps}) for steps in rows]) == {"a": Sequence(spec)}


@pytest.mark.parametrize("place", [0, 2500, 4999])
def test_one_odd_record_anywhere_in_small_data_is_seen(infer, place):
    records = [wire.example({"a": [1]})] * 5000
    records[place] = {"b": [1.0]}
    assert infer(records) == {"a": VarLen("int64"), "b": VarLen("float32")}


def test_records_that_each_bring_a_key_are_all_seen(infer):
    assert infer([{"id": [i], f"k{i}": [i]} for i in range(300)]) == {
        "id": Fixed("int64"),
        **{f"k{i}": VarLen("int64") for i in range(300)},
    }


def test_endless_keys_are_refused(infer):
    with pytest.raises(FeatureError, match=r"over 10000 distinct features.*Pass features="):
        infer([{f"{i}/{j}": [1] for j in range(500)} for i in range(30)])


def test_a_name_that_is_not_utf8_is_kept(tmp_path):
    path = write(tmp_path / "data", [wire.field(1, wire.entry(b"caf\xe9", wire.feature([1])))])
    assert plain(one_batch(path)) == {"caf\udce9": [1]}


def test_a_feature_of_two_types_is_refused_or_skipped(infer, tmp_path):
    with pytest.raises(FeatureError, match=r'record 2 .*"a": it is stored as both float32 and int64'):
        infer([{"a": [1]}, {"a": [2]}, {"a": [1.0]}, {"a": [3]}])
    with pytest.warns(UserWarning):
        assert plain(one_batch(tmp_path / "data", on_error="skip")) == {"a": [1, 2, 3]}


def test_a_name_in_both_sections_is_refused(infer):
    with pytest.raises(FeatureError, match="both a context feature and a feature list"):
        infer([({"a": [1]}, {"a": [[1]]})])


@pytest.mark.parametrize(
    ("odd", "change"),
    [
        ({"a": [1, 2]}, '"a": tfr.VarLen("int64")'),
        ({}, '"a": tfr.VarLen("int64")'),
        ({"a": [1], "new": [0.5]}, '"new": tfr.VarLen("float32")'),
        (({"a": [1]}, {"new": [[1]]}), '"new": tfr.Sequence(tfr.Fixed("int64"))'),
    ],
)
def test_a_contradiction_shows_a_spec_that_works(sampled, tmp_path, odd, change):
    dataset = pickle.loads(pickle.dumps(sampled({"a": [1]}, odd)))
    with pytest.raises(FeatureError, match=r"part-01, record 1 .*inferred from 16 other records") as caught:
        list(dataset)
    code = str(caught.value).rpartition("Pass features=")[2].removesuffix(".")
    assert change in code
    assert len(list(tfr.TFRecordDataset(tmp_path, eval(code, {"tfr": tfr, "dataset": dataset})))) == 40


def test_a_feature_that_was_never_set_gets_its_type_from_the_contradiction(sampled):
    with pytest.raises(FeatureError, match=r'"a": tfr.VarLen\("int64"\)'):
        list(sampled({"id": [0], "a": None}, {"id": [0], "a": [1]}))


def test_a_later_change_of_type_is_an_error(sampled):
    with pytest.raises(FeatureError, match=r"expected int64, found bytes.*without that feature"):
        list(sampled({"a": [1]}, {"a": [b"x"]}))


@pytest.mark.parametrize(
    ("payload", "message"),
    [(EVENT, "TensorBoard event"), (b"plain text", "not an Example"), (b"", "empty, or are not Examples")],
)
def test_other_payloads_are_named_and_read_with_parse_false(infer, tmp_path, payload, message):
    with pytest.raises(tfr.DataError, match=f"record 0 .*{message}.*parse=False"):
        infer([payload] * 3)
    assert one_batch(tmp_path / "data", parse=False) == {"record": [payload] * 3}


def test_events_are_not_read_as_empty_samples_of_given_features(tmp_path):
    with pytest.raises(tfr.DataError, match="TensorBoard event"):
        one_batch(write(tmp_path / "data", [EVENT]), {"a": VarLen("int64")})


def test_one_bad_payload_does_not_stop_inference(infer):
    assert infer([b"junk", {"a": [1]}, {"a": [2]}]) == {"a": Fixed("int64")}


def test_no_records_give_no_features(infer, tmp_path):
    assert infer([]) == {}
    assert list(tfr.TFRecordDataset(tmp_path / "data")) == []
