import re
from itertools import islice

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.engines import harness
from tests.support import ids, open_numbered, steps, write_numbered

pytestmark = harness.needs("torchdata")


def test_the_recipe_is_killed_on_2_ranks_and_goes_on_with_3(tmp_path):
    before, ranks, output = harness.kill_and_resize(tmp_path, "ddp.py")
    harness.assert_two_epochs_after_resize(before, ranks)
    assert re.findall(r"\d+ of \d+ right", output) == ["101 of 101 right"] * 3


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def is_kept(sample):
    return sample["id"] % 3 > 0


def check_a_stateful_loader_in_a_distributed_checkpoint():
    from torchdata.stateful_dataloader import StatefulDataLoader

    for workers in 0, 2:
        for options in {}, {"filter": is_kept, "epoch_size": 64}:
            datasets = [open_numbered("part-*", min_after_dequeue=9, **options) for _ in range(2)]
            first, second = (StatefulDataLoader(each, 4, **harness.workers(workers)) for each in datasets)
            batches, folder = iter(first), f"checkpoint-{workers}-{len(options)}"
            assert len(list(islice(batches, 3))) == 3
            dcp.save({"loader": first}, checkpoint_id=folder)
            dcp.load({"loader": second}, checkpoint_id=folder)
            rest = steps(batches)
            assert len(rest) == len(first) - 3
            assert steps(second) == rest


def to_documents(sample):
    """Two for each record, whose tokens are its number plus 1."""
    return [{"tokens": (sample["id"] + 1).repeat(length)} for length in (3, 1 + int(sample["id"]) % 4)]


def check_a_chain_under_ddp_and_the_state_of_all_ranks():
    def make_loader():
        documents = open_numbered("part-*", min_after_dequeue=9).flat_map(to_documents).shuffle(10)
        return tfr.DataLoader(documents.pack(8, ["tokens"]).with_epoch_size(200), 4, **harness.workers(2))

    model, loader = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(101, 2)), make_loader()
    rows = []
    for step, batch in enumerate(loader, 1):
        model(batch["tokens"]).sum().backward()
        rows.append(batch["tokens"].tolist())
        if step == 5:
            state = loader.state_dict(all_ranks=True)
    assert gathered(len(rows)) == [len(loader)] * 2 == [25, 25]
    assert model.module.weight.grad[1:].all()  # every record has reached this rank's gradients
    assert gathered(state) == [state] * 2
    resumed = make_loader()
    resumed.load_state_dict(state)
    assert [batch["tokens"].tolist() for batch in resumed] == rows[5:]


def run_checks():
    dist.init_process_group("gloo")
    check_a_stateful_loader_in_a_distributed_checkpoint()
    check_a_chain_under_ddp_and_the_state_of_all_ranks()
    harness.leave_group()


def test_states_and_chains_on_real_ranks(tmp_path):
    write_numbered(tmp_path, [30, 70])
    harness.run_ranks(tmp_path, run_checks)


def train_on_uneven_shards(rank, files, dataset):
    dist.init_process_group("gloo", init_method=f"file://{files[:-6]}group", rank=rank, world_size=2)
    forked = list(DataLoader(dataset, 4, num_workers=1, multiprocessing_context="fork"))  # before any collective
    spawned = DataLoader(dataset, 4, num_workers=1, multiprocessing_context="spawn")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    explicit = open_numbered(files, min_after_dequeue=5, rank=rank, world_size=2)
    for epoch, loader in enumerate([forked, spawned]):
        batches, seen = [], [None, None]
        for each in dataset, explicit:
            each.set_epoch(epoch)
        for batch in loader:
            model(batch["id"][:, None].float()).sum().backward()
            batches.append(batch)
        assert ids(batches) == ids(explicit)
        dist.all_gather_object(seen, ids(batches))
        assert sorted(seen[0] + seen[1]) == list(range(40))
    harness.leave_group()


def launch(files):
    torch.multiprocessing.spawn(train_on_uneven_shards, (files, open_numbered(files, min_after_dequeue=5)), 2)


def test_a_launchers_dataset_finds_the_group_in_forked_and_spawned_workers(tmp_path):
    """There is no RANK in the environment here, so only the group can tell."""
    harness.run(tmp_path, harness.calling(launch, write_numbered(tmp_path, [10, 30])))
