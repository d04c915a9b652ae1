"""No secret from a URL or from storage_options is shown or stored."""

import base64
import hashlib
import json

import pytest

import torch_tfrecord as tfr
from tests.order.test_golden import STATE
from tests.storage.reading import flipped, frames, load, opened, payloads, read
from tests.storage.servers import everything_said
from torch_tfrecord.storage.stores import public

SECRET = "hunter2hunter2"
RECORDS = payloads(9)
WAYS = {
    "header": ("http://{}/d/a", {"headers": {"Authorization": f"Bearer {SECRET}"}}),
    "password": (f"http://me:{SECRET}@{{}}/d/a", None),
    "token as user": (f"http://{SECRET}@{{}}/d/a", None),
    "signature": (f"http://{{}}/d/a?se=2030&sig={SECRET}", None),
    "unknown field": (f"http://{{}}/d/a?code={SECRET}", None),
    "chained": (f"simplecache::http://{{}}/d/a?X-Amz-Signature={SECRET}", None),
}


def has_secret(request):
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    return SECRET in request.path + (base64.b64decode(value).decode() if scheme == "Basic" else value)


@pytest.fixture(params=WAYS)
def guarded(request, web):
    """Opens a shard that is served only to those who send the secret."""
    url, options = WAYS[request.param]
    web.files["/d/a"] = frames(RECORDS)
    web.status = lambda request: None if has_secret(request) else 403
    return lambda **more: opened(url.format(web.host), storage_options=options, **more)


def test_the_server_gets_the_secret_and_keys_warnings_reprs_and_states_do_not(web, guarded):
    web.files["/d/a"] = flipped(frames(RECORDS), 3 * 24)
    dataset = guarded(with_keys=True, on_error="skip")
    samples = iter(dataset)
    with pytest.warns(UserWarning, match="Skipped") as warned:
        keys = [sample["_key"] for sample in samples]
    assert len(keys) == 8
    assert keys[0].startswith(f"{web.url}/d/a")
    assert SECRET not in f"{keys} {[str(w.message) for w in warned]} {dataset!r} {json.dumps(samples.state_dict())}"


@pytest.mark.parametrize(("status", "named"), [(503, "503 Service Unavailable"), (401, "401"), (404, "")])
@pytest.mark.parametrize("early", [True, False], ids=["when made", "when read"])
def test_errors_name_the_cause_and_no_secret(web, guarded, status, named, early):
    dataset = None if early else guarded()
    web.status = lambda request: status
    with pytest.raises(tfr.DataError, match=f"{web.url}/d/a.*{named}") as caught:
        read(guarded() if early else dataset)
    assert SECRET not in everything_said(caught.value)


def test_an_error_from_a_worker_holds_no_secret(web):
    web.files["/d/a"] = frames(RECORDS)
    dataset = opened(f"{web.url}/d/a?sig={SECRET}")
    web.status = lambda request: 403
    with pytest.raises(PermissionError, match="403 Forbidden") as caught:
        load(dataset, 1)
    assert SECRET not in everything_said(caught.value)


@pytest.mark.parametrize("call", ["info", "read"])
def test_what_a_back_end_quotes_is_blotted_out(tmp_path, watched, call):
    def fail(system, kind, *_):
        if kind == call:
            raise RuntimeError(f"{system.storage_options} pass/{SECRET}2 was sent to https://cdn.invalid/a?k={SECRET}3")

    (tmp_path / "h/a").write_bytes(frames(RECORDS))
    watched(fail)
    url, options = "watched://me:hunter2@h/a", {"login": {"keys": [f"{SECRET}2", b"hunter2x"]}}
    with pytest.raises(tfr.DataError, match=r"RuntimeError.*was sent to https://cdn.invalid/a") as caught:
        read(opened(url, storage_options=options))
    assert "hunter2" not in everything_said(caught.value)


def test_a_renewed_signature_names_the_same_shards(web, tmp_path):
    tfr.write_shards(tmp_path / "a", RECORDS, records_per_shard=5)
    web.upload(tmp_path)
    web.lists = False

    def dataset(signature):
        web.status = lambda request: None if request.path.endswith(f"?se={signature}&sig={signature}") else 403
        files, index = (f"{web.url}/d/{name}?se={signature}&sig={signature}" for name in ("a@2", "a.index.json"))
        return opened(files, index=index, min_after_dequeue=4)

    whole, samples = read(dataset("old")), iter(dataset("old"))
    next(samples)
    renewed = dataset("new")
    resumed = iter(renewed)
    resumed.load_state_dict(samples.state_dict())
    assert (len(renewed), read(resumed)) == (9, whole[1:])


def test_a_state_of_version_1_from_a_signed_url_still_loads(web):
    web.files["/a"] = stored = frames([b"one", b"two"])
    listing = hashlib.sha256(f"a?sig=x\0{len(stored)}".encode()).digest()
    state = json.loads(STATE) | {"data": hashlib.sha256(listing + bytes([1, 1])).hexdigest()[:16], "world_size": 1}
    state |= {"rank": 0, "seed": 0, "min_after_dequeue": 0, "shuffle_files": False}
    resumed = iter(opened(f"{web.url}/a?sig=x"))
    resumed.load_state_dict(state | {"delivered": 1, "step": 1, "witness_crc": None, "witness_step": 1})
    assert read(resumed) == [b"two"]


@pytest.mark.parametrize("query", ["id={}", "doc={}", "token={}", "sig=x&doc={}"])
def test_files_that_differ_only_in_their_query_are_all_read(web, query):
    names = [f"/get?{query.format(number)}" for number in range(3)]
    web.files |= {name: frames([name.encode()]) for name in names}
    assert read(opened([web.url + name for name in names[::-1]])) == [name.encode() for name in names]


def test_signed_urls_sort_as_they_are_spelled(web):
    web.files |= {f"/{name}": frames([name.encode()]) for name in ("a1", "a10")}
    assert read(opened([f"{web.url}/a1?sig=x", f"{web.url}/a10?sig=x"])) == [b"a10", b"a1"]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:se/cr+et@bucket/a", "s3://bucket/a"),
        ("ftp://me:p@ss@host:21/a@2", "ftp://host:21/a@2"),
        ("zip://t@2::https://me:x@host/a.zip?id=4&Signature=x&Expires=1", "zip://t@2::https://host/a.zip?id=4"),
        ("https://host:8000/t@2?download=true", None),
        ("s3://bucket/part-??", None),
        ("abfs://container@account/a", None),
        ("local/me:x@y?sig=1", None),
    ],
)
def test_only_secrets_are_taken_out_of_a_url(url, shown):
    assert public(url) == (shown or url)
