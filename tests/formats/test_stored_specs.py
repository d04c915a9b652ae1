"""Shards whose stored specs disagree never give an array as its bytes."""

import numpy as np
import pytest

import torch_tfrecord as tfr
from tests.payloads import one_batch, plain, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_arrays_of_two_dtypes_are_refused_and_cost_no_other_feature(tmp_path):
    for name, dtype in ("a", "uint8"), ("b", "float16"):
        tfr.write_shards(tmp_path / name, [{"x": np.ones((2, 2), dtype), "text": name}])
    for features in None, ["x"]:
        with pytest.raises(tfr.FeatureError, match=r'b-00000.*"x".*"float16".*"uint8".*a-00000.*features='):
            tfr.TFRecordDataset(tmp_path, features)
    assert one_batch(tmp_path, ["text"]) == {"text": ["a", "b"]}


@pytest.mark.parametrize(
    "value", [np.ones((2, 2), "uint8"), np.ones((2, 2), "float32"), "é"], ids=["raw", "2-D", "str"]
)
def test_a_shard_with_no_specs_is_refused_where_the_others_need_theirs(tmp_path, value):
    first, _ = (tfr.write_shards(tmp_path / name, [{"x": value, "id": 1}]) for name in "ab")
    (tmp_path / "b.index.json").unlink()
    with pytest.raises(tfr.FeatureError, match=r'b-00000.*no stored specs.*a-00000.*"x".*features='):
        tfr.TFRecordDataset(tmp_path)
    assert plain(one_batch(tmp_path, tfr.TFRecordDataset(first).features)["x"]) == [np.asarray(value).tolist()] * 2
    assert plain(one_batch(tmp_path, ["id"])) == {"id": [1, 1]}


def test_it_is_read_where_the_records_tell_all(tmp_path):
    tfr.write_shards(tmp_path / "a", [{"id": 1, "x": [0.5, 1.0], "name": b"a"}])
    write(tmp_path / "b.tfrecord", [{"id": [2], "x": [2.0, 3.0], "name": [b"b"]}])
    assert plain(one_batch(tmp_path)) == {"id": [1, 2], "x": [[0.5, 1], [2, 3]], "name": [b"a", b"b"]}
