"""Resuming, through torchdata's StatefulDataLoader and through an iterator's own state."""

import itertools
import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader

from tests.conftest import ROOT
from tests.support import FORMATS, ids, open_numbered, steps, write_numbered

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")


def stateful(files, way="samples", workers=0, persistent=False, size=8, **options):
    dataset = open_numbered(files, min_after_dequeue=20, batch_size=size if way == "batches" else None, **options)
    size = None if way == "batches" else size
    return StatefulDataLoader(dataset, size, num_workers=workers, persistent_workers=persistent)


def run_and_save(loader):
    """An epoch's steps, and the state after each."""
    batches, states = [], []
    for batch in loader:
        batches.append(batch)
        states.append(pickle.dumps(loader.state_dict()))
    return steps(batches), [pickle.loads(state) for state in states]


@pytest.mark.parametrize(
    ("way", "workers", "persistent", "options"),
    [
        ("samples", 0, False, {}),
        ("batches", 0, False, {"threads": 2}),
        ("samples", 2, False, {"rank": 1, "world_size": 3}),
        ("batches", 2, True, {}),
        ("samples", 2, True, {"threads": 1, "scan": False}),
    ],
)
def test_any_step_resumes_and_the_following_epoch_is_whole(tmp_path, way, workers, persistent, options):
    files = write_numbered(tmp_path, [37, 63])

    def make():
        return stateful(files, way, workers, persistent, size=16, **options)

    loader = make()
    first = steps(loader)
    second, states = run_and_save(loader)
    ended, third = loader.state_dict(), steps(loader)
    assert first != second != third
    for step, state in enumerate(states, 1):
        resumed = make()
        resumed.load_state_dict(state)
        assert steps(resumed) == second[step:]
        assert steps(resumed) == third
    resumed = make()
    resumed.load_state_dict(ended)
    assert steps(resumed) == third


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resumed_run_can_be_stopped_and_resumed_again(tmp_path, workers):
    files = write_numbered(tmp_path, [37, 63])
    expected, state, seen = steps(stateful(files, workers=workers)), None, []
    for count in 0, 3, 0, 1, 8, 99:
        loader = stateful(files, workers=workers)
        loader.load_state_dict(state or {})
        seen += steps(itertools.islice(loader, count))
        state = loader.state_dict()
    assert seen == expected


@pytest.mark.parametrize("workers", [0, 2])
def test_resuming_goes_with_set_epoch(tmp_path, workers):
    files = write_numbered(tmp_path, [37, 63])
    loader, resumed = (stateful(files, workers=workers, persistent=workers > 0) for _ in range(2))
    loader.dataset.set_epoch(7)
    seventh, states = run_and_save(loader)
    resumed.load_state_dict(states[3])
    resumed.dataset.set_epoch(7)
    assert steps(resumed) == seventh[4:]
    for each in loader, resumed:
        each.dataset.set_epoch(8)
    assert steps(resumed) == steps(loader)


def test_a_new_process_resumes_after_batch_four(tmp_path):
    files = write_numbered(tmp_path, [100])
    loader = stateful(files, workers=2)
    epoch, states = run_and_save(loader)
    torch.save(states[3], tmp_path / "state.pt")
    code = """
import sys, torch
from tests.pytorch.test_resume import stateful, steps
loader = stateful(sys.argv[1], workers=2)
loader.load_state_dict(torch.load(sys.argv[2], weights_only=True))
print([steps(loader), steps(loader)])
"""
    command = [sys.executable, "-c", code, files, tmp_path / "state.pt"]
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": "7"})
    assert json.loads(output) == [epoch[4:], steps(loader)]
    assert sorted(itertools.chain(*epoch)) == list(range(100))


def state_after(dataset, count):
    iterator = iter(dataset)
    list(itertools.islice(iterator, count))
    return iterator.state_dict()


def resumed(dataset, state):
    iterator = iter(dataset)
    iterator.load_state_dict(state)
    return iterator


def test_the_state_stays_under_a_kilobyte_with_many_shards_and_a_large_buffer(tmp_path):
    dataset = open_numbered(write_numbered(tmp_path, [100] * 200, "fixed"), "fixed", min_after_dequeue=10_000)
    state = state_after(dataset, 5000)
    assert state["version"] == 3
    assert max(len(pickle.dumps(state)), len(json.dumps(state))) < 1000


def test_a_late_resume_reads_only_near_where_it_stopped(tmp_path):
    files = write_numbered(tmp_path, [5000] * 4)
    options = {"min_after_dequeue": 10, "shuffle_files": False, "batch_size": 200}
    dataset, other = open_numbered(files, **options), open_numbered(files, **options)
    state = state_after(dataset, 98)
    dataset.set_epoch(0)
    expected = steps(dataset)[98:]
    for shard in range(3):
        (tmp_path / f"part-{shard:03}").unlink()
    assert steps(resumed(other, state)) == expected


@pytest.mark.parametrize(
    "change",
    [
        *({"seed": 1}, {"min_after_dequeue": 6}, {"shuffle_files": False}, {"num_epochs": 2}, {"batch_size": 2}),
        *({"remainder": "drop"}, {"epoch_size": 30}, {"filter": bool}, {"world_size": 2, "rank": 0}),
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_changed_option_is_refused_by_name(tmp_path, change):
    files = write_numbered(tmp_path, [40])
    state = state_after(open_numbered(files, min_after_dequeue=5), 3)
    with pytest.raises(ValueError, match=f"taken with .*{next(iter(change))}="):
        resumed(open_numbered(files, **{"min_after_dequeue": 5} | change), state)


def test_threads_transforms_and_the_folder_may_change(tmp_path):
    (tmp_path / "old").mkdir()
    dataset = open_numbered(write_numbered(tmp_path / "old", [40]), min_after_dequeue=5)
    dataset.set_epoch(2)
    state, expected = state_after(dataset, 3), ids(dataset)[3:]
    moved = (tmp_path / "old").rename(tmp_path / "new")
    assert ids(resumed(open_numbered(moved, min_after_dequeue=5, threads=2, transform=dict), state)) == expected


@pytest.mark.parametrize("format", FORMATS)
def test_changed_files_are_refused(tmp_path, format):
    files = write_numbered(tmp_path, [40, 5], format)
    state = state_after(open_numbered(files, format), 3)
    with pytest.raises(ValueError, match="data has changed"):
        resumed(open_numbered(files, format).subset(0, 0.5), state)
    write_numbered(tmp_path, [40, 6], format)
    with pytest.raises(ValueError, match="data has changed"):
        resumed(open_numbered(files, format), state)


def test_other_records_under_the_same_names_and_sizes_are_refused(tmp_path):
    files = write_numbered(tmp_path, [40, 40], "fixed")
    state = state_after(open_numbered(files, "fixed"), 3)
    (tmp_path / "part-000").write_bytes((tmp_path / "part-001").read_bytes())
    with pytest.raises(ValueError, match="data has changed"):
        next(resumed(open_numbered(files, "fixed"), state))


def test_another_batch_size_in_the_loader_is_refused_where_it_moves_records(tmp_path):
    files = write_numbered(tmp_path, [100])
    _, states = run_and_save(stateful(files, workers=2))
    loader = stateful(files, workers=2, size=9)
    loader.load_state_dict(states[2])
    batches = iter(loader)
    with pytest.raises(ValueError, match="batches of 8, not 9"):
        list(batches)
    batches._shutdown_workers()


@pytest.mark.parametrize(("state", "words"), [({}, "not the state"), (None, "not the"), ({"version": 4}, "Upgrade")])
def test_a_foreign_or_newer_state_is_refused(tmp_path, state, words):
    with pytest.raises(ValueError, match=words):
        resumed(open_numbered(write_numbered(tmp_path, [4])), state)


@pytest.mark.parametrize(
    ("remainder", "options"),
    [
        *itertools.product(["pad", "mask", "drop"], [{}, {"epoch_size": 17}]),
        *itertools.product(["pad", "drop"], [{"epoch_size": 17, "scan": False}, {"epoch_size": 47}]),
    ],
)
def test_one_ranks_state_resumes_the_others(tmp_path, remainder, options):
    files = write_numbered(tmp_path, [7, 13])
    options = options | {"min_after_dequeue": 3, "world_size": 3, "remainder": remainder}
    datasets = [open_numbered(files, rank=rank, **options) for rank in range(3)]
    for dataset in datasets:
        dataset.set_epoch(1)
    for giver, taker in itertools.permutations(datasets, 2):
        for step in range(len(giver) + 1):
            assert ids(resumed(taker, state_after(giver, step))) == ids(taker)[step:]


@pytest.mark.parametrize("options", [{"remainder": "keep"}, {"on_error": "skip"}, {"filter": bool, "epoch_size": 9}])
def test_another_ranks_state_is_refused_where_ranks_may_be_apart(tmp_path, options):
    files = write_numbered(tmp_path, [20])
    first, second = (open_numbered(files, rank=rank, world_size=2, **options) for rank in range(2))
    with pytest.raises(ValueError, match="each rank must save and load its own"):
        resumed(second, state_after(first, 2))


@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("bad", [0, 5, 256, 257])
def test_a_state_taken_after_an_error_resumes_at_the_sample_that_failed(tmp_path, threads, bad):
    def fail(sample):
        if sample["id"] == bad:
            raise KeyboardInterrupt
        return sample

    files, seen = write_numbered(tmp_path, [300]), []
    iterator = iter(open_numbered(files, transform=fail, threads=threads))
    with pytest.raises(KeyboardInterrupt):
        seen.extend(iterator)
    assert ids(seen) + ids(resumed(open_numbered(files), iterator.state_dict())) == list(range(300))


def test_a_plain_loader_and_a_stateful_one_agree(tmp_path):
    files = write_numbered(tmp_path, [37, 63])
    plain = DataLoader(open_numbered(files, min_after_dequeue=20), 8, num_workers=2)
    assert steps(plain) == steps(stateful(files, workers=2))
