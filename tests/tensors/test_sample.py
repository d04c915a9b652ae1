"""A sample behaves as a dict wherever a user or another library looks inside one, and keeps its pads."""

import copy
import json
import operator
import pickle

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, default_collate, default_convert

import torch_tfrecord as tfr
from tests.payloads import plain, write
from torch_tfrecord.tensors.sample import inheritance_of, transformed, with_inheritance

FEATURES = {"image": tfr.Raw("uint8", (1, 1, 2)), "tokens": tfr.VarLen("int64", pad=-1), "name": "str"}
FIRST = {"image": [[[0, 9]]], "tokens": [1], "name": "a"}
TOKENS = {"tokens": [[1, -1], [2, 3]], "tokens_length": [1, 2]}
BATCH = {"image": [[[[0, 9]]], [[[1, 9]]]], **TOKENS, "name": ["a", "b"]}
FLIPPED = BATCH | {"image": [[[[9, 0]]], [[[9, 1]]]]}


@pytest.fixture
def path(tmp_path):
    records = [
        {"image": [b"\0\t"], "tokens": [1], "name": [b"a"]},
        {"image": [b"\1\t"], "tokens": [2, 3], "name": [b"b"]},
    ]
    return write(tmp_path / "data", records)


@pytest.fixture
def samples(path):
    return list(tfr.TFRecordDataset(path, FEATURES))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("place", ["transform", "batch_transform", "on samples", "on the batch"])
def test_torchvisions_transforms_reach_the_image(torchvision, path, place, workers):
    v2 = torchvision.transforms.v2
    flip = v2.Compose([v2.RandomHorizontalFlip(1), v2.ToDtype(torch.float32)])
    options, loading = {
        "transform": ({"transform": flip}, {"batch_size": 2}),
        "batch_transform": ({"batch_transform": flip, "batch_size": 2}, {"batch_size": None}),
        "on samples": ({}, {"batch_size": 2, "collate_fn": lambda samples: default_collate(list(map(flip, samples)))}),
        "on the batch": ({}, {"batch_size": 2, "collate_fn": lambda samples: flip(default_collate(samples))}),
    }[place]
    (batch,) = DataLoader(tfr.TFRecordDataset(path, FEATURES, **options), num_workers=workers, **loading)
    assert (type(batch), batch["image"].dtype, plain(batch)) == (dict, torch.float32, FLIPPED)


def test_a_filter_reads_only_the_keys_that_it_asks_for_and_still_has_a_whole_dict(path):
    seen = []

    def look(sample):
        tokens = sample["tokens"]
        unread = [key for key, value in dict.items(sample) if value is ...]
        with pytest.raises(KeyError):
            sample["absent"]
        seen.append((sorted(unread), plain(dict(sample.items())), sample["tokens"] is tokens))
        return True

    (batch,) = tfr.TFRecordDataset(path, FEATURES, filter=look, batch_size=2)
    assert (seen[0], plain(batch)) == ((["image", "name"], FIRST, True), BATCH)


def test_torchvisions_own_tensors_cross_from_a_worker(torchvision, path):
    def wrap(batch):
        return batch | {"image": torchvision.tv_tensors.Image(batch["image"])}

    dataset = tfr.TFRecordDataset(path, FEATURES, batch_size=2, batch_transform=wrap)
    (batch,) = DataLoader(dataset, batch_size=None, num_workers=1)
    assert (type(batch["image"]), plain(batch)) == (torchvision.tv_tensors.Image, BATCH)


def test_pytree_sees_the_leaves_and_their_keys(samples):
    samples[0]["name"]
    pairs = pytree.tree_map(lambda *values: values, *samples)
    assert plain(pairs["tokens"]) == [[1], [2, 3]]
    assert [pytree.keystr(path) for path, _ in pytree.tree_leaves_with_path(samples[1])] == [
        f"[{name!r}]" for name in FEATURES
    ]


@pytest.mark.parametrize(
    "rebuild",
    [
        lambda sample: pytree.tree_map_only(torch.Tensor, torch.clone, sample),
        default_convert,
        lambda sample: {name: value for name, value in sample.items() if name != "other"},
    ],
)
def test_a_sample_that_is_rebuilt_keeps_its_pads(samples, rebuild):
    assert plain(tfr.collate(list(map(rebuild, samples)))) == BATCH


def test_pinning_reaches_the_tensors_and_keeps_the_pads(samples, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.flip(-1) if tensor.ndim > 1 else tensor)
    assert plain(default_collate(torch.utils.data._utils.pin_memory.pin_memory(samples))) == FLIPPED


def test_trainers_look_inside(samples):
    lightning = pytest.importorskip("lightning_utilities.core.apply_func")
    accelerate = pytest.importorskip("accelerate.utils")
    assert lightning.apply_to_collection(samples[0], torch.Tensor, torch.Tensor.tolist) == FIRST
    assert accelerate.recursively_apply(torch.Tensor.tolist, samples[1])["tokens"] == [2, 3]


def test_the_hugging_face_trainer_drops_unused_keys_but_not_the_pads(samples):
    utilities = pytest.importorskip("transformers.trainer_utils")
    assert plain(utilities.RemoveColumnsCollator(tfr.collate, ["tokens"])(samples)) == TOKENS


LOOKS = {
    "dict": dict,
    "stars": lambda sample: {**sample},
    "call": lambda sample: (lambda **values: values)(**sample),
    "json": lambda sample: json.loads(json.dumps(sample, default=torch.Tensor.tolist)),
    "values": lambda sample: list(sample.values()),
    "get": lambda sample: sample.get("tokens"),
    "pop": lambda sample: [sample.pop("name"), sample.popitem()],
    "set": lambda sample: operator.setitem(sample, "name", 1),
    "delete": lambda sample: operator.delitem(sample, "name"),
    "setdefault": lambda sample: sample.setdefault("name", 1),
    "update": lambda sample: sample.update(name=1),
    "merge in place": lambda sample: operator.ior(sample, {"name": 1}),
    "merge": lambda sample: {"name": 1} | sample,
    "clear": lambda sample: sample.clear(),
    "repr": repr,
    "own type": lambda sample: type(sample)(**sample),
    "copy": copy.copy,
    "pickle": lambda sample: pickle.loads(pickle.dumps(sample)),
    "keys": lambda sample: [len(sample), "name" in sample, *reversed(sample)],
}


@pytest.mark.parametrize("look", LOOKS)
def test_the_first_look_of_any_kind_finds_a_dict(samples, look):
    sample = samples[0]
    real = {"image": torch.tensor(FIRST["image"], dtype=torch.uint8), "tokens": torch.tensor([1]), "name": "a"}
    assert isinstance(sample, dict) and type(sample) is tfr.Sample
    assert plain(LOOKS[look](sample)) == plain(LOOKS[look](real))
    assert plain(sample) == plain(real)


def test_samples_compare_by_their_values(path):
    def read():
        return list(tfr.TFRecordDataset(path, {"name": "str"}))

    assert read() == read() == [{"name": "a"}, {"name": "b"}]
    assert [{"name": "a"}, {"name": "b"}] == read()  # noqa: SIM300
    assert operator.ne(*read())


@pytest.mark.parametrize("item", [{"a": 1}, (1, 2), 0])
def test_other_items_are_transformed_as_they_are(item):
    assert transformed(lambda item: item, item) is item
    assert with_inheritance(item, None, {}) == item


def test_items_made_from_a_sample_keep_its_pads_but_its_steps_are_not_padded(samples):
    samples[1]["_valid"] = torch.tensor(False)
    heads = [
        with_inheritance({"tokens": samples[1]["tokens"][:count]}, inheritance_of(samples[1]), {}) for count in (1, 2)
    ]
    assert plain(default_collate(heads)) == {"tokens": [[2, -1], [2, 3]], "tokens_length": [1, 2], "_valid": [0, 0]}
    episode = tfr.Sample({"tokens": torch.ones(3, 2)}, samples[0]._padding)
    steps = [with_inheritance({"tokens": step}, inheritance_of(episode), {}) for step in episode["tokens"]]
    assert plain(default_collate(steps)) == {"tokens": [[1, 1]] * 3}
