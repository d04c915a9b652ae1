"""A map's function pays only for the keys that it touches, and nothing else shows that."""

import copy
import gc
import json
import operator
import pickle

import pytest
import torch
from torch.utils import _pytree as pytree

import torch_tfrecord as tfr
from tests.payloads import plain
from torch_tfrecord.tensors import sample as sample_module


@pytest.fixture
def table(tmp_path):
    rows = ({"x": i, "y": i / 2, "z": [i, -i], "name": str(i), "ids": [1] * (1 + i % 3)} for i in range(20))
    tfr.write_shards(tmp_path / "table", rows, records_per_shard=13)
    return tfr.TFRecordDataset(f"{tmp_path}/table-*", remainder="mask")


def assign(sample):
    sample["x"] = sample["x"] + 1
    return sample


def changing(change):
    return lambda sample: (change(sample), sample)[1]


def change_the_original(sample):
    merged = sample | {"new": 1}
    sample["z"].add_(1)
    return merged


FUNCTIONS = {
    "assign": assign,
    "new dict": lambda sample: {"w": sample["x"]},
    "tuple": lambda sample: (sample["x"], sample.get("x")),
    "merge": lambda sample: sample | {"w": sample["x"]} | {"y": 1},
    "in place": changing(lambda sample: sample["z"].mul_(2)),
    "in some": changing(lambda sample: sample["x"] % 2 and sample["z"].mul_(2)),
    "in the original": change_the_original,
    "in a copy": changing(lambda sample: sample.copy()["z"].add_(1)),
    "rename": changing(lambda sample: sample.update(words=sample.pop("ids"), w=sample.pop("y"))),
    "delete": changing(lambda sample: [operator.delitem(sample, key) for key in ("y", "_valid")]),
    "doubt": changing(lambda sample: sample["ids"].sub_(1)),
    "labels": lambda sample: sample | {"labels": sample["ids"]},
    "nested": lambda sample: {"inner": sample, "copy": sample.copy()},
    "dict": dict,
    "stars": lambda sample: {**sample},
    "call": lambda sample: (lambda **values: values)(**sample),
    "own type": lambda sample: tfr.Sample(assign(sample)),
    "pytree": lambda sample: pytree.tree_map_only(torch.Tensor, torch.clone, assign(sample)),
    "pickle": lambda sample: pickle.loads(pickle.dumps(assign(sample))),
    "deep copy": lambda sample: copy.deepcopy(assign(sample)),
    "items": lambda sample: dict(reversed(assign(sample).items())),
    "json": lambda sample: json.dumps(assign(sample), default=torch.Tensor.tolist),
}


def outcome(chain):
    try:
        return [(plain(item), str(item)) for item in chain]
    except (ValueError, TypeError) as error:
        return str(error)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    "then",
    [
        lambda chain: chain,
        lambda chain: chain.batch(8),
        lambda chain: chain.map(copy.copy).batch(8, pad={"z": 0}),
        lambda chain: tfr.DataLoader(chain, 8),
    ],
)
def test_results_are_those_of_a_filled_sample(table, name, then):
    function = FUNCTIONS[name]
    filled_first = table.map(lambda sample: function(sample_module.ensure_filled(sample)))
    assert outcome(then(table.map(function))) == outcome(then(filled_first))


@pytest.mark.parametrize("name", ["assign", "new dict", "tuple", "merge"])
def test_untouched_arrays_never_become_a_samples_tensors(table, monkeypatch, name):
    made = set()

    def noting(shared):
        return {key: lambda row, key=key: made.add(key) or getters(shared)[key](row) for key in shared.columns}

    getters = sample_module.SampleColumns.getters.func
    monkeypatch.setattr(sample_module.SampleColumns, "getters", property(noting))
    list(table.map(FUNCTIONS[name]).batch(1000))
    list(tfr.DataLoader(table.map(FUNCTIONS[name]), 1000))
    assert "x" in made and not made & {"y", "z"}


@pytest.mark.parametrize("name", ["assign", "merge", "nested"])
@pytest.mark.parametrize("then", [list, lambda chain: list(tfr.DataLoader(chain, 4, collate_fn=list))])
def test_what_reaches_the_loop_holds_no_columns(table, name, then):
    items = then(table.map(FUNCTIONS[name]))
    assert items and not unfilled_samples()


@pytest.mark.parametrize("make", [lambda sample: sample, lambda sample: sample | {"w": 1}])
def test_what_a_function_keeps_holds_no_columns(table, make):
    kept = []
    list(table.map(lambda sample: kept.append(make(sample)) or kept[-1]).batch(4))
    assert len(kept) == 20 and not unfilled_samples()


def unfilled_samples():
    gc.collect()
    return sum(type(item) is tfr.Sample and item._shared is not None for item in gc.get_objects())


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_a_scripted_function_gets_a_filled_sample(tmp_path):
    def add(sample: dict[str, torch.Tensor]) -> torch.Tensor:
        return sample["x"] + sample["y"]

    tfr.write_shards(tmp_path / "pair", [{"x": 1, "y": 2}])
    assert list(tfr.TFRecordDataset(f"{tmp_path}/pair-*").map(torch.jit.script(add))) == [3]
