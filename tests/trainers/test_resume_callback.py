"""`Resume` in one process: whatever hook saves a checkpoint, the rest of the run is that of an unbroken one."""

import importlib
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import torch_tfrecord as tfr
from tests.support import open_numbered, write_numbered
from tests.trainers import harness

pytestmark = [*harness.needs("lightning", "torchdata"), pytest.mark.filterwarnings("ignore:::lightning")]
RECORDS = 26


@pytest.fixture
def files(tmp_path):
    return write_numbered(tmp_path, [10, 16])


def make_loader(files, batch_size=4, workers=0, stateful=False, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    kind = StatefulDataLoader if stateful else tfr.DataLoader
    return kind(open_numbered(files, min_after_dequeue=5, **options), batch_size, num_workers=workers)


class Run:
    """Fits, and keeps the `events`, the final `weight`, and each checkpoint with the number of events before it."""

    def __init__(self, folder, loader, start=None, save_in=(), package="lightning", resume=True, **options):
        from torch_tfrecord.lightning import Resume

        lightning, events, saved = importlib.import_module(package), [], []

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.weight = torch.nn.Parameter(torch.ones(()))

            def training_step(self, batch, batch_idx):
                logged = self.trainer.fit_loop.epoch_loop._batches_that_stepped
                events.append(("train", self.current_epoch, batch["id"].tolist(), batch_idx, self.global_step, logged))
                return (self.weight - batch["id"].float()).square().mean()

            def validation_step(self, batch, batch_idx):
                if batch_idx == 1:
                    events.append(("validate", self.current_epoch))

            def on_train_epoch_end(self):
                events.append(("end", self.current_epoch))

            def configure_optimizers(self):
                optimizer = torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.5)
                return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

            def train_dataloader(self):
                return loader()

        def save(self, trainer, *_):
            saved.append((folder / f"{len(list(folder.glob('*.ckpt')))}.ckpt", len(events)))
            trainer.save_checkpoint(saved[-1][0], weights_only=False)

        kind = importlib.import_module(lightning.Trainer.__module__.replace("trainer.trainer", "callbacks")).Checkpoint
        saver = type("Saver", (kind,), dict.fromkeys(save_in, save))()
        options = harness.QUIET | {"max_epochs": 2, "enable_checkpointing": True} | options
        trainer = lightning.Trainer(callbacks=[saver, Resume()] if resume else [saver], **options)
        model = Model()
        trainer.fit(model, val_dataloaders=torch.utils.data.DataLoader(range(2)), ckpt_path=start, weights_only=True)
        self.events, self.saved, self.weight = events, saved, model.weight.item()

    def records(self, epoch):
        return [number for event in self.events if event[:2] == ("train", epoch) for number in event[2]]


BETWEEN_STEPS = "on_train_epoch_start", "on_train_batch_end", "on_validation_end", "on_train_epoch_end"
ANYWHERE = *BETWEEN_STEPS, "on_train_batch_start", "on_before_backward", "on_validation_batch_start"
UNSIZED = {"filter": lambda sample: sample["id"] % 5 > 0}
CASES = {
    "plain": ({}, {}),
    "no validation": ({}, {"limit_val_batches": 0}),
    "validation midway": ({}, {"val_check_interval": 3}),
    "validation across epochs": ({}, {"val_check_interval": 5, "check_val_every_n_epoch": None}),
    "no length": (UNSIZED, {}),
    "max_steps": ({}, {"max_steps": 100, "val_check_interval": 0.5}),
    "limit": ({}, {"limit_train_batches": 3}),
    "limit by share": ({}, {"limit_train_batches": 0.5}),
    "reloading": (UNSIZED, {"reload_dataloaders_every_n_epochs": 1}),
    "stateful": ({"stateful": True}, {}),
    "stateful with no length": ({"stateful": True, **UNSIZED}, {}),
    "the other package": ({}, {"package": "pytorch_lightning"}),
}


@pytest.mark.parametrize("case", CASES)
def test_every_checkpoint_goes_on_as_the_unbroken_run(tmp_path, files, case):
    loading, options = CASES[case]

    def run(**more):
        return Run(tmp_path, lambda: make_loader(files, **loading), **options, **more)

    whole = run(save_in=BETWEEN_STEPS)
    assert whole.records(0) != whole.records(1)
    schedule = [[event[:2] + event[3:] for event in each.events] for each in (whole, run(resume=False))]
    assert schedule[0] == schedule[1]
    for path, before in whole.saved:
        resumed = run(start=path)
        assert (resumed.events, resumed.weight) == (whole.events[before:], whole.weight), before


@pytest.mark.parametrize("loading", [{}, UNSIZED])
def test_pending_gradients_are_made_again_also_on_a_second_resume(tmp_path, files, loading):
    def run(**more):
        return Run(tmp_path, lambda: make_loader(files, **loading), accumulate_grad_batches=3, **more)

    whole = run(save_in=ANYWHERE)
    for path, before in whole.saved[::2]:
        second = run(start=path, save_in=["on_train_batch_end"])
        assert 0 <= len(second.events) - len(whole.events[before:]) <= 3
        for resumed in second, *(run(start=path) for path, _ in second.saved[:1]):
            assert resumed.events == whole.events[len(whole.events) - len(resumed.events) :]
            assert resumed.weight == whole.weight


@pytest.mark.parametrize(("then", "now", "workers"), [(2, 9, 0), (9, 2, 0), (4, 7, 0), (4, 3, 2)])
def test_on_another_layout_the_epoch_is_finished_and_validated_once(tmp_path, files, then, now, workers):
    first = Run(tmp_path, lambda: make_loader(files, then), save_in=["on_train_batch_end"], max_epochs=1)
    fresh = Run(tmp_path, lambda: make_loader(files, now, workers))
    for path, before in first.saved:
        resumed = Run(tmp_path, lambda: make_loader(files, now, workers), start=path)
        assert sorted(first.records(0)[: before * then] + resumed.records(0)) == list(range(RECORDS))
        assert resumed.records(1) == fresh.records(1)
        rest = [event[:2] for event in resumed.events if event[1] == 0]
        assert rest == [("train", 0)] * (len(rest) - 2) + [("validate", 0), ("end", 0)]


def test_a_rest_too_small_for_a_batch_is_still_validated(tmp_path, files):
    def loader(size):
        return lambda: tfr.DataLoader(open_numbered(files), size, drop_last=True)

    first = Run(tmp_path, loader(4), save_in=["on_train_batch_end"], max_epochs=1)
    assert Run(tmp_path, loader(9), start=first.saved[4][0], max_epochs=1).events == [("validate", 0), ("end", 0)]


@pytest.mark.parametrize("num_epochs", [1, None])
def test_a_run_that_max_steps_ended_midway_can_be_made_longer(tmp_path, files, num_epochs):
    def run(steps, **more):
        return Run(tmp_path, lambda: make_loader(files, num_epochs=num_epochs), max_steps=steps, **more)

    ((path, _),) = run(3, save_in=["on_train_end"]).saved
    assert run(10, start=path).events == run(10).events[3:]


def test_a_checkpoint_from_before_the_callback_was_added_resumes(tmp_path, files):
    def run(**more):
        return Run(tmp_path, lambda: make_loader(files, stateful=True), **more)

    whole = run()
    for path, before in run(save_in=["on_train_batch_end", "on_train_epoch_end"], resume=False, max_epochs=1).saved:
        assert [event[:5] for event in run(start=path).events] == [event[:5] for event in whole.events[before:]]


def test_validation_by_the_clock_keeps_its_times(tmp_path, files, monkeypatch):
    """A batch takes 20 seconds on a clock that only the batches move."""
    from lightning.pytorch import LightningModule

    now = [0.0]
    monkeypatch.setattr(LightningModule, "on_after_backward", lambda _: now.append(now.pop() + 20))
    for name in "fit_loop", "training_epoch_loop", "evaluation_loop":
        monkeypatch.setattr(f"lightning.pytorch.loops.{name}.time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr("torch_tfrecord.lightning.monotonic", lambda: now[0], raising=False)

    def run(**more):
        return Run(tmp_path, lambda: make_loader(files), val_check_interval="00:00:01:00", **more)

    whole = run(save_in=BETWEEN_STEPS)
    kinds = [event[0] for event in whole.events if event[0] != "end"]
    assert kinds == (["train"] * 3 + ["validate"]) * 4 + ["train"] * 2
    for path, before in whole.saved:
        resumed = run(start=path)
        assert (resumed.events, resumed.weight) == (whole.events[before:], whole.weight), before


@pytest.mark.parametrize("loading", [{}, UNSIZED])
def test_lightning_alone_is_refused_and_its_checkpoints_serve_the_callback(tmp_path, files, loading):
    def run(**more):
        return Run(tmp_path, lambda: make_loader(files, **loading), **more)

    whole, alone = run(max_epochs=1), run(save_in=["on_train_batch_end"], resume=False, max_epochs=1)
    with pytest.raises(ValueError, match=r"skip a whole epoch.*Resume\(\)"):
        run(start=alone.saved[2][0], resume=False)
    for path, before in alone.saved:
        assert alone.records(0)[: 4 * before] + run(start=path, max_epochs=1).records(0) == whole.records(0)


def test_loaders_that_it_cannot_resume_are_refused(tmp_path, files):
    for loader in torch.utils.data.DataLoader(open_numbered(files), 4), [make_loader(files), make_loader(files)]:
        with pytest.raises(TypeError, match="Resume needs one training loader"):
            Run(tmp_path, lambda loader=loader: loader)


def test_the_package_does_not_import_lightning():
    code = "import sys, torch_tfrecord as t; t.DataLoader; assert not [n for n in sys.modules if 'lightning' in n]"
    subprocess.run([sys.executable, "-c", code], check=True)
