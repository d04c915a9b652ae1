import fsspec
import pytest

from tests.storage.servers import Watched, serving
from torch_tfrecord.storage import remote


@pytest.fixture
def web(monkeypatch):
    pytest.importorskip("aiohttp", reason="aiohttp, which fsspec needs for HTTP, is not installed")
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0)
    with serving() as server:
        yield server


@pytest.fixture
def watched(tmp_path, monkeypatch):
    """Gives a function that sets a hook for each request. `watched://h/` is the folder `tmp_path / "h"`."""
    fsspec.register_implementation("watched", Watched, clobber=True)
    monkeypatch.setattr(remote, "FIRST_PAUSE", 0)
    monkeypatch.setattr(Watched, "root", tmp_path)
    monkeypatch.setattr(Watched, "hook", lambda *_: None)
    (tmp_path / "h").mkdir()
    return lambda hook: monkeypatch.setattr(Watched, "hook", hook)
