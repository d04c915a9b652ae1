"""Values of tf.io.serialize_tensor."""

import numpy as np
import pytest
import torch

import torch_tfrecord as tfr
from tests import wire
from tests.payloads import one_batch, plain, typed, write
from torch_tfrecord import FeatureError, Sequence, Serialized, VarLen
from torch_tfrecord.dtypes import COMPLEX, FLOATS, INTEGERS


def tensor(shape, content, dtype=4):
    """By hand, of uint8 unless told."""
    sizes = (wire.field(2, b"\x08" + wire.varint(size)) for size in shape)
    return b"\x08" + wire.varint(dtype) + wire.field(2, *sizes) + wire.field(4, content)


@pytest.fixture
def read(tmp_path):
    def batch(items, spec):
        records = [{"a": [item]} if isinstance(item, bytes) else item for item in items]
        return one_batch(write(tmp_path / "data", records), {"a": spec})

    return batch


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS + COMPLEX)
def test_every_dtype_and_shape_equals_tensorflows(tf, read, dtype):
    for shape in [(), (1,), (2, 3), (2, 200), (0, 4)]:
        numbers = np.random.default_rng(0).integers(
            0 if dtype[0] in "ub" else -100, 2 if dtype == "bool" else 100, (3, *shape)
        )
        theirs = [tf.cast(row, dtype) for row in numbers]
        expected = typed(torch.tensor(numbers).to(getattr(torch, dtype)))
        items = [tf.io.serialize_tensor(one).numpy() for one in theirs]
        assert typed(read(items, Serialized(dtype))["a"]) == expected
        assert Serialized(dtype).encode(theirs[0].numpy()) == items[0]
        listed = [tf.make_tensor_proto(one.numpy()).SerializeToString() for one in theirs]
        assert typed(read(listed, Serialized(dtype))["a"]) == expected


def test_strings_come_as_nested_lists(tf, read):
    words = [[["é", ""], ["b", "c"]], "one", []]
    items = [tf.io.serialize_tensor(tf.constant(value, tf.string)).numpy() for value in words]
    assert read(items, Serialized("str"))["a"] == words
    assert read(items[1:2], Serialized("bytes"))["a"] == [b"one"]


def test_files_that_tensorflow_wrote(real_data):
    folder = real_data / "cases" / "records"
    found = one_batch(folder / "serialize_tensor.tfrecord", {"x": Serialized("float32")})["x"]
    assert typed(found) == (torch.float32, (1, 2, 3), [[[0, 1, 2], [3, 4, 5]]])
    found = one_batch(folder / "serialize_tensor_flat.tfrecord", {"x": Serialized("float32")})["x"]
    assert found.shape == (1, 2, 128) and found[0, 0, :3].tolist() == [1, 2, 3]


def test_equal_sizes_in_other_shapes_keep_their_own(read):
    items = [tensor((2, 1), b"\1\2"), tensor((1, 2), b"\3\4")]
    assert plain(read(items, Serialized("uint8"))) == {"a": [[[1], [2]], [[3, 4]]]}


def test_an_open_first_size_is_padded_in_every_batch(read):
    spec, one, two = Serialized("uint8", (None, 2)), tensor((1, 2), b"\1\2"), tensor((2, 2), b"\3\4\5\6")
    assert plain(read([one, two], spec)) == {"a": [[[1, 2], [0, 0]], [[3, 4], [5, 6]]], "a_length": [1, 2]}
    assert plain(read([one, one], spec)) == {"a": [[[1, 2]]] * 2, "a_length": [1, 1]}
    assert plain(read([({}, {"a": [[one], [two]]})], Sequence(spec))["a_step_length"]) == [[1, 2]]
    assert typed(read([{}], Sequence(spec))["a"])[:2] == (torch.uint8, (1, 0, 0, 2))


def test_it_comes_in_lists(read):
    spec = VarLen(Serialized("uint8", 2))
    assert plain(read([{"a": [tensor([2], b"\1\2")] * 2}, {}], spec)["a"]) == [[[1, 2]] * 2, [[0, 0]] * 2]
    assert typed(read([{}], spec)["a"])[:2] == (torch.uint8, (1, 0, 2))


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (tensor([2], b"\1\2", dtype=6), r'expected a tensor of uint8, found int8. Declare it as Serialized\("int8"\)'),
        (tensor([1, 2], b"\1\2"), r"expected shape \(2,\), found \(1, 2\)"),
        (tensor([2], b"\1\2\3"), "expected a value of tf.io.serialize_tensor"),
        (tensor([-1], b"\1\2"), "expected a value of"),
        (tensor([2**40, 2**40], b""), "expected a value of"),
        (tensor([2**39, 0], b"", dtype=7), "expected a value of"),
        (b"\1\2", "expected a value of.*Raw"),
        (b"", "expected a value of"),
    ],
)
def test_anything_else_names_its_record(read, item, message):
    with pytest.raises(FeatureError, match=f'record 1 .*feature "a": {message}'):
        read([tensor([2], b"\1\2"), item], Serialized("uint8", (2,)))


def test_samples_can_be_changed_in_place(tmp_path):
    path = write(tmp_path / "data", [{"a": [tensor([size], bytes(size))]} for size in (1, 2)])
    assert [sample["a"].add_(1).tolist() for sample in tfr.TFRecordDataset(path, {"a": Serialized("uint8")})] == [
        [1],
        [1, 1],
    ]
