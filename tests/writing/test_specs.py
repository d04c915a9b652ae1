"""Each spec is written so that it reads back, or is refused. A dataset's own specs are kept."""

import numpy as np
import PIL.Image
import pytest
import torch
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.support import ids
from torch_tfrecord.features import Deflated

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 4, 4), np.uint8)
CASES = [
    (tfr.Ragged("int32", (2,)), [[1, 2], [3, 4]]),
    (tfr.VarLen(tfr.Stack(["a", "b"], "float32")), [[0.5, 1], [2, 3], [4, 5]]),
    (tfr.VarLen(tfr.Stack(["a", "b"], "float32")), []),
    (tfr.VarLen(tfr.Raw("int16", (2,))), [[1, 2], [3, 4]]),
    (tfr.VarLen(tfr.Image()), [PIXELS.tolist()] * 2),
    (tfr.Sequence(tfr.Image()), [PIXELS.tolist()] * 2),
    (tfr.Sequence("str"), ["a", ""]),
    (tfr.Sequence("int64"), []),
    (tfr.Sequence(tfr.VarLen("int64")), [[1, 2], [3, 4]]),
    (tfr.Image(), PIXELS.tolist()),
    (tfr.Mask(), [[0, 255], [1, 2]]),
    (tfr.Mask("int32"), [[0, 65535], [256, 2]]),
    (tfr.Serialized("float64"), [[0.1, 0.2]]),
    (tfr.Serialized("int16", (-1, 2)), [[1, 2]]),
    (tfr.Serialized("str"), [["a", "é"]]),
    (tfr.Raw("uint8", (2,), to="float32"), [1, 2]),
]


def plain(value):
    return [plain(item) for item in value] if isinstance(value, list) else getattr(value, "tolist", lambda: value)()


def copy_of(dataset, folder):
    return tfr.TFRecordDataset(tfr.write_shards(folder / "copy", dataset))


@pytest.mark.parametrize(("spec", "value"), CASES, ids=lambda case: repr(case)[:40])
def test_a_value_reads_back_and_a_copy_of_the_dataset_keeps_the_spec(tmp_path, spec, value):
    dataset = tfr.TFRecordDataset(tfr.write_shards(tmp_path / "a", [{"x": value}] * 2, features={"x": spec}))
    for version in dataset, copy_of(dataset, tmp_path / "b"), copy_of(dataset.filter(bool), tmp_path / "c"):
        assert version.features == {"x": spec}
        assert [plain(sample["x"]) for sample in version] == [value] * 2


def test_a_copy_of_steps_of_different_lengths_has_the_same_records(tmp_path):
    samples, features = [{"x": [[1], [], [2, 3]]}, {"x": [[0, 0], [4]]}], {"x": tfr.Sequence(tfr.VarLen("int64"))}
    paths = tfr.write_shards(tmp_path / "a", samples, features=features)
    assert copy_of(tfr.TFRecordDataset(paths), tmp_path).features == features
    assert list(tfr.read_records(tmp_path / "copy-*")) == list(tfr.read_records(paths))


def test_tensorflow_reads_tensors_masks_and_words(tf, tmp_path):
    features = {"t": tfr.Serialized("int32"), "m": tfr.Mask("int32"), "h": tfr.Hashed(99), "l": tfr.Lookup(["a", "b"])}
    sample = {"t": np.array([[1, 2]], ">i4"), "m": [[1, 300]], "h": "cat", "l": b"b"}
    paths = tfr.write_shards(tmp_path / "a", [sample], features=features)
    specs = dict.fromkeys(features, tf.io.FixedLenFeature([], tf.string))
    stored = tf.io.parse_single_example(*tfr.read_records(paths), specs)
    assert tf.io.parse_tensor(stored["t"], tf.int32).numpy().tolist() == [[1, 2]]
    assert tf.io.decode_png(stored["m"], dtype=tf.uint16).numpy().tolist() == [[[1], [300]]]
    (found,) = tfr.TFRecordDataset(paths)
    assert (found["h"], found["l"]) == (int(tf.strings.to_hash_bucket_fast(stored["h"], 99)), 1)


@pytest.mark.parametrize(
    ("spec", "value", "cause"),
    [
        (tfr.Hashed(9), 3, "give the text and not its id"),
        (tfr.VarLen(tfr.Lookup(["a"])), [0], "give the text and not its id"),
        (tfr.Mask(), PIXELS, r"\[H, W\]"),
        (tfr.Mask(), PIL.Image.new("RGB", (1, 1)), "one channel"),
        (tfr.Mask("int32"), [[70_000]], "70000 does not fit"),
        (tfr.Mask(), [[256]], "256 does not fit"),
        (tfr.Image(), PIL.Image.new("F", (1, 1)), "mode F"),
        (tfr.Serialized("int32", (2,)), [[1, 2]], r"expected shape \(2,\)"),
        (tfr.Stack(["a", "b"], "int64"), [1], "expected 2 values"),
        (tfr.VarLen(Deflated("uint8")), [1], "only reads TFDS"),
    ],
)
def test_what_a_spec_could_not_read_is_refused(tmp_path, spec, value, cause):
    with pytest.raises(ValueError, match=f'feature "x": .*{cause}'):
        tfr.write_shards(tmp_path / "a", [{"x": value}], features={"x": spec})


def test_a_spec_that_would_change_a_datasets_samples_is_not_kept(tmp_path):
    def transform(sample):
        changed = {"n": sample["n"].float(), "rows": sample["rows"][None], "raw": sample["raw"][:1]}
        return {name: sample[name] for name in ("word", "image", "size", "steps")} | changed

    written = {"word": "a", "image": PIXELS, "n": 1, "rows": [1, 2], "gone": 1, "raw": b"ab", "size": 2, "steps": [1]}
    stored = {"image": tfr.CenterCrop(2, resize=4), "steps": tfr.Sequence("int64"), "rows": tfr.VarLen("int64")}
    stored |= {"word": tfr.Hashed(9), "raw": tfr.Raw("uint8", ("size",))}
    dataset = tfr.TFRecordDataset(tfr.write_shards(tmp_path / "a", [written], features=stored), transform=transform)
    copy = copy_of(dataset, tmp_path)
    torch.testing.assert_close(*([dict(sample) for sample in version] for version in (copy, dataset)), rtol=0, atol=0)
    assert copy.features["steps"] == tfr.Sequence("int64")


def test_a_csvs_float64_is_not_rounded_on_the_way(tmp_path):
    (tmp_path / "a.csv").write_text("x\n0\n0.1\n")
    copy = copy_of(tfr.CSVDataset(tmp_path / "a.csv", {"x": "float64"}), tmp_path)
    assert [float(sample["x"]) for sample in copy] == [0, 0.1]


def test_python_floats_from_a_map_do_not_take_the_datasets_float32(tmp_path):
    dataset = tfr.TFRecordDataset(tfr.write_shards(tmp_path / "a", [{"t": 0.0}, {"t": 0.25}]))
    with pytest.raises(tfr.FeatureError, match=r'sample 1, feature "t": the value 1700000000\.25'):
        copy_of(dataset.map(lambda sample: {"t": 1.7e9 + float(sample["t"])}), tmp_path)


@pytest.fixture
def ten(tmp_path):
    return tfr.write_shards(tmp_path / "a", ({"id": number} for number in range(10)))


def written_ids(folder, samples, **options):
    return ids(tfr.TFRecordDataset(tfr.write_shards(folder / "b", samples, **options), world_size=1))


def test_batches_become_records_only_if_that_is_asked_for(tmp_path, ten):
    dataset = tfr.TFRecordDataset(ten)
    loaders = DataLoader(dataset), tfr.DataLoader(dataset, batch_size=5), DataLoader(dataset.batch(5), batch_size=None)
    for batches in tfr.TFRecordDataset(ten, batch_size=5), *loaders:
        with pytest.raises(ValueError, match=r"each batch would become one record.*batched=True"):
            tfr.write_shards(tmp_path / "b", batches)
        assert written_ids(tmp_path, batches, batched=True) == list(range(10))
    assert len(tfr.TFRecordDataset(tfr.write_shards(tmp_path / "b", dataset.batch(5).map(dict)))) == 2
    for samples in DataLoader(dataset, batch_size=None), DataLoader(dataset, collate_fn=lambda batch: batch[0]):
        assert written_ids(tmp_path, samples) == list(range(10))


@pytest.mark.parametrize("told_by", ["environment", "process group"])
def test_a_ranks_share_is_written_only_if_the_dataset_was_given_its_rank(tmp_path, ten, monkeypatch, told_by):
    if told_by == "environment":
        monkeypatch.setenv("RANK", "1")
        monkeypatch.setenv("WORLD_SIZE", "2")
    else:
        for name, answer in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
            monkeypatch.setattr(torch.distributed, name, lambda *_, answer=answer: answer)
    split, whole = tfr.TFRecordDataset(ten), tfr.TFRecordDataset(ten, rank=0, world_size=1)
    loaders = [loader(split, batch_size=None) for loader in (DataLoader, tfr.DataLoader)]
    joined = [tfr.mix([split, split]), whole + split, DataLoader(whole + split, batch_size=None)]
    for samples in split, split.map(dict), split.batch(2), *loaders, *joined:
        with pytest.raises(ValueError, match=r"split over 2 ranks.* rank=0, world_size=1"):
            tfr.write_shards(tmp_path / "b", samples, batched=True)
    assert not list(tmp_path.glob("*b*"))
    assert written_ids(tmp_path, whole) == written_ids(tmp_path, split.indexed()) == list(range(10))
    assert list(tfr.read_records(tfr.reshard(ten, tmp_path / "c"))) == list(tfr.read_records(ten))
    shares = [written_ids(tmp_path, tfr.TFRecordDataset(ten, rank=rank, world_size=2)) for rank in (0, 1)]
    assert sorted(shares[0] + shares[1]) == list(range(10))
