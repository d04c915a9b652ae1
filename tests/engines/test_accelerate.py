"""Accelerate and the Hugging Face Trainer split the data a second time."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.engines import harness
from tests.test_docs import script

pytestmark = harness.needs("accelerate", "transformers")
REFUSAL = "Pass rank=0, world_size=1"


def run_accelerate():
    from accelerate import Accelerator, DataLoaderConfiguration

    with harness.spy("recipe"):
        runpy.run_path("accelerate_train.py")
    for dispatch in True, False:
        accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
        split = tfr.TFRecordDataset("data/train-*")
        for dataset in split, tfr.mix([split], [1]):
            for workers in 0, 1:
                with pytest.raises(ValueError, match=REFUSAL):
                    list(accelerator.prepare(DataLoader(dataset, 32, num_workers=workers)))
        whole = tfr.TFRecordDataset("data/train-*", min_after_dequeue=100, rank=0, world_size=1)
        loader, model = accelerator.prepare(DataLoader(whole, 40, num_workers=2)), torch.nn.Linear(4, 2)
        with harness.spy(f"dispatch-{dispatch}"):
            for _ in range(2):
                for batch in loader:
                    model(batch["x"])


def run_trainer():
    with harness.spy("trainer"):
        runpy.run_path("trainer_train.py")
    with pytest.raises(ValueError, match=REFUSAL):
        exec(Path("trainer_train.py").read_text().replace(", rank=0, world_size=1", ""), {"__name__": "recipe"})


def run_both():
    run_accelerate()
    run_trainer()
    torch.distributed.barrier()  # without it, gloo can abort the process at exit
    torch.distributed.destroy_process_group()


def test_every_record_is_seen_or_the_second_split_is_refused(tmp_path):
    harness.set_up(tmp_path, "accelerate_train.py")
    (tmp_path / "trainer_train.py").write_text(script("trainer_train.py"))
    harness.run_ranks(tmp_path, run_both)
    harness.assert_whole_epochs(harness.seen(tmp_path / "recipe"), 2)
    for dispatch in True, False:
        harness.assert_whole_epochs(harness.seen(tmp_path / f"dispatch-{dispatch}"), 2, steps=125)
    harness.assert_whole_epochs(harness.seen(tmp_path / "trainer"), 2)
