"""Four processes that are two data-parallel ranks, as under tensor or pipeline parallelism."""

import json
import multiprocessing
import os
from itertools import islice

import pytest
import torch.distributed as dist

import torch_tfrecord as tfr
from tests.support import open_numbered, steps, write_numbered
from tests.trainers import harness

pytestmark = harness.needs()
READERS = [0, 2], [1, 3], [1, 2], [0, 1, 2, 3]


def make_loader(**options):
    place = {"rank": dist.get_rank() // 2, "world_size": 2}
    return tfr.DataLoader(open_numbered("part-*", min_after_dequeue=9, **place | options), 10)


def resumed(state, **options):
    loader = make_loader(**options)
    loader.load_state_dict(state)
    return loader


def check_states(readers):
    """Twice in the second epoch, and at its end. The others never set the epoch, and peek at it."""
    reads, loader, unbroken = dist.get_rank() in readers, make_loader(), make_loader()
    unbroken.set_epoch(1)
    whole = steps(unbroken)
    if reads:
        loader.set_epoch(1)
    for taken in 3, 6:
        list(islice(loader, 3 if reads else 1))
        state = loader.state_dict(all_ranks=True)
        assert steps(resumed(state)) == whole[taken:]
        loader = resumed(state)
    if reads:
        list(loader)
    assert loader.state_dict(all_ranks=True)["epoch"] == 2


def check_a_group():
    group = dist.new_group([1, 2])
    if dist.get_rank() in (1, 2):
        batches = iter(loader := make_loader())
        next(batches)
        assert steps(resumed(loader.state_dict(all_ranks=True, group=group))) == steps(batches)
    different = make_loader(seed=dist.get_rank() % 2)
    next(iter(different))
    with pytest.raises(ValueError, match=r"Several processes read as rank \d.*group="):
        different.state_dict(all_ranks=True)


def is_early(sample):
    """The first rank has 10 batches of them, and the second has 2."""
    return sample["id"] < 120


def check_ending_together(readers, epoch):
    options = {"filter": is_early, "shuffle_files": False, "remainder": "mask"}
    loader, reads = make_loader(**options), dist.get_rank() in readers
    loader.set_epoch(epoch)
    batches = iter(loader)
    first = list(islice(batches, 5 * reads))
    state = loader.state_dict(all_ranks=True)
    rest = list(batches) if reads else []
    assert len(first + rest) == 10 * reads
    assert not reads or steps(resumed(state, **options)) == steps(rest)


def check_a_process_that_is_behind_the_other_of_its_rank():
    """Process 1 comes after process 0 has read everything, and stops early. Rank 1 must still hear of all ten steps."""
    loader, process = make_loader(filter=is_early, shuffle_files=False, remainder="mask"), dist.get_rank()
    loader.set_epoch(99)
    batches, count = iter(loader), 0
    for turn, wanted in enumerate([10, 3, 10]):
        if process == turn:
            count = len(list(islice(batches, wanted)))
        dist.barrier()
    assert count == [10, 3, 10, 0][process]


def check_streams(readers, epoch):
    def make(**place):
        dataset = open_numbered("part-*", min_after_dequeue=9, filter=is_early, **place)
        return tfr.DataLoader(dataset, 6, global_batch_size=24, streams=3)

    loader, alone = make(rank=dist.get_rank() // 2, world_size=2), make(rank=0, world_size=1)
    alone.set_epoch(epoch)
    whole, reads = steps(alone), dist.get_rank() in readers
    if reads:
        loader.set_epoch(epoch)
    batches = iter(loader)
    first = list(islice(batches, 6 * reads))
    state = loader.state_dict(all_ranks=True)
    own = [batch for at, batch in enumerate(whole) if at % 4 // 2 == dist.get_rank() // 2]
    assert not reads or steps(first) + steps(batches) == own
    assert len(json.loads(state["loader"])["places"]) == 3
    alone.load_state_dict(state)
    assert steps(alone) == whole[12:]


def run_process(process):
    timeout = dist.default_pg_timeout / 30
    dist.init_process_group("gloo", f"file://{os.getcwd()}/group", timeout, rank=process, world_size=4)
    for epoch, readers in enumerate(READERS):
        check_states(readers)
        check_ending_together(readers, epoch)
        check_streams(readers, epoch)
    check_a_group()
    check_a_process_that_is_behind_the_other_of_its_rank()
    harness.leave_group()


def launch():
    processes = [multiprocessing.get_context("fork").Process(target=run_process, args=(n,)) for n in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4


def test_it_does_not_matter_which_processes_of_a_rank_read(tmp_path):
    write_numbered(tmp_path, [200])
    harness.run(tmp_path, harness.calling(launch))
