import pytest

from tests.payloads import one_batch, write


@pytest.fixture
def read(tmp_path):
    """A function that writes each image as a record, and reads them all as one batch with a spec."""

    def read(images, spec, **options):
        return one_batch(write(tmp_path / "data", [{"a": [image]} for image in images]), {"a": spec}, **options)["a"]

    return read
