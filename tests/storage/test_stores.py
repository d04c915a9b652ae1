"""HTTP, archives, caches and other back ends of fsspec."""

import errno
import os
import random
import shutil
import socket
import struct
import tarfile
import threading
import zipfile
from collections import Counter, defaultdict
from itertools import product

import fsspec
import pytest
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.storage.reading import frames, load, no_warning, opened, payloads, read
from torch_tfrecord.storage import remote, streams

RECORDS = [random.Random(number).randbytes(1000) for number in range(300)]


@pytest.fixture
def series(tmp_path):
    tfr.write_shards(tmp_path / "h" / "t", RECORDS, records_per_shard=50)
    return tmp_path / "h"


def archive(kind, path, members):
    if kind == "zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed:
            for member in members:
                packed.write(member, member.name)
    else:
        with tarfile.open(path, "w") as packed:
            for member in members:
                packed.add(member, member.name)
    return path


@pytest.mark.parametrize("pattern", ["t-*", "t@6"])
def test_a_listing_over_http_gives_the_shards_and_their_index(web, series, pattern):
    web.upload(series)
    dataset = opened(f"http://me:password@{web.host}/d/{pattern}")
    assert (len(dataset), read(dataset)) == (300, RECORDS)


@pytest.mark.parametrize("absent", [403, 404])
def test_a_folder_that_cannot_be_listed_over_http_is_read_by_name(web, series, absent):
    web.upload(series)
    web.lists, web.absent = False, absent
    assert read(opened(f"{web.url}/d/t@6")) == RECORDS
    assert read(opened(f"{web.url}/d/t-00000-of-00006")) == RECORDS[:50]


def test_a_folder_that_gcs_will_not_list_is_read_by_name(watched, series):
    def refuse(system, kind, path, *_):
        if kind == "ls" or not os.path.isfile(system.base + path):
            raise OSError("Forbidden: b/h/o\nno storage.objects.list access")

    watched(refuse)
    assert read(opened("watched://h/t@6")) == RECORDS
    assert read(opened("watched://h/t-00000-of-00006")) == RECORDS[:50]
    with pytest.raises(tfr.DataError, match=r"storage\.objects\.list.*name@N"):
        opened("watched://h/t-*")


def test_a_listing_that_fails_is_not_taken_for_one_without_an_index(web, series):
    web.upload(series)
    web.status = lambda request: 503 if request.path == "/d" else None
    with pytest.raises(OSError, match="503"):
        opened(f"{web.url}/d/t-00000-of-00006")


@pytest.mark.parametrize("pattern", ["*/t-*", "**/t-*", "**"])
def test_a_glob_does_not_pass_over_a_folder_whose_listing_fails(watched, tmp_path, pattern):
    for number in range(3):
        tfr.write_shards(tmp_path / f"h/{number}/t", payloads(1, number))
    failures = iter(range(2))

    def fail_twice(system, kind, path, *_):
        if (kind, path) == ("ls", "/1") and next(failures, None) is not None:
            raise ConnectionResetError

    watched(fail_twice)
    assert read(opened(f"watched://h/{pattern}")) == payloads(3)

    def refuse(system, kind, path, *_):
        if (kind, path) == ("ls", "/2"):
            raise PermissionError("no")

    watched(refuse)
    with pytest.raises(PermissionError, match=r"/2: access is refused.*leave it out of the pattern"):
        opened(f"watched://h/{pattern}")
    assert read(opened(f"watched://h/[01]/{pattern.removeprefix('*/')}")) == payloads(2)


@pytest.mark.parametrize(("pattern", "count"), [("**/t-*", 4), ("**", 4), ("[ab]/**/t-*", 3), ("*/**/x/t-*", 1)])
def test_a_deep_glob_over_http_does_not_pass_over_a_page_whose_connection_breaks(web, pattern, count):
    for number, folder in enumerate(["a/1/x/", "a/2/", "b/", "", ".hidden/"]):
        web.files[f"/d/{folder}t-0"] = frames(payloads(1, number))
    failures = iter(range(4))

    def hang_up(request):
        if request.path.rstrip("/") == "/d/a/1" and next(failures, None) is not None:
            request.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(request.connection.detach())
            raise ConnectionResetError

    web.status = hang_up
    assert read(opened(f"http://me:password@{web.host}/d/{pattern}")) == payloads(count)


@pytest.mark.parametrize("page", [{"link": "./{}".format}, {"more_links": ["?C=N;O=D", "../"]}])
def test_the_usual_listing_pages_are_understood(web, series, page):
    web.upload(series)
    vars(web).update(page)
    for pattern in "d/", "d/*", "d/**", "d/t-*":
        assert read(opened(f"{web.url}/{pattern}")) == RECORDS


def test_a_listed_folder_that_is_not_found_is_an_error(web):
    web.files = {f"/d/{number}/t": frames(payloads(1, number)) for number in range(2)}
    web.status = lambda request: 404 if request.path.startswith("/d/1") else None
    with pytest.raises(FileNotFoundError, match="/d/1: it does not exist"):
        opened(f"{web.url}/d/**/t")


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
@pytest.mark.parametrize("place", ["zip://t-*::{folder}.zip", "watched://{name}/t-*"])
def test_a_cache_keeps_apart_files_of_one_name_and_size(watched, tmp_path, cache, place):
    watched(lambda *_: None)
    for number, name in [*enumerate("ab")] * 2:
        tfr.write_shards(tmp_path / name / "t", payloads(3, 3 * number))
        shutil.make_archive(tmp_path / name, "zip", tmp_path / name)
        url, options = place.format(folder=tmp_path / name, name=name), {"cache_storage": str(tmp_path / "cache")}
        assert read(opened(f"{cache}::{url}", storage_options={cache: options})) == payloads(3, 3 * number)
    assert len(os.listdir(tmp_path / "cache")) == 2


def test_503_is_tried_again_and_401_is_not(web, series):
    web.upload(series)
    seen = Counter()

    def fail_twice(request):
        seen[key := (request.command, request.path, request.headers["Range"])] += 1
        return 503 if seen[key] <= 2 and (request.headers["Range"] is None or seen.total() % 2) else None

    web.status = fail_twice
    assert read(opened(f"{web.url}/d/t@6")) == RECORDS
    web.status, web.requests[:] = lambda request: 401, []
    with pytest.raises(PermissionError, match=r"401 Unauthorized.*credentials"):
        opened(f"{web.url}/d/t-00000-of-00006")
    assert [command for command, *_ in web.requests] == ["HEAD", "GET"]


@pytest.mark.parametrize("zipped", [False, True])
def test_a_server_that_compresses_replies_is_read(web, series, tmp_path, zipped):
    web.upload(series)
    web.files["/a.zip"], web.compresses = archive("zip", tmp_path / "a.zip", series.iterdir()).read_bytes(), True
    options = {"http": {"headers": {"X-Mine": "kept"}}}
    url = f"zip://t-*::{web.url}/a.zip" if zipped else f"{web.url}/d/t-*"
    assert read(opened(url, storage_options=options)) == RECORDS
    assert all(headers["X-Mine"] == "kept" for *_, headers in web.requests)
    assert options == {"http": {"headers": {"X-Mine": "kept"}}}


def test_a_server_without_ranges_serves_small_files_and_names_the_fix_for_large_ones(web, monkeypatch):
    web.files["/a"], web.ranges = frames(RECORDS), False
    assert read(opened(f"{web.url}/a")) == RECORDS
    monkeypatch.setattr(remote, "_UNRANGED_BYTES", 1000)
    with pytest.raises(tfr.DataError, match=r"ignores byte ranges.*simplecache::"):
        read(opened(f"{web.url}/a"))
    assert read(opened(f"simplecache::{web.url}/a")) == RECORDS


@pytest.mark.parametrize("kind", ["tar", "zip"])
@pytest.mark.parametrize("scan", [False, True])
def test_threads_get_the_right_bytes_of_an_archives_members(tmp_path, monkeypatch, kind, scan):
    monkeypatch.setattr(streams, "REQUEST_BYTES", 3000)
    lines = [f"{number:099}" for number in range(4000)]
    for part in range(8):
        (tmp_path / f"{part}.txt").write_text("\n".join(lines[part::8]))
    url = f"{kind}://*.txt::{archive(kind, tmp_path / 'a', list(tmp_path.iterdir()))}"
    dataset = tfr.TextLineDataset(url, encoding="latin-1", threads=4, min_after_dequeue=100, scan=scan)
    assert sorted(sample["line"] for sample in dataset) == lines


def test_no_instance_of_a_blocking_file_system_serves_two_threads(watched, series):
    users = defaultdict(set)
    watched(lambda system, *_: users[id(system), system].add(threading.get_ident()))  # instances compare equal
    assert read(opened("watched://h/t-*")) == RECORDS
    assert len(users) > 1
    assert {len(threads) for threads in users.values()} == {1}


def test_one_name_in_two_archives_or_on_two_hosts_is_two_shards(tmp_path, watched):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "data.csv").write_text(f"id,name\n1,{name}\n")
        archive("zip", tmp_path / f"{name}.zip", [tmp_path / name / "data.csv"])
    for form in f"zip://data.csv::{tmp_path}/{{}}.zip", "watched://{}/data.csv":
        with no_warning():
            samples = list(tfr.CSVDataset([form.format("b"), form.format("a")], with_keys=True))
        assert [(s["name"], s["_key"]) for s in samples] == [(name, f"{form.format(name)}:0") for name in "ab"]
        with pytest.warns(UserWarning, match="more than once"):
            assert len(list(tfr.CSVDataset([form.format("a"), form.format("a").replace("data", "*")]))) == 1


def test_a_back_end_without_cat_file_fetches_only_what_is_needed(watched, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "REQUEST_BYTES", 50_000)
    (tmp_path / "h/a").write_bytes(frames(RECORDS))
    sizes = []
    watched(lambda _, kind, path, start=0, end=0: sizes.append(end - start))
    assert read(opened("watched://h/a", compression="none")) == RECORDS
    assert sum(sizes) == len(frames(RECORDS))


@pytest.mark.parametrize("named", [True, False], ids=["cache_storage", "temporary"])
def test_simplecache_fetches_each_shard_once_for_all_workers_and_epochs(web, series, tmp_path, named):
    web.upload(series)
    options = {"simplecache": {"cache_storage": str(tmp_path / "cache")}} if named else None
    dataset = opened(f"simplecache::{web.url}/d/t-*", storage_options=options, min_after_dequeue=20)
    loader = DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork")
    for epoch in range(2):
        dataset.set_epoch(epoch)
        assert sorted(read(loader)) == sorted(RECORDS)
    fetched = Counter(path for command, path, _ in web.requests if command == "GET" and "-of-" in path)
    assert sorted(fetched.values()) == [1] * 6


def downloads(web):
    return sum(command == "GET" and path == "/a" for command, path, _ in web.requests)


PLACES = ["{cache}::watched://h/a", "{cache}::memory://h/a", "zip://a::{cache}::{web}/a.zip"]


@pytest.mark.parametrize(
    ("cache", "place"), [*product(["simplecache", "filecache"], PLACES), ("blockcache", PLACES[0])]
)
def test_a_cache_gives_the_new_data_after_a_rewrite_at_the_same_size(web, watched, tmp_path, cache, place):
    options = {cache: {"cache_storage": str(tmp_path / "cache")}}
    for records in payloads(3), payloads(3, 3):
        (tmp_path / "h/a").write_bytes(frames(records))
        with zipfile.ZipFile(tmp_path / "a.zip", "w") as packed:
            packed.write(tmp_path / "h/a", "a")
        web.files["/a.zip"] = (tmp_path / "a.zip").read_bytes()
        fsspec.filesystem("memory").pipe("/h/a", frames(records))
        assert read(opened(place.format(cache=cache, web=web.url), storage_options=options)) == records


@pytest.mark.parametrize(("etags", "fetches"), [(True, 2), (False, 4)], ids=["ETag", "no version"])
def test_a_copy_serves_later_datasets_only_if_the_store_shows_versions(web, tmp_path, etags, fetches):
    web.etags, options = etags, {"simplecache": {"cache_storage": str(tmp_path)}}
    for first in 0, 0, 3, 3:
        web.files["/a"] = frames(payloads(3, first))
        dataset = opened(f"simplecache::{web.url}/a", storage_options=options)
        assert read(dataset) == read(load(dataset, 1)) == payloads(3, first)
    assert downloads(web) == fetches


def test_simplecache_fetches_again_what_is_deleted_from_its_folder(web, tmp_path):
    web.files["/a"] = frames(payloads(3))
    dataset = opened(f"simplecache::{web.url}/a", storage_options={"cache_storage": str(tmp_path / "cache")})
    read(dataset)
    shutil.rmtree(tmp_path / "cache")
    assert read(dataset) == payloads(3)


@pytest.mark.filterwarnings("ignore:flock")
def test_simplecache_works_on_a_disk_without_flock(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", flock)
    (path,) = tfr.write_shards(f"memory://{tmp_path}/a", payloads(3))
    assert read(opened(f"simplecache::{path}", storage_options={"cache_storage": str(tmp_path)})) == payloads(3)


@pytest.mark.parametrize("size", [30_000, 300_000, 2_000_000])
def test_a_link_that_cuts_every_reply_over_20_kb_is_an_error(web, size):
    web.files["/a"], web.longest = frames([bytes(size)]), 20_000
    with pytest.raises(OSError, match=r"/a \(byte 0\): reading failed after 8 attempts"):
        read(opened(f"{web.url}/a", on_error="skip"))


def test_a_request_that_had_to_shrink_does_not_fail_anew_for_each_piece(web):
    web.files["/a"], web.longest = frames([bytes(2_000_000)]), 70_000
    assert read(opened(f"{web.url}/a")) == [bytes(2_000_000)]
    assert downloads(web) < 45  # 32 pieces, after 5 failures


def test_simplecache_replaces_a_copy_of_another_size(web, tmp_path):
    options = {"simplecache": {"cache_storage": str(tmp_path)}}
    for count in 5, 3, 8:
        web.files["/a"] = frames(payloads(count))
        assert read(opened(f"simplecache::{web.url}/a", storage_options=options)) == payloads(count)
