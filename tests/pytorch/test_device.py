"""`tfr.DataLoader(device=...)`. The streams are those of a stand-in, which makes "meta" an accelerator."""

import itertools
from collections import UserDict, namedtuple
from contextlib import contextmanager

import pytest
import torch

import torch_tfrecord as tfr
from tests.pytorch.cluster import run_together
from tests.stages import chains
from tests.support import ids, open_numbered, write_numbered

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'pin_memory' argument")
Pair = namedtuple("Pair", "name value")


class Graph:
    def __init__(self, device=None):
        self.device = device

    def to(self, device):
        return Graph(device)


class Stream:
    def __init__(self, calls, name):
        self.calls, self.name, self.events = calls, name, itertools.count()

    def record_event(self):
        self.calls.append(f"event {(event := next(self.events))} in {self.name}")
        return event

    def wait_event(self, event):
        self.calls.append(f"{self.name} waits for {event}")


class Accelerator:
    """Has what the loader uses of `torch.cuda`, and records the calls. Its tensors stay on the CPU."""

    def __init__(self):
        self.calls, self.index, self.devices = [], 0, set()
        self.current = Stream(self.calls, "main")

    def Stream(self, device):
        return Stream(self.calls, "side")

    def device_count(self):
        return 2

    def current_device(self):
        return self.index

    def current_stream(self, device):
        return self.current

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before


@pytest.fixture
def accelerator(monkeypatch):
    module, real_to = Accelerator(), torch.Tensor.to

    def to(tensor, device, non_blocking=False):
        if getattr(device, "type", None) != "meta":
            return real_to(tensor, device)
        module.devices.add(device.index)
        if non_blocking:
            module.calls.append(f"copy {tensor.tolist()} in {module.current.name}")
        return tensor

    def note(text):
        return lambda tensor, *streams: module.calls.append(text.format(tensor.tolist(), *streams)) or tensor

    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "pin_memory", note("pin {}"))
    monkeypatch.setattr(torch.Tensor, "record_stream", note("record {} for {.name}"))
    return module


@pytest.fixture
def numbers(tmp_path):
    return open_numbered(write_numbered(tmp_path, [12, 8])).map(lambda sample: {"id": sample["id"]})


@pytest.mark.parametrize("workers", [0, 2])
def test_the_batches_are_the_same_on_the_cpu(numbers, workers):
    on_cpu, plain = (tfr.DataLoader(numbers, 3, num_workers=workers, device=device) for device in ("cpu", None))
    assert ids(on_cpu) == ids(plain)


def test_tensors_move_wherever_they_are_and_text_stays(numbers):
    one, words = torch.ones(1), ["word"] * 100
    made = {"list": ["a", one], "pair": Pair("b", (one,)), "user": UserDict(x=one), "graph": Graph(), "words": words}
    batch = next(iter(tfr.DataLoader(numbers, 2, collate_fn=lambda _: made, device=torch.device("meta"))))
    moved = batch["list"][1], batch["pair"].value[0], batch["user"]["x"], batch["graph"]
    assert {value.device.type for value in moved} == {"meta"}
    assert list(map(type, batch.values())) == list(map(type, made.values()))
    assert batch["words"] is words and made["user"]["x"] is one


@pytest.mark.parametrize(
    ("device", "error"),
    [("gpu", ValueError), ("cuda:99", ValueError), (99, ValueError), ("xla", ValueError), (True, TypeError)],
)
def test_an_unusable_device_is_refused_at_once(numbers, device, error):
    with pytest.raises(error, match=r"^device"):
        tfr.DataLoader(numbers, device=device)


def test_a_batch_is_copied_one_ahead_and_awaited_in_the_callers_stream(numbers, accelerator):
    batches = iter(tfr.DataLoader(numbers, device="meta"))
    assert accelerator.calls == []
    next(batches)
    accelerator.current = Stream(accelerator.calls, "other")
    next(batches)
    assert accelerator.calls == [
        *("pin [0]", "copy [0] in side", "event 0 in side"),
        *("pin [1]", "copy [1] in side", "event 1 in side", "main waits for 0", "record [0] for main"),
        *("pin [2]", "copy [2] in side", "event 2 in side", "other waits for 1", "record [1] for other"),
    ]


def test_with_no_index_the_device_is_the_one_that_is_current_when_iteration_begins(numbers, accelerator):
    loader = tfr.DataLoader(numbers, device="meta")
    accelerator.index = 1
    batches = iter(loader)
    accelerator.index = 0
    assert (len(list(batches)), accelerator.devices) == (20, {1})


@pytest.mark.parametrize("workers", [0, 2])
def test_states_and_stats_do_not_show_the_batch_ahead(numbers, accelerator, workers):
    def story(device):
        loader = tfr.DataLoader(numbers, 3, num_workers=workers, device=device)
        loader.set_epoch(0)
        steps = [(ids([batch]), loader.state_dict(), loader.stats()["samples"]) for batch in loader]
        return steps, loader.state_dict()

    assert story("meta") == story(None)


def test_an_error_in_the_batch_ahead_waits_for_its_turn(numbers, accelerator):
    batches = iter(tfr.DataLoader(numbers.map(lambda sample: 1 // (2 - int(sample["id"]))), device="meta"))
    assert [next(batches).item(), next(batches).item()] == [0, 1]
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            next(batches)


@pytest.mark.parametrize("stop", [3, 8, None])
def test_ranks_agree_as_they_do_with_no_device(tmp_path, accelerator, monkeypatch, stop):
    files = write_numbered(tmp_path, [20, 20])

    def make(rank, ranks):
        dataset = open_numbered(files, rank=rank, world_size=ranks, remainder="mask")
        return dataset.filter(lambda sample: not rank or sample["id"] % 4 == 0)

    def story():
        batches, state = run_together(make, 2, 0, 2, steps=stop, epoch=0)
        return list(map(chains.plain, batches)), state

    expected = story()
    monkeypatch.setitem(tfr.DataLoader.__init__.__kwdefaults__, "device", "meta")
    assert story() == expected
    assert accelerator.calls


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("workers", [0, 2])
def test_on_a_real_gpu_a_batch_holds_its_values_while_earlier_work_still_runs(numbers, workers):
    large = numbers.map(lambda sample: {"id": sample["id"], "large": sample["id"].repeat(2**20)})
    matrix, results = torch.ones(4096, 4096, device="cuda"), []
    for batch in tfr.DataLoader(large, 2, num_workers=workers, device="cuda"):
        matrix @ matrix
        results.append((batch["id"].clone(), (batch["large"] == batch["id"][:, None]).all()))
    assert all(own.is_cuda and is_intact for own, is_intact in results)
    assert sorted(torch.cat([own for own, _ in results]).tolist()) == list(range(20))
