"""`global_batch_size=` under both `Resume` callbacks: on any layout, the weights are those of an unbroken run."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import torch_tfrecord as tfr
from tests.support import open_numbered, steps, write_numbered
from tests.trainers import harness

pytestmark = [
    *harness.needs("lightning", "accelerate", "transformers"),
    pytest.mark.filterwarnings("ignore:::lightning"),
]
SIZE, STEPS = 12, 11  # of a global batch, and of a run, which ends in its third epoch
CHAINS = {"plain": {}, "filter": {"filter": lambda sample: sample["id"] % 5 > 0}}


def make_loader(folder, chain, batch_size, seek=None):
    dataset = open_numbered(f"{folder}/part-*", min_after_dequeue=12, **CHAINS[chain])
    loader = tfr.DataLoader(dataset, batch_size, global_batch_size=SIZE, streams=4)
    if seek is not None:
        loader.seek(seek)
    return loader


class Model(torch.nn.Module):
    """Its weight depends on which records are in which step."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def forward(self, id):
        self.seen += id.tolist()
        return {"loss": (self.weight - id).square().mean()}


def with_lightning(folder, loader, ranks, name, start, accumulated):
    import lightning

    from torch_tfrecord.lightning import Resume

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    module = Module()
    module.model = Model()
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder / name, "checkpoint-{step}", every_n_train_steps=1, save_top_k=-1, auto_insert_metric_name=False
    )
    options = harness.QUIET | {"enable_checkpointing": True, "max_steps": STEPS, "accumulate_grad_batches": accumulated}
    trainer = lightning.Trainer(callbacks=[saver, Resume()], devices=ranks, **options)
    trainer.fit(module, loader, ckpt_path=start and folder / f"{start}.ckpt")
    return module.model


def with_transformers(folder, loader, ranks, name, start, accumulated):
    import transformers

    from torch_tfrecord.transformers import Resume

    options = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_strategy": "no", "max_grad_norm": 0}
    options |= {"max_steps": STEPS, "save_steps": 1, "learning_rate": 0.1, "optim": "sgd"}
    arguments = transformers.TrainingArguments(str(folder / name), gradient_accumulation_steps=accumulated, **options)
    trainer = transformers.Trainer(Model(), arguments, train_dataset=loader, callbacks=[Resume()])
    trainer.train(resume_from_checkpoint=start and str(folder / start))
    return trainer.model


TRAINERS = {"lightning": with_lightning, "transformers": with_transformers}


def train(trainer, folder, chain, batch_size, name="resumed", start=None, ranks=1, seek=None, accumulated=None):
    loader, accumulated = make_loader(folder, chain, batch_size, seek), accumulated or SIZE // ranks // batch_size
    return TRAINERS[trainer](Path(folder), loader, ranks, name, start, accumulated)


@pytest.fixture
def folder(tmp_path):
    write_numbered(tmp_path, [20, 26])
    return tmp_path


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("trainer", TRAINERS)
def test_every_checkpoint_goes_on_with_other_accumulation(folder, trainer, chain):
    whole = train(trainer, folder, chain, 4, "whole")
    assert len(whole.seen) == STEPS * SIZE
    for step in range(1, STEPS):
        resumed = train(trainer, folder, chain, [6, 3, 12][step % 3], f"from-{step}", f"whole/checkpoint-{step}")
        assert resumed.seen == whole.seen[step * SIZE :]
        assert resumed.weight.item() == pytest.approx(whole.weight.item(), rel=1e-5)


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_seek_before_training_holds_in_the_checkpoints_epoch(folder, trainer, chain):
    whole = train(trainer, folder, chain, 4, "whole")
    first_epoch = len(steps(make_loader(folder, chain, SIZE)))
    resumed = train(trainer, folder, chain, 6, start=f"whole/checkpoint-{first_epoch + 1}", seek=3)
    expected = whole.seen[(first_epoch + 3) * SIZE :]
    assert resumed.seen[: len(expected)] == expected
    assert train(trainer, folder, chain, 6, "fresh", seek=2).seen[: 9 * SIZE] == whole.seen[2 * SIZE :]


@pytest.mark.parametrize("trainer", TRAINERS)
def test_an_optimizer_step_inside_a_global_batch_is_refused(folder, trainer):
    with pytest.raises(ValueError, match=r"takes 3 batches of each rank.*after 2. Pass \w*accumulat\w*=3"):
        train(trainer, folder, "plain", 4, accumulated=2)


def train_on_ranks(trainer, ranks, batch_size, name, start):
    weights = {}
    for chain in CHAINS:
        model = train(trainer, ".", chain, batch_size, f"{chain}-{name}", start and f"{chain}-{start}", ranks)
        weights[chain] = model.weight.item()
    if not dist.get_rank():
        Path(f"{name}.json").write_text(json.dumps(weights))
    harness.leave_group()


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_run_on_2_ranks_goes_on_with_3_and_ends_on_1(folder, trainer):
    harness.run_ranks(folder, train_on_ranks, trainer, 2, 2, "two", None, ranks=2, trainer=trainer)
    harness.run_ranks(folder, train_on_ranks, trainer, 3, 2, "three", "two/checkpoint-3", ranks=3, trainer=trainer)
    for chain in CHAINS:
        expected = pytest.approx(train(trainer, folder, chain, 12, "whole").weight.item(), rel=1e-5)
        assert [json.loads((folder / f"{name}.json").read_text())[chain] for name in ("two", "three")] == [expected] * 2
        assert train(trainer, folder, chain, 4, start=f"{chain}-three/checkpoint-6").weight.item() == expected
