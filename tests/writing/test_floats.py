"""A float list has 32 bits. Ordinary floats are rounded to them, but not ids or times."""

import math

import numpy as np
import pytest

import torch_tfrecord as tfr

LARGE = [1700000000.25, -1700000031.5, 1700000000250.5, 1.70000000025e18, 2**24 + 0.5, 123456789.0, 1701000000.0, -1e12]
ORDINARY = [0.1, 3.14159, -1e-9, 1234567.89, 2.0**40, -1e9, 1e18, 6.02214076e23, math.inf, math.nan]


def as_samples(path, values):
    return tfr.write_shards(path, [{"t": value} for value in values])


def as_lists(path, values):
    return tfr.write_shards(path, [{"t": [[0.5, value]]} for value in values])


def as_column(path, values):
    return tfr.write_shards(path, {"t": values}, batched=True)


def by_writer(path, values):
    with tfr.TFRecordWriter(path) as writer:
        for value in values:
            writer.write({"t": value})
    return path


def by_writer_as_arrays(path, values):
    return by_writer(path, [np.array([0.5, value]) for value in values])


ROUTES = [as_samples, as_lists, as_column, by_writer, by_writer_as_arrays]


def read(files, features=None):
    return [sample["t"].ravel()[-1].item() for sample in tfr.TFRecordDataset(files, features)]


@pytest.mark.parametrize("write", ROUTES)
@pytest.mark.parametrize("before", [[], [0.5, 0.1]], ids=["first", "later"])
def test_a_time_or_an_id_that_would_be_rounded_is_refused(tmp_path, write, before):
    for value in LARGE:
        with pytest.raises(tfr.FeatureError, match=r'"t": .* would round it to .*Raw\("float64"\)') as caught:
            write(tmp_path / "a", [*before, value])
        assert str(value) in str(caught.value)


@pytest.mark.parametrize("write", ROUTES)
def test_ordinary_floats_are_written(tmp_path, write):
    np.testing.assert_array_equal(read(write(tmp_path / "a", ORDINARY)), np.float32(ORDINARY))


def test_the_fixes_that_the_error_names(tmp_path):
    samples, exact = [{"t": value} for value in LARGE], {"t": tfr.Raw("float64")}
    assert read(tfr.write_shards(tmp_path / "a", samples, features=exact)) == LARGE
    assert read(by_writer(tmp_path / "b", [np.float64(value).tobytes() for value in LARGE]), exact) == LARGE
    rounded = np.float32(LARGE).tolist()
    assert read(tfr.write_shards(tmp_path / "a", samples, features={"t": "float32"})) == rounded
    assert read(by_writer(tmp_path / "b", map(np.float32, LARGE))) == rounded


@pytest.mark.parametrize("spec", [tfr.Fixed("float64", (1,)), tfr.VarLen("float64"), tfr.Sequence("float64")])
def test_what_is_declared_as_float64_is_exact_or_refused(tmp_path, spec):
    paths = tfr.write_shards(tmp_path / "a", [{"t": [0.5]}, {"t": [math.nan]}], features={"t": spec})
    np.testing.assert_array_equal(read(paths), [0.5, math.nan])
    for value in 0.1, 1700000000.25:
        with pytest.raises(tfr.FeatureError, match=rf'sample 1, .*would round {value}.*Raw\("float64"\)'):
            tfr.write_shards(tmp_path / "a", [{"t": [0.5]}, {"t": [value]}], features={"t": spec})
