"""`tfr.DataLoader` beside torch's, with real workers."""

import io
import itertools
import json
import multiprocessing
import warnings
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.stages import chains
from tests.support import ids, open_numbered, steps, write_numbered
from torch_tfrecord.stages import origins

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:'pin_memory' argument")


@pytest.fixture
def files(tmp_path):
    return chains.write_tokens(tmp_path, [70, 33])


def read(files, **options):
    return tfr.TFRecordDataset(files, chains.SPECS, **{"min_after_dequeue": 9} | options)


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (read, {"batch_size": 8, "pin_memory": True}),
        (read, {"batch_size": 8, "num_workers": 3, "drop_last": True}),
        (read, {"batch_size": 5, "num_workers": 2, "persistent_workers": True, "collate_fn": tfr.collate}),
        (read, {"batch_size": None, "num_workers": 2}),
        (read, {"batch_size": 7, "num_workers": 2, "collate_fn": lambda samples: samples[-1]}),
        (lambda files: read(files, rank=2, world_size=3, batch_size=4), {"batch_size": None, "num_workers": 2}),
        (
            lambda files: read(files).filter(lambda sample: sample["id"] < 60).pack(5),
            {"batch_size": 3, "num_workers": 2},
        ),
        (lambda files: read(files).bucket("tokens", max_tokens=20, window=30), {"batch_size": None, "num_workers": 2}),
        (lambda files: tfr.mix([read(files), read(files, seed=1)], [1, 2]), {"batch_size": 16, "num_workers": 2}),
    ],
)
def test_the_batches_are_torchs_and_any_step_resumes(files, make, arguments):
    theirs, ours = DataLoader(make(files), **arguments), tfr.DataLoader(make(files), **arguments)
    assert isinstance(ours, DataLoader)
    epochs = [chains.plain(theirs) for _ in range(3)]
    assert chains.plain(ours) == epochs[0]
    states, batches = zip(*((ours.state_dict(), batch) for batch in ours), strict=True)
    assert chains.plain(batches) == epochs[1]
    ended = ours.state_dict()
    assert (states[-1]["epoch"], ended["epoch"]) == (1, 2)
    for step in 1, len(states) // 2, len(states):
        resumed = tfr.DataLoader(make(files), **arguments)
        resumed.load_state_dict(states[step - 1])
        assert chains.plain(resumed) == epochs[1][step:]
    assert chains.plain(resumed) == epochs[2]
    resumed.load_state_dict(ended)
    assert chains.plain(resumed) == epochs[2]


def test_four_ranks_become_three_and_then_five_within_one_epoch(tmp_path):
    files, state, seen = write_numbered(tmp_path, [700, 300, 7]), None, []
    for ranks, workers, size, count in (4, 2, 16, 5), (3, 0, 9, 7), (5, 3, 20, None):
        taken = []
        for rank in range(ranks):
            dataset = open_numbered(files, rank=rank, world_size=ranks, min_after_dequeue=30)
            loader = tfr.DataLoader(dataset, size, num_workers=workers)
            if state:
                loader.load_state_dict(state)
            loader.set_epoch(2)
            taken.append(steps(itertools.islice(loader, count)))
        stored = io.BytesIO()
        torch.save(json.loads(json.dumps(loader.state_dict())), stored)
        state = torch.load(io.BytesIO(stored.getvalue()), weights_only=True)
        assert len({tuple(map(len, of_rank)) for of_rank in taken}) == 1
        seen += [number for of_rank in taken for step in of_rank for number in step]
    assert set(seen) == set(range(1007))
    assert len(seen) == 4 * 16 * 5 + 3 * 9 * 7 + 500  # the last 498, padded for 5 ranks


def test_files_may_move_from_an_object_store_to_a_disk(tmp_path):
    paths = tfr.write_shards(tmp_path / "a", ({"id": number} for number in range(500)), records_per_shard=200)
    memory = pytest.importorskip("fsspec").filesystem("memory")
    memory.put(f"{tmp_path}/", f"/{tmp_path.name}/", recursive=True)
    remote = tfr.DataLoader(tfr.TFRecordDataset(f"memory://{tmp_path.name}/a-*", min_after_dequeue=40), 10)
    local = tfr.DataLoader(tfr.TFRecordDataset(paths, min_after_dequeue=40), 10)
    seen = ids(itertools.islice(remote, 13))
    local.load_state_dict(remote.state_dict())
    assert sorted(seen + ids(local)) == list(range(500))


def test_a_state_waits_for_the_first_batch_and_follows_set_epoch(files):
    loader, resumed = (tfr.DataLoader(read(files), 10) for _ in range(2))
    loader.set_epoch(4)
    batches = iter(loader)
    next(batches)
    resumed.load_state_dict(state := loader.state_dict())
    iter(resumed)
    assert resumed.state_dict() == state
    assert steps(resumed) == steps(batches)
    loader.set_epoch(9)
    resumed.load_state_dict(loader.state_dict())
    assert (resumed.state_dict()["epoch"], steps(resumed)) == (9, steps(loader))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda files: read(files, seed=1), "seed=0 .now 1"),
        (lambda files: read(files).subset(0, 0.5), "data has changed"),
        (lambda files: read(files).shuffle(4), "shuffle=None .now 4"),
    ],
)
def test_a_state_that_does_not_fit_says_why(files, change, words):
    loader = tfr.DataLoader(read(files), 10)
    next(iter(loader))
    with pytest.raises(ValueError, match=words):
        tfr.DataLoader(change(files), 10).load_state_dict(loader.state_dict())


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({}, "not the state"),
        ([], "not the state"),
        ({"version": 2, "loader": "{}"}, "not the state"),
        ({"version": 3, "loader": "{}"}, "not the state"),
        ({"version": 4}, "Upgrade"),
        ({"_num_yielded": 1}, "torchdata"),
    ],
)
def test_a_foreign_state_is_refused(files, state, words):
    with pytest.raises(ValueError, match=words):
        tfr.DataLoader(read(files)).load_state_dict(state)


def test_one_ranks_state_is_saved_in_silence_and_refused_where_it_is_not_enough(files):
    def save(chain, **how):
        loader = tfr.DataLoader(chain, 2)
        next(iter(loader))
        with warnings.catch_warnings(action="error"):
            return loader.state_dict(**how)

    place = {"rank": 0, "world_size": 2}
    for make in partial(read, num_epochs=None), lambda files, **place: read(files, **place).pack(4).with_epoch_size(9):
        with pytest.raises(ValueError, match="all_ranks=True"):
            tfr.DataLoader(make(files), 2).load_state_dict(save(make(files, **place)))
    assert save(read(files).pack(4)) == save(read(files).pack(4), all_ranks=True)
    with pytest.raises(ValueError, match="needs a process group"):
        save(read(files, **place), all_ranks=True)
    resumed = tfr.DataLoader(read(files, **place), 2)
    resumed.load_state_dict(state := save(read(files, **place)))
    assert resumed.state_dict(all_ranks=True) == state


@pytest.mark.parametrize("size", [100, 10])
def test_with_a_timeout_a_batch_does_not_wait_for_later_ones(tmp_path, size):
    """The worker cannot get past the tenth batch until the loop has had the third."""
    received = multiprocessing.get_context("fork").Event()

    def keep(sample):
        return sample["id"] < 10 * size or received.wait(60)

    dataset = open_numbered(write_numbered(tmp_path, [2000])).filter(keep)
    batches = iter(tfr.DataLoader(dataset, size, num_workers=1, timeout=20, multiprocessing_context="fork"))
    try:
        first = list(itertools.islice(batches, 3))
    finally:
        received.set()
    assert ids([*first, *batches]) == list(range(2000))


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.skipif(not hasattr(torch, "accelerator"), reason="this torch pins only with CUDA")
@pytest.mark.parametrize("kind", [DataLoader, tfr.DataLoader])
@pytest.mark.parametrize(
    ("value", "error", "words"),
    [((n for n in ()), TypeError, "cannot be pickled(.|\n)*generator"), (Unloadable(), ValueError, "not a number")],
)
def test_the_pinning_thread_passes_on_why_a_batch_cannot_cross(files, monkeypatch, kind, value, error, words):
    """Torch starts its real thread once it is told that there is an accelerator."""
    answers = {"is_available": True, "current_accelerator": None, "current_device_index": 0, "set_device_index": None}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.accelerator, name, lambda *_, answer=answer, **__: answer, raising=False)
    dataset = read(files).batch(4).map(lambda batch: batch | {"odd": value})
    with pytest.raises(error, match=f"pin memory thread(.|\n)*{words}"):
        list(kind(dataset, None, num_workers=1, pin_memory=True))


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_comes_after_the_batches_before_it_and_again(tmp_path, workers):
    (tmp_path / "a.csv").write_text("id\n" + "".join("x\n" if n == 30 else f"{n}\n" for n in range(100)))
    batches, seen = (
        iter(tfr.DataLoader(tfr.CSVDataset(tmp_path / "a.csv", {"id": "int64"}), 10, num_workers=workers)),
        [],
    )
    for _ in range(2):
        with pytest.raises(tfr.DataError, match="record 30"):
            seen.extend(batches)
    assert [number for number in ids(seen) if number < 50] == list(range(30))


def test_stats_count_what_was_handed_over_and_who_waited(files, monkeypatch):
    now = [0.0]
    monkeypatch.setattr("torch_tfrecord.pytorch.receiver.perf_counter", lambda: now[0])

    def slowly(sample):
        now[0] += 1
        return sample

    loader = tfr.DataLoader(read(files).map(slowly), 10)
    assert loader.stats()["batches"] == 0
    for batch in loader:
        now[0] += 3 * len(batch["id"])
    assert loader.stats() == {"batches": 11, "samples": 103, "skipped": 0, "seconds": 412, "waiting": 0.25}


def test_other_datasets_are_refused(files):
    with pytest.raises(TypeError, match="Use torch's DataLoader"):
        tfr.DataLoader(read(files).indexed())


@pytest.mark.parametrize("mixed", [False, True])
def test_a_workers_work_for_a_batch_does_not_grow_with_a_shuffle_buffer(tmp_path, monkeypatch, mixed):
    """The work is counted in the records whose steps are looked at, in whichever process."""
    looked_at, steps_of = multiprocessing.get_context("fork").Value("q"), origins.steps_of

    def counting(tables, dataset):
        looked_at.value += sum(map(len, tables))
        return steps_of(tables, dataset)

    monkeypatch.setattr(origins, "steps_of", counting)
    files = write_numbered(tmp_path, [8000])

    def make(**options):
        chain = open_numbered(files).shuffle(4000)
        return tfr.DataLoader(tfr.mix([chain]) if mixed else chain, 8, **options)

    loader, resized = make(num_workers=1, multiprocessing_context="fork"), make(num_workers=2)
    seen = ids(itertools.islice(loader, 300))
    assert looked_at.value == 0
    resized.load_state_dict(loader.state_dict())
    assert looked_at.value > 0
    assert sorted(seen + ids(resized)) == list(range(8000))


@pytest.mark.parametrize("own_generator", [False, True])
def test_without_workers_it_draws_from_the_generator_as_torchs_loader_does(files, own_generator):
    def state_after(kind):
        generator = torch.Generator().manual_seed(1) if own_generator else torch.manual_seed(1)
        list(kind(read(files), 8, generator=generator if own_generator else None))
        return generator.get_state()

    assert state_after(tfr.DataLoader).equal(state_after(DataLoader))


def test_without_workers_a_timeout_is_refused(files):
    with pytest.raises(AssertionError):
        iter(tfr.DataLoader(read(files), 8, timeout=5))


@pytest.mark.skipif(not hasattr(torch, "accelerator"), reason="this torch asks CUDA whether to pin")
@pytest.mark.parametrize("pin", [False, True])
def test_without_workers_batches_are_pinned_if_torch_would(files, monkeypatch, pin):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor + 1000)
    assert min(ids(tfr.DataLoader(read(files), 8, pin_memory=pin))) == 1000 * pin
