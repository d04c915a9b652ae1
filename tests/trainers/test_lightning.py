"""Lightning on real ranks. test_resume_callback.py tries every place for a checkpoint."""

import contextlib

import pytest
import torch
from torch.utils.data import DataLoader

import torch_tfrecord as tfr
from tests.support import open_numbered
from tests.trainers import harness

pytestmark = harness.needs("lightning", "torchdata")
DAMAGED = 3, 4, 11, 58


def test_the_recipe_is_killed_on_2_ranks_and_goes_on_with_3(tmp_path):
    before, ranks, _ = harness.kill_and_resize(tmp_path, "lightning_train.py", trainer="lightning")
    harness.assert_two_epochs_after_resize(before, ranks)
    validated = harness.records(harness.seen(tmp_path / "resized", training=False))
    assert set(validated) == set(range(harness.VALIDATION))
    assert len(validated) == 2 * 102


class Preempted(Exception):
    pass


def fit(log, train, callbacks=(), start=None, stop_at=None, devices=2):
    import lightning

    class Bare(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 2)

        def training_step(self, batch):
            if self.global_step == stop_at:
                raise Preempted
            return self.layer(batch["x"] if "x" in batch else harness.as_input(batch["id"])).mean()

        def validation_step(self, batch):
            self.layer(batch["x"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    options = harness.QUIET | {"devices": devices, "strategy": "ddp", "max_epochs": 2}
    trainer = lightning.Trainer(callbacks=list(callbacks), **options)
    with harness.spy(log):
        trainer.fit(Bare(), train, DataLoader(tfr.TFRecordDataset("data/val-*", remainder="mask"), 32), ckpt_path=start)


def skipping(kind):
    return kind(open_numbered("damaged/part-*", min_after_dequeue=9, on_error="skip"), 5)


def filtering():
    """The first rank has 10 batches of its own, and the second has 2."""
    dataset = open_numbered("numbered/part-*", min_after_dequeue=9, shuffle_files=False)
    return tfr.DataLoader(dataset.filter(lambda sample: sample["id"] < 60), 5)


def fit_in_every_way():
    import lightning
    from torchdata.stateful_dataloader import StatefulDataLoader

    from torch_tfrecord.lightning import Resume

    class SaveAlone(lightning.Callback):
        """Rank 1 only meets the barrier that ends Lightning's own saving."""

        def __init__(self, path):
            self.path = path

        def on_exception(self, trainer, *_):
            if trainer.is_global_zero:
                trainer.save_checkpoint(self.path, weights_only=False)
            else:
                trainer.strategy.barrier()

    for name, kind in ("torch", DataLoader), ("ours", tfr.DataLoader), ("stateful", StatefulDataLoader):
        fit(name, kind(tfr.TFRecordDataset("data/train-*", min_after_dequeue=1000), 320, **harness.workers(2)))
    for drop_last in False, True:
        batches = tfr.TFRecordDataset("data/train-*", batch_size=32, drop_last=drop_last).subset(0, 0.02)
        fit(f"drop-{drop_last}", DataLoader(batches, None, **harness.workers(2)))
    for name, kind in ("stateful", StatefulDataLoader), ("ours", tfr.DataLoader):
        fit(f"whole-{name}", skipping(kind), [Resume()])
        with pytest.raises(Preempted):
            fit(f"first-{name}", skipping(kind), [Resume(), SaveAlone("alone.ckpt")], stop_at=6)
        fit(f"second-{name}", skipping(kind), [Resume()], "alone.ckpt")
    for name, stop_at, start in ("whole", None, None), ("first", 7, None), ("second", None, "filter.ckpt"):
        with pytest.raises(Preempted) if stop_at else contextlib.nullcontext():
            fit(f"{name}-filter", filtering(), [Resume(), SaveAlone("filter.ckpt")], start, stop_at)
    harness.leave_group()


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    harness.set_up(folder, "lightning_train.py")
    harness.write_damaged(folder / "damaged", DAMAGED)
    harness.write_damaged(folder / "numbered", ())
    harness.run_ranks(folder, fit_in_every_way, trainer="lightning")
    return folder


def test_any_loader_needs_no_hooks_and_validation_follows_its_last_batch(logs):
    harness.assert_whole_epochs(harness.seen(logs / "torch"), 2, steps=16)
    assert harness.seen(logs / "ours") == harness.seen(logs / "stateful") == harness.seen(logs / "torch")
    for drop_last, sizes in (False, [32, 32, 32, 4]), (True, [32, 32, 32]):
        log = logs / f"drop-{drop_last}"
        assert [list(map(len, own)) for own in harness.seen(log)] == [sizes * 2] * 2
        assert [list(map(len, own)) for own in harness.seen(log, training=False)] == [[32, 19] * 2] * 2


@pytest.mark.parametrize("name", ["ours", "stateful"])
def test_skipped_damage_resumes_from_a_checkpoint_that_one_rank_saved(logs, name):
    whole = harness.seen(logs / f"whole-{name}")
    assert set(harness.records(whole, 0, 10)) == set(range(100)) - set(DAMAGED)
    assert harness.seen(logs / f"first-{name}") == [own[:6] for own in whole]
    assert harness.seen(logs / f"second-{name}") == [own[6:] for own in whole]


def test_a_filter_with_no_size_ends_its_epochs_together_and_resumes_among_its_repeats(logs):
    whole = harness.seen(logs / "whole-filter")
    assert [len(own) for own in whole] == [20, 20]
    assert sorted(harness.records(whole[:1], 0, 10) + harness.records(whole[1:], 0, 2)) == list(range(60))
    assert harness.seen(logs / "second-filter") == [own[7:] for own in whole]


def fit_alone():
    from torch_tfrecord.lightning import Resume

    fit("alone", skipping(tfr.DataLoader), [Resume()], "alone.ckpt", devices=1)
    harness.leave_group()


def test_skipped_damage_resumes_on_another_number_of_ranks(logs):
    harness.run_ranks(logs, fit_alone, ranks=1, trainer="lightning")
    rest = harness.records(harness.seen(logs / "alone"))[: -(100 - len(DAMAGED))]
    assert set(harness.records(harness.seen(logs / "first-ours")) + rest) == set(range(100)) - set(DAMAGED)
    assert len(rest) <= 100 - 6 * 2 * 5
