import collections
import gzip
import itertools
import json
import os
import random
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest

import torch_tfrecord as tfr
from tests.support import frame
from torch_tfrecord.writing import reshard, shards as series

PAYLOADS = [b"", b"\xff not an Example", *(random.Random(size).randbytes(size) for size in range(0, 900, 30)), b""]


def in_shards(paths):
    return [list(tfr.read_records(path)) for path in paths]


@pytest.fixture
def one_gzip(tmp_path):
    (tmp_path / "in.gz").write_bytes(gzip.compress(b"".join(map(frame, PAYLOADS))))
    return tmp_path / "in.gz"


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize(
    ("options", "sizes"),
    [({}, [33]), ({"num_shards": 4}, [9, 8, 8, 8]), ({"records_per_shard": 16}, [16, 16, 1])],
)
def test_payloads_keep_their_bytes_and_their_order(tmp_path, one_gzip, indexed, options, sizes):
    files = tfr.write_shards(tmp_path / "in", PAYLOADS, records_per_shard=7) if indexed else one_gzip
    paths = tfr.reshard(files, tmp_path / "out" / "a", **options)
    assert b"".join(Path(path).read_bytes() for path in paths) == b"".join(map(frame, PAYLOADS))
    assert list(map(len, in_shards(paths))) == sizes
    assert len(tfr.TFRecordDataset(tmp_path / "out", parse=False, scan=False)) == 33
    assert len(os.listdir(tmp_path / "out")) == len(paths) + 1


def test_stored_specs_go_along_and_those_of_parts_merge(tmp_path):
    for name, lengths in ("a", [4, 4]), ("b", [1, 4]):
        samples = [{"x": np.full((2, 2), n, np.uint8), "tokens": [7] * n, "steps": [0.5] * n} for n in lengths]
        tfr.write_shards(tmp_path / "in" / name, samples, features={"steps": tfr.Sequence("float32")})
    features = {"x": tfr.Raw("uint8", (2, 2)), "tokens": tfr.VarLen("int64"), "steps": tfr.Sequence("float32")}
    assert tfr.TFRecordDataset(tfr.reshard(tmp_path / "in", tmp_path / "out")).features == features
    (tmp_path / "in" / "b.index.json").unlink()
    with pytest.raises(tfr.FeatureError, match="it has no stored specs"):
        tfr.reshard(tmp_path / "in", tmp_path / "out")


def test_tfds_specs_go_along(real_data, tmp_path):
    for info in sorted((real_data / "tfds").rglob("features.json")):
        files = sorted(info.parent.glob("*.tfrecord-*"))
        paths = tfr.reshard(files, tmp_path / "out", num_shards=2)
        assert tfr.TFRecordDataset(paths).features == tfr.TFRecordDataset(files).features
        assert tfr.TFRecordDataset(paths).class_names == tfr.TFRecordDataset(files).class_names
        assert list(tfr.read_records(paths)) == list(tfr.read_records(files))
    assert paths


def test_a_tensor_that_tfds_deflated_still_reads_as_a_tensor(tmp_path):
    with tfr.TFRecordWriter(tmp_path / "in" / "a-train.tfrecord-00000-of-00001") as writer:
        writer.write({"x": zlib.compress(b"\1\2")})
    info = {"name": "a", "splits": [{"name": "train", "shardLengths": ["1"]}]}
    tensor = {"tensor": {"shape": {"dimensions": ["2"]}, "dtype": "uint8", "encoding": "zlib"}}
    (tmp_path / "in" / "dataset_info.json").write_text(json.dumps(info))
    (tmp_path / "in" / "features.json").write_text(json.dumps({"featuresDict": {"features": {"x": tensor}}}))
    (sample,) = tfr.TFRecordDataset(tfr.reshard(tmp_path / "in" / "a-train*", tmp_path / "out"))
    assert sample["x"].tolist() == [1, 2]


@pytest.mark.parametrize("memory", [2**26, 3000], ids=["in memory", "in temporary files"])
def test_a_shuffle_keeps_each_payload_and_rests_on_the_seed_alone(tmp_path, one_gzip, monkeypatch, memory):
    monkeypatch.setattr(reshard, "SHUFFLE_BYTES", memory)
    monkeypatch.setattr(reshard, "SHUFFLE_FILES", 3)
    plain = tfr.write_shards(tmp_path / "plain", PAYLOADS, records_per_shard=5)
    first, same, other = (
        in_shards(tfr.reshard(files, tmp_path / "out", num_shards=3, shuffle=True, seed=seed, compression="zlib"))
        for files, seed in ((one_gzip, 1), (plain, 1), (plain, 2))
    )
    assert first == same != other
    assert list(map(len, first)) == [11, 11, 11]
    assert sorted(itertools.chain(*first)) == sorted(PAYLOADS)


@pytest.mark.parametrize("memory", [2**26, 250, 1], ids=["in memory", "in temporary files", "each record too large"])
def test_every_order_is_equally_likely(monkeypatch, memory):
    monkeypatch.setattr(reshard, "SHUFFLE_BYTES", memory)
    monkeypatch.setattr(reshard, "SHUFFLE_FILES", 2)
    keys = random.Random(0).sample(range(2**62), 720)
    orders = collections.Counter(b"".join(reshard.shuffled([b"a", b"b", b"c", b"d"], key, None)) for key in keys)
    assert len(orders) == 24
    assert sum((count - 30) ** 2 / 30 for count in orders.values()) < 49.7  # chi-squared for 23 degrees, p = 0.001


def test_a_shuffle_holds_no_more_for_ten_times_the_data(monkeypatch):
    monkeypatch.setattr(reshard, "SHUFFLE_BYTES", 2**20)
    monkeypatch.setattr(reshard, "SHUFFLE_FILES", 8)
    monkeypatch.setattr(series, "WRITE_BYTES", 2**16)

    def peak(count):
        tracemalloc.start()
        try:
            assert sum(1 for _ in reshard.shuffled((bytes(20_000) for _ in range(count)), 0, None)) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(100)  # imports
    assert peak(1000) < 1.3 * peak(100)


def test_it_refuses_to_replace_its_input(tmp_path, monkeypatch):
    paths = tfr.write_shards(tmp_path / "data" / "a", PAYLOADS, records_per_shard=20)
    (tmp_path / "alias").symlink_to("data")
    (tmp_path / "link").symlink_to(paths[0])
    before = {path: path.read_bytes() for path in (tmp_path / "data").iterdir()}
    monkeypatch.chdir(tmp_path)
    ways = [(paths, "data/a"), (paths[1], "alias/a"), ("alias", "data/../data/a"), ("link", "data/a")]
    for files, prefix in [*ways, ("data", f"local://{tmp_path}/data/a")]:
        with pytest.raises(ValueError, match="among the input"):
            tfr.reshard(files, prefix, num_shards=5)
    assert {path: path.read_bytes() for path in (tmp_path / "data").iterdir()} == before
    assert list(tfr.read_records(tfr.reshard(paths, "data/a-b"))) == PAYLOADS


@pytest.mark.parametrize("shuffle", [False, True])
def test_damage_stops_it_and_spoils_nothing(tmp_path, shuffle):
    (tmp_path / "in").write_bytes(b"".join(map(frame, PAYLOADS))[:-1])
    paths = tfr.write_shards(tmp_path / "out" / "a", [b"old"])
    with pytest.raises(tfr.CorruptRecordError, match="record 32"):
        tfr.reshard(tmp_path / "in", tmp_path / "out" / "a", records_per_shard=2, shuffle=shuffle)
    assert (in_shards(paths), len(os.listdir(tmp_path / "out"))) == ([[b"old"]], 2)
