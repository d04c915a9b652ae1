"""Accelerate and the Hugging Face Trainer, which would split the data a second time."""

import pytest
import torch
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.trainers import harness

pytestmark = harness.needs("accelerate", "transformers")
REFUSAL = "Pass rank=0, world_size=1"


def test_the_trainers_recipe_is_killed_on_2_ranks_and_goes_on_with_3(tmp_path):
    before, ranks, output = harness.kill_and_resize(tmp_path, "trainer_train.py", trainer="transformers")
    harness.assert_two_epochs_after_resize(before, ranks)
    assert output.count("eval_loss") == 2
    assert set(harness.records(harness.seen(tmp_path / "resized", training=False))) == set(range(harness.VALIDATION))


def run_accelerate():
    from accelerate import Accelerator, DataLoaderConfiguration

    harness.run_recipe("accelerate_train.py", "recipe")
    for dispatch in True, False:
        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
        split = tfr.TFRecordDataset("data/train-*")
        whole = tfr.TFRecordDataset("data/train-*", ["x"], min_after_dequeue=100, rank=0, world_size=1)
        for name, kind in ("torch", DataLoader), ("ours", tfr.DataLoader):
            for dataset in split, tfr.mix([split], [1]):
                for workers in 0, 1:
                    with pytest.raises(ValueError, match=REFUSAL):
                        list(accelerator.prepare(kind(dataset, 32, **harness.workers(workers))))
            loader, model = accelerator.prepare(kind(whole, 200, **harness.workers(2))), torch.nn.Linear(4, 2)
            with harness.spy(f"{name}-{dispatch}"):
                for _ in range(2):
                    for batch in loader:
                        model(batch["x"])


def run_the_trainers_own_loader():
    from transformers import Trainer, TrainingArguments

    class Classifier(torch.nn.Linear):
        def forward(self, x, y):
            return {"loss": torch.nn.functional.cross_entropy(super().forward(x), y)}

    def train(**options):
        dataset = tfr.TFRecordDataset("data/train-*", ["x", "y"], min_after_dequeue=1000, **options)
        arguments = TrainingArguments("output", per_device_train_batch_size=200, num_train_epochs=2, use_cpu=True)
        Trainer(Classifier(4, 2), arguments, train_dataset=dataset, data_collator=tfr.collate).train()

    with harness.spy("trainer"):
        train(rank=0, world_size=1)
    with pytest.raises(ValueError, match=REFUSAL):
        train()


def run_both():
    run_accelerate()
    run_the_trainers_own_loader()
    harness.leave_group()


def test_every_record_is_seen_or_the_second_split_is_refused(tmp_path):
    harness.set_up(tmp_path, "accelerate_train.py")
    harness.run_ranks(tmp_path, run_both, trainer="transformers")
    harness.assert_whole_epochs(harness.seen(tmp_path / "recipe"), 2)
    for log in "torch-True", "torch-False", "ours-True", "ours-False", "trainer":
        harness.assert_whole_epochs(harness.seen(tmp_path / log), 2, steps=25)
