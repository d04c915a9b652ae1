"""Keeping fsspec's local copies up to date. Left alone, `simplecache::` serves a copy for ever."""

from __future__ import annotations

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from fsspec.implementations.cached import SimpleCacheFileSystem

from torch_tfrecord.storage.versions import version_of


def refresh(cache: Any, name: str, since: float) -> str | None:
    """Replace the copy of a file, unless it is of the version that the store has. Returns a whole copy's path.

    Where the store shows no version, a copy serves if it was fetched after `since`, when the dataset was made.
    """
    places: list[str] = [os.path.join(folder, cache.hash_name(name)) for folder in cache.storage]
    own = places[-1]  # the other folders are only read
    with FileLock(f"{own}.lock"):
        info = cache.fs.info(name)
        stamp = {"size": info["size"], "version": version_of(info), "fetched": time.time()}
        current = [place for place in places if _is_current(place, stamp, since)]
        if not isinstance(cache, SimpleCacheFileSystem):  # the others fetch what they lack by themselves
            cache.load_cache()
            if not current:
                cache.pop_from_cache(name)
                Path(f"{own}.version").write_text(json.dumps(stamp))
            return None
        for place in current:
            if os.path.exists(place) and os.path.getsize(place) == info["size"]:
                return place
        # fsspec would download straight to the final name, where other workers would read the unfinished file.
        cache.fs.get_file(name, f"{own}.part")
        os.replace(f"{own}.part", own)
        Path(f"{own}.version").write_text(json.dumps(stamp))
        return own


def _is_current(place: str, now: dict[str, Any], since: float) -> bool:
    with suppress(FileNotFoundError, ValueError):
        old = json.loads(Path(f"{place}.version").read_text())
        is_same = old["version"] == now["version"] if old["version"] else old["fetched"] >= since
        return bool(is_same and old["size"] == now["size"])
    return False
