"""Parts that were written under their own prefixes read back as one counted dataset."""

import random

import numpy as np
import pytest

import torch_tfrecord as tfr
from tests.storage.reading import no_warning


def write_parts(folder, parts):
    for number, samples in enumerate(parts):
        tfr.write_shards(folder / f"part{number}", samples)
    return folder


def test_tokens_of_one_length_and_of_many(tmp_path):
    def samples(lengths):
        return [{"tokens": np.arange(n, dtype="int32"), "text": "é", "x": np.full((2, 2), n, "f2")} for n in lengths]

    with no_warning():
        dataset = tfr.TFRecordDataset(write_parts(tmp_path, [samples([4, 4]), samples([1, 2, 3, 4])]), scan=False)
    assert dataset.features == {
        "tokens": tfr.VarLen("int32"),
        "text": tfr.Fixed("str"),
        "x": tfr.Raw("float16", (2, 2)),
    }
    assert [sample["tokens"].tolist() for sample in dataset] == [list(range(n)) for n in (4, 4, 1, 2, 3, 4)]
    assert len(dataset) == 6


def test_parts_read_as_one_series_of_the_same_samples_does(tmp_path):
    rng = random.Random(0)
    for trial in range(40):
        dtype, tail = rng.choice(["int32", "int64", "float32", "uint8", "float64"]), rng.choice([(), (2,)])
        lengths = rng.choice([[2], [2, 3], [0, 2, 3], [None, 2], [None, 1, 2]])

        def sample(length, dtype=dtype, tail=tail):
            return {"id": 1} if length is None else {"id": 1, "x": np.full((length, *tail), length, dtype)}

        parts = [[sample(n) for n in rng.choices(lengths, k=rng.randint(0, 3))] for _ in range(3)] + [[sample(2)]]
        tfr.write_shards(tmp_path / f"whole{trial}" / "a", [one for part in parts for one in part])
        whole = tfr.TFRecordDataset(tmp_path / f"whole{trial}")
        with no_warning():
            merged = tfr.TFRecordDataset(write_parts(tmp_path / str(trial), parts), scan=False)
        assert (merged.features, len(merged)) == (whole.features, len(whole))
        assert [str(dict(one)) for one in merged] == [str(dict(one)) for one in whole]


def test_a_part_whose_lists_are_all_empty_takes_the_type_of_the_others(tmp_path):
    dataset = tfr.TFRecordDataset(write_parts(tmp_path, [[{"tags": []}], [{"tags": ["a", "b"]}]]))
    assert [sample["tags"] for sample in dataset] == [[], ["a", "b"]]


def test_integers_are_widened(tmp_path):
    dataset = tfr.TFRecordDataset(write_parts(tmp_path, [[{"n": np.int32(1)}], [{"n": 2**40}]]))
    assert [sample["n"].item() for sample in dataset] == [1, 2**40]


@pytest.mark.parametrize(("shape", "dtype"), [(4, "int8"), ((), "float16"), ((2, 2), "uint8")])
def test_a_clash_costs_only_its_own_feature(tmp_path, shape, dtype):
    parts = [
        [{"text": "é", "x": x}] for x in (np.zeros(np.zeros(shape, dtype).nbytes, "uint8"), np.zeros(shape, dtype))
    ]
    with pytest.raises(tfr.FeatureError, match=r'"x".*No one spec reads both'):
        tfr.TFRecordDataset(write_parts(tmp_path, parts))
    assert [dict(sample) for sample in tfr.TFRecordDataset(tmp_path, ["text"])] == [{"text": "é"}] * 2


def test_one_index_for_all_parts_keeps_the_merged_specs(run, tmp_path):
    parts = write_parts(tmp_path / "data", [[{"x": np.ones(n, "float64")}] for n in (2, 3)])
    assert run("index", parts, "-o", tmp_path / "all.json").err == ""
    dataset = tfr.TFRecordDataset(parts, index=tmp_path / "all.json")
    assert [sample["x"].tolist() for sample in dataset] == [[1, 1], [1, 1, 1]]
