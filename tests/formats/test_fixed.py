import gzip
import struct

import numpy as np
import pytest
import torch

import torch_tfrecord as tfr
from tests.formats.csv.reading import columns, save
from tests.support import COMPRESS

CIFAR = {"label": tfr.Raw("uint8", to="int64"), "image": tfr.Raw("uint8", (3, 32, 32))}


def records(path, size, **options):
    dataset = tfr.FixedLengthDataset(path, {"bytes": tfr.Raw("uint8", (size,))}, batch_size=5000, **options)
    return [row.tobytes() for batch in dataset for row in batch["bytes"].numpy()]


def from_reader(tf, path, size, **options):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        queue = tf.queue.FIFOQueue(1, tf.string, shapes=())
        session.run(queue.enqueue(path))
        session.run(queue.close())
        values, found = tf.compat.v1.FixedLengthRecordReader(size, **options).read_up_to(queue, 10**4).values, []
        with pytest.raises(tf.errors.OutOfRangeError):
            while True:
                found += session.run(values).tolist()
    return found


@pytest.mark.parametrize("compression", COMPRESS)
@pytest.mark.parametrize(
    ("header", "footer", "hop", "body"),
    [
        *[(0, 0, 0, 40), (3, 5, 0, 40), (3, 5, 0, 0), (0, 9, 4, 4)],
        *[(3, 5, 1, 40), (3, 5, 3, 41), (3, 5, 6, 40), (3, 5, 6, 41), (3, 5, 6, 42)],
    ],
)
def test_records_read_as_in_fixed_length_record_reader(tf, tmp_path, header, footer, hop, body, compression):
    content = bytes(range(header + body + footer))
    options = {"header_bytes": header, "footer_bytes": footer, "hop_bytes": hop}
    expected = from_reader(tf, save(tmp_path, content, "plain"), 4, **options)
    assert records(save(tmp_path, COMPRESS[compression](content)), 4, **options) == expected


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize(("hop", "footer"), [(700, 0), (1000, 300_000), (1300, 7), (400_000, 7)])
def test_hops_and_footers_cross_the_borders_of_reads(tmp_path, compression, hop, footer):
    count = 900_000 // hop
    body = np.random.default_rng(0).bytes((count - 1) * hop + 1000)
    path = save(tmp_path, COMPRESS[compression](b"h" * 300_000 + body + b"f" * footer))
    options = {"header_bytes": 300_000, "footer_bytes": footer, "hop_bytes": hop}
    expected = [body[start : start + 1000] for start in range(0, count * hop, hop)]
    assert records(path, 1000, **options) == expected
    assert sorted(records(path, 1000, min_after_dequeue=5, **options)) == sorted(expected)


def test_features_lie_end_to_end_and_padding_is_passed_over(tmp_path):
    path = save(tmp_path, b"".join(struct.pack(">h", -n) + struct.pack("<2f3x", n, n / 2) for n in (1, 2)))
    features = {"a": tfr.Raw("int16", byteorder="big", to="int64"), "b": tfr.Raw("float32", (2,))}
    dataset = tfr.FixedLengthDataset(path, features, record_bytes=13, batch_size=2)
    assert columns(dataset) == {"a": [-1, -2], "b": [[1, 0.5], [2, 1]]}


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_file_with_a_partial_record_is_refused_at_once_or_skipped_whole(tmp_path, compression):
    for name, content in ("a", b"HHaaaabbbbF"), ("b", b"HHccccddddeeF"), ("c", b"HHffffggggF"):
        save(tmp_path, COMPRESS[compression](content), name)
    options = {"features": {"x": tfr.Raw("uint8", 4)}, "header_bytes": 2, "footer_bytes": 1}
    message = r"/b, record 2 \(byte 10\): .*2 of 4 bytes.*record_bytes=.*drop_partial="
    with pytest.raises(tfr.CorruptRecordError, match=message) as caught:
        tfr.FixedLengthDataset(tmp_path, **options)
    assert "on_error" not in str(caught.value)
    for buffer in 0, 3:
        dataset = tfr.FixedLengthDataset(tmp_path, on_error="skip", min_after_dequeue=buffer, **options)
        with pytest.warns(UserWarning, match="Skipped: .*/b.*whole file is left out"):
            assert sorted(chr(sample["x"][0]) for sample in dataset) == list("abfg")
        assert dataset.skipped == 1


def test_a_partial_record_that_no_scan_saw_is_an_error_that_does_not_advise_skipping(tmp_path):
    with pytest.raises(tfr.CorruptRecordError, match=r"record_bytes=.*drop_partial=.*may be wrong\.$"):
        records(save(tmp_path, gzip.compress(b"aaaabbbbcc")), 4, scan=False)


@pytest.mark.parametrize(("compression", "scan"), [(None, None), ("gzip", None), ("gzip", False)])
@pytest.mark.parametrize("scheme", ["", "local://"])
def test_drop_partial_leaves_out_only_the_partial_record(tmp_path, compression, scan, scheme):
    for name, content in ("a", b"HHaaaabbbbccF"), ("b", b"HHdF"), ("c", b"HHeeeeF"):
        save(tmp_path, COMPRESS[compression](content), name)
    options = {"header_bytes": 2, "footer_bytes": 1, "drop_partial": True, "scan": scan}
    assert records(f"{scheme}{tmp_path}", 4, **options) == [b"aaaa", b"bbbb", b"eeee"]
    assert compression or len(tfr.FixedLengthDataset(f"{scheme}{tmp_path}", {"x": tfr.Raw("int32")}, **options)) == 3


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("size", [0, 2, 4, 6])
def test_a_file_shorter_than_header_and_footer_is_an_error(tmp_path, compression, size):
    with pytest.raises(tfr.CorruptRecordError, match="header_bytes="):
        records(save(tmp_path, COMPRESS[compression](bytes(size))), 4, header_bytes=4, footer_bytes=3)


def test_a_value_that_does_not_fit_its_cast_is_an_error_or_skipped(tmp_path):
    path, features = save(tmp_path, bytes([1, 200, 3])), {"n": tfr.Raw("uint8", to="int8")}
    with pytest.raises(tfr.FeatureError, match=r'record 1 .*feature "n".*200'):
        list(tfr.FixedLengthDataset(path, features))
    with pytest.warns(UserWarning, match="200"):
        assert columns(tfr.FixedLengthDataset(path, features, on_error="skip", batch_size=3)) == {"n": [1, 3]}


@pytest.mark.parametrize(
    ("feature", "options", "message"),
    [
        ("int64", {}, "Raw"),
        (tfr.Raw("uint8", (-1,)), {}, "known shapes"),
        (tfr.Raw("int64"), {"record_bytes": 4}, "record_bytes"),
        (tfr.Raw("int64"), {"hop_bytes": -1}, "hop_bytes"),
        (tfr.Raw("int64"), {"max_record_bytes": 4}, "max_record_bytes=4"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(tmp_path, feature, options, message):
    with pytest.raises(ValueError, match=message):
        tfr.FixedLengthDataset(save(tmp_path, bytes(8)), {"x": feature}, **options)


def test_real_cifar_files_read_as_in_tensorflow(tf, real_data):
    paths = sorted(map(str, (real_data / "cifar10").glob("*.bin")))
    expected = tf.data.FixedLengthRecordDataset(paths, 3073).batch(2000).map(lambda r: tf.io.decode_raw(r, tf.uint8))
    dataset = tfr.FixedLengthDataset(paths, CIFAR, batch_size=2000)
    assert len(dataset) == 6
    for batch, rows in zip(dataset, expected.as_numpy_iterator(), strict=True):
        assert batch["label"].dtype == torch.int64
        assert np.array_equal(batch["label"], rows[:, 0])
        assert np.array_equal(batch["image"], rows[:, 1:].reshape(-1, 3, 32, 32))


@pytest.mark.parametrize(("name", "header", "size"), [("images-idx3", 16, 784), ("labels-idx1", 8, 1)])
def test_real_mnist_files_read_as_in_tensorflow(tf, real_data, name, header, size):
    path = real_data / "mnist" / f"t10k-{name}-ubyte.gz"
    expected = tf.data.FixedLengthRecordDataset(str(path), size, header, compression_type="GZIP").batch(10_000)
    found = records(path, size, header_bytes=header)
    assert found == next(expected.as_numpy_iterator()).tolist()
    assert b"".join(found) == gzip.decompress(path.read_bytes())[header:]
