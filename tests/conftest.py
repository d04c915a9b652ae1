import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

ROOT = Path(__file__).resolve().parent.parent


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
