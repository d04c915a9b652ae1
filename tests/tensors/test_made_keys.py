"""A key that a user's function makes gets the pad that the user chose, or an error, but never a guess."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.payloads import plain

Pair = namedtuple("Pair", ["inputs", "label"])
ROWS = [[1, 2, 3], [4]]
LABELS = {
    "copied": lambda sample: sample | {"labels": sample["ids"].clone()},
    "the same tensor": lambda sample: sample | {"labels": sample["ids"]},
    "the same tensor under two new names": lambda sample: {"labels": sample["ids"], "inputs": sample["ids"]},
    "the old tensor": lambda sample: {"ids": sample["ids"] + 0, "labels": sample["ids"]},
    "a list": lambda sample: sample | {"labels": sample["ids"].tolist()},
    "an array": lambda sample: sample | {"labels": sample["ids"].numpy()},
    "in place of words": lambda sample: sample | {"labels": [int(word) for word in sample["labels"]]},
}
JOINS = {
    "batch": lambda chain, pad: chain.batch(2, pad=pad),
    "bucket": lambda chain, pad: chain.bucket("labels", batch_size=2, pad=pad),
    "collate": lambda chain, pad: DataLoader(chain, 2, collate_fn=lambda samples: tfr.collate(samples, pad=pad)),
    "pack": lambda chain, pad: chain.pack(3, split=False, pad=pad).batch(2),
}


@pytest.fixture
def files(tmp_path):
    return tfr.write_shards(tmp_path / "a", [{"ids": row, "labels": list(map(str, row))} for row in ROWS])


def read_ids(files, **options):
    return tfr.TFRecordDataset(files, {"ids": tfr.VarLen("int64")}, **options)


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("made", LABELS)
def test_labels_are_not_padded_until_a_pad_is_chosen(files, made, join):
    chain = (tfr.TFRecordDataset(files) if made == "in place of words" else read_ids(files)).map(LABELS[made])
    with pytest.raises(ValueError, match=r'pad=\{"labels": '):
        next(iter(JOINS[join](chain, None)))
    (batch,) = JOINS[join](chain, {"labels": -100})
    assert sorted(batch["labels"].tolist()) == [[1, 2, 3], [4, -100, -100]]
    assert sorted(batch.get("ids", batch.get("inputs")).tolist()) == [[1, 2, 3], [4, 0, 0]]


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    "shift",
    [lambda ids: ids.sub_(1), lambda ids: ids.short() - 1, lambda ids: ids.numpy() - 1, lambda ids: (ids - 1).tolist()],
)
def test_ids_that_have_gained_a_0_need_a_pad(files, shift, flat):
    def shifted(sample):
        return {"ids": shift(sample["ids"])}

    chain = (read_ids(files).flat_map(lambda sample: [shifted(sample)]) if flat else read_ids(files).map(shifted)).map(
        dict
    )
    with pytest.raises(ValueError, match='"ids" has gained a 0'):
        list(DataLoader(chain, 2))
    assert [batch["ids"].tolist() for batch in chain.batch(2, pad={"ids": -1})] == [[[0, 1, 2], [3, -1, -1]]]


def test_pack_asks_for_a_pad_before_its_first_row_even_if_that_is_full(files):
    with pytest.raises(ValueError, match=r'pack\(\) pad=\{"labels"'):
        next(iter(read_ids(files).map(LABELS["copied"]).pack(2)))
    with pytest.raises(ValueError, match='pad= names "label", but pack'):
        next(iter(read_ids(files).pack(2, pad={"label": -100})))


def test_ids_that_are_renamed_to_labels_need_a_pad(files):
    with pytest.raises(ValueError, match=r'pad=\{"labels"'):
        list(
            read_ids(files).map(lambda sample: {"x": sample["ids"] + 0, "labels": sample["ids"]}).batch(2, pad={"x": 0})
        )


def test_a_misspelt_pad_does_not_leave_packed_tags_with_their_default(tmp_path):
    files = tfr.write_shards(tmp_path / "a", [{"ids": row, "tags": row} for row in ROWS])
    misspelt = {"tag": -100}
    for chain in (
        tfr.TFRecordDataset(files, pad=misspelt).pack(5),
        tfr.TFRecordDataset(files).pack(5).batch(2, pad=misspelt),
    ):
        with pytest.raises(ValueError, match='pad= names "tag"'):
            next(iter(chain))
    (batch,) = tfr.TFRecordDataset(files).pack(5).map(lambda row: row | {"tag": row["ids"][:2]}).batch(2, pad=misspelt)
    assert batch["tag_length"].tolist() == [2]


def test_the_pad_of_one_dataset_in_a_sum_is_not_given_to_another(files):
    with pytest.raises(ValueError, match='"ids" is not padded alike'):
        list(DataLoader(read_ids(files) + read_ids(files, pad={"ids": -1}), 4))


def test_a_plain_dict_of_a_samples_items_keeps_each_names_own_pad(files):
    samples = read_ids(files, pad={"labels": -100}).map(LABELS["the same tensor"])
    batch = tfr.collate([dict(sample.items()) for sample in samples])
    assert (batch["ids"][1].tolist(), batch["labels"][1].tolist()) == ([4, 0, 0], [4, -100, -100])


@pytest.mark.parametrize("where", ["dataset", "spec", "batch"])
@pytest.mark.parametrize("loader", [DataLoader, tfr.DataLoader])
def test_a_pad_outlives_batches_that_are_taken_apart(files, where, loader):
    pad = {"ids": -100}
    spec = tfr.VarLen("int64", pad=-100 if where == "spec" else 0)
    dataset = tfr.TFRecordDataset(files, {"ids": spec}, pad=pad if where == "dataset" else None)
    pairs = dataset.batch(2, pad=pad if where == "batch" else None).map(
        lambda batch: (batch["ids"], batch["ids_length"])
    )
    apart = pairs.flat_map(lambda pair: [{"ids": row[:length]} for row, length in zip(*pair, strict=True)])
    assert plain(list(loader(apart, 2))) == [{"ids": [[1, 2, 3], [4, -100, -100]], "ids_length": [3, 1]}]


def test_a_pad_outlives_a_tuple(files):
    chain = (
        read_ids(files, pad={"labels": -100})
        .map(lambda sample: (sample["ids"],))
        .map(lambda sample: {"labels": sample[0]})
    )
    assert [batch["labels"].tolist() for batch in DataLoader(chain, 2)] == [[[1, 2, 3], [4, -100, -100]]]


@pytest.mark.parametrize("loader", [DataLoader, tfr.DataLoader])
@pytest.mark.parametrize(
    ("made", "part"),
    [
        (lambda numbers: {"x": numbers}, lambda batch: batch["x"]),
        (lambda numbers: {"x": {"y": numbers}}, lambda batch: batch["x"]["y"]),
        (lambda numbers: {"x": [tuple(numbers)] * 2}, lambda batch: batch["x"][:, 1]),
        (lambda numbers: (numbers, 1), lambda batch: batch[0]),
        (lambda numbers: ({"x": numbers}, 1), lambda batch: batch[0]["x"]),
        (lambda numbers: Pair(numbers, "a"), lambda batch: batch.inputs),
        (lambda numbers: numbers, lambda batch: batch),
    ],
)
def test_a_list_of_numbers_is_a_tensor_and_is_not_transposed(files, loader, made, part):
    (batch,) = loader(read_ids(files).map(lambda sample: made([int(sample["ids"][0]), 8, 9])), 2)
    assert part(batch).tolist() == [[1, 8, 9], [4, 8, 9]]


@pytest.mark.parametrize(("loader", "workers"), [(DataLoader, 0), (tfr.DataLoader, 1)])
def test_a_tokenizers_result_is_a_sample(files, loader, workers):
    transformers = pytest.importorskip("transformers")

    def tokenize(sample):
        ids = sample["ids"].tolist()
        return transformers.BatchEncoding({"input_ids": ids, "attention_mask": [1] * len(ids)})

    encodings = read_ids(files, pad={"input_ids": 9, "attention_mask": 0}, remainder="mask").map(tokenize)
    encodings = encodings.map(lambda encoding: encoding.to("cpu"))
    assert [encoding.input_ids for encoding in encodings] == ROWS
    (batch,) = loader(encodings, 2, num_workers=workers)
    assert isinstance(batch, transformers.BatchEncoding)
    assert plain([batch["input_ids"], batch["attention_mask"], batch["_valid"]]) == [
        [[1, 2, 3], [4, 9, 9]],
        [[1, 1, 1], [1, 0, 0]],
        [True, True],
    ]


def test_whole_numbers_are_not_rounded_beside_floats():
    large = 2**24 + 1
    assert tfr.collate([{"x": large}, {"x": 0.5}])["x"].tolist() == [large, 0.5]
    assert tfr.collate([{"x": torch.tensor(1)}, {"x": 2}, {"x": np.int64(3)}])["x"].tolist() == [1, 2, 3]
    assert plain(tfr.collate([[1700000000.25, 1], [0.5, 2]])) == [[1700000000.25, 0.5], [1, 2]]
    for pad in None, {"x": 0}:
        with pytest.raises(ValueError, match=r"would round 1700000031\.5"):
            tfr.collate([{"x": [0.1, 1700000031.5]}], pad=pad)
        with pytest.raises(ValueError, match="would round it"):
            tfr.collate([{"x": torch.tensor([large])}, {"x": torch.tensor([0.5])}], pad=pad)


@pytest.mark.parametrize("on_dataset", [False, True])
@pytest.mark.parametrize("pad", [tfr.Pad(0.0, axis=-1), tfr.Pad(0.0, axis=1, length=400)])
def test_max_tokens_bounds_what_is_padded(tmp_path, pad, on_dataset):
    lengths = np.random.default_rng(0).integers(10, 400, 200).tolist()
    pads = {"wave": pad}
    clips = tfr.TFRecordDataset(
        tfr.write_shards(tmp_path / "a", ({"n": n} for n in lengths)), pad=pads if on_dataset else None
    )
    waves = clips.map(lambda sample: {"wave": torch.ones(1, int(sample["n"]))})
    batches = list(waves.bucket("wave", max_tokens=1000, pad=None if on_dataset else pads))
    assert 500 < max(batch["wave"].numel() for batch in batches) <= 1000
    assert sorted(torch.cat([batch["wave_length"] for batch in batches]).tolist()) == sorted(lengths)


def test_a_padded_length_over_max_tokens_is_refused(files):
    with pytest.raises(ValueError, match="length of 8, over bucket"):
        list(read_ids(files).bucket("ids", max_tokens=6, pad={"ids": tfr.Pad(0, length=8)}))
