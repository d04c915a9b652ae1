"""`pad=`, offsets, and the errors for a batch that cannot be padded correctly."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.payloads import encoded, noise, plain, typed, write
from torch_tfrecord import Pad, columns
from torch_tfrecord.errors import BadRow
from torch_tfrecord.padding import PadRule, with_pads
from torch_tfrecord.tensors.conversion import to_batch, to_batches
from torch_tfrecord.tensors.sample import SampleColumns, transformed

ROWS = [[1, 2, 3], [4], [5, 6], [7, 8]]
RULES = {"ids": PadRule(0, 1, "int64", ())}


def ragged(rows):
    items = np.array([item for row in rows for item in row], np.int64)
    return columns.RaggedColumn(items, np.array(list(map(len, rows)), np.int64))


@pytest.fixture
def read(tmp_path):
    path = write(tmp_path / "data", [{"ids": row} for row in ROWS] * 2)

    def read(transform, pad=None, size=2):
        dataset = tfr.TFRecordDataset(path, {"ids": tfr.VarLen("int64")}, transform=transform)
        return list(DataLoader(dataset, size, collate_fn=lambda samples: tfr.collate(samples, pad=pad)))

    return read


def test_ids_that_are_cut_or_cast_keep_their_pad(read):
    assert read(lambda sample: {"ids": sample["ids"][:2].int()})[0]["ids"].tolist() == [[1, 2], [4, 0]]


@pytest.mark.parametrize("size", [1, 2])
def test_a_new_first_axis_is_an_error_or_is_named(read, size):
    def add_channel(sample):
        return {"ids": sample["ids"][None]}

    with pytest.raises(ValueError, match=r'"ids" cannot be padded.*tfr.Pad\(0, axis=-1\)'):
        read(add_channel, size=size)
    batch = read(add_channel, {"ids": Pad(9, axis=-1)})[0]
    assert plain(batch) == {"ids": [[[1, 2, 3]], [[4, 9, 9]]], "ids_length": [3, 1]}


def test_a_new_last_axis_is_padded_even_where_a_batch_has_one_item(read):
    batches = read(lambda sample: {"ids": sample["ids"].repeat(4).view(-1, 4)}, size=1)
    assert [int(batch["ids_length"]) for batch in batches] == [3, 1, 2, 2] * 2


@pytest.mark.parametrize("seed", range(40))
def test_any_axis_is_padded_as_torch_pads_it(seed):
    rng = random.Random(seed)
    shape = [rng.randint(1, 3) for _ in range(rng.randint(1, 3))]
    axis, length = rng.randrange(-len(shape), len(shape)), rng.choice([None, 6])
    lengths = [rng.randrange(5) for _ in range(rng.randint(1, 4))]
    dtype, gradient = rng.choice([torch.int8, torch.bfloat16, torch.float64]), rng.random() < 0.3
    rows = [(torch.rand(count, *shape[1:]) * 99).to(dtype) for count in lengths]
    rows = [row.requires_grad_(gradient and dtype.is_floating_point) for row in rows]
    longest = [rows[0].new_zeros(length or 0, *shape[1:])]
    expected = torch.stack([row.movedim(0, axis) for row in pad_sequence(rows + longest, True, -3)[:-1]])
    batch = tfr.collate([{"x": row.movedim(0, axis)} for row in rows], pad={"x": Pad(-3, axis, length)})
    assert typed(batch) == typed({"x": expected, "x_length": torch.tensor(lengths)})
    assert batch["x"].requires_grad == rows[0].requires_grad


@pytest.mark.parametrize("pad", [-1, Pad(7, length=4), Pad(7, axis=-1)])
@pytest.mark.parametrize("spec", [tfr.Raw("int8", (-1,)), tfr.VarLen(tfr.Raw("int8")), tfr.Raw("int8", (-1, 1))])
@pytest.mark.parametrize("values", [[b"a", b"b"], [b"c"]])
def test_a_named_feature_is_padded_whether_or_not_its_samples_are_looked_at(tmp_path, pad, spec, values):
    path = write(tmp_path / "data", [{"x": values[:1]}, {"x": values[-1:]}])
    untouched, copied = (list(tfr.TFRecordDataset(path, {"x": spec}, transform=way)) for way in (None, dict))
    batch = tfr.collate(untouched, pad={"x": pad})
    assert typed(batch) == typed(tfr.collate(copied, pad={"x": pad}))
    assert batch["x"].flatten(1)[:, 0].tolist() == [values[0][0], values[-1][0]]
    assert (batch["x"].shape[1], batch["x_length"].tolist()) == (getattr(pad, "length", None) or 1, [1, 1])


def test_lists_and_arrays_are_padded_even_when_empty():
    samples = [{"a": [1, 2], "b": np.ones(1), "c": [], "d": [[1, 2]]}, {"a": [], "b": np.ones(2), "c": [], "d": []}]
    assert typed(tfr.collate(samples, pad={"a": -1, "b": 0.5, "c": 0.0, "d": 9})) == {
        "a": (torch.int64, (2, 2), [[1, 2], [-1, -1]]),
        "a_length": (torch.int64, (2,), [2, 0]),
        "b": (torch.float64, (2, 2), [[1, 0.5], [1, 1]]),
        "b_length": (torch.int64, (2,), [1, 2]),
        "c": (torch.float32, (2, 0), [[], []]),
        "c_length": (torch.int64, (2,), [0, 0]),
        "d": (torch.int64, (2, 1, 2), [[[1, 2]], [[9, 9]]]),
        "d_length": (torch.int64, (2,), [1, 0]),
    }


@pytest.mark.parametrize(
    ("pad", "error", "words"),
    [
        (-100, TypeError, "must be a dict"),
        ({"x": "a"}, TypeError, 'for "x": A pad must be one number'),
        ({"x": 0.5}, ValueError, "0.5 does not fit in int64"),
        ({"x": Pad(0, axis=1)}, ValueError, r"no axis 1 to pad: it has shape \[1\]"),
        ({"x": 0, "y": 0}, ValueError, "no axis 0 to pad: it is a str"),
        ({"x": Pad(0, length=2)}, tfr.FeatureError, 'sample 1 of a batch: feature "x": its length is 3'),
    ],
)
def test_a_pad_that_cannot_be_used_is_an_error(pad, error, words):
    with pytest.raises(error, match=words):
        tfr.collate([{"x": torch.arange(1), "y": "a"}, {"x": torch.arange(3), "y": "b"}], pad=pad)


def test_a_misspelt_key_is_an_error_where_another_would_get_its_default(read):
    with pytest.raises(ValueError, match='pad= names "idz", but the samples have: "ids"'):
        read(None, {"idz": -1})
    assert read(None, {"ids": -1, "labels": -100})[0]["ids"][1].tolist() == [4, -1, -1]


def test_a_name_in_pad_wins_over_the_feature_whose_tensor_it_holds():
    samples = SampleColumns({"ids": ragged(ROWS)}, with_pads(RULES, {"labels": -100})).samples(2)
    batch = tfr.collate([transformed(lambda sample: sample | {"labels": sample["ids"]}, item) for item in samples])
    assert (batch["ids"][1].tolist(), batch["labels"][1].tolist()) == ([4, 0, 0], [4, -100, -100])


@pytest.mark.parametrize("rows", [[[1, 2], [], [3]], [[], []]])
@pytest.mark.parametrize("transform", [None, lambda sample: {"ids": sample["ids"] + 0}])
def test_offsets_go_into_an_embedding_bag(rows, transform):
    samples = SampleColumns({"ids": ragged(rows)}, {"ids": RULES["ids"]._replace(offsets=True)}).samples(len(rows))
    batch = tfr.collate([transformed(transform, sample) for sample in samples] if transform else samples)
    bag = torch.nn.EmbeddingBag.from_pretrained(torch.arange(4.0)[:, None], mode="sum", include_last_offset=True)
    assert list(batch) == ["ids", "ids_offsets"] and batch["ids_offsets"].dtype == torch.int64
    assert bag(batch["ids"], batch["ids_offsets"]).flatten().tolist() == list(map(sum, rows))


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_record_with_no_images_has_an_empty_tensor(tmp_path, size):
    path = write(tmp_path / "data", [{"x": None}, {"x": None}, {"x": [encoded(noise(2, 2, 3))]}])
    features = {"x": tfr.VarLen(tfr.Image())}
    batches = list(tfr.TFRecordDataset(path, features, batch_size=size))
    for item in [*tfr.TFRecordDataset(path, features), *batches]:
        assert item["x"].dtype == torch.uint8
    assert typed(list(DataLoader(tfr.TFRecordDataset(path, features, transform=dict), size))) == typed(batches)
    assert torch.cat([batch["x_length"] for batch in batches]).tolist() == [0, 0, 1]


@pytest.mark.parametrize("size", [1, 3, 4, 9])
def test_several_batches_at_once_are_those_made_one_by_one(size):
    chunk = {"n": np.arange(4), "ids": ragged(ROWS), "text": list("abcd"), "wide": noise(4, 9000), "bag": ragged(ROWS)}
    rules = RULES | {"bag": RULES["ids"]._replace(offsets=True)}
    expected = [to_batch(columns.cut_all(chunk, start, start + size), rules) for start in range(0, 4, size)]
    batches = to_batches(chunk, rules, size)
    assert typed(batches) == typed(expected) and list(batches[0]) == list(expected[0])
    assert columns.nbytes(chunk) == 32 + 96 + 36 + 36_000 + 96


def test_a_row_that_would_be_mostly_padding_is_refused_by_its_number():
    lengths = np.array([1] * 300 + [2_000_000] + [1] * 211)
    with pytest.raises(BadRow) as caught:
        to_batches({"ids": columns.RaggedColumn(np.ones(lengths.sum(), np.int64), lengths)}, RULES, 256)
    assert caught.value.row == 300
    assert all(words in caught.value.cause for words in ('"ids"', "2,000,000", "max_len", "Ragged"))


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
def test_a_long_row_under_a_2_gb_cap_is_an_error_that_names_the_fix(tmp_path):
    rows = ({"ids": np.ones(2_000_000 if number == 9 else 1, np.int64)} for number in range(256))
    code = f"""
import resource, torch, torch_tfrecord as tfr
resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
for dtype in "int64", "int32":
    dataset = tfr.TFRecordDataset({tfr.write_shards(tmp_path / "a", rows)!r}, {{"ids": tfr.VarLen(dtype)}})
    try:
        list(torch.utils.data.DataLoader(dataset, 256))
    except tfr.FeatureError as error:
        print(error)
"""
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.splitlines()
    assert len(lines) == 2
    assert all(words in line for line in lines for words in ('feature "ids"', "max_len", "Ragged"))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(("dataset_batch", "loader_batch"), [(2, None), (None, 2)])
def test_a_datasets_pad_and_its_ragged_features_survive_a_transform(tmp_path, dataset_batch, loader_batch, workers):
    dataset = tfr.TFRecordDataset(
        write(tmp_path / "data", [{"ids": row} for row in ROWS]),
        {"ids": tfr.Ragged("int64")},
        transform=lambda sample: {"ids": sample["ids"] + 1, "labels": sample["ids"].clone()},
        pad={"labels": -100},
        batch_size=dataset_batch,
    )
    assert plain(list(DataLoader(dataset, loader_batch, num_workers=workers))) == [
        {
            "ids": [2, 3, 4, 5],
            "ids_offsets": [0, 3, 4],
            "labels": [[1, 2, 3], [4, -100, -100]],
            "labels_length": [3, 1],
        },
        {"ids": [6, 7, 8, 9], "ids_offsets": [0, 2, 4], "labels": [[5, 6], [7, 8]], "labels_length": [2, 2]},
    ]
