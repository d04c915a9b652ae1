"""Batches cross from a worker in memory that is used again, which must never change a batch that is kept."""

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
from torch_tfrecord.columns import RaggedColumn, empty
from torch_tfrecord.padding import PadRule
from torch_tfrecord.tensors import transport
from torch_tfrecord.tensors.conversion import to_batches

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared segments need /proc")


@pytest.fixture
def dataset(tmp_path):
    """Its batches grow from nothing to more than a megabyte."""
    samples = ({"id": number, "values": np.full(number * 700, number, np.float32)} for number in range(120))
    files = tfr.write_shards(tmp_path / "train", samples)
    return tfr.TFRecordDataset(files, {"id": "int64", "values": tfr.VarLen("float32")}, batch_size=4)


def assert_intact(batches):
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
    assert_intact(first)
    assert_intact(second)


def test_a_parent_that_is_kept_out_of_proc_gets_shared_memory(dataset, monkeypatch):
    def refuse(address):
        raise PermissionError(address.path)

    monkeypatch.setattr(transport, "_open_segment", refuse)
    batches = list(DataLoader(dataset, batch_size=None, num_workers=1))
    assert_intact(batches)


def test_only_a_queues_pickle_is_good_for_one_load():
    batch = transport.WorkerBatch(values=torch.arange(2**16))
    pickle.loads(ForkingPickler.dumps(batch))
    descriptors = len(os.listdir("/proc/self/fd"))
    kept = pickle.dumps(batch)
    for _ in range(20):
        queued = ForkingPickler.dumps(batch)
        assert torch.equal(pickle.loads(queued)["values"], pickle.loads(kept)["values"])
    assert len(os.listdir("/proc/self/fd")) <= descriptors + 2
    with pytest.raises(OSError, match="received before"):
        pickle.loads(queued)


def test_with_no_shared_memory_to_be_had_batches_go_through_the_pipe(dataset, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(transport, "_to_torch_storage", full)
    monkeypatch.setattr(transport._SegmentPool, "send", full)
    assert_intact(list(DataLoader(dataset, batch_size=None, num_workers=1, timeout=60)))


def test_a_tensor_keeps_its_memory_format():
    images = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    sent = {"images": images, "every_other": images[:, :, ::2], "repeated": torch.ones(1, 3).expand(4, 3)}
    received = pickle.loads(pickle.dumps(transport.WorkerBatch(sent)))
    assert all(torch.equal(received[name], tensor) for name, tensor in sent.items())
    assert received["images"].stride() == images.stride()


def test_torchs_private_way_to_shared_memory_is_not_needed(dataset, monkeypatch):
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", None)
    monkeypatch.setattr(transport._SegmentPool, "send", lambda *_: None)
    assert_intact(list(DataLoader(dataset, batch_size=None, num_workers=1, timeout=20)))


def crossed(message):
    return pickle.loads(ForkingPickler.dumps(message))


def large(value):
    """Return a tensor that crossed in a segment. The empty batch before it takes the pool's probe across."""
    crossed(transport.WorkerBatch())
    return crossed(transport.Message([torch.full((2**16,), value)], None)).items[0]


def test_a_segment_is_used_again_only_when_its_last_view_has_gone():
    before = set(transport._held)
    view = large(1)[5:].numpy()[::2]
    assert len(set(transport._held) - before) == 1
    segments = {id(segment) for segment in transport._segment_pool(os.getpid())._segments}
    assert [int(large(value)[0]) for value in range(2, 9)] == list(range(2, 9))
    assert len({id(segment) for segment in transport._segment_pool(os.getpid())._segments} - segments) <= 1
    assert (view == 1).all()
    del view
    assert set(transport._held) <= before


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


class Messages(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return (transport.Message(self.make(), {"step": step}) for step in range(4))


def odd_items():
    leaf = torch.ones(2, requires_grad=True)
    plain_ones = {"0-d": torch.tensor(True), "none": torch.ones(0, 3), "half": torch.ones(3, dtype=torch.bfloat16)}
    sample = tfr.Sample({"large": torch.arange(2**16), "text": [b"x" * 50_000]})
    return [plain_ones, [leaf, leaf * 2, torch.arange(6).view(2, 3).T], sample, transport.WorkerBatch(a=1), "text"]


def test_a_message_of_any_items_crosses_whole():
    messages = list(DataLoader(Messages(odd_items), batch_size=None, num_workers=1, timeout=60))
    assert [message.extra for message in messages] == [{"step": step} for step in range(4)]
    for message in messages:
        assert typed(message.items) == typed(odd_items())
        assert list(map(type, message.items)) == [dict, list, tfr.Sample, dict, str]
        assert [tensor.requires_grad for tensor in message.items[1]] == [True, True, False]


def test_deferred_batches_arrive_as_batches():
    ids = RaggedColumn(np.arange(10), np.arange(5))
    chunk = {"n": np.arange(5), "ids": ids, "text": list("abcde"), "wide": noise(5, 2**18)}
    rules = {"ids": PadRule(-1, 1, "int64", ())}
    message = crossed(transport.Message(transport.deferred_batches(chunk, rules, 2), None))
    assert typed(message.items) == typed(to_batches(chunk, rules, 2))


def test_a_message_is_pinned_as_its_items_would_be(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor + 1)
    message = pin_memory(transport.Message([{"x": torch.tensor(1)}, (torch.tensor(2), "a")], "extra"))
    assert (plain(message.items), message.extra) == ([{"x": 2}, [3, "a"]], "extra")


def test_what_cannot_be_pickled_is_an_error_and_not_a_hang():
    with pytest.raises(TypeError, match="cannot be pickled"):
        list(DataLoader(Messages(lambda: [memoryview(b"")]), batch_size=None, num_workers=1, timeout=60))


class Deferred(IterableDataset):
    def __iter__(self):
        for number in range(60):
            rows = empty((2, 2**15 + number % 3), np.int64)
            rows[:] = number
            ids = RaggedColumn(np.full(2**15 + 1, number), np.array([2**15, 1]))
            placeholders = transport.deferred_batches({"x": rows, "ids": ids}, {"ids": PadRule(-1, 1, "int64", ())}, 2)
            segments = transport._segment_pool(os.getpid())._segments
            yield transport.Message(
                placeholders, any(segment.holds(rows.ctypes.data, rows.nbytes) for segment in segments)
            )


def test_batches_are_decoded_into_their_segments_and_stay_as_they_came():
    kept = []
    for number, message in enumerate(DataLoader(Deferred(), batch_size=None, num_workers=1, timeout=60)):
        (batch,) = message.items
        assert (batch["x"] == number).all() and batch["ids"][1, :2].tolist() == [number, -1]
        kept += [batch] if number % 5 == 0 else []
    assert message.extra
    assert [(batch["x"].unique().tolist(), int(batch["ids"].max())) for batch in kept] == [
        ([number], number) for number in range(0, 60, 5)
    ]
