import json
import os
import warnings

import numpy as np
import pytest

import torch_tfrecord as tfr
from tests.support import encode, ids, open_numbered, write_numbered


def trusting(files, **options):
    """A dataset whose counts come from an index alone, and that has no complaint about any."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return tfr.TFRecordDataset(files, scan=False, **options)


def index_names(folder):
    return sorted(path.name for path in folder.glob("*.json"))


def halves(numbers):
    return ({"id": n, "x": np.full((2, 2), n, "float16")} for n in numbers)


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_an_index_gives_a_length_and_splits_ranks(run, tmp_path, compression):
    files = write_numbered(tmp_path, [700, 0, 32], compression=compression)
    with pytest.raises(TypeError, match="torch-tfrecord index"):
        len(trusting(files))
    written = {"path": str(tmp_path / "shards.index.json"), "shards": 3, "records": 732}
    assert run("index", files, "--json").json == {"indexes": [written]}
    assert len(trusting(files)) == 732
    assert [n for rank in range(3) for n in ids(trusting(files, rank=rank, world_size=3))] == list(range(732))


def test_each_series_and_each_folder_has_its_own_index(run, tmp_path):
    for name in "a/train-00000-of-00002.gz", "a/train-00001-of-00002.gz", "a/test-0-of-1", "b/one.tfrecord":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(encode("tfrecord", range(3)))
    assert run("index", tmp_path / "a", tmp_path / "b").status == 0
    assert index_names(tmp_path / "a") == ["test.index.json", "train.index.json"]
    assert index_names(tmp_path / "b") == ["one.tfrecord.index.json"]
    assert len(trusting([tmp_path / "a", tmp_path / "b"])) == 12


def test_indexing_some_shards_keeps_the_others(run, tmp_path):
    write_numbered(tmp_path, [1, 2, 3, 4])
    run("index", tmp_path / "part-00[01]")
    run("index", tmp_path / "part-00[123]")
    assert len(trusting(tmp_path)) == 10


def test_a_stale_index_is_renewed_under_its_own_name(run, tmp_path):
    files = write_numbered(tmp_path, [3, 3, 3])
    run("index", files, "-o", tmp_path / "mine.index.json")
    write_numbered(tmp_path, [3, 9])
    (tmp_path / "part-002").unlink()
    with pytest.raises(tfr.DataError, match="torch-tfrecord index"):
        open_numbered(files)
    assert run("index", files, "--allow-missing").status == 0
    assert index_names(tmp_path) == ["mine.index.json"]
    assert len(trusting(files)) == 12
    assert run("verify", files).status == 0


def test_a_stale_offset_list_is_overruled(run, tmp_path):
    (tmp_path / "a.tfrecord").write_bytes(encode("tfrecord", range(4)))
    (tmp_path / "a.idx").write_text("0 20\n")
    run("index", tmp_path)
    assert len(trusting(tmp_path)) == 4


def test_stored_features_survive(run, tmp_path):
    first, _ = tfr.write_shards(tmp_path / "data" / "a", halves(range(4)), records_per_shard=2)
    features = trusting(tmp_path / "data").features
    os.replace(*tfr.write_shards(tmp_path / "new" / "a", halves(range(5))), first)
    assert run("index", tmp_path / "data").err == ""
    assert (len(trusting(tmp_path / "data")), trusting(tmp_path / "data").features) == (7, features)
    run("index", tmp_path / "data", "-o", tmp_path / "elsewhere.json")
    assert trusting(tmp_path / "data", index=tmp_path / "elsewhere.json").features == features


def test_stored_features_that_no_longer_hold_go(run, tmp_path):
    (shard,) = tfr.write_shards(tmp_path / "a", halves(range(4)))
    with open(shard, "wb") as file:
        file.write(encode("tfrecord", range(3)))
    assert "no features" in run("index", tmp_path).err
    assert ids(trusting(tmp_path)) == [0, 1, 2]


def test_damage_is_indexed_only_when_allowed(run, tmp_path):
    data = bytearray(encode("tfrecord", range(10)))
    data[-6] ^= 1
    (tmp_path / "a").write_bytes(data)
    error = run("index", tmp_path).error
    assert "record 9" in error and "--allow-damage" in error
    assert index_names(tmp_path) == []
    assert "record 9" in run("index", tmp_path, "--allow-damage").err
    with pytest.warns(UserWarning):
        assert ids(open_numbered(tmp_path, scan=False, on_error="skip").subset(0.5, 1)) == [5, 6, 7, 8]


def test_a_few_stray_bytes_are_never_indexed(run, tmp_path):
    (tmp_path / "a").write_bytes(b"\x01\x02")
    assert run("index", tmp_path, "--allow-damage").status == 1
    assert index_names(tmp_path) == []


def test_another_programs_file_is_not_overwritten(run, tmp_path):
    files, theirs = write_numbered(tmp_path, [1, 1]), tmp_path / "shards.index.json"
    theirs.write_text('{"weight_map": {}}')
    assert "not one of our indexes" in run("index", files).error
    assert "not one of our indexes" in run("index", files, "-o", theirs).error
    assert theirs.read_text() == '{"weight_map": {}}'


def test_a_read_only_folder_is_told_before_any_reading(run, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # permissions do not bind root
    assert "--output" in run("index", write_numbered(tmp_path, [1])).error


def test_an_index_with_features_of_a_later_release_is_not_overwritten(run, tmp_path):
    tfr.write_shards(tmp_path / "a", halves(range(3)))
    index = tmp_path / "a.index.json"
    stored = json.loads(index.read_text())
    stored["features"]["x"]["type"] = "New"
    index.write_text(json.dumps(stored))
    result = run("index", tmp_path)
    assert result.status == 1
    assert "Upgrade torch_tfrecord, or delete the index" in result.err
    assert json.loads(index.read_text()) == stored
