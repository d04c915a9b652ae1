"""Looking at a chain: all the data on every rank, once, with the epoch left alone."""

import io
import itertools
import sys
from functools import partialmethod

import numpy as np
import pytest
import torch
import tqdm

import torch_tfrecord as tfr
from tests.stages import chains
from tests.support import FORMATS, as_worker, ids, open_numbered, write_numbered
from torch_tfrecord.pytorch.chain import INSTEAD

CHAINS = {
    "plain": lambda make: make(),
    "shuffled": lambda make: make(min_after_dequeue=20),
    "endless": lambda make: make(min_after_dequeue=20, num_epochs=None),
    "three passes": lambda make: make(num_epochs=3),
    "short": lambda make: make(epoch_size=12, shuffle_files=True),
    "long": lambda make: make().filter(lambda sample: True).shuffle(7).with_epoch_size(500),
    "masked": lambda make: make(remainder="mask"),
    "uncounted": lambda make: make(scan=False, remainder="drop"),
    "sum": lambda make: make().subset(0, 0.3) + make().subset(0.3, 1),
    "even": lambda make: tfr.mix(make().split([0.5, 0.5])),
    "weighted": lambda make: tfr.mix([make(min_after_dequeue=9).subset(0, 0.5), make().subset(0.5, 1)], [1e-6, 1]),
    "drawn": lambda make: tfr.mix([make(min_after_dequeue=9).subset(0, 0.5), make().subset(0.5, 1)], [2, 1]),
}


def chain_of(name, files, **placement):
    return CHAINS[name](lambda **options: open_numbered(files, **options, **placement))


@pytest.mark.parametrize("name", CHAINS)
def test_every_rank_sees_each_record_once_and_gets_the_same(tmp_path, name):
    files = write_numbered(tmp_path, [30, 0, 31])
    alone = chain_of(name, files)
    assert sorted(ids(alone.take(1000))) == list(range(61))
    for rank in 0, 2:
        chain = chain_of(name, files, rank=rank, world_size=3)
        with as_worker(1, 2):
            assert ids(chain.take(1000)) == ids(alone.take(1000))
        assert chain.vocabulary("id") == list(range(61))
        assert list(chain.statistics()) == ["id"] and chain.statistics()["id"].count == 61


@pytest.mark.parametrize("name", CHAINS)
def test_take_gives_the_first_items_and_leaves_the_epoch(tmp_path, name):
    files = write_numbered(tmp_path, [30, 0, 31])
    looked_at, other = chain_of(name, files), chain_of(name, files)
    first = ids(looked_at.take(5))
    looked_at.statistics()
    assert first == ids(itertools.islice(looked_at, 5)) == ids(itertools.islice(other, 5))
    assert ids(itertools.islice(looked_at, 9)) == ids(itertools.islice(other, 9))
    assert ids(looked_at.take(5)) == first and looked_at.take(0) == []


def test_take_follows_the_epoch_that_is_set_and_does_no_more_than_it_must(tmp_path):
    calls = []
    chain = open_numbered(write_numbered(tmp_path, [99]), min_after_dequeue=50).map(lambda one: calls.append(1) or one)
    chain.set_epoch(4)
    taken = chain.take(3)
    assert len(calls) == 3 and ids(taken) == ids(chain)[:3]
    assert [len(batch["id"]) for batch in chain.batch(40).take(9)] == [40, 40, 19]


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_is_looked_at(tmp_path, format):
    dataset = open_numbered(write_numbered(tmp_path, [4, 5], format, "gzip"), format)
    assert (ids(dataset.take(2)), dataset.statistics(["id"])["id"].mean) == ([0, 1], 4)


def test_a_frame_of_a_real_table_is_the_one_that_pandas_reads(real_data):
    pandas = pytest.importorskip("pandas")
    path = real_data / "csv" / "winequality-red.csv"
    expected = pandas.read_csv(path, sep=";")
    pandas.testing.assert_frame_equal(tfr.CSVDataset(path, batch_size=7).to_pandas(), expected, check_dtype=False)
    pandas.testing.assert_frame_equal(tfr.CSVDataset(path).to_pandas(9), expected[:9], check_dtype=False)
    assert list(tfr.CSVDataset(path).to_pandas(0)) == list(expected)


def test_a_frame_holds_plain_values_whatever_made_them(tmp_path):
    pytest.importorskip("pandas")
    dataset = tfr.TFRecordDataset(chains.write_tokens(tmp_path, [5]), chains.SPECS)
    expected = {"id": list(range(5)), "tokens": list(map(chains.tokens_of, range(5)))}
    for chain in dataset, dataset.map(dict), dataset.batch(2).map(dict), dataset.batch(2, collate_fn=tfr.collate):
        assert chain.to_pandas().to_dict("list") == expected
        assert chain.to_pandas(3)["tokens"].tolist() == expected["tokens"][:3]
    frame = dataset.map(lambda one: (one["id"], {"eye": torch.eye(2), "text": ["a"], "none": None})).to_pandas(1)
    assert list(frame) == ["0", "1/eye", "1/text", "1/none"]
    assert type(frame["1/eye"][0]) is np.ndarray and frame["1/text"][0] == ["a"]


@pytest.mark.parametrize("size", [2, 5])
def test_batches_of_tuples_and_lists_of_samples_are_taken_apart(tmp_path, size):
    pytest.importorskip("pandas")
    pairs = open_numbered(write_numbered(tmp_path, [6])).map(lambda one: (one["id"], -one["id"]))
    for chain in pairs.map(list), pairs.batch(size).map(lambda batch: batch), pairs.batch(size, collate_fn=list):
        assert chain.to_pandas().to_dict("list") == {"0": list(range(6)), "1": list(range(0, -6, -1))}


def test_statistics_sees_the_random_numbers_that_iteration_does(tmp_path):
    chain = open_numbered(write_numbered(tmp_path, [9])).shuffle(5).map(chains.with_noise, rng=True)
    assert chain.vocabulary("noise") == sorted(int(sample["noise"]) for sample in chain)


@pytest.mark.parametrize(("rank", "is_shown"), [("0", True), ("1", False)])
def test_a_long_pass_shows_progress_on_the_first_rank(tmp_path, monkeypatch, rank, is_shown):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    begin = tqdm.tqdm.__init__
    monkeypatch.setattr(
        tqdm.tqdm, "__init__", partialmethod(lambda bar, **options: begin(bar, **options | {"delay": 0}))
    )
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", "2")
    open_numbered(write_numbered(tmp_path, [50])).statistics()
    assert ("/50" in terminal.getvalue()) == is_shown


def test_a_sample_prints_in_a_few_lines_however_large_it_is():
    values = {"image": torch.zeros(3, 224, 224), "file": bytes(range(256)) * 999, "text": "a\n" * 10**5}
    values |= {
        "tokens": torch.arange(900),
        "steps": [[b"x" * 999] * 99] * 99,
        "ids": list(range(999)),
        "n": torch.tensor(3),
    }
    text = repr(tfr.Sample(values))
    assert len(text) < 1200 and "\n" not in text
    assert "<float32 tensor [3, 224, 224]>" in text and "(255,744 bytes)" in text and "'n': tensor(3)" in text
    assert len(repr(tfr.Sample({str(key): torch.tensor(1) for key in range(5000)}))) < 1200


def test_chains_keep_features_and_class_names_as_far_as_they_are_known(real_data, tmp_path):
    digits = tfr.TFRecordDataset(real_data / "tfds" / "mnist" / "3.0.1", split="test")
    part, other = digits.filter(lambda sample: True).shuffle(5).split([0.5, 0.5])
    for chain in part, part.batch(2), part + other, tfr.mix([part, other], [1, 2]).with_epoch_size(9):
        assert (chain.features, chain.class_names) == (digits.features, digits.class_names)
    assert (digits.map(dict).features, digits.map(dict).class_names) == ({}, digits.class_names)

    documents = tfr.TFRecordDataset(chains.write_tokens(tmp_path, [5]), chains.SPECS)
    assert ((digits + documents).features, (digits + documents).class_names) == ({}, {})
    assert documents.pack(8).features == dict.fromkeys(documents.pack(8).take(1)[0], tfr.Fixed("int64", (8,)))


@pytest.mark.parametrize("name", INSTEAD)
def test_another_librarys_method_says_what_to_write(tmp_path, name):
    dataset = open_numbered(write_numbered(tmp_path, [1]))
    assert not hasattr(dataset, name)  # trainers ask
    with pytest.raises(AttributeError, match=rf"no {name}\(\)\. \w"):
        getattr(dataset.batch(2), name)()
    with pytest.raises(AttributeError, match="has no attribute 'other'"):
        dataset.other  # noqa: B018
