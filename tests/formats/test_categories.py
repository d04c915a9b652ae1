"""Hashed and Lookup, alone and in place of a dtype."""

import pickle
import random

import numpy as np
import pytest
import torch

import torch_tfrecord as tfr
from tests.payloads import one_batch, plain, typed, write
from torch_tfrecord import FeatureError, Fixed, Hashed, Lookup, Ragged, Sequence, Stack, VarLen

PETS = Lookup(["cat", b"dog", "", "猫"])


@pytest.fixture
def read(tmp_path):
    return lambda records, spec, **options: one_batch(write(tmp_path / "data", records), {"a": spec}, **options)


@pytest.mark.parametrize("buckets", [1, 1000, 2**32, 2**63 - 1])
def test_hashed_equals_tensorflow_on_every_length(tf, read, buckets):
    rng = random.Random(buckets)
    words = [word for size in (*range(301), 4096, 70_001) for word in (rng.randbytes(size), b"\xff" * size)]
    expected = tf.strings.to_hash_bucket_fast(words, buckets).numpy().tolist()
    assert typed(read([{"a": [word]} for word in words], Hashed(buckets))["a"]) == (
        torch.int64,
        (len(words),),
        expected,
    )


def test_hashed_gives_the_example_in_tensorflows_manual(read):
    assert plain(read([{"a": [b"Hello", b"TensorFlow", b"2.x"]}], Fixed(Hashed(3), 3))["a"]) == [[0, 2, 2]]


def test_lookup_equals_a_dict(read):
    rng = random.Random(0)
    words = list({rng.randbytes(rng.randrange(40)): None for _ in range(5000)})
    places = {word: place for place, word in enumerate(words[:3000])}
    found = read([{"a": words}], VarLen(Lookup(words[:3000], unknown=-1)))["a"]
    assert plain(found) == [[places.get(word, -1) for word in words]]


def test_they_stand_wherever_a_dtype_may(read):
    records = [{"a": [b"dog", "猫".encode()]}, {}]
    assert plain(read(records, VarLen(PETS, pad=-1))) == {"a": [[1, 3], [-1, -1]], "a_length": [2, 0]}
    assert plain(read(records, VarLen(PETS, (2,)))["a"]) == [[[1, 3]], [[0, 0]]]
    assert plain(read(records, Ragged(PETS))) == {"a": [1, 3], "a_offsets": [0, 2, 2]}
    assert plain(read([{"x": [b"dog"], "y": [b""]}], Stack(["y", "x"], PETS))["a"]) == [[2, 1]]
    assert plain(read([({}, {"a": [[b"dog"], [b"cat"]]})], Sequence(PETS))) == {"a": [[1, 0]], "a_length": [2]}
    assert typed(read([{}], VarLen(Hashed(5)))["a"]) == (torch.int64, (1, 0), [[]])


@pytest.mark.parametrize(("default", "expected"), [("", 2), (b"dog", 1), (-1, -1)])
def test_a_default_is_a_word_or_an_id(read, default, expected):
    assert plain(read([{"a": [b"cat"]}, {}], Fixed(PETS, default=default))["a"]) == [0, expected]
    assert plain(read([{"x": [b"cat"]}], Stack(["x", "y"], PETS, default))["a"]) == [[0, expected]]


def test_a_word_outside_the_vocabulary_names_its_record_and_can_be_skipped(read):
    records = [{"a": [b"cat", b"dog"]}, {"a": [b"cat", b"cow"]}, {"a": [b"dog"]}]
    with pytest.raises(FeatureError, match=r"""record 1 .*feature "a": b'cow' is not in the vocabulary.*unknown="""):
        read(records, VarLen(PETS))
    with pytest.warns(UserWarning):
        assert plain(read(records, VarLen(PETS), on_error="skip")["a"]) == [[0, 1], [1, 0]]


@pytest.mark.parametrize("spec", [PETS, VarLen(PETS)])
def test_numbers_are_not_in_a_vocabulary_of_words(read, spec):
    with pytest.raises(FeatureError, match=r'expected bytes, found int64\. Declare it as "int64"'):
        read([{"a": [7]}], spec)


@pytest.mark.parametrize(
    ("records", "message"),
    [([{}], r"found none.*VarLen\(Hashed\(9\)\)"), ([{"a": [b"x", b"y"]}], r"found 2.*VarLen\(Hashed\(9\)\)")],
)
def test_another_count_names_the_spec_that_reads_it(read, records, message):
    with pytest.raises(FeatureError, match=message):
        read(records, Hashed(9))


def test_a_lookup_pickles_and_a_large_one_has_a_short_repr(tmp_path):
    spec = Lookup(np.array([f"w{number}" for number in range(1000)]))
    dataset = tfr.TFRecordDataset(write(tmp_path / "data", [{"a": [b"w999"]}]), {"a": spec})
    assert plain(list(pickle.loads(pickle.dumps(dataset)))) == [{"a": 999}]
    assert len(repr(spec)) < 100 and len(repr(Ragged(spec))) < 100
