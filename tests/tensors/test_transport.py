"""Batches cross from a worker in memory that is used again, and must never show it."""

import multiprocessing
import os
import pickle
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data._utils.pin_memory import pin_memory

import torch_tfrecord as tfr
from tests.payloads import noise, plain, typed
from torch_tfrecord import columns as memory
from torch_tfrecord.columns import Ragged
from torch_tfrecord.padding import PadRule
from torch_tfrecord.tensors import shared_memory as mailbox
from torch_tfrecord.tensors import transport
from torch_tfrecord.tensors.conversion import to_batches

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


def test_torchs_private_way_to_shared_memory_is_not_needed(dataset, monkeypatch):
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", None)
    monkeypatch.setattr(mailbox.Mailbox, "lend", lambda *_: None)
    assert_whole(list(DataLoader(dataset, batch_size=None, num_workers=1, timeout=20)))


def crossed(message):
    return pickle.loads(ForkingPickler.dumps(message))


def large(value):
    """A tensor that came in a box, as all do after the first message."""
    crossed(transport.Parcel())
    return crossed(transport.Bundle([torch.full((2**16,), value)], None)).items[0]


def test_a_box_is_used_again_only_when_its_last_view_has_gone():
    before = set(mailbox._held)
    view = large(1)[5:].numpy()[::2]
    assert len(set(mailbox._held) - before) == 1
    boxes = {id(box) for box in transport._mailbox(os.getpid())._boxes}
    assert [int(large(value)[0]) for value in range(2, 9)] == list(range(2, 9))
    assert len({id(box) for box in transport._mailbox(os.getpid())._boxes} - boxes) <= 1
    assert (view == 1).all()
    del view
    assert set(mailbox._held) <= before


def test_a_forked_child_and_its_parent_never_give_back_each_others_tensor():
    kept = {"parent's": large(1), "child's": large(2)}
    ours, theirs = multiprocessing.Pipe()

    def child():
        del kept["parent's"]
        theirs.send(None)
        theirs.recv()
        theirs.send(int(kept["child's"][0]))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    ours.recv()
    del kept["child's"]
    later = [large(3) for _ in range(20)]
    ours.send(None)
    assert (int(kept["parent's"][0]), ours.recv(), int(later[0][0])) == (1, 2, 3)
    process.join()


def test_keeping_many_large_tensors_takes_few_descriptors():
    descriptors = len(os.listdir("/proc/self/fd"))
    kept = [large(value) for value in range(450)]
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 3 * 128
    assert [int(tensor[-1]) for tensor in kept] == list(range(450))


class Bundles(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return (transport.Bundle(self.make(), {"step": step}) for step in range(4))


def odd_items():
    leaf = torch.ones(2, requires_grad=True)
    plain_ones = {"0-d": torch.tensor(True), "none": torch.ones(0, 3), "half": torch.ones(3, dtype=torch.bfloat16)}
    sample = tfr.Sample({"large": torch.arange(2**16), "text": [b"x" * 50_000]})
    return [plain_ones, [leaf, leaf * 2, torch.arange(6).view(2, 3).T], sample, transport.Parcel(a=1), "text"]


def test_a_bundle_of_any_items_crosses_whole():
    bundles = list(DataLoader(Bundles(odd_items), batch_size=None, num_workers=1, timeout=60))
    assert [bundle.extra for bundle in bundles] == [{"step": step} for step in range(4)]
    for bundle in bundles:
        assert typed(bundle.items) == typed(odd_items())
        assert list(map(type, bundle.items)) == [dict, list, tfr.Sample, dict, str]
        assert [tensor.requires_grad for tensor in bundle.items[1]] == [True, True, False]


def test_deferred_batches_arrive_as_batches():
    ids = Ragged(np.arange(10), np.arange(5))
    chunk = {"n": np.arange(5), "ids": ids, "text": list("abcde"), "wide": noise(5, 2**18)}
    rules = {"ids": PadRule(-1, 1, "int64", ())}
    bundle = crossed(transport.Bundle(transport.deferred_batches(chunk, rules, 2), None))
    assert typed(bundle.items) == typed(to_batches(chunk, rules, 2))


def test_a_bundle_is_pinned_as_its_items_would_be(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor + 1)
    bundle = pin_memory(transport.Bundle([{"x": torch.tensor(1)}, (torch.tensor(2), "a")], "extra"))
    assert (plain(bundle.items), bundle.extra) == ([{"x": 2}, [3, "a"]], "extra")


def test_what_cannot_be_pickled_is_an_error_and_not_a_hang():
    with pytest.raises(TypeError, match="cannot be pickled"):
        list(DataLoader(Bundles(lambda: [memoryview(b"")]), batch_size=None, num_workers=1, timeout=60))


class Deferred(IterableDataset):
    def __iter__(self):
        for number in range(60):
            rows = memory.empty((2, 2**15 + number % 3), np.int64)
            rows[:] = number
            ids = Ragged(np.full(2**15 + 1, number), np.array([2**15, 1]))
            stand_ins = transport.deferred_batches({"x": rows, "ids": ids}, {"ids": PadRule(-1, 1, "int64", ())}, 2)
            boxes = transport._mailbox(os.getpid())._boxes
            yield transport.Bundle(stand_ins, any(box.holds(rows.ctypes.data, rows.nbytes) for box in boxes))


def test_batches_are_decoded_into_their_boxes_and_stay_as_they_came():
    kept = []
    for number, bundle in enumerate(DataLoader(Deferred(), batch_size=None, num_workers=1, timeout=60)):
        (batch,) = bundle.items
        assert (batch["x"] == number).all() and batch["ids"][1, :2].tolist() == [number, -1]
        kept += [batch] if number % 5 == 0 else []
    assert bundle.extra
    assert [(batch["x"].unique().tolist(), int(batch["ids"].max())) for batch in kept] == [
        ([number], number) for number in range(0, 60, 5)
    ]
