"""Release 1.0.0's orders and states, over its options. If one of these fails, mend the code and not the pin."""

import json
from contextlib import nullcontext
from unittest import mock

import pytest

from tests.order.release_1_0 import cases
from tests.support import steps
from torch_tfrecord.pytorch import old_states

pytestmark = pytest.mark.filterwarnings("ignore")
PINS = {pin["case"]: pin for pin in map(json.loads, cases.PINS.read_text().splitlines())}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    cases.write(folder)
    return folder


def has_changed(case):
    """CHANGELOG.md says why: these are mixes, and short epochs of shards that are read from front to back."""
    is_sized = case.ranks > 1 and (case.filter or case.data == "uncounted")
    return case.mix or (is_sized and case.data in ("gzip", "uncounted"))


def in_the_old_order(*arguments, make=cases.dataset):
    """As an epoch is finished that an old state was taken in."""
    made = make(*arguments)
    made._tfr_pipeline = old_states.for_setting(made._tfr_pipeline, old_states.marked(made._tfr_pipeline.setting()))
    return made


@pytest.mark.many_cases
@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.name)
def test_the_order_is_the_releases_and_its_state_resumes(folder, case):
    with mock.patch.object(cases, "dataset", in_the_old_order) if has_changed(case) else nullcontext():
        pin, readers = PINS[case.name], cases.read_all(folder, case)
    assert cases.digest(readers) == pin["order"]
    rest, _ = cases.read(folder, case, case.ranks - 1, case.workers - 1, pin["state"])
    assert rest == readers[-1][pin["stop"] :]


@pytest.mark.parametrize("case", cases.LOADER_CASES, ids=lambda case: case.data)
def test_the_releases_torchdata_state_resumes(folder, case):
    pytest.importorskip("torchdata")
    pin, loader = PINS[f"torchdata-{case.name}"], cases.stateful_loader(folder, case)
    loader.load_state_dict(pin["state"])
    assert cases.digest(steps(loader)) == pin["order"]
