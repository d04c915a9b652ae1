import os
import warnings

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as arrays
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.support import example, ids
from torch_tfrecord.writing import shards as series

DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"


def round_trip(folder, samples, **options):
    return list(tfr.TFRecordDataset(tfr.write_shards(folder / "data", samples, **options)))


def numbered(count, first=0):
    return ({"id": number} for number in range(first, first + count))


def assert_same(tensor, array):
    np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_shards_are_named_indexed_and_counted_without_a_scan(tmp_path, compression):
    paths = tfr.write_shards(tmp_path / "train", numbered(10), records_per_shard=4, compression=compression)
    names = [f"train-0000{number}-of-00003" for number in range(3)]
    assert paths == [str(tmp_path / name) for name in names]
    assert sorted(os.listdir(tmp_path)) == [*names, "train.index.json"]
    assert [len(list(tfr.read_records(path))) for path in paths] == [4, 4, 2]
    dataset = tfr.TFRecordDataset(tmp_path / "train*", scan=False)
    assert (len(dataset), ids(dataset)) == (10, list(range(10)))


@pytest.mark.parametrize(("count", "files"), [(0, 1), (4, 1), (8, 2)])
def test_no_empty_shard_follows_a_full_one(tmp_path, count, files):
    assert len(tfr.write_shards(tmp_path / "a", numbered(count), records_per_shard=4)) == files
    assert ids(tfr.TFRecordDataset(tmp_path, {"id": "int64"})) == list(range(count))


def test_shards_are_cut_by_size_by_default(tmp_path, monkeypatch):
    monkeypatch.setattr(series, "SHARD_BYTES", 1000)
    paths = tfr.write_shards(tmp_path / "a", [b"x" * 84] * 25)
    assert [os.path.getsize(path) for path in paths] == [1000, 1000, 500]


def test_sparse_offsets_lead_to_the_right_records(tmp_path):
    paths = tfr.write_shards(tmp_path / "a", (example(number, number % 5) for number in range(9001)))
    view = tfr.TFRecordDataset(paths, {"id": "int64"}, scan=False).indexed()
    wanted = [0, 1, 4095, 4096, 4097, 8191, 8192, 9000]
    assert ids(view[number] for number in wanted) == wanted


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_tensorflow_parses_the_shards(tf, tmp_path, compression):
    images = np.random.default_rng(0).integers(0, 256, (5, 3, 2, 2), np.uint8)
    samples = [{"image": image, "label": i, "name": f"n{i}", "box": [i / 2] * i} for i, image in enumerate(images)]
    paths = tfr.write_shards(tmp_path / "a", samples, records_per_shard=2, compression=compression)
    specs = {name: tf.io.FixedLenFeature([], tf.string) for name in ("image", "name")}
    specs |= {"label": tf.io.FixedLenFeature([], tf.int64), "box": tf.io.RaggedFeature(tf.float32)}
    parsed = tf.io.parse_example(list(tf.data.TFRecordDataset(paths, compression)), specs)
    assert np.array_equal(tf.io.decode_raw(parsed["image"], tf.uint8), images.reshape(5, -1))
    assert parsed["label"].numpy().tolist() == list(range(5))
    assert parsed["name"].numpy().tolist() == [b"n0", b"n1", b"n2", b"n3", b"n4"]
    assert parsed["box"].to_list() == [sample["box"] for sample in samples]


@st.composite
def columns(draw):
    """Arrays of one dtype, whose shapes are alike, differ in length, or differ altogether."""
    dtype, any_shape = draw(st.sampled_from(DTYPES.split())), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
    shape = draw(any_shape)
    shapes = draw(st.sampled_from([st.just(shape), st.integers(0, 3).map(lambda n: (n, *shape)), any_shape]))
    return draw(st.lists(arrays.arrays(dtype, shapes), min_size=1, max_size=4))


@settings(max_examples=120)
@given(values=columns(), as_tensors=st.booleans())
def test_arrays_come_back_with_their_dtypes_shapes_and_values(tmp_path, values, as_tensors):
    samples = [{"x": torch.from_numpy(value) if as_tensors else value} for value in values]
    for sample, value in zip(round_trip(tmp_path, samples), values, strict=True):
        assert list(sample) == ["x"]
        assert_same(sample["x"], value)


def test_python_values_and_bfloat16_come_back(tmp_path):
    text = {"s": "é", "b": b"a\0", "words": ["a", "bc"], "grid": [[b"a"], [b""]], "one": ["a"]}
    half = torch.tensor([[1.5, -3e38]], dtype=torch.bfloat16)
    (sample,) = round_trip(tmp_path, [text | {"i": 3, "f": 0.5, "t": True, "list": [7], "half": half}])
    assert {name: sample[name] for name in text} == text
    for name, value in {"i": 3, "f": 0.5, "t": True, "list": [7], "half": half}.items():
        torch.testing.assert_close(sample[name], torch.as_tensor(value), rtol=0, atol=0)


@pytest.mark.parametrize("item", [1, 0.5, True, "a", b"a"])
@pytest.mark.parametrize("lengths", [(0, 2, 1), (2, 0, 1)])
def test_lists_of_any_length_come_back(tmp_path, item, lengths):
    found = [sample["x"] for sample in round_trip(tmp_path, [{"x": [item] * length} for length in lengths])]
    assert [list(value) for value in found] == [[item] * length for length in lengths]


def test_a_feature_that_some_samples_lack_becomes_a_list(tmp_path):
    samples = round_trip(tmp_path, [{"id": 0}, {"id": 1, "x": 5}, {"id": 2, "x": None}])
    assert [sample["x"].tolist() for sample in samples] == [[], [5], []]


def test_arrays_of_different_shapes_batch_through_a_loader(tmp_path):
    samples = [{"image": np.full((3, n, n + 1), n, np.uint8), "tokens": np.arange(n)} for n in (1, 2)]
    (batch,) = DataLoader(tfr.TFRecordDataset(tfr.write_shards(tmp_path / "a", samples)), batch_size=2)
    assert [tuple(image.shape) for image in batch["image"]] == [(3, 1, 2), (3, 2, 3)]
    assert (batch["tokens"].tolist(), batch["tokens_length"].tolist()) == ([[0, 0], [0, 1]], [1, 2])


def test_a_dataset_can_be_rewritten_in_place_with_its_own_features(tmp_path):
    values = [np.arange(n * n, dtype=dtype).reshape(n, n) for n in (1, 2, 3) for dtype in ("uint8", "int64")]
    samples = [{"a": a, "b": b} for a, b in zip(values[::2], values[1::2], strict=True)]
    dataset = tfr.TFRecordDataset(tfr.write_shards(tmp_path / "data", samples))
    for copy, sample in zip(round_trip(tmp_path, dataset, features=dataset.features), samples, strict=True):
        assert_same(copy["a"], sample["a"])
        assert_same(copy["b"], sample["b"])


def test_features_choose_how_values_are_stored(tf, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 4, 5), np.uint8)
    features = {
        "image": tfr.Image(),
        "photo": tfr.Image(),
        "big": tfr.Raw("int16", (2,), byteorder="big"),
        "small": tfr.Fixed("uint8", (2,)),
        "xy": tfr.Stack(["x", "y"], "float32"),
        "steps": tfr.Sequence(tfr.Fixed("int64", (2,))),
        "weight": tfr.Fixed("float32", default=1.5),
    }
    numbers = {"big": [1, 2], "small": [3, 4], "xy": [0.5, 2.0], "steps": [[1, 2], [3, 4]], "undeclared": 9}
    photo = PIL.Image.fromarray(pixels.transpose(1, 2, 0))
    (sample,) = round_trip(tmp_path, [numbers | {"image": pixels, "photo": photo}], features=features)
    assert {name: sample[name].tolist() for name in [*numbers, "weight"]} == numbers | {"weight": 1.5}
    assert_same(sample["image"], pixels)
    assert_same(sample["photo"], pixels)
    message = tf.train.SequenceExample.FromString(*tfr.read_records(tmp_path))
    stored = message.context.feature
    assert np.array_equal(tf.io.decode_png(stored["image"].bytes_list.value[0]), pixels.transpose(1, 2, 0))
    assert stored["big"].bytes_list.value == [b"\0\1\0\2"]
    assert (stored["small"].int64_list.value, stored["y"].float_list.value) == ([3, 4], [2])
    assert [step.int64_list.value for step in message.feature_lists.feature_list["steps"].feature] == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("first", "second", "spec", "cause"),
    [
        (1, 1.5, None, "float32, after int64"),
        (True, 2, None, "int64, after bool"),
        (np.float32(1), np.float64(1), None, "float64, after float32"),
        (np.uint8(1), 256, None, "256 does not fit in uint8"),
        ("a", b"a", None, "bytes, after str"),
        (1, 1.5, "int64", "1.5 does not fit in int64"),
        (1, None, "int64", "missing"),
        ([1, 2], [1], tfr.Fixed("int64", (2,)), r"found shape \(1,\)"),
        (np.zeros((2, 3)), np.zeros((3, 2)), tfr.Fixed("float32", (2, 3)), r"found shape \(3, 2\)"),
        (np.zeros((4, 2)), np.zeros((2, 4)), tfr.VarLen("float32", (2,)), r"found shape \(2, 4\)"),
        (np.zeros((2, 3)), np.zeros((3, 2)), tfr.Raw("uint8", (2, 3)), r"found \(3, 2\)"),
        (b"ab", b"a", tfr.Raw("uint16"), "expected 2 bytes"),
        (np.zeros((3, 8, 8)), np.zeros((8, 8, 3)), tfr.Image(), r"\[C, H, W\]"),
    ],
)
def test_a_value_that_would_come_back_changed_is_refused(tmp_path, first, second, spec, cause):
    with pytest.raises(tfr.FeatureError, match=f'sample 1, feature "x": .*{cause}'):
        tfr.write_shards(tmp_path / "a", [{"x": first}, {"x": second}], features=spec and {"x": spec})
    assert os.listdir(tmp_path) == []


def test_a_feature_may_not_take_the_name_that_holds_anothers_shapes(tmp_path):
    with pytest.raises(tfr.FeatureError, match="Rename"):
        tfr.write_shards(tmp_path / "a", [{"x": np.zeros((1, n)), "x/shape": [1, n]} for n in (1, 2)])


@pytest.mark.parametrize("records_per_shard", [1, 2, 6])
def test_rewriting_leaves_no_stale_shard_and_spares_other_series(tmp_path, records_per_shard):
    others = [path for name in ("a-b", "aa", "a.") for path in tfr.write_shards(tmp_path / name, numbered(2, 50))]
    tfr.write_shards(tmp_path / "a", numbered(6, 100), records_per_shard=2)
    paths = tfr.write_shards(tmp_path / "a", numbered(6), records_per_shard=records_per_shard)
    assert {str(path) for path in tmp_path.iterdir() if path.suffix != ".json"} == {*paths, *others}
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert ids(tfr.TFRecordDataset(tmp_path / "a-0*")) == list(range(6))


@pytest.mark.parametrize(("prefix", "options"), [("folder/", {}), (".a", {}), ("a", {"records_per_shard": 0})])
def test_wrong_arguments_are_refused_before_anything_is_written(tmp_path, prefix, options):
    with pytest.raises(ValueError, match="must"):
        tfr.write_shards(f"{tmp_path}/{prefix}", numbered(1), **options)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("mode", ["P", "CMYK"])
def test_an_image_that_would_lose_its_colours_is_refused(tmp_path, mode):
    with pytest.raises(tfr.FeatureError, match=f"mode {mode} .*convert"):
        tfr.write_shards(tmp_path / "a", [{"image": PIL.Image.new(mode, (2, 2))}])
