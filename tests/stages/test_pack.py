"""`pack`: every token comes once and in order, and what cannot be packed is named."""

import itertools
import json

import numpy as np
import pytest
import torch

import torch_tfrecord as tfr
from tests.stages import chains
from torch_tfrecord.tensors.sample import SampleColumns

DOCUMENTS = [[1, 2, 3], [], [4, 5, 6, 7, 8, 9, 10], [11], [12, 13]]


def documents(folder, lists=DOCUMENTS, pad=0):
    samples = ({"a": np.array(one, np.int64), "b": -np.array(one, np.float32), "x": [0.5, 1.5]} for one in lists)
    specs = {"a": tfr.VarLen("int32", pad=pad), "b": tfr.VarLen("float32"), "x": tfr.Fixed("float32", 2)}
    return tfr.TFRecordDataset(tfr.write_shards(folder / "docs", samples, features=specs), specs)


@pytest.mark.parametrize("as_samples", [False, True])
def test_samples_run_on_into_the_next_row(tmp_path, as_samples):
    dataset = documents(tmp_path, pad=-1)
    rows = list((dataset.map(dict) if as_samples else dataset).pack(4))
    assert [list(row) for row in rows] == [["a", "b", "segment_ids", "positions"]] * 4
    assert [row["a"].tolist() for row in rows] == [[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12], [13, -1, -1, -1]]
    assert [row["segment_ids"].tolist() for row in rows] == [[1, 1, 1, 2], [1, 1, 1, 1], [1, 1, 2, 3], [1, 0, 0, 0]]
    assert [row["positions"].tolist() for row in rows] == [[0, 1, 2, 0], [0, 1, 2, 3], [0, 1, 0, 0], [0, 0, 0, 0]]
    assert (rows[0]["a"].dtype, rows[3]["b"].tolist()) == (torch.int32, [-13, 0, 0, 0])


def test_best_fit_cuts_nothing_and_wastes_little(tmp_path):
    lengths = np.random.default_rng(0).geometric(1 / 20, 3000).clip(max=200)
    lists = np.split(np.arange(1, lengths.sum() + 1), np.cumsum(lengths)[:-1])
    rows = chains.plain(documents(tmp_path, lists).pack(200, ["a"], split=False))
    segments = [
        [(token, position) for token, position, _ in members]
        for row in rows
        for number, members in itertools.groupby(
            zip(row["a"], row["positions"], row["segment_ids"], strict=True), lambda one: one[2]
        )
        if number
    ]
    assert sorted(segments) == [list(zip(one.tolist(), itertools.count())) for one in lists]
    assert 1 - lengths.sum() / (200 * len(rows)) < 0.03


@pytest.mark.parametrize("split", [True, False])
def test_large_batches_that_are_made_in_place_hold_the_same_rows(tmp_path, split):
    lengths = np.random.default_rng(0).integers(1, 500, 1500)
    lists = np.split(np.arange(1, lengths.sum() + 1), np.cumsum(lengths)[:-1])
    packed = documents(tmp_path, lists, pad=-1).pack(1200, split=split)
    rows, batches = chains.plain(packed), packed.batch(7)
    first, resumed = iter(batches), iter(batches)
    found = list(itertools.islice(first, 20))
    resumed.load_state_dict(first.state_dict())
    found += resumed
    for key in "a", "b", "segment_ids", "positions":
        assert torch.cat([batch[key] for batch in found]).tolist() == [row[key] for row in rows]


def test_text_that_a_map_has_tokenised_is_packed(tmp_path):
    (tmp_path / "a.txt").write_text("ab\n\ncde\n")
    lines = tfr.TextLineDataset(tmp_path / "a.txt").map(lambda sample: {"ids": list(sample["line"].encode()), "n": 1})
    assert next(iter(lines.pack(3).batch(2)))["ids"].tolist() == [[97, 98, 99], [100, 101, 0]]


@pytest.mark.parametrize("made", [torch.clone, torch.Tensor.bfloat16, list, lambda ids: list(ids.numpy())])
def test_a_key_that_a_map_has_made_variable_is_packed(tmp_path, made):
    samples = documents(tmp_path, [[1, 2, 3], [4]]).map(lambda one: {"a": one["a"], "x": made(one["a"])})
    (row,) = samples.pack(5, pad={"x": -1})
    assert row["x"].tolist() == [1, 2, 3, 4, -1]


def test_the_features_of_a_mixs_other_parts_do_not_choose_the_keys(tmp_path):
    other = tfr.TFRecordDataset(tfr.write_shards(tmp_path / "other", [{"b": [1, 2, 3]}]))
    mixed = tfr.mix([documents(tmp_path).pack(4).batch(2), other.batch(2)], [1, 0], epoch_size=2)
    assert [list(batch) for batch in mixed] == [["a", "b", "segment_ids", "positions"]]


def test_a_pad_that_does_not_fit_names_its_key(tmp_path):
    with pytest.raises(ValueError, match='"a" cannot be padded'):
        list(documents(tmp_path).pack(100).batch(1, pad={"a": 2**40}))


def test_raw_token_arrays_are_packed(tmp_path):
    paths = tfr.write_shards(tmp_path / "a", ({"ids": np.arange(1, n, dtype=np.uint16).tobytes()} for n in (3, 5, 2)))
    (row,) = tfr.TFRecordDataset(paths, {"ids": tfr.Raw("uint16", (-1,), to="int32")}).pack(7)
    assert row["ids"].tolist() == [1, 2, 1, 2, 3, 4, 1]


@pytest.mark.parametrize(
    "lengthen",
    [
        lambda chain: chain.pack(8).batch(4),
        lambda chain: chain.pack(8, split=False).batch(4),
        lambda chain: chain.bucket("tokens", batch_size=4),
    ],
)
def test_columns_make_no_samples(tmp_path, monkeypatch, lengthen):
    made, samples = [], SampleColumns.samples
    monkeypatch.setattr(SampleColumns, "samples", lambda self, count: made.append(count) or samples(self, count))
    dataset = tfr.TFRecordDataset(chains.write_tokens(tmp_path, [500]), chains.SPECS)
    assert len(chains.all_tokens(chains.plain(lengthen(tfr.mix([dataset, dataset], [1, 1]))))) > 3000
    assert sum(made) < 10  # the first of each part, which show their keys


@pytest.mark.parametrize(
    ("lengthen", "words"),
    [
        (lambda chain: chain.pack(6, split=False), "record 2: the sample has 7 values.*split=True"),
        (lambda chain: chain.pack(6, ["a", "x"]), 'record 0: "a" has 3 values and "x" has 2'),
        (lambda chain: chain.pack(6, ["c"]), 'joins "c", but the sample has: "a"'),
        (lambda chain: chain.map(lambda sample: {"x": sample["x"]}).pack(6), "no list of numbers"),
        (lambda chain: chain.map(lambda one: {"a": one["a"], "x": one["a"][:2]}).pack(6), '"x" is declared.*keys='),
        (lambda chain: chain.map(lambda one: {"b": one["b"].requires_grad_()}).pack(6), '"b", which.*has a gradient'),
        (lambda chain: chain.map(lambda one: one | {"segment_ids": one["a"] * 0}).pack(6), 'adds "segment_ids"'),
        (lambda chain: chain.map(lambda one: one | {"positions": 1}).pack(6, ["a"]), 'adds "positions".*Rename'),
        (
            lambda chain: chain.map(lambda one: one | ({"learn": one["a"] > 0} if len(one["a"]) > 3 else {})).pack(6),
            'record 2: "learn" is a list in only some',
        ),
        (lambda chain: chain.map(lambda sample: (sample["a"],)).pack(6), "the item is a tuple"),
    ],
)
def test_what_cannot_be_packed_is_named(tmp_path, lengthen, words):
    with pytest.raises(tfr.FeatureError, match=words):
        list(lengthen(documents(tmp_path)))


@pytest.mark.parametrize("bucketed", [False, True])
def test_a_later_batchs_pad_fills_the_rows(tmp_path, bucketed):
    labelled = documents(tmp_path).map(lambda sample: {"a": sample["a"], "labels": sample["a"].clone()})
    rows, pad = labelled.pack(8, split=False), {"labels": -100}
    (batch,) = rows.bucket("a", batch_size=2, pad=pad) if bucketed else rows.batch(2, pad=pad)
    assert (batch["labels"] == torch.where(batch["segment_ids"] > 0, batch["a"], -100)).all()
    assert (batch["labels"] == -100).sum() == 3


def segments_of(row, key, prefix=""):
    """The tokens of each segment of a row, by its id. Their positions are checked on the way."""
    segments = {}
    for token, number, position in zip(row[key], row[f"{prefix}segment_ids"], row[f"{prefix}positions"], strict=True):
        if number:
            assert position == len(segments.setdefault(number, []))
            segments[number].append(token)
    return segments


@pytest.mark.parametrize("as_samples", [False, True])
def test_a_row_that_has_its_most_segments_is_padded(tmp_path, as_samples):
    dataset = documents(tmp_path, [[1], [2], [3], [4, 5, 6, 7, 8], [9], [10], [11]])
    rows = (dataset.map(lambda sample: sample) if as_samples else dataset).pack(4, ["a"], max_segments=2)
    assert [row["a"].tolist() for row in rows] == [[1, 2, 0, 0], [3, 4, 5, 6], [7, 8, 9, 0], [10, 11, 0, 0]]


def test_best_fit_keeps_to_the_most_segments(tmp_path):
    lengths = np.random.default_rng(0).geometric(1 / 5, 3000).clip(max=40)
    lists = np.split(np.arange(1, lengths.sum() + 1), np.cumsum(lengths)[:-1])
    rows = [
        segments_of(row, "a")
        for row in chains.plain(documents(tmp_path, lists).pack(40, ["a"], split=False, max_segments=3))
    ]
    assert sorted(tokens for row in rows for tokens in row.values()) == [one.tolist() for one in lists]
    assert max(map(len, rows)) == 3 and len(rows) < 1100


def test_an_encoders_and_a_decoders_rows_hold_the_same_samples_under_the_same_ids(tmp_path):
    rng = np.random.default_rng(0)
    pairs = [([n] * rng.integers(1, 30), [-n] * rng.integers(0, 9)) for n in range(1, 2000)]
    files = tfr.write_shards(tmp_path / "pairs", ({"inputs": a, "targets": np.array(b, np.int64)} for a, b in pairs))
    packed = tfr.TFRecordDataset(files).pack({"inputs": 128, "targets": 32}, split=False, pad={"targets": -100})
    rows, found = chains.plain(packed), []
    for row in rows:
        inputs, targets = segments_of(row, "inputs", "inputs_"), segments_of(row, "targets", "targets_")
        assert (len(row), len(row["inputs"]), len(row["targets"])) == (6, 128, 32) and targets.keys() <= inputs.keys()
        assert {
            token for token, number in zip(row["targets"], row["targets_segment_ids"], strict=True) if not number
        } <= {-100}
        found += [(tokens, targets.get(number, [])) for number, tokens in inputs.items()]
    assert sorted(found) == pairs
    assert sum(len(targets) for _, targets in pairs) > 0.85 * 32 * len(rows)

    begun, resumed = iter(packed), iter(packed)
    first = chains.plain(itertools.islice(begun, 150))
    resumed.load_state_dict(json.loads(json.dumps(begun.state_dict())))
    assert first + chains.plain(resumed) == rows
    assert torch.cat([batch["targets"] for batch in packed.batch(70)]).tolist() == [row["targets"] for row in rows]


def test_lengths_by_key_are_checked(tmp_path):
    dataset = documents(tmp_path)
    with pytest.raises(ValueError, match="needs split=False"):
        dataset.pack({"a": 8, "b": 8})
    with pytest.raises(ValueError, match="Leave out keys="):
        dataset.pack({"a": 8}, ["a", "b"], split=False)
    with pytest.raises(tfr.DataError, match=r'record 2: "b" has 7 values, more than pack...s rows of 4'):
        list(dataset.pack({"a": 8, "b": 4}, split=False))
