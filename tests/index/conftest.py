import pytest

from tests.cli.conftest import run  # noqa: F401


@pytest.fixture(scope="session")
def tfds(tf):
    module = pytest.importorskip("tensorflow_datasets", reason="TFDS, the oracle, is not installed")
    module.core.utils.gcs_utils._is_gcs_disabled = True  # or it looks for each dataset in Google's bucket
    return module
