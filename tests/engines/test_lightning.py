import runpy
import shutil
from pathlib import Path

import pytest
import torch.distributed as dist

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
