import pytest


@pytest.fixture(params=["_core", "reference"])
def core(request):
    return pytest.importorskip(f"torch_tfrecord.native.{request.param}", reason="the C core is not built")
