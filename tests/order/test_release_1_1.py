"""Release 1.1.0's orders and states, over its chains. If one of these fails, mend the code and not the pin."""

import json

import pytest

import torch_tfrecord as tfr
from tests.order.release_1_1 import cases
from tests.support import steps

pytestmark = pytest.mark.filterwarnings("ignore")
PINS = {pin["case"]: pin for pin in map(json.loads, cases.PINS.read_text().splitlines())}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    cases.write(folder)
    return folder


@pytest.fixture(params=cases.CASES, ids=lambda case: case.name)
def case(request):
    if request.param.driver == "torchdata":
        pytest.importorskip("torchdata")
    return request.param


def has_changed(case, epoch):
    """CHANGELOG.md says why."""
    stops_early = case.chain.startswith(("short", "endless", "mix"))
    cycles = case.chain.startswith(("long", "mix of")) or (case.data == "uncounted" and case.chain.startswith("short"))
    if case.chain == "shuffle alone" or (cycles and "in order" not in case.chain):
        return True
    moved_on_before = case.data != "uncounted" and case.chain in ("short", "short flat_map in order", "mix in order")
    has_blocks = case.data in ("plain", "csv") and "in order" not in case.chain
    return epoch > 0 and stops_early and not (moved_on_before or has_blocks)


@pytest.mark.many_cases
def test_the_order_is_the_releases_and_its_state_gives_the_rest_that_it_gave(folder, case):
    pin, epoch = PINS[case.name], cases.EPOCHS[-1]
    assert cases.run(folder, case, epoch, pin["state"])[0] == pin["rest"]
    if "resized rest" in pin:
        assert cases.run(folder, case._replace(driver="resized once"), epoch, pin["state"])[0] == pin["resized rest"]
    for epoch, order in zip(cases.EPOCHS, pin["orders"], strict=False):
        assert has_changed(case, epoch) or cases.run(folder, case, epoch)[0] == order


@pytest.mark.parametrize("driver", ["iter", "loader"])
@pytest.mark.parametrize("chain", ["shuffle alone", "long", "mix of buckets"])
def test_an_old_epoch_can_be_stopped_again(folder, chain, driver):
    case, epoch = cases.Case(chain, "gzip", driver), cases.EPOCHS[-1]
    state = PINS[case.name]["state"]
    _, later = cases.run(folder, case, epoch, state, 2)
    _, in_two_goes = cases.run(folder, case, epoch, json.loads(json.dumps(later)), 3)
    _, in_one = cases.run(folder, case, epoch, state, 5)
    assert cases.run(folder, case, epoch, in_two_goes)[0] == cases.run(folder, case, epoch, in_one)[0]


def test_the_epoch_after_an_old_one_has_todays_order_also_in_persistent_workers(folder):
    case = cases.Case("shuffle alone", "gzip", "loader")

    def loader():
        chain = case.make(folder, 0, 2).batch(case.batch_size, pad={"tokens": 0})
        return tfr.DataLoader(chain, None, num_workers=2, persistent_workers=True)

    resumed, fresh = loader(), loader()
    resumed.load_state_dict(PINS[case.name]["state"])
    assert len(steps(resumed)) < len(fresh)
    assert resumed.state_dict()["epoch"] == 3
    fresh.load_state_dict(resumed.state_dict())
    for each in resumed, fresh:
        each.set_epoch(3)
    unrelated = loader()
    unrelated.set_epoch(3)
    assert steps(resumed) == steps(fresh) == steps(unrelated)
