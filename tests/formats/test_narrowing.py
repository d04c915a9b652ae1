"""No stored value is changed to fit a bool or a narrow dtype."""

import zlib

import numpy as np
import pytest

import torch_tfrecord as tfr
from tests.formats.test_tfds_features import folder, members, node
from tests.payloads import one_batch, write

GOOD, BAD = b"\0\1\1\0", b"\0\1\3\2"


@pytest.mark.parametrize(
    "spec",
    [
        tfr.Raw("bool", (4,)),
        tfr.Raw("bool", (-1, 2)),
        tfr.Raw("bool", ("n",), byteorder="big"),
        tfr.Raw("bool", (4,), to="float32"),
        tfr.VarLen(tfr.Raw("bool", (2, 2))),
    ],
    ids=repr,
)
def test_a_raw_bool_is_0_or_1(tmp_path, spec):
    path = write(tmp_path / "data", [{"a": [value], "n": [4]} for value in (GOOD, GOOD, BAD, GOOD)])
    with pytest.raises(tfr.FeatureError, match=r'record 2 .*"a": expected bytes of 0 or 1 for bool, found 3.*"uint8"'):
        one_batch(path, {"a": spec})
    with pytest.warns(UserWarning, match="(?i)skipped"):
        assert one_batch(path, {"a": spec}, on_error="skip")["a"].reshape(-1).tolist() == [0, 1, 1, 0] * 3


def test_so_it_is_in_a_fixed_length_file_and_in_tfds(tmp_path):
    (tmp_path / "data.bin").write_bytes(GOOD + BAD)
    with pytest.raises(tfr.FeatureError, match=r"record 1 .*0 or 1"):
        list(tfr.FixedLengthDataset(tmp_path / "data.bin", {"a": tfr.Raw("bool", (4,))}))
    with pytest.raises(tfr.FeatureError, match=r"record 0 .*0 or 1"):
        one_batch(folder(tmp_path, members(a=node("tensor", "bool", 4, encoding="zlib")), {"a": [zlib.compress(BAD)]}))


def test_a_serialized_bool_is_0_or_1(tf, tmp_path):
    good = tf.io.serialize_tensor(np.frombuffer(GOOD, bool)).numpy()
    path = write(tmp_path / "data", [{"a": [good]}, {"a": [good.replace(GOOD, BAD)]}])
    with pytest.raises(tfr.FeatureError, match=r"record 1 .*the value 3 does not fit in bool"):
        one_batch(path, {"a": tfr.Serialized("bool")})


def test_a_serialized_list_must_fit_its_dtype(tf, tmp_path):
    message = tf.make_tensor_proto([5], tf.uint8)
    message.int_val[0] = 300
    with pytest.raises(tfr.FeatureError, match="the value 300 does not fit in uint8"):
        one_batch(write(tmp_path / "data", [{"a": [message.SerializeToString()]}]), {"a": tfr.Serialized("uint8")})
