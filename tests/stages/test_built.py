"""Batches that native threads build are those that Python makes, through any loader and after any resume."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from torch_tfrecord.formats.tfrecord import ExampleFormat
from torch_tfrecord.stages import decoding

pytestmark = pytest.mark.skipif(tfr.backend() != "native", reason="the reference back end builds no batches")

RECORDS = 700
SPECS = {
    "id": ["int64", "int32", tfr.Fixed("uint16")],
    "x": [tfr.Fixed("float32", 2), tfr.Fixed("float64", (1, 2)), tfr.VarLen("float32", pad=float("nan"))],
    "rare": [tfr.Fixed("int64", default=-1), tfr.Fixed("bool", default=True), tfr.VarLen("uint8")],
    "tokens": [tfr.VarLen("int64"), tfr.VarLen("int32", (2,), pad=-1, max_len=3), tfr.Ragged("int64")],
    "word": ["str", "bytes", tfr.Hashed(100), tfr.Lookup(["w1", "w2"], unknown=0), tfr.Ragged(tfr.Hashed(9))],
    "pixels": [tfr.Raw("uint8", (2, 4)), tfr.Raw("int16", 4, to="float32"), tfr.Raw("bfloat16", 4), tfr.Raw("uint64")],
    "both": [tfr.Stack(["id", "rare"], "int32", default=[0, 7])],
}


def sample(number):
    values = {"id": number, "x": np.float32([number, 0.5]), "tokens": np.arange(2 * (number % 7)) * 999}
    return (
        values | {"word": f"w{number % 5}é", "pixels": bytes([number % 60] * 8)} | ({} if number % 9 else {"rare": 1})
    )


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    features = {"rare": tfr.Fixed("int64", default=0), "tokens": tfr.VarLen("int64")}
    return tfr.write_shards(
        tmp_path_factory.mktemp("built") / "a", map(sample, range(RECORDS)), features=features, records_per_shard=250
    )


@pytest.fixture
def decoded_by_python(monkeypatch):
    """The number of records in each call of the format's `decode`."""
    sizes, decode = [], ExampleFormat.decode
    monkeypatch.setattr(ExampleFormat, "decode", lambda *given: sizes.append(given[1].size) or decode(*given))
    return sizes


def plain(batch):
    def described(value):
        if not isinstance(value, torch.Tensor):
            return value
        assert value.is_contiguous() and value.untyped_storage().nbytes() == value.nbytes
        return value.dtype, value.shape, bytes(value.untyped_storage())

    return [(key, described(value)) for key, value in batch.items()]


def by_python(monkeypatch, loader):
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "plan_for", lambda *_: None)
        return list(map(plain, loader))


@pytest.mark.parametrize("seed", range(60))
def test_any_specs_options_and_loader(files, monkeypatch, decoded_by_python, seed):
    rng = random.Random(seed)
    features = {name: rng.choice(SPECS[name]) for name in rng.sample(list(SPECS), rng.randint(1, 4))}
    options = {"min_after_dequeue": rng.choice((0, 30)), "threads": rng.choice((None, 0, 3)), "seed": seed}
    options |= rng.choice(({}, {}, {"with_keys": True}, {"epoch_size": 333}, {"epoch_size": 901}, {"scan": False}))
    options |= rng.choice(({}, {"rank": 2, "world_size": 3, "remainder": "pad"}))
    options |= (
        {"pad": {"tokens": tfr.Pad(5, length=rng.choice((None, 12)))}} if "tokens" in features and seed % 2 else {}
    )
    size, way = rng.choice((1, 7, 64, 1000)), rng.choice(("dataset", "torch", "ours"))

    def loader():
        dataset = tfr.TFRecordDataset(files, features, **options)
        if way == "dataset":
            return dataset.batch(size)
        return (DataLoader if way == "torch" else tfr.DataLoader)(dataset, size)

    batches = list(map(plain, loader()))
    assert not decoded_by_python
    assert batches == by_python(monkeypatch, loader())
    assert decoded_by_python


def test_a_state_does_not_depend_on_threads_and_resumes_after_any_batch(files):
    def loader(threads):
        return tfr.DataLoader(tfr.TFRecordDataset(files, ["id", "tokens"], min_after_dequeue=50, threads=threads), 32)

    def steps(loader):
        return [(plain(batch), loader.state_dict()) for batch in loader]

    whole = steps(loader(0))
    assert steps(loader(3)) == whole
    for done, (_, state) in enumerate(whole, 1):
        resumed = loader(None)
        resumed.load_state_dict(state)
        assert list(map(plain, resumed)) == [batch for batch, _ in whole[done:]]


def test_after_a_skipped_record_batches_are_built_whole_again(tmp_path, monkeypatch, decoded_by_python):
    numbers = [300 if number in (5, 6, 900) else number % 100 for number in range(20_000)]
    files = tfr.write_shards(tmp_path / "a", ({"id": number} for number in numbers))
    taken_apart, as_columns = [], tfr.tensors.collation.as_columns
    monkeypatch.setattr(tfr.tensors.collation, "as_columns", lambda *given: taken_apart.append(1) or as_columns(*given))
    with pytest.warns(UserWarning, match="Skipped"):
        batches = [batch["id"] for batch in tfr.TFRecordDataset(files, {"id": "uint8"}, batch_size=10, on_error="skip")]
    assert torch.cat(batches).tolist() == [number for number in numbers if number != 300]
    assert {len(batch) for batch in batches[:-1]} == {10}
    assert sum(decoded_by_python) < 100
    assert 0 < len(taken_apart) < 1000


def test_a_plan_that_most_batches_do_not_fit_is_given_up(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("id,note\n" + "".join(f'{number},"a ""b"""\n' for number in range(20_000)))
    calls, decode = [], tfr.formats.csv.CsvFormat.decode
    monkeypatch.setattr(tfr.formats.csv.CsvFormat, "decode", lambda *given: calls.append(1) or decode(*given))
    batches = list(tfr.CSVDataset(tmp_path / "a.csv", {"id": "int64", "note": "str"}, batch_size=10))
    assert torch.cat([batch["id"] for batch in batches]).tolist() == list(range(20_000))
    assert set(itertools.chain(*(batch["note"] for batch in batches))) == {'a "b"'}
    assert len(calls) < 200


def test_a_file_whose_columns_have_another_order_is_not_read_by_the_first_ones_plan(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n" + "1,2\n" * 500)
    (tmp_path / "b.csv").write_text("y,x\n" + "2,1\n" * 500)
    batches = list(tfr.CSVDataset(tmp_path / "*.csv", {"x": "int64", "y": "int64"}, batch_size=10, min_after_dequeue=9))
    assert [torch.cat([batch[name] for batch in batches]).tolist() for name in "xy"] == [[1] * 1000, [2] * 1000]


def test_a_batch_may_be_changed_and_kept(files):
    kept = [batch["id"].neg_() for batch in tfr.TFRecordDataset(files, ["id"], batch_size=3, num_epochs=5)]
    assert torch.cat(kept).neg().tolist() == list(range(RECORDS)) * 5
