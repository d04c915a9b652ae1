"""One process's use of an fsspec file system, within what that kind of file system allows.

Keeping fsspec's local copies up to date. Left alone, `simplecache::` serves a copy for ever.
"""

from __future__ import annotations

import gc
import glob
import hashlib
import json
import os
import sys
import threading
import time
from contextlib import nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock
from fsspec import AbstractFileSystem, get_filesystem_class, register_implementation
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.asyn import AsyncFileSystem
from fsspec.caching import BaseCache
from fsspec.core import url_to_fs
from fsspec.implementations.cached import CachingFileSystem, SimpleCacheFileSystem
from fsspec.spec import AbstractBufferedFile

from torch_tfrecord.storage.stores import is_http, public, version_of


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


_SESSIONS = ("ftp", "sftp", "ssh", "smb")  # their servers allow a client only a few
_CACHES = ("simplecache", "filecache", "blockcache", "cached")
_OPEN_MEMBERS = 32
_GCS_OVER_HTTP = "torch_tfrecord_gs"
_process = os.getpid()
_inherited: list[object] = []  # kept, since closing them would end the parent's sessions


class Connection:
    """Threads share an asynchronous file system. Any other is not thread-safe: each thread gets its own, as in
    fsspec's own cache, or, where that is costly, all take turns at one, and `serial` says so."""

    def __init__(self, url: str, options: dict[str, Any], since: float) -> None:
        """`since` is when the dataset was made. `options` is given the folder of a temporary cache."""
        _leave_parents_connections()
        self._url, self._since = url, since
        _refresh_cached_archive(url, options, since)
        self._options = _uncompressed(url, options)
        self._own = threading.local()
        first, self.name = self._open()
        self.unstrip_protocol = first.unstrip_protocol
        links = [link for link in url.split("::") if link.removesuffix("://") not in _CACHES] or [url]
        self.origin = _origin(links, first.unstrip_protocol(self.name))
        if isinstance(first, CachingFileSystem):
            first = self._settle_cache(first, options)
        layers = [first]
        while isinstance(inner := getattr(layers[-1], "fs", None), AbstractFileSystem):
            layers.append(inner)
        if _starts_with_dots(layers[-1]) and not self.name.startswith("./"):
            self.name = f"./{self.name}"
        if links[0].endswith("/") and glob.has_magic(self.name) and "**" not in self.name:
            self.name = self.name.rstrip("/") + "/"  # fsspec drops it, but it says that only folders match
        self.serial = any(map(_takes_turns, layers))
        self.walks = _walks(layers[-1])
        self.turn = threading.RLock() if self.serial else nullcontext()
        self._shared = first if self.serial or layers[-1].async_impl else None
        self._member = lru_cache(_OPEN_MEMBERS)(first.open)
        self._copies: dict[str, str | None] = {}  # the cached files that are up to date, and where they lie whole

    def _settle_cache(self, cache: Any, options: dict[str, Any]) -> Any:
        """A cache knows a file by its name alone, so each archive or unnamed host gets a folder of its own in it."""
        kind = self._url.partition(":")[0]
        options.pop("cache_storage", None)
        _share_folder(cache, kind, options)
        if self.origin:
            host, *archives = self.origin.split("::")
            places = [
                public(f"://{host}"),
                *(public(one) if "://" in one else os.path.abspath(one) for one in archives),
            ]
            own = hashlib.sha256(os.fsencode("::".join(places))).hexdigest()[:16]
            folders = [os.path.join(folder, own) for folder in cache.storage]
            options = options | {kind: options[kind] | {"cache_storage": folders}}
        self._options = _uncompressed(self._url, options)
        return self._open()[0]

    def _open(self) -> tuple[Any, str]:
        system, name = _file_system(self._url, self._options)
        self._own.system = system
        return system, name

    @property
    def system(self) -> Any:
        return self._shared or getattr(self._own, "system", None) or self._open()[0]

    def read(self, name: str, start: int, stop: int) -> bytes:
        system = self.system
        if isinstance(system, AbstractArchiveFileSystem):
            return self._read_member(name, start, stop)
        if isinstance(system, CachingFileSystem) and name not in self._copies:
            self._copies[name] = refresh(system, name, self._since)
        if copy := self._copies.get(name):
            return self._read_copy(name, copy, start, stop)
        if system.async_impl or type(system).cat_file is not AbstractFileSystem.cat_file:
            return bytes(system.cat_file(name, start=start, end=stop))
        with system.open(name, "rb") as file:
            if isinstance(file, AbstractBufferedFile):  # its cache would fetch a block more, only to drop it
                file.cache = BaseCache(0, file.cache.fetcher, file.size)
            file.seek(start)
            return bytes(file.read(stop - start))

    def _read_copy(self, name: str, copy: str, start: int, stop: int) -> bytes:
        try:
            with open(copy, "rb") as file:
                file.seek(start)
                return file.read(stop - start)
        except FileNotFoundError:  # the folder has been emptied
            self._copies.pop(name, None)
            return self.read(name, start, stop)

    def _read_member(self, name: str, start: int, stop: int) -> bytes:
        """A member stays open, since zipfile seeks by reading from the start."""
        try:
            file = self._member(name)
            file.seek(start)
            return bytes(file.read(stop - start))
        except BaseException:
            self._member.cache_clear()
            raise


def _file_system(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    options = {key: dict(value) if type(value) is dict else value for key, value in options.items()}
    scheme = url.split("::")[-1].partition(":")[0]
    if scheme in ("gs", "gcs") and _is_default_gcsfs(scheme):
        # The default class talks gRPC, which hangs or aborts in a forked worker. Its base class needs only HTTP.
        register_implementation(_GCS_OVER_HTTP, "gcsfs.core.GCSFileSystem")
        options |= {"protocol": _GCS_OVER_HTTP, _GCS_OVER_HTTP: options.pop(scheme, {})}
    system, name = url_to_fs(url, **options)  # which writes into the dicts among them
    system.invalidate_cache()
    return system, name


def _is_default_gcsfs(scheme: str) -> bool:
    """Whether the user has chosen no class, by gcsfs's own switch or by registering one."""
    is_gcsfs: bool = get_filesystem_class(scheme).__module__.partition(".")[0] == "gcsfs"
    return is_gcsfs and "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT" not in os.environ


def _share_folder(cache: Any, kind: str, options: dict[str, Any]) -> None:
    """Each thread and worker would otherwise make a temporary folder of its own, and fetch everything again."""
    options[kind] = options.get(kind, {}) | {"cache_storage": cache.storage}


def _refresh_cached_archive(url: str, options: dict[str, Any], since: float) -> None:
    """In `zip://*::simplecache::s3://bucket/a.zip`, the copy is opened along with the archive."""
    links = url.split("::")
    for number, link in enumerate(links[1:], 1):
        if (kind := link.removesuffix("://")) in _CACHES:
            inner = "::".join(links[number:])
            kinds = {one.partition(":")[0] for one in links[number:]}
            cache, name = _file_system(
                inner, _uncompressed(inner, {key: options[key] for key in kinds & options.keys()})
            )
            _share_folder(cache, kind, options)
            refresh(cache, name, since)


def _origin(links: list[str], named: str) -> str:
    """The host and the archives of a URL, as far as `named`, fsspec's spelling of it, leaves them out."""
    host, named_host = (link.partition("://")[2].lstrip("/").split("/")[0] for link in (links[0], named))
    return "::".join(["" if host == named_host else host, *links[1:]])


def _starts_with_dots(system: Any) -> bool:
    """Whether it is an archive whose names all start with "./", as `tar cf a.tar .` gives them."""
    return isinstance(system, AbstractArchiveFileSystem) and system.ls("", detail=False) == ["."]


def _takes_turns(system: Any) -> bool:
    has_metadata = isinstance(system, CachingFileSystem) and not isinstance(system, SimpleCacheFileSystem)
    protocol = system.protocol if isinstance(system.protocol, str) else system.protocol[0]
    return has_metadata or isinstance(system, AbstractArchiveFileSystem) or protocol in _SESSIONS


def _walks(system: Any) -> bool:
    """Whether it finds what is below a folder by a request for each folder. Object stores list a whole tree at once."""
    if system.async_impl:
        return type(system)._find is AsyncFileSystem._find
    return type(system).find is AbstractFileSystem.find and not isinstance(system, AbstractArchiveFileSystem)


def _uncompressed(url: str, options: dict[str, Any]) -> dict[str, Any]:
    """The options, asking an HTTP server for the stored bytes: ranges would count those of a compressed reply."""
    last = url.split("::")[-1]
    if not is_http(last):
        return options
    scheme = last.partition(":")[0]
    own = options.get(scheme, {}) | (options if last == url else {})
    headers = {"headers": dict(own.get("headers") or {}) | {"Accept-Encoding": "identity"}}
    return options | (headers if last == url else {scheme: own | headers})


def _leave_parents_connections() -> None:
    """In a forked child fsspec lets go of its parent's file systems. Collecting one takes its sockets out of the
    epoll set that both processes share, and the parent then waits for ever for its replies."""
    global _process
    if _process != os.getpid():
        _process = os.getpid()
        gc.freeze()
        if smb := sys.modules.get("smbclient._pool"):  # the threads that served these did not survive the fork
            _inherited.append(smb._SMB_CONNECTIONS.copy())
            smb._SMB_CONNECTIONS.clear()
