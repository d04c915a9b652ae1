import gc
import itertools
import multiprocessing
import os
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # OpenMP's threads spin, which is ruinous where tests share the cores

# Tests give workers lambdas and mocks, which need the default of Python before 3.14. Those of other methods name them.
if sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) is None:
    multiprocessing.set_start_method("fork")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

ROOT = Path(__file__).resolve().parent.parent
_ONE_IN = 7  # shares no factor with the sizes of the tests' grids, so the cases that are kept vary in every parameter


def examples(count):
    """Decorates a long property test: it tries `count` examples, or a seventh of them under --few-cases."""
    return settings(max_examples=count * settings.default.max_examples // 100)


def pytest_addoption(parser):
    text = "run a seventh of the cases of each test that is marked many_cases, and of long property tests"
    parser.addoption("--few-cases", action="store_true", help=text)


def pytest_configure(config):
    if config.option.few_cases:
        settings.register_profile("few", settings.default, max_examples=settings.default.max_examples // _ONE_IN)
        settings.load_profile("few")


def pytest_collection_modifyitems(config, items):
    if not config.option.few_cases:
        return
    numbers, kept = defaultdict(itertools.count), []
    for item in items:
        if not item.get_closest_marker("many_cases") or next(numbers[item.function]) % _ONE_IN == 0:
            kept.append(item)
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


@pytest.fixture(scope="module", autouse=True)
def _spare_the_collector():
    """TensorFlow and the trainers bring millions of objects, which every garbage collection would go through."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tf():
    return pytest.importorskip("tensorflow", reason="TensorFlow, the oracle, is not installed")


@pytest.fixture(scope="session")
def torchvision():
    """The package, with `transforms.v2` and `tv_tensors` loaded."""
    pytest.importorskip("torchvision.transforms.v2", reason="torchvision is not installed")
    return pytest.importorskip("torchvision")


@pytest.fixture(scope="session")
def real_data():
    """Public files from other writers. They keep their owners' terms, so they are not in the repository."""
    folder = Path(os.environ.get("TORCH_TFRECORD_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / "MANIFEST.tsv").exists():
        pytest.skip(f"the real files are not at {folder}; set TORCH_TFRECORD_TEST_DATA")
    return folder
