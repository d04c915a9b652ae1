import os
import re
import runpy
import signal
import time
from itertools import islice

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.support import free_port, ids, open_numbered, steps, write_numbered
from tests.test_docs import script
from tests.trainers import harness
from torch_tfrecord.pytorch import agreement

pytestmark = harness.needs("torchdata")


def test_the_recipe_is_killed_on_2_ranks_and_goes_on_with_3(tmp_path):
    before, ranks, output = harness.kill_and_resize(tmp_path, "ddp.py", fresh=True)
    harness.assert_two_epochs_after_resize(before, ranks)
    assert re.findall(r"\d+ of \d+ right", output) == ["101 of 101 right"] * 3


@pytest.mark.parametrize("recipe", ["ddp.py", "evaluate.py"])
def test_on_gpus_a_recipe_sets_its_device_before_it_starts_nccl(tmp_path, monkeypatch, recipe):
    calls = []

    def start(backend):
        calls.append(backend)
        raise SystemExit

    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(dist, "init_process_group", start)
    (tmp_path / recipe).write_text(script(recipe))
    with pytest.raises(SystemExit):
        runpy.run_path(tmp_path / recipe, run_name="__main__")
    assert calls == [torch.device("cuda:3"), "nccl"]


def test_the_docs_evaluation_of_a_filter_is_exact(tmp_path):
    harness.set_up(tmp_path, "evaluate.py")
    output = harness.run_ranks(tmp_path, harness.run_recipe, "evaluate.py", "log", ranks=3)
    assert re.findall(r"(\d+) samples", output) == [str(harness.VALIDATION - 70)] * 3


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


def is_early_or_rare(sample):
    """The first rank has most of them."""
    return sample["id"] < 60 or sample["id"] % 25 == 0


def check_a_filter_with_no_size(**options):
    def make_loader():
        dataset = open_numbered("part-*", min_after_dequeue=9, shuffle_files=False, remainder="mask")
        return tfr.DataLoader(dataset.filter(is_early_or_rare), 4, **options)

    model, loader = torch.nn.parallel.DistributedDataParallel(torch.nn.Embedding(200, 1)), make_loader()
    for epoch in range(2):
        loader.set_epoch(epoch)
        model.zero_grad()
        batches = []
        for batch in loader:
            (model(batch["id"])[:, 0] * batch["_valid"]).sum().backward()
            batches.append(batch)
            if len(batches) == 9:
                state = loader.state_dict(all_ranks=True)
        assert gathered(len(batches)) == [len(batches)] * dist.get_world_size()
        times = (model.module.weight.grad[:, 0] * dist.get_world_size()).round()  # how often each was learned from
        assert times.tolist() == [is_early_or_rare({"id": number}) for number in range(200)]
    assert any(gathered(not batches[8]["_valid"].any()))
    resumed = make_loader()
    resumed.load_state_dict(state)
    assert steps(resumed) == steps(batches[9:])


def run_filters():
    dist.init_process_group("gloo")
    check_a_filter_with_no_size()
    check_a_filter_with_no_size(**harness.workers(2), persistent_workers=True)
    harness.leave_group()


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_filter_with_no_size_trains_on_each_record_once(tmp_path, ranks):
    write_numbered(tmp_path, [130, 70], compression="gzip")
    harness.run_ranks(tmp_path, run_filters, ranks=ranks, fresh=ranks == 2)  # torchrun holds the store


def outlive(rank, fate):
    """No collective runs in the loop, so only the loader can notice."""
    agreement.SILENCE_SECONDS = 2
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/group", rank=rank, world_size=2)
    loader = tfr.DataLoader(open_numbered("part-*", remainder="mask").filter(is_early_or_rare), 4)
    if rank == 1:
        with pytest.raises(RuntimeError, match=f"rank 0 has {fate}"):
            list(loader)
        open("noticed", "w").close()
    for step, _ in enumerate(loader if rank == 0 else ()):
        if step == 5 and fate == "died":
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 5:
            break
    while not os.path.exists("noticed"):
        time.sleep(0.1)


def launch_and_let_one_go(fate):
    context = torch.multiprocessing.get_context("spawn")
    ranks = [context.Process(target=outlive, args=(rank, fate), daemon=True) for rank in range(2)]
    for rank in ranks:
        rank.start()
    ranks[1].join()
    assert os.path.exists("noticed")


@pytest.mark.parametrize("fate", ["died", "left its loop"])
def test_a_rank_that_goes_gives_the_other_an_error(tmp_path, fate):
    write_numbered(tmp_path, [200])
    harness.run(tmp_path, harness.calling(launch_and_let_one_go, fate))


def predict(rank, port):
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    count = 0
    for _ in tfr.DataLoader(open_numbered("part-*", remainder="mask").filter(is_early_or_rare), 4):
        count += 1
        time.sleep(0.1 * rank)
    assert count == 16
    os._exit(0)  # with no barrier


def launch_predictions():
    port = free_port()
    torch.multiprocessing.spawn(predict, (port,), 2)


def test_the_rank_that_holds_the_store_does_not_leave_under_a_slower_one(tmp_path):
    write_numbered(tmp_path, [200])
    harness.run(tmp_path, harness.calling(launch_predictions))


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
    del model
    harness.leave_group()


def launch(files):
    torch.multiprocessing.spawn(train_on_uneven_shards, (files, open_numbered(files, min_after_dequeue=5)), 2)


def test_a_launchers_dataset_finds_the_group_in_forked_and_spawned_workers(tmp_path):
    """There is no RANK in the environment here, so only the group can tell."""
    harness.run(tmp_path, harness.calling(launch, write_numbered(tmp_path, [10, 30])))
