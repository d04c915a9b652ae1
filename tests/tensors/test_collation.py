"""A batch is the same whether the dataset or the loader makes it, and whatever was done to its samples before."""

import copy
import pickle
import random
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import torch_tfrecord as tfr
from tests.payloads import encoded, noise, one_batch, plain, typed, write
from torch_tfrecord import Fixed, Image, Raw, Sequence, Stack, VarLen

FEATURES = {
    "id": "int64",
    "pair": Fixed("bfloat16", (2,), 0.5),
    "name": Fixed("str", default="?"),
    "names": Fixed("bytes", (2,), b""),
    "stack": Stack(["id", "id"], "uint16"),
    "tokens": VarLen("int32", pad=-1),
    "counts": VarLen("uint16", (2,)),
    "words": VarLen("str"),
    "wave": Raw("uint8", (-1,)),
    "waves": VarLen(Raw("uint8", (-1,))),
    "image": Image("L"),
    "frames": VarLen(Image("L")),
    "tiles": VarLen(Image("L")),
    "films": Sequence(VarLen(Image("L"))),
    "thumbnails": VarLen(Image("L", 2), pad=9),
    "steps": Sequence("float32"),
    "ragged": Sequence(VarLen("int16", pad=7)),
    "lines": Sequence(VarLen("bytes")),
    "clips": Sequence(VarLen(Raw("uint8", (-1,)))),
}
IMAGES = [encoded(noise(2, 3)), encoded(noise(3, 3))]


def record(rng, number):
    def some(*choices, times=1):
        return rng.choices(choices, k=times * rng.randrange(3)) or None

    def steps(make):
        return [make() for _ in range(rng.randrange(3))]

    context = {"id": [number], "tokens": some(1, 2), "counts": some(3, 4, times=2), "words": some(b"a", b"")}
    context |= {"wave": [rng.choice((b"a", b"bc"))], "waves": some(b"a", b"bc"), "image": [rng.choice(IMAGES)]}
    context |= {"frames": some(*IMAGES), "thumbnails": some(*IMAGES), "tiles": some(IMAGES[0])}
    context |= {"pair": [1.0, 2.0], "name": [b"x"], "names": [b"y", b"z"]} if number % 2 else {}
    lists = {
        "steps": steps(lambda: [0.25]),
        "ragged": steps(lambda: some(5, 6)),
        "films": steps(lambda: some(IMAGES[0])),
    }
    return context, lists | {"lines": steps(lambda: some(b"q")), "clips": steps(lambda: some(b"a", b"a", b"bc"))}


RECORDS = [record(random.Random(number), number) for number in range(48)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("collation") / "data", RECORDS)


def looked_at(sample):
    sample["id"]
    return sample


def batches(path, size=8, **options):
    return list(DataLoader(tfr.TFRecordDataset(path, FEATURES, **options), batch_size=size))


CHANCE = random.Random(0)
HANDLING = {
    "untouched": lambda sample: sample,
    "looked at": looked_at,
    "some looked at": lambda sample: looked_at(sample) if CHANCE.random() < 0.3 else sample,
    "copied": copy.copy,
    "deep-copied": copy.deepcopy,
    "pickled": lambda sample: pickle.loads(pickle.dumps(sample)),
    "merged": lambda sample: {} | sample | {},
}


@pytest.mark.parametrize("size", [1, 2, 12])
@pytest.mark.parametrize("handling", HANDLING)
def test_handled_samples_give_the_datasets_own_batches(path, handling, size):
    samples = [HANDLING[handling](sample) for sample in tfr.TFRecordDataset(path, FEATURES)]
    for start, expected in zip(range(0, 48, size), tfr.TFRecordDataset(path, FEATURES, batch_size=size), strict=True):
        batch = default_collate(samples[start : start + size])
        assert type(batch) is dict and list(batch) == list(expected)
        assert typed(batch) == typed(expected)


@pytest.mark.parametrize("order", [range(47, -1, -1), [*range(30, 48), *range(20)], [3, 3, 4, 5], range(0, 48, 2)])
def test_reordered_samples_give_the_batch_of_reordered_records(path, tmp_path, order):
    samples = list(tfr.TFRecordDataset(path, FEATURES))
    expected = one_batch(write(tmp_path / "data", [RECORDS[i] for i in order]), FEATURES)
    assert typed(tfr.collate([samples[i] for i in order])) == typed(expected)


def test_a_sample_does_not_depend_on_its_neighbours(path):
    dataset = tfr.TFRecordDataset(path, FEATURES)
    view = dataset.indexed()
    assert typed([view[i] for i in range(48)]) == typed(list(dataset))


@pytest.mark.parametrize("transform", [dict, OrderedDict, looked_at])
def test_a_transform_that_changes_nothing_changes_nothing(path, transform):
    expected = typed(batches(path))
    assert typed(batches(path, transform=transform)) == expected
    assert typed(list(tfr.TFRecordDataset(path, FEATURES, transform=transform, batch_size=8))) == expected


@pytest.mark.parametrize("size", [None, 8])
def test_batches_cross_from_a_worker_unchanged(path, size):
    loader = DataLoader(tfr.TFRecordDataset(path, FEATURES, batch_size=size), None if size else 8, num_workers=1)
    assert typed(list(loader)) == typed(batches(path))


def test_changes_to_a_sample_reach_its_batch_and_no_other_sample(path):
    samples = list(tfr.TFRecordDataset(path, {"id": "int64", "tokens": VarLen("int64")}))[:8]
    samples[1]["id"].add_(100)
    samples[2]["id"] = torch.tensor(-2)
    samples[3]["tokens"] = torch.arange(5)
    batch = default_collate(samples)
    assert batch["id"].tolist() == [0, 101, -2, 3, 4, 5, 6, 7]
    assert (batch["tokens"][3].tolist(), batch["tokens_length"][3]) == ([0, 1, 2, 3, 4], 5)
    del samples[4]["tokens"]
    with pytest.raises(ValueError, match='only some have: "tokens"'):
        default_collate(samples)


def test_changing_a_batch_leaves_its_samples_alone(path):
    samples = list(tfr.TFRecordDataset(path, {"id": "int64"}))[:8]
    default_collate(samples)["id"].zero_()
    assert [int(sample["id"]) for sample in samples] == list(range(8))


@pytest.mark.parametrize(
    ("transform", "name", "pad"),
    [
        (lambda sample: {"ids": sample["tokens"]}, "ids", -1),
        (lambda sample: {"tokens": sample["tokens"].float()}, "tokens", -1),
        (lambda sample: {"tokens": sample["tokens"].tolist()}, "tokens", -1),
        (lambda sample: {"tokens": sample["tokens"].numpy()}, "tokens", -1),
    ],
)
def test_a_transformed_feature_is_still_padded(path, transform, name, pad):
    rows = [context["tokens"] or [] for context, _ in RECORDS]
    (batch,) = batches(path, 48, transform=transform)
    assert plain(batch) == {name: [[*row, pad, pad][:2] for row in rows], f"{name}_length": list(map(len, rows))}


def test_tokens_made_by_a_transform_are_padded(tmp_path):
    path = write(tmp_path / "data", [{"text": [b"ab"]}, {"text": [b"c"]}])
    batch = one_batch(path, transform=lambda sample: {"ids": torch.tensor(list(sample["text"]))}, pad={"ids": -1})
    assert plain(batch) == {"ids": [[97, 98], [99, -1]], "ids_length": [2, 1]}


def test_raw_arrays_stay_a_list_under_a_new_name(path):
    (batch,) = batches(path, 48, transform=lambda sample: {"x": sample["wave"]})
    assert plain(batch) == {"x": [list(context["wave"][0]) for context, _ in RECORDS]}


def test_a_feature_reduced_by_a_transform_is_stacked(path):
    def reduce(sample):
        return {"tokens": sample["tokens"].sum(), "ragged": torch.tensor([len(step) for step in sample["ragged"]])}

    (batch,) = batches(path, 48, transform=reduce)
    assert batch["tokens"].tolist() == [sum(context["tokens"] or []) for context, _ in RECORDS]
    assert list(batch) == ["tokens", "ragged", "ragged_length"]


def test_other_results_of_a_transform_collate_as_in_torch(path):
    ((ids, names),) = batches(path, 48, transform=lambda sample: (sample["id"], sample["name"]))
    assert (ids.tolist(), list(names)) == (list(range(48)), ["?", "x"] * 24)


def test_collate_takes_plain_dicts():
    first = {"x": np.arange(2)[::-1], "y": 1, "z": {"w": torch.ones(1, dtype=torch.int64)}, "m": torch.ones(1, 1)}
    second = {"x": np.arange(1), "y": 2, "z": {"w": torch.full((1,), 0.5)}, "m": torch.ones(1, 2)}
    assert plain(tfr.collate([first, second], pad={"x": 0})) == {
        "x": [[1, 0], [0, 0]],
        "x_length": [2, 1],
        "y": [1, 2],
        "z": {"w": [[1], [0.5]]},
        "m": [[[1]], [[1, 1]]],
    }


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x], lambda x: (x,), lambda x: {"inner": x}])
def test_a_pickled_sample_carries_only_itself(tmp_path, wrap):
    sample = next(
        iter(tfr.TFRecordDataset(write(tmp_path / "data", [{"a": [bytes(1000)]}] * 200), {"a": Raw("uint8", 1000)}))
    )
    sample["a"] = wrap(sample["a"])
    assert len(pickle.dumps(sample)) < 3000


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool])
def test_a_pad_that_the_new_dtype_cannot_hold_is_an_error(path, dtype):
    with pytest.raises(ValueError, match=r'"tokens" cannot be padded.*-1 does not fit'):
        list(batches(path, 48, transform=lambda sample: {"tokens": sample["tokens"].to(dtype)}))


def test_text_that_is_tokenised_in_place_is_padded(tmp_path):
    path = write(tmp_path / "data", [{"text": [b"ab"]}, {"text": [b"c"]}])
    batch = one_batch(path, transform=lambda sample: {"text": torch.tensor(list(sample["text"]))}, pad={"text": 0})
    assert plain(batch) == {"text": [[97, 98], [99, 0]], "text_length": [2, 1]}


def test_ragged_tuples_point_to_dicts():
    with pytest.raises(RuntimeError, match="return a dict"):
        tfr.collate([(torch.ones(1), 0), (torch.ones(2), 1)])


@pytest.mark.parametrize("size", [1, 7, 256, 300, 5000])
def test_a_plain_loader_gives_the_batches_of_the_samples_that_it_never_makes(tmp_path, size):
    files = tfr.write_shards(tmp_path / "a", ({"id": n, "tokens": [n] * (n % 5 + 1)} for n in range(1500)))
    dataset = tfr.TFRecordDataset(files, min_after_dequeue=50, filter=lambda sample: sample["id"] % 9)
    dataset.set_epoch(0)
    expected = list(DataLoader(dataset, batch_size=size, collate_fn=tfr.collate))
    for batch, same in zip(DataLoader(dataset, batch_size=size), expected, strict=True):
        assert batch.keys() == same.keys()
        assert all(torch.equal(batch[name], same[name]) for name in batch)
        batch["id"].zero_()  # which must not reach a later batch
