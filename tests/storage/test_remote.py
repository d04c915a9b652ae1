"""Object stores: s3fs against moto's server on loopback, through a proxy that counts requests and drops replies."""

import http.client
import http.server
import os
import random
import threading
import uuid

import fsspec
import numpy as np
import pytest

import torch_tfrecord as tfr
from tests.storage.reading import flipped, frames, load, no_warning, opened, payloads, read, until_error
from torch_tfrecord.storage import remote, streams

HOST = "127.0.0.1"
RECORDS = [random.Random(number).randbytes(1000) for number in range(600)]


def client_options(port):
    return {"key": "test", "secret": "test", "endpoint_url": f"http://{HOST}:{port}"}


class Relay(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        upstream = http.client.HTTPConnection(HOST, self.server.upstream)
        upstream.request(self.command, self.path, headers=dict(self.headers))
        reply = upstream.getresponse()
        body = reply.read()
        upstream.close()
        if self.command == "GET" and "Range" in self.headers and not self.path.endswith(".json"):
            start = int(self.headers["Range"].removeprefix("bytes=").split("-")[0])
            self.server.starts.append(start)
            body = body[: len(body) // 2] if self.server.drops(start, len(body)) else body
        self.send_response_only(reply.status)
        for name, value in reply.getheaders():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture(scope="module")
def server():
    """The port of an S3 server. No client looks for credentials, settings or a proxy outside the test."""
    pytest.importorskip("s3fs", reason="s3fs is not installed")
    moto = pytest.importorskip("moto.server", reason="moto, the S3 server, is not installed")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        running = moto.ThreadedMotoServer(HOST, 0, verbose=False)
        running.start()
        yield running.get_host_and_port()[1]
        running.stop()


class Bucket:
    def __init__(self, port, proxy):
        self.url, self.proxy = f"s3://b{uuid.uuid4().hex}", proxy
        self.options = {"storage_options": client_options(proxy.server_port)}
        self.direct = fsspec.filesystem("s3", **client_options(port))
        self.direct.mkdir(self.url)

    def put(self, name, data):
        self.direct.pipe(f"{self.url}/{name}", data)

    def upload(self, folder):
        for path in folder.iterdir():
            self.put(f"data/{path.name}", path.read_bytes())

    def open(self, pattern, **options):
        return opened(f"{self.url}/{pattern}", **self.options, **options)


@pytest.fixture
def bucket(server):
    with http.server.ThreadingHTTPServer((HOST, 0), Relay) as proxy:
        proxy.upstream, proxy.starts, proxy.drops = server, [], lambda start, size: False
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield Bucket(server, proxy)
        proxy.shutdown()


@pytest.fixture
def small_requests(monkeypatch):
    """Requests come one at a time. Only our own retries are left, and they do not pause."""
    monkeypatch.setattr(streams, "REQUEST_BYTES", 100_000)
    monkeypatch.setattr(streams, "REQUESTS_AHEAD", 1)
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)


def test_patterns_mean_what_they_mean_on_disk(bucket):
    data = ["d/k=1/part 1+[x]", "d/t-00000-of-00002", "d/t-00001-of-00002"]
    for name in [*data, "d/_SUCCESS", "d/.t.crc", "d/.t.partial/t-00000-of-00001", "dd/t"]:
        bucket.put(name, frames([name.encode()]))
    expected = {"d": data, "d/": data, "d/*": data, "d/**": data, "d/t-*": data[1:], "d/t@2": data[1:]}
    expected |= {"d/*/*": data[:1], "d/k=?/part*": data[:1]}
    with no_warning():
        for pattern, names in (expected | {data[0]: data[:1]}).items():
            assert [record.decode() for record in read(bucket.open(pattern))] == names, pattern
    assert next(iter(bucket.open("dd/t", with_keys=True)))["_key"] == f"{bucket.url}/dd/t:0"
    with pytest.raises(FileNotFoundError, match=r'dd/x\*: no shard matches. The folder holds: "t"'):
        bucket.open("dd/x*")
    bucket.put("dd/later", frames([b"later"]))
    assert read(bucket.open("dd/*")) == [b"later", b"dd/t"]


@pytest.mark.parametrize(
    ("context", "compression", "indexed"),
    [
        ("fork", None, True),
        ("fork", "gzip", True),
        ("fork", "zlib", False),
        pytest.param("spawn", None, False, marks=pytest.mark.slow),
    ],
)
def test_workers_read_every_record_once_after_the_parent_has_connected(bucket, tmp_path, context, compression, indexed):
    tfr.write_shards(tmp_path / "shard", RECORDS, records_per_shard=250, compression=compression)
    if not indexed:
        (tmp_path / "shard.index.json").unlink()
    bucket.upload(tmp_path)
    dataset = bucket.open("data/shard-*", min_after_dequeue=50, batch_size=64, threads=int(indexed))
    next(iter(dataset))
    assert sorted(record for batch in read(load(dataset, 2, context)) for record in batch) == sorted(RECORDS)


def test_counts_and_features_come_from_the_index_without_a_read_of_the_shards(bucket, tmp_path):
    tfr.write_shards(tmp_path / "shard", [{"x": np.full((2, 2), n, np.uint8)} for n in range(9)], records_per_shard=4)
    bucket.upload(tmp_path)
    dataset = tfr.TFRecordDataset(f"{bucket.url}/data", **bucket.options)
    assert (len(dataset), bucket.proxy.starts) == (9, [])
    assert dataset.indexed()[6]["x"].tolist() == [[6, 6], [6, 6]]


def test_remote_data_is_scanned_only_when_asked(bucket):
    bucket.put("shard", frames(RECORDS))
    with pytest.raises(TypeError, match="scan=True"):
        len(bucket.open("shard"))
    assert bucket.proxy.starts == []
    assert len(bucket.open("shard", scan=True)) == 600


@pytest.mark.parametrize("options", [{}, {"min_after_dequeue": 1000}, {"threads": 2}], ids=str)
def test_a_shard_is_read_in_a_few_large_requests(bucket, tmp_path, options):
    tfr.write_shards(tmp_path / "shard", (bytes(1000) for _ in range(10_000)))
    bucket.upload(tmp_path)
    dataset = bucket.open("data", batch_size=1000, **options)
    assert sum(map(len, read(dataset))) == 10_000
    assert len(bucket.proxy.starts) <= 20


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_connection_that_drops_resumes_where_it_was(bucket, tmp_path, small_requests, compression):
    tfr.write_shards(tmp_path / "shard", RECORDS, compression=compression)
    bucket.upload(tmp_path)
    dataset, faults = bucket.open("data"), iter([False, False, True, True, False, True])
    bucket.proxy.starts.clear()
    bucket.proxy.drops = lambda start, size: next(faults, False)
    assert read(dataset) == RECORDS
    assert bucket.proxy.starts[:5] == [0, 100_000, 200_000, 200_000, 200_000]
    assert bucket.proxy.starts == sorted(bucket.proxy.starts)


def test_a_connection_that_never_lasts_for_a_whole_request_still_delivers(bucket, small_requests):
    bucket.put("shard", frames(RECORDS[:150]))
    bucket.proxy.drops = lambda start, size: size > 60_000
    assert read(bucket.open("shard")) == RECORDS[:150]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_what_does_not_recover_is_an_error_after_bounded_retries(bucket, small_requests, on_error):
    bucket.put("shard", frames(RECORDS))
    bucket.proxy.drops = lambda start, size: start >= 100_000
    seen, error = until_error(bucket.open("shard", on_error=on_error))
    assert seen == RECORDS[: len(seen)]
    assert str(error).startswith(f"{bucket.url}/shard (byte 100000): reading failed after 8 attempts")
    assert bucket.proxy.starts.count(100_000) == 8


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize(
    ("replacement", "cause"),
    [(RECORDS[:400], "changed"), (RECORDS[::-1], "changed"), (RECORDS * 2, "changed"), (None, "FileNotFoundError")],
    ids=["shorter", "as long", "longer", "deleted"],
)
def test_an_object_that_is_replaced_in_mid_read_is_an_error(bucket, small_requests, replacement, cause):
    bucket.put("shard", frames(RECORDS))
    samples = iter(bucket.open("sh*", on_error="skip"))
    next(samples)
    bucket.put("shard", frames(replacement)) if replacement else bucket.direct.rm(f"{bucket.url}/shard")
    assert cause in str(until_error(samples)[1])


def test_folder_markers_are_not_shards(bucket, tmp_path):
    tfr.write_shards(tmp_path / "shard", RECORDS)
    for path in tmp_path.iterdir():
        bucket.put(f"d/sub/{path.name}", path.read_bytes())
    for marker in "d/", "d/sub/", "d/empty/":
        bucket.direct.call_s3("put_object", Bucket=bucket.url.removeprefix("s3://"), Key=marker)
    for pattern in "d/**", "d/*", "d/sub":
        with no_warning():
            assert len(bucket.open(pattern)) == 600, pattern


def test_simplecache_over_s3_serves_later_epochs_from_the_disk(bucket, tmp_path):
    tfr.write_shards(tmp_path / "in/shard", RECORDS, records_per_shard=200)
    bucket.upload(tmp_path / "in")
    options = {"s3": bucket.options["storage_options"], "simplecache": {"cache_storage": str(tmp_path / "cache")}}
    dataset = opened(f"simplecache::{bucket.url}/data/shard-*", storage_options=options, min_after_dequeue=50)
    assert sorted(read(load(dataset, 2))) == sorted(RECORDS)
    copies = {path: path.stat().st_ino for path in (tmp_path / "cache").iterdir() if not path.suffix}
    assert sorted(read(load(dataset, 2))) == sorted(RECORDS)
    assert (len(copies), copies) == (4, {path: path.stat().st_ino for path in copies})


def test_damage_is_located_and_skipped_as_on_disk(bucket):
    bucket.put("shard", flipped(frames(payloads(9)), 3 * 24))
    with pytest.raises(tfr.CorruptRecordError, match=rf"{bucket.url}/shard, record 3 \(byte 72\)"):
        list(tfr.read_records(f"{bucket.url}/shard", **bucket.options))
    with pytest.warns(UserWarning, match="Skipped"):
        assert read(bucket.open("shard", on_error="skip")) == payloads(3) + payloads(5, 4)


def test_other_formats_read_from_a_bucket(bucket):
    bucket.put("a.csv", b"id,name\n1,a\n2,b\n")
    url = f"{bucket.url}/*.csv"
    assert [sample["name"] for sample in tfr.CSVDataset(url, **bucket.options)] == ["a", "b"]
    assert [sample["line"] for sample in tfr.TextLineDataset(url, **bucket.options)] == ["id,name", "1,a", "2,b"]
    rows = tfr.FixedLengthDataset(url, {"row": tfr.Raw("uint8", 4)}, header_bytes=8, **bucket.options)
    assert [bytes(sample["row"].tolist()) for sample in rows] == [b"1,a\n", b"2,b\n"]


def test_any_fsspec_url_will_do(tmp_path):
    archive = fsspec.filesystem("zip", fo=str(tmp_path / "a.zip"), mode="w")
    archive.pipe({"d/a": frames(payloads(3)), "d/b": frames(payloads(3, 3))})
    archive.close()
    assert read(opened(f"zip://d/*::{tmp_path}/a.zip")) == payloads(6)
