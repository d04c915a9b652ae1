"""Ragged, parallel lists, and the first steps of a Sequence."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.payloads import encoded, noise, one_batch, plain, typed, write
from torch_tfrecord import FeatureError, Fixed, Hashed, Image, Ragged, Raw, Sequence, Stack, VarLen


@pytest.fixture
def read(tmp_path):
    return lambda records, spec: one_batch(write(tmp_path / "data", records), {"a": spec})


def heavy_tailed(count):
    rng = np.random.default_rng(0)
    return [rng.integers(0, 1000, min(int(rng.pareto(1.0)), 500)).tolist() for _ in range(count)]


def test_ragged_equals_tensorflows_ragged_feature(tf, tmp_path):
    path = write(tmp_path / "data", [{"a": row or int} for row in heavy_tailed(300)])
    theirs = tf.io.parse_example(list(tfr.read_records(path)), {"a": tf.io.RaggedFeature(tf.int64)})["a"]
    expected = {"a": theirs.values.numpy().tolist(), "a_offsets": theirs.row_splits.numpy().tolist()}
    assert plain(one_batch(path, {"a": Ragged("int64")})) == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_ragged_goes_straight_into_an_embedding_bag_and_holds_only_its_values(tmp_path, workers):
    rows, bag = heavy_tailed(64), torch.nn.EmbeddingBag(1000, 3, mode="sum", include_last_offset=True)
    dataset = tfr.TFRecordDataset(write(tmp_path / "data", [{"a": row or int} for row in rows]), {"a": Ragged("int64")})
    (batch,) = DataLoader(dataset, batch_size=64, num_workers=workers)
    assert torch.allclose(
        bag(batch["a"], batch["a_offsets"]), torch.stack([bag.weight[row].sum(0) for row in rows]), atol=1e-4
    )
    assert batch["a"].untyped_storage().nbytes() <= 8 * sum(map(len, rows)) + 1024
    assert [sample["a"].tolist() for sample in dataset] == rows


def test_ragged_takes_a_shape_and_a_max_len(read):
    batch = read([{"a": [1, 2, 3, 4, 5, 6]}, {}, {"a": [7, 8]}], Ragged("int16", (2,), max_len=2))
    assert typed(batch) == {
        "a": (torch.int16, (3, 2), [[1, 2], [3, 4], [7, 8]]),
        "a_offsets": (torch.int64, (4,), [0, 2, 2, 3]),
    }


class TestParallelLists:
    BOXES = ({"x": [1, 2], "y": [3, 4]}, {}, {"x": [5], "y": [6]})

    def test_come_as_rows(self, read):
        stack = Stack(["y", "x"], "int32")
        assert plain(read(self.BOXES, VarLen(stack, pad=-1))) == {
            "a": [[[3, 1], [4, 2]], [[-1, -1]] * 2, [[6, 5], [-1, -1]]],
            "a_length": [2, 0, 1],
        }
        assert plain(read(self.BOXES, Ragged(stack, max_len=1))) == {"a": [[3, 1], [6, 5]], "a_offsets": [0, 1, 1, 2]}

    @pytest.mark.parametrize("other", [{"y": [1]}, {}])
    def test_of_different_lengths_are_an_error_even_past_max_len(self, read, other):
        with pytest.raises(FeatureError, match=r'record 1 .*feature "y": expected 2 values, as "x" has, found'):
            read([self.BOXES[0], {"x": [1, 2], **other}], VarLen(Stack(["x", "y"], "int64"), max_len=1))

    def test_one_that_is_missing_takes_its_default(self, read):
        batch = read([{"x": [1, 2]}, self.BOXES[2]], Ragged(Stack(["x", "y"], "int64", (0, 9))))
        assert plain(batch["a"]) == [[1, 9], [2, 9], [5, 6]]

    def test_real_boxes_equal_tensorflows(self, tf, real_data):
        names = [f"image/object/bbox/{side}" for side in ("xmin", "ymin", "xmax", "ymax")]
        folder = real_data / "tfrecord" / "roboflow-chess"
        theirs = tf.io.parse_example(
            list(tfr.read_records(folder)), dict.fromkeys(names, tf.io.RaggedFeature(tf.float32))
        )
        expected = np.stack([theirs[name].to_tensor().numpy() for name in names], axis=2)
        assert np.array_equal(one_batch(folder, {"boxes": VarLen(Stack(names, "float32"))})["boxes"], expected)


def test_a_sequence_keeps_its_first_steps_and_never_decodes_the_others(read):
    records = [({}, {"a": [[1, 2], [3], [999]]}), ({}, {"a": [[4]]}), ({}, {"a": [[5], [6], [7]]})]
    assert plain(read(records, Sequence(VarLen("uint8"), max_len=2))) == {
        "a": [[[1, 2], [3, 0]], [[4, 0], [0, 0]], [[5, 0], [6, 0]]],
        "a_length": [2, 1, 2],
        "a_step_length": [[2, 1], [1, 0], [1, 1]],
    }
    with pytest.raises(FeatureError, match=r"record 1 .*does not fit"):
        read([records[2], ({}, {"a": [[999]]})], Sequence("uint8", max_len=1))
    sized = [({"n": [size]}, {"a": [[bytes(size)]] * 3}) for size in (1, 2)]
    assert plain(read(sized, Sequence(Raw("uint8", "n"), max_len=1))["a"]) == [[[0]], [[0, 0]]]


PNG = encoded(noise(2, 3, 3))
OPTIONAL = [
    (Fixed("float32", 2, 0), {"a": [1.0, 2.0]}),
    (Fixed(Hashed(5), default=""), {"a": [b"x"]}),
    (VarLen("int32", 2), {"a": [1, 2]}),
    (VarLen("str"), {"a": [b"x"]}),
    (VarLen(Image()), {"a": [PNG]}),
    (VarLen(Image(size=4)), {"a": [PNG]}),
    (VarLen(Raw("int16", -1)), {"a": [bytes(4)]}),
    (VarLen(Stack(["x", "y"], "float32")), {"x": [1.0], "y": [2.0]}),
    (Ragged("float16"), {"a": [1.0]}),
    (Ragged("bytes"), {"a": [b"x"]}),
    (Ragged(Image()), {"a": [PNG]}),
    (Sequence("int8"), ({}, {"a": [[1]]})),
    (Sequence(Image()), ({}, {"a": [[PNG]]})),
    (Sequence(VarLen("int8")), ({}, {"a": [[1]]})),
    (Sequence(VarLen(Image())), ({}, {"a": [[PNG]]})),
]


@pytest.mark.parametrize(("spec", "record"), OPTIONAL, ids=[repr(spec) for spec, _ in OPTIONAL])
def test_a_batchs_keys_and_types_do_not_depend_on_its_records(tmp_path, spec, record):
    def types(batch):
        return {
            name: (value.dtype, value.ndim) if torch.is_tensor(value) else type(value) for name, value in batch.items()
        }

    path, found = write(tmp_path / "data", [record, record, record, {}, {}, {}]), []
    for touched in ({}, {"transform": lambda sample: sample | {}}):
        found += map(types, DataLoader(tfr.TFRecordDataset(path, {"a": spec}, **touched), batch_size=2))
    found += map(types, tfr.TFRecordDataset(path, {"a": spec}, batch_size=2))
    found.append(types(one_batch(write(tmp_path / "none", [{}]), {"a": spec})))
    assert found == found[:1] * 10


def test_the_new_specs_are_written_and_come_back_from_the_index(tmp_path):
    features = {
        "ids": Ragged("int32"),
        "boxes": VarLen(Stack(["x", "y"], "float32")),
        "tensor": tfr.Serialized("float16", (None, 2)),
        "word": tfr.Lookup(["a", "b"]),
    }
    sample = {"ids": [1, 2], "boxes": [[1.0, 2.0]], "tensor": np.ones((3, 2), "float16"), "word": "b"}
    tfr.write_shards(tmp_path / "a", [sample], features=features)
    dataset = tfr.TFRecordDataset(tmp_path)
    assert dataset.features == features
    assert plain(list(dataset)) == [sample | {"tensor": [[1, 1]] * 3, "word": 1}]
