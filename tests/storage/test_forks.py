"""A forked worker leaves its parent's connections alone, whenever it collects garbage and whatever it reads."""

import gc
import os
import subprocess
import sys
import weakref
from types import SimpleNamespace

import fsspec
import pytest

from tests.storage.reading import frames, load, opened, payloads

CONTENT = frames(payloads(2))


def collect(value):
    gc.collect()
    return value


@pytest.fixture
def url(web):
    web.files["/a"] = CONTENT
    return f"{web.url}/a"


@pytest.mark.parametrize("moment", ["worker_init_fn", "collate_fn"], ids=["before reading", "while reading"])
@pytest.mark.parametrize("reads", ["the same file system", "another file system", "no store"])
def test_the_parent_gets_its_replies_after_a_worker_has_collected_garbage(url, reads, moment):
    timeout = pytest.importorskip("aiohttp").ClientTimeout(total=10)  # which ends a stall
    options = {"client_kwargs": {"timeout": timeout}, "headers": {"Accept-Encoding": "identity"}}
    dataset = opened(url, storage_options=options if reads == "the same file system" else None)
    fsspec.filesystem("http", **options).cat_file(url)
    assert len(load([1, 2] if reads == "no store" else dataset, 1, **{moment: collect})) == 2
    assert fsspec.filesystem("http", **options).cat_file(url) == CONTENT


COLLECTED_DURING_THE_FORK = """
import gc, os, sys
import aiohttp, fsspec

os.register_at_fork(after_in_child=gc.collect)  # this runs after fsspec's hook, and before ours
import torch_tfrecord as tfr

url, options = sys.argv[1], {"client_kwargs": {"timeout": aiohttp.ClientTimeout(total=10)}}
tfr.TFRecordDataset(url, parse=False)
fsspec.filesystem("http", **options).cat_file(url)
if not os.fork():
    os._exit(0)
os.wait()
sys.stdout.buffer.write(fsspec.filesystem("http", **options).cat_file(url))
"""


def test_the_parent_gets_its_replies_after_a_collection_during_the_fork(url):
    run = subprocess.run([sys.executable, "-c", COLLECTED_DURING_THE_FORK, url], capture_output=True, timeout=120)
    assert run.stdout == CONTENT, run.stderr.decode()


def test_a_dropped_file_system_is_closed_by_the_parent_alone(url, tmp_path):
    opened(url)
    system = fsspec.filesystem("http", skip_instance_cache=True)
    weakref.finalize(system, lambda: (tmp_path / str(os.getpid())).touch())
    gc.disable()
    try:
        del system
        load([1], 1, collate_fn=collect)
    finally:
        gc.enable()
    gc.collect()
    assert os.listdir(tmp_path) == [str(os.getpid())]


def test_the_parent_lets_go_of_its_file_systems_after_a_fork(url):
    opened(url)
    system = weakref.ref(fsspec.filesystem("http", headers={"X-Url": url}))
    load([1], 1)
    system().clear_instance_cache()
    gc.collect()
    assert system() is None


def test_a_worker_starts_with_no_smb_sessions(url, monkeypatch):
    opened(url)
    sessions = {"server:445": object()}
    monkeypatch.setitem(sys.modules, "smbclient._pool", SimpleNamespace(_SMB_CONNECTIONS=sessions))
    assert load([1], 1, collate_fn=lambda _: len(sessions)) == [0]
    assert len(sessions) == 1
