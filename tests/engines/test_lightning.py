import runpy
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.engines import harness

pytestmark = harness.needs("lightning", "torchdata")


def run_whole_then_in_parts():
    with harness.spy("whole"):
        runpy.run_path("lightning_train.py")
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree("checkpoints")
    dist.barrier()
    on_the_last_batch = Path("lightning_train.py").read_text().replace("steps=50", "steps=157")
    with harness.spy("first", stop_after=160), pytest.raises(harness.Preempted):
        exec(on_the_last_batch, {"__name__": "recipe"})
    with harness.spy("second", stop_after=50), pytest.raises(harness.Preempted):
        runpy.run_path("lightning_train.py")
    with harness.spy("third"):
        runpy.run_path("lightning_train.py")


def test_the_recipe_takes_157_steps_validates_and_resumes(tmp_path):
    harness.set_up(tmp_path, "lightning_train.py")
    harness.run_ranks(tmp_path, run_whole_then_in_parts)
    whole = harness.seen(tmp_path / "whole")
    harness.assert_whole_epochs(whole, 3)
    validated = [number for own in harness.seen(tmp_path / "whole", training=False) for step in own for number in step]
    assert set(validated) == set(range(101))
    assert len(validated) == 4 * 102  # the sanity check, then each epoch
    assert harness.seen(tmp_path / "first") == [own[:160] for own in whole]
    assert harness.seen(tmp_path / "second") == [own[157:207] for own in whole]
    assert harness.seen(tmp_path / "third") == [own[200:] for own in whole]


def fit_with_plain_loaders():
    import lightning

    class Bare(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 2)

        def training_step(self, batch):
            return self.layer(batch["x"]).mean()

        def validation_step(self, batch):
            self.layer(batch["x"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(log, train):
        quiet = {"logger": False, "enable_checkpointing": False, "num_sanity_val_steps": 0}
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, **quiet)
        with harness.spy(log):
            trainer.fit(Bare(), train, DataLoader(tfr.TFRecordDataset("data/val-*"), 32))

    fit("plain", DataLoader(tfr.TFRecordDataset("data/train-*", min_after_dequeue=1000), 32, num_workers=2))
    for drop_last in False, True:
        batches = tfr.TFRecordDataset("data/train-*", batch_size=32, drop_last=drop_last).subset(0, 0.02)
        fit(f"drop-{drop_last}", DataLoader(batches, None, num_workers=2))


def test_a_plain_loader_needs_no_hooks_and_validation_follows_its_last_batch(tmp_path):
    harness.set_up(tmp_path, "lightning_train.py")
    harness.run_ranks(tmp_path, fit_with_plain_loaders)
    harness.assert_whole_epochs(harness.seen(tmp_path / "plain"), 2)
    for drop_last, sizes in (False, [32, 32, 32, 4]), (True, [32, 32, 32]):
        log = tmp_path / f"drop-{drop_last}"
        assert [list(map(len, own)) for own in harness.seen(log)] == [sizes * 2] * 2
        assert [list(map(len, own)) for own in harness.seen(log, training=False)] == [[32, 19] * 2] * 2
