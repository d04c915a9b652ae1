"""Release 1.1.0's orders and states, over its chains. If one of these fails, mend the code and not the pin."""

import json

import pytest

from tests.order.release_1_1 import cases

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


def test_the_order_is_the_releases_and_its_state_resumes(folder, case):
    pin, epoch = PINS[case.name], cases.EPOCHS[-1]
    assert cases.run(folder, case, epoch, pin["state"])[0] == pin["rest"]
    if "resized rest" in pin:
        assert cases.run(folder, case._replace(driver="resized once"), epoch, pin["state"])[0] == pin["resized rest"]
    for epoch, order in zip(cases.EPOCHS, pin["orders"], strict=False):
        assert cases.run(folder, case, epoch)[0] == order
