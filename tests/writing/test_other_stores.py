"""Writing where a copy is not at once, a rename does not replace, or paths have backslashes."""

import errno
import ntpath
import os
import types

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import torch_tfrecord as tfr
from tests.storage.clouds import Azure, WebHdfs, running
from tests.storage.reading import no_warning, opened, payloads, read
from tests.support import frame
from torch_tfrecord.writing import shards as series, writer as writing

OLD, NEW = payloads(4), payloads(4, 4)


class SmbError(OSError):
    """Like smbprotocol's errors, this is never a FileNotFoundError, whatever its errno."""


class Share(MemoryFileSystem):
    """A file system that, like SMB, refuses to rename onto a file."""

    protocol, cachable = "share", False

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.removeprefix("share://").strip("/")

    def info(self, path, **options):
        if "*" in path:
            error = SmbError(0, "STATUS_OBJECT_NAME_INVALID")
            error.ntstatus = 0xC0000033
            raise error
        try:
            return super().info(path, **options)
        except FileNotFoundError:
            raise SmbError(errno.ENOENT, "No such file or directory") from None

    def mv(self, source, target):
        if target in self.store or self.stalls(source):
            raise SmbError(errno.EEXIST, "File exists")
        self.store[target] = self.store.pop(source)


@pytest.fixture(params=["azure", "webhdfs", "smb"])
def store(request, monkeypatch):
    """A folder's `url`, its `options`, `contents()` by name, and `stall(which)` to make some moves fail."""
    for name in [name for name in os.environ if name.startswith("AZURE_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    if request.param == "smb":
        fsspec.register_implementation("share", Share, clobber=True)
        monkeypatch.setattr(Share, "store", {})
        monkeypatch.setattr(Share, "pseudo_dirs", [""])
        monkeypatch.setattr(Share, "stalls", lambda *_: False, raising=False)
        yield types.SimpleNamespace(
            url="share://d",
            options={},
            contents=lambda: {name.removeprefix("/d/"): file.getvalue() for name, file in Share.store.items()},
            stall=lambda which: monkeypatch.setattr(Share, "stalls", staticmethod(which)),
        )
        return
    client = {"azure": "adlfs", "webhdfs": "requests"}[request.param]
    pytest.importorskip(client, reason=f"{client} is not installed")
    with running(Azure if request.param == "azure" else WebHdfs) as server:
        host = f"127.0.0.1:{server.server_port}"
        azure = {"connection_string": f"AccountName=a;AccountKey=dGVzdA==;BlobEndpoint=http://{host}/a"}
        yield types.SimpleNamespace(
            url="az://container/d" if request.param == "azure" else f"webhdfs://{host}/d",
            options=azure if request.param == "azure" else {},
            contents=lambda: {name.partition("d/")[2]: data for name, data in server.files.items()},
            stall=lambda which: setattr(server, "stalls", which),
        )


def write_file(store, records):
    with tfr.TFRecordWriter(f"{store.url}/a", storage_options=store.options) as writer:
        for record in records:
            writer.write(record)


def write_series(store, records):
    tfr.write_shards(f"{store.url}/a", records, num_shards=2, storage_options=store.options)


def test_a_series_is_written_and_replaced(store, tmp_path):
    for records in OLD, NEW:
        with no_warning():
            write_series(store, records)
            assert read(opened(f"{store.url}/a-*", storage_options=store.options)) == records
        tfr.write_shards(tmp_path / "a", records, num_shards=2)
        assert store.contents() == {path.name: path.read_bytes() for path in tmp_path.iterdir()}


def test_a_file_is_replaced_by_one_of_its_size(store):
    for records in OLD, NEW:
        write_file(store, records)
        assert store.contents() == {"a": b"".join(map(frame, records))}


@pytest.mark.parametrize(("write", "ending"), [(write_file, ".partial"), (write_series, ".partial/1")])
def test_a_move_that_fails_is_an_error_and_loses_nothing(store, monkeypatch, write, ending):
    write(store, OLD)
    before = store.contents()
    store.stall(lambda source: source.endswith(ending))
    monkeypatch.setattr(writing, "COPY_SECONDS", 1)
    with pytest.raises(OSError, match="/d/a"):
        write(store, NEW)
    assert store.contents() == before


@pytest.mark.parametrize("join", ["/".join, lambda parts: ntpath.join(*parts)], ids=["slash", "os.path.join"])
def test_keys_have_slashes_on_windows(tmp_path, monkeypatch, join):
    for module in writing, series:
        monkeypatch.setattr(module, "os", types.SimpleNamespace(**vars(os) | {"path": ntpath}))
    url = f"memory://{tmp_path}"
    for records in OLD, NEW:
        assert tfr.write_shards(join([url, "a"]), records) == [f"{url}/a-00000-of-00001"]
        tfr.TFRecordWriter(join([url, "b"])).close()
    keys = [key.removeprefix(str(tmp_path)) for key in MemoryFileSystem.store if key.startswith(str(tmp_path))]
    assert sorted(keys) == ["/a-00000-of-00001", "/a.index.json", "/b"]
    assert read(opened(f"{url}/a-*")) == NEW
