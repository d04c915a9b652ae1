import gc
import gzip
import os
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch

import torch_tfrecord as tfr
from tests.support import frame

PAYLOADS = [b"", b"abc", bytes(range(256)) * 3000, b"\x1f\x8b\x08"]


def write(path, records, compression=None):
    with tfr.TFRecordWriter(path, compression) as writer:
        for record in records:
            writer.write(record)
    return str(path)


def test_frames_are_the_formats_known_bytes(tmp_path):
    write(tmp_path / "a", [b"", b"abc"])
    known = "0000000000000000 29039807 d8ea82a2 0300000000000000 b099490e 616263 6e57f121"
    assert (tmp_path / "a").read_bytes() == bytes.fromhex(known)


@pytest.mark.parametrize(("compression", "undo"), [("gzip", gzip.decompress), ("ZLIB", zlib.decompress), ("", bytes)])
def test_compression_wraps_the_whole_stream_once(tmp_path, compression, undo):
    write(tmp_path / "a", PAYLOADS, compression)
    assert undo((tmp_path / "a").read_bytes()) == b"".join(map(frame, PAYLOADS))


@pytest.mark.parametrize("payloads", [PAYLOADS, []], ids=["records", "empty"])
@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_tensorflow_reads_ours_and_we_read_its(tf, tmp_path, compression, payloads):
    ours, theirs = write(tmp_path / "ours", payloads, compression), str(tmp_path / "theirs")
    assert list(tf.data.TFRecordDataset(ours, compression).as_numpy_iterator()) == payloads
    with tf.io.TFRecordWriter(theirs, compression) as writer:
        for payload in payloads:
            writer.write(payload)
    assert list(tfr.read_records(theirs)) == payloads


@pytest.mark.parametrize(
    ("value", "kind", "stored"),
    [
        (3, "int64_list", [3]),
        (True, "int64_list", [1]),
        ([-(2**63), 2**63 - 1], "int64_list", [-(2**63), 2**63 - 1]),
        (np.uint8(7), "int64_list", [7]),
        (np.uint64(7), "int64_list", [7]),
        (torch.tensor([[1, 2], [3, 4]], dtype=torch.int32).T, "int64_list", [1, 3, 2, 4]),
        ([1, 0.5], "float_list", [1, 0.5]),
        (np.array([0.25, np.inf]), "float_list", [0.25, np.inf]),
        (torch.ones(2, dtype=torch.bfloat16, requires_grad=True), "float_list", [1, 1]),
        (np.zeros(0, np.float32), "float_list", []),
        ("é", "bytes_list", [b"\xc3\xa9"]),
        ([b"a\0", b""], "bytes_list", [b"a\0", b""]),
        (bytearray(b"ab"), "bytes_list", [b"ab"]),
        (np.array([1, 2], ">u2"), "bytes_list", [b"\1\0\2\0"]),
    ],
    ids=repr,
)
def test_values_go_into_the_lists_that_tensorflow_expects(tf, tmp_path, value, kind, stored):
    (payload,) = tfr.read_records(write(tmp_path / "a", [{"x": value, "absent": None}]))
    features = tf.train.Example.FromString(payload).features.feature
    assert list(features) == ["x"]
    assert features["x"].WhichOneof("kind") == kind
    assert list(getattr(features["x"], kind).value) == stored


def test_messages_of_tensorflows_own_classes_are_written(tf, tmp_path):
    message = tf.train.SequenceExample()
    message.feature_lists.feature_list["steps"].feature.add().float_list.value.append(2)
    (payload,) = tfr.read_records(write(tmp_path / "a", [message]))
    assert tf.train.SequenceExample.FromString(payload) == message


@pytest.mark.parametrize("value", [[{"nested": 1}], [[1], [2, 3]], [1, "a"], ["a", 1], 2**64, 2**63, 1e300, object()])
def test_a_value_that_cannot_be_stored_is_refused_and_the_writer_goes_on(tmp_path, value):
    with tfr.TFRecordWriter(tmp_path / "a") as writer:
        with pytest.raises(tfr.FeatureError, match='feature "x"'):
            writer.write({"x": value})
        writer.write(b"next")
    assert list(tfr.read_records(tmp_path / "a")) == [b"next"]


def test_wrong_arguments_are_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="pipe or a device"):
        tfr.TFRecordWriter(tmp_path / "pipe")
    with pytest.raises(IsADirectoryError):
        tfr.TFRecordWriter(tmp_path)
    with pytest.raises(ValueError, match="must not hold"):
        tfr.TFRecordWriter("memory://bucket/a[1]")
    with pytest.raises(ValueError, match="compression must be"):
        tfr.TFRecordWriter(tmp_path / "a", "zstd")
    with pytest.raises(TypeError, match="not a str"):
        write(tmp_path / "a", ["text"])
    assert os.listdir(tmp_path) == ["pipe"]


def test_the_file_takes_its_name_when_it_is_closed(tmp_path):
    path = write(tmp_path / "new" / "folder" / ("é" * 120), [b"old"])
    writer = tfr.TFRecordWriter(path)
    writer.write(b"x" * 2**20)
    assert list(tfr.read_records(os.path.dirname(path))) == [b"old"]
    writer.close()
    writer.close()
    assert list(tfr.read_records(path)) == [b"x" * 2**20]
    with pytest.raises(ValueError, match="closed"):
        writer.write(b"late")


def test_a_writer_that_is_never_closed_warns(tmp_path):
    with pytest.warns(UserWarning, match="never closed"):
        tfr.TFRecordWriter(tmp_path / "a").write(b"abc")
        gc.collect()
    assert not (tmp_path / "a").exists()


def test_writing_and_reading_records_import_no_torch(tmp_path):
    code = (
        "import sys, torch_tfrecord as tfr\n"
        "assert len(list(tfr.read_records(tfr.write_shards('a', [{'x': 1}] * 3)))) == 3\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
