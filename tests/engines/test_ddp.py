import re
import runpy

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.engines import harness
from tests.support import ids, open_numbered, write_numbered

pytestmark = harness.needs("torchdata")


def run_recipe(log):
    harness.spy(log)
    runpy.run_path("ddp.py")


def test_the_recipe_trains_under_torchrun_and_resumes_in_new_processes(tmp_path):
    harness.set_up(tmp_path, "ddp.py")
    output = harness.run_ranks(tmp_path, run_recipe, "whole")
    whole = harness.seen(tmp_path / "whole")
    harness.assert_whole_epochs(whole, 2)
    assert re.findall(r"\d+ of \d+ right", output) == ["101 of 101 right"] * 2

    harness.run_ranks(tmp_path, run_recipe, "resumed")
    assert harness.seen(tmp_path / "resumed") == [own[157 + 150 :] for own in whole]


def train_on_uneven_shards(rank, files, dataset):
    dist.init_process_group("gloo", init_method=f"file://{files[:-6]}group", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    explicit = open_numbered(files, min_after_dequeue=5, rank=rank, world_size=2)
    for epoch, method in enumerate(["fork", "spawn"]):
        batches, seen = [], [None, None]
        for each in dataset, explicit:
            each.set_epoch(epoch)
        for batch in DataLoader(dataset, 4, num_workers=1, multiprocessing_context=method):
            model(batch["id"][:, None].float()).sum().backward()
            batches.append(batch)
        assert ids(batches) == ids(explicit)
        dist.all_gather_object(seen, ids(batches))
        assert sorted(seen[0] + seen[1]) == list(range(40))
    dist.barrier()  # without it, gloo can abort the process at exit
    dist.destroy_process_group()


def launch(files):
    torch.multiprocessing.spawn(train_on_uneven_shards, (files, open_numbered(files, min_after_dequeue=5)), 2)


def test_a_launchers_dataset_finds_the_group_in_forked_and_spawned_workers(tmp_path):
    """There is no RANK in the environment here, so only the group can tell."""
    harness.run(tmp_path, harness.calling(launch, write_numbered(tmp_path, [10, 30])))
