"""Each whole job runs on two real ranks, is stopped, and goes on."""

import ast
import itertools
import os
import re
import runpy
import signal
import sys

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.conftest import ROOT
from tests.trainers.harness import run, run_ranks

pytestmark = pytest.mark.slow


def train(folder, name, *arguments, ranks, checkpoints="checkpoints", fresh=False):
    command = [ROOT / "examples" / f"train_{name}.py", "--checkpoints", checkpoints, *arguments]
    output = run(folder, command, ranks if ranks > 1 else None, fresh=fresh)
    assert ("synthetic" in output) == ("--data" not in arguments)
    assert "Warning" not in output, output
    return output


def counts(output, name):
    """The first rank's batches and samples, for each line of `loader.stats()`."""
    stats = map(ast.literal_eval, re.findall(rf"^{name}.*?: (\{{.*\}})$", output, re.MULTILINE))
    return [(one["batches"], one["samples"]) for one in stats]


def losses(output, name):
    return [float(loss) for loss in re.findall(rf"{name}, step \d+: loss (\S+)", output)]


def test_imagenet_stops_on_one_rank_and_ends_on_two(tmp_path, torchvision):
    before = train(tmp_path, "imagenet", "--stop-after", 1, "--workers", 1, ranks=1)
    after = train(tmp_path, "imagenet", ranks=2)
    assert counts(before, "imagenet") == [(1, 100)]
    assert counts(after, "imagenet") == [(2, 100), (3, 150), (3, 150)]
    assert "validation on 75 images" in after
    assert float(re.search(r"test accuracy (\S+)", after)[1]) >= 0.8


def test_imagenet_comes_distorted_in_batches_of_100_at_299_pixels(tmp_path, monkeypatch, torchvision):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import train_imagenet as example

    loader = example.training_loader(example.draw_images(tmp_path), workers=0)
    loader.set_epoch(0)
    images = next(iter(loader))[example.IMAGE]
    assert images.shape == (100, 3, 299, 299)
    features = {example.IMAGE: example.tfr.RandomResizedCrop(299, flip=True)}
    crops = example.tfr.TFRecordDataset(tmp_path / "train-*", features, min_after_dequeue=10_000, batch_size=100)
    crops.set_epoch(0)
    change = (images.short() - next(iter(crops))[example.IMAGE]).abs().flatten(1).amax(1)
    assert change.min() > 0 and change.median() < 80  # the same crops, in other colours


def test_the_robot_resumes_on_real_episodes_as_if_it_had_not_stopped(real_data, tmp_path):
    bridge = real_data / "tfds" / "bridge_dataset"
    flags = "--data", bridge, bridge, "--splits", "train[:60%]", "train[60%:]", "--weights", 3, 1, "--windows", 320
    unbroken = train(tmp_path, "robot", *flags, ranks=2, checkpoints="unbroken")
    before = train(tmp_path, "robot", *flags, "--stop-after", 7, ranks=2)
    after = train(tmp_path, "robot", *flags, ranks=2)
    assert counts(unbroken, "robot") == [(10, 160), (10, 160)]
    assert counts(before + after, "robot") == [(7, 112), (3, 48), (10, 160)]
    expected, resumed = (torch.load(tmp_path / name / "robot.pt")["model"] for name in ("unbroken", "checkpoints"))
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)


def test_the_robot_learns_episodes_that_it_draws(tmp_path):
    first, *_, last = losses(train(tmp_path, "robot", ranks=1), "robot")
    assert last < first / 2


def train_until_killed(last_step):
    """Rank 1 gets SIGKILL after so many optimizer steps of this run."""
    steps = itertools.count(1)

    def kill(*_):
        if next(steps) == last_step and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_post_hook(kill)
    sys.path.insert(0, str(ROOT / "examples"))
    sys.argv[1:] = "--checkpoints", "checkpoints", "--save-every", "10"
    runpy.run_path(f"{ROOT}/examples/train_language_model.py", run_name="__main__")


def test_the_language_model_killed_on_2_and_3_ranks_and_finished_on_1_has_the_losses_of_an_unbroken_run(tmp_path):
    def by_step(output):
        return {(name, step): float(loss) for name, step, loss in re.findall(r"(\S+), step (\d+): loss (\S+)", output)}

    unbroken = train(tmp_path, "language_model", ranks=1, checkpoints="unbroken")
    on_two = run_ranks(tmp_path, train_until_killed, 25, ranks=2, fails=True, fresh=True)
    on_three = run_ranks(tmp_path, train_until_killed, 57, ranks=3, fails=True, fresh=True)
    on_one = train(tmp_path, "language_model", ranks=1)
    assert "SIGKILL" in on_two and "SIGKILL" in on_three
    assert "pretraining, resumed at step 20" in on_three and "fine-tuning, resumed at step 10" in on_one
    assert by_step(on_two + on_three + on_one) == pytest.approx(by_step(unbroken), rel=2e-3, abs=3e-4)
    for name in "pretraining", "fine-tuning":
        first, *_, last = losses(unbroken, name)
        assert last < first / 4


def test_the_language_model_attends_within_a_document_and_only_backwards(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from train_language_model import Transformer

    model, tokens = Transformer(10), torch.tensor([[1, 2, 3, 4, 5], [1, 9, 3, 4, 5]])
    logits = model(tokens, torch.tensor([0, 1, 2, 0, 1]), torch.tensor([[1, 1, 1, 2, 2]] * 2))
    assert ((logits[0] - logits[1]).abs().amax(1) > 1e-4).tolist() == [False, True, True, False, False]


def test_the_recommender_stops_on_two_ranks_and_ends_on_one(tmp_path):
    output = train(tmp_path, "recommender", "--stop-after", 12, ranks=2) + train(tmp_path, "recommender", ranks=1)
    assert counts(output, "logs") == [(12, 12 * 128), (18, 7680 - 12 * 256), (30, 7680)]
    assert counts(output, "histories") == [(30, 7680), (30, 7680)]
    assert losses(output, "logs")[-1] < 0.3 and losses(output, "histories")[-1] < 0.55  # guessing gives 0.69
