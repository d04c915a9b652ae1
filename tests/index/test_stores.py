"""Indexes and metadata on object stores."""

import bz2
import itertools
import json
import lzma
import threading
import zipfile

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import torch_tfrecord as tfr
from tests.index.folders import write_folder
from tests.storage.reading import frames, no_warning, opened, read
from tests.storage.test_remote import server  # noqa: F401
from tests.support import encode, ids, open_numbered
from tests.writing.test_object_stores import bucket  # noqa: F401
from torch_tfrecord.storage import remote


def upload(folder):
    url = f"memory://{folder.name}"
    files = [path for path in folder.rglob("*") if path.is_file()]
    fsspec.filesystem("memory").pipe({f"{url}/{path.relative_to(folder)}": path.read_bytes() for path in files})
    return url


def before_each_read(monkeypatch, suffix, action):
    real = remote.RemoteStore.read

    def read(store, name, start, stop):
        if name.endswith(suffix):
            action()
        return real(store, name, start, stop)

    monkeypatch.setattr(remote.RemoteStore, "read", read)


@pytest.mark.parametrize("kind", ["beside", "given", "in folders", "offset lists"])
def test_a_hundred_indexes_are_fetched_side_by_side(tmp_path, monkeypatch, kind):
    for part in range(100):
        if kind == "offset lists":
            (tmp_path / f"p{part}-0").write_bytes(frames([b"x"]))
            (tmp_path / f"p{part}-0.idx").write_text("0 17\n")
        else:
            tfr.write_shards(tmp_path / (f"k={part}" if kind == "in folders" else "") / f"p{part}", [b"x"])
    url, together, reads = upload(tmp_path), threading.Barrier(25, timeout=60), itertools.count()
    before_each_read(monkeypatch, (".json", ".idx"), lambda: next(reads) < 25 and together.wait())
    assert len(opened(url, index=f"{url}/*.json" if kind == "given" else None)) == 100


@pytest.mark.parametrize("failing", ["a.index.json", "dataset_info.json"])
def test_a_store_that_fails_is_an_error_and_not_a_dataset_without_counts(tmp_path, monkeypatch, failing):
    tfr.write_shards(write_folder(tmp_path, {"train": [3]}) / "a", [b"x"])
    url, real = upload(tmp_path), MemoryFileSystem.cat_file

    def cat_file(system, path, *rest, **more):
        if path.endswith(failing):
            raise ConnectionResetError
        return real(system, path, *rest, **more)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", cat_file)
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0)
    with pytest.raises(OSError, match=f"{failing}.*reading failed"):
        opened(f"{url}/numbers-*")


@pytest.mark.parametrize("compress", [bz2.compress, lzma.compress])
def test_other_compressions_are_indexed_however_much_they_shrink(run, tmp_path, compress):
    (tmp_path / "a").write_bytes(compress(frames([b""]) * 50_000))
    assert run("index", tmp_path).status == 0
    assert [shard["records"] for shard in json.loads((tmp_path / "a.index.json").read_text())["shards"]] == [50_000]
    with no_warning():
        dataset = opened(upload(tmp_path))
    assert len(dataset) == len(read(dataset)) == 50_000


@pytest.mark.parametrize("format", ["tfrecord", "csv"])
def test_the_command_writes_an_index_to_a_bucket(run, bucket, format):  # noqa: F811
    bucket.fill("data/", {f"a-{n}-of-2.{format}": encode(format, range(5 * n, 5 * n + 5)) for n in range(2)})
    files, flags = f"{bucket.url}/data", ("--storage-options", json.dumps(bucket.options))
    assert run("index", files, *flags, "-o", f"{bucket.url}/kept/i.json").status == 0
    assert len(open_numbered(files, format, index=f"{bucket.url}/kept/i.json", storage_options=bucket.options)) == 10
    for _ in range(2):
        assert run("index", files, *flags).out == f"{files}/a.index.json: 10 records in 2 shards\n"
    assert len(bucket.contents("data/")) == 3
    second = open_numbered(files, format, rank=1, world_size=2, storage_options=bucket.options)
    assert ids(second) == [5, 6, 7, 8, 9]
    assert run("verify", files, *flags, "--json").json["indexes"] == [f"{files}/a.index.json"]


def test_a_store_that_takes_no_index_is_told_the_way_round(run, tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(frames([b"x"]))
    url, real = upload(tmp_path), MemoryFileSystem._open

    def read_only(system, path, mode="rb", **more):
        if mode != "rb":
            raise PermissionError
        return real(system, path, mode, **more)

    monkeypatch.setattr(MemoryFileSystem, "_open", read_only)
    assert "--output" in run("index", url).error
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(tmp_path / "a", "a")
    assert "--output" in run("index", f"zip://a::{tmp_path}/a.zip").error
