"""Release 2.0.0's orders and states. If one of these fails, mend the code and not the pin."""

import json

import pytest

from tests.order.release_1_1.cases import write
from tests.order.release_2_0 import cases

pytestmark = pytest.mark.filterwarnings("ignore")
PINS = {pin["case"]: pin for pin in map(json.loads, cases.PINS.read_text().splitlines())}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    write(folder)
    return folder


@pytest.mark.many_cases
@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.name)
def test_the_order_is_the_releases_and_its_state_gives_the_rest_that_it_gave(folder, case):
    pin = PINS[case.name]
    assert cases.results(folder, case, pin["state"]) == pin["results"]
