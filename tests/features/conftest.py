import pytest

from tests.payloads import one_batch, write


@pytest.fixture
def read(tmp_path):
    def read(images, spec, **options):
        return one_batch(write(tmp_path / "data", [{"a": [image]} for image in images]), {"a": spec}, **options)["a"]

    return read
