"""Batches cross from a worker in memory that is used again, and must never show it."""

import os
import pickle
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from torch_tfrecord.datasets import mailbox, transport

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="mailboxes need /proc")


@pytest.fixture
def dataset(tmp_path):
    """Its batches grow from nothing to more than a megabyte."""
    samples = ({"id": number, "values": np.full(number * 700, number, np.float32)} for number in range(120))
    files = tfr.write_shards(tmp_path / "train", samples)
    return tfr.TFRecordDataset(files, {"id": "int64", "values": tfr.VarLen("float32")}, batch_size=4)


def assert_whole(batches):
    assert sorted(torch.cat([batch["id"] for batch in batches]).tolist()) == list(range(120))
    for batch in batches:
        assert type(batch) is dict
        for number, values in zip(batch["id"].tolist(), batch["values"], strict=True):
            assert (values[: number * 700] == number).all() and not values[number * 700 :].any()


@pytest.mark.parametrize("prefetch_factor", [1, 2, 30])
def test_batches_that_are_kept_stay_as_they_came(dataset, prefetch_factor):
    options = {"num_workers": 2, "prefetch_factor": prefetch_factor, "persistent_workers": True}
    loader = DataLoader(dataset, batch_size=None, **options)
    next(iter(loader))
    first, second = list(loader), list(loader)
    assert_whole(first)
    assert_whole(second)


def test_a_parent_that_is_kept_out_of_proc_gets_shared_memory(dataset, monkeypatch):
    def refuse(address):
        raise PermissionError(address.path)

    monkeypatch.setattr(mailbox, "_opened", refuse)
    batches = list(DataLoader(dataset, batch_size=None, num_workers=1))
    assert_whole(batches)


def test_only_a_queues_pickle_is_good_for_one_load():
    parcel = transport.Parcel(values=torch.arange(2**16))
    pickle.loads(ForkingPickler.dumps(parcel))
    descriptors = len(os.listdir("/proc/self/fd"))
    kept = pickle.dumps(parcel)
    for _ in range(20):
        posted = ForkingPickler.dumps(parcel)
        assert torch.equal(pickle.loads(posted)["values"], pickle.loads(kept)["values"])
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 2
    with pytest.raises(OSError, match="received before"):
        pickle.loads(posted)


def test_with_no_shared_memory_to_be_had_batches_go_through_the_pipe(dataset, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(transport, "_shared", full)
    monkeypatch.setattr(mailbox.Mailbox, "lend", full)
    assert_whole(list(DataLoader(dataset, batch_size=None, num_workers=1, timeout=60)))


def test_a_tensor_keeps_its_memory_format():
    images = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    sent = {"images": images, "every_other": images[:, :, ::2], "repeated": torch.ones(1, 3).expand(4, 3)}
    received = pickle.loads(pickle.dumps(transport.Parcel(sent)))
    assert all(torch.equal(received[name], tensor) for name, tensor in sent.items())
    assert received["images"].stride() == images.stride()
