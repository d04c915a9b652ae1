"""One process's use of an fsspec file system, within what that kind of file system allows."""

from __future__ import annotations

import gc
import glob
import hashlib
import os
import threading
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

from filelock import FileLock
from fsspec import AbstractFileSystem
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.asyn import AsyncFileSystem
from fsspec.caching import BaseCache
from fsspec.core import url_to_fs
from fsspec.implementations.cached import CachingFileSystem, SimpleCacheFileSystem
from fsspec.spec import AbstractBufferedFile

from torch_tfrecord.storage.urls import is_http, public

_SESSIONS = ("ftp", "sftp", "ssh", "smb")  # their servers allow a client only a few
_CACHES = ("simplecache", "filecache", "blockcache", "cached")
_OPEN_MEMBERS = 32
_process = os.getpid()


class Connection:
    """Threads share an asynchronous file system. Any other is not thread-safe: each thread gets its own, as in
    fsspec's own cache, or, where that is costly, all take turns at one, and `serial` says so."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        _keep_inherited_objects()
        self._url, self._options = url, _uncompressed(url, options)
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
        self._copied: set[str] = set()

    def _settle_cache(self, cache: Any, options: dict[str, Any]) -> Any:
        """A cache knows a file by its name alone, so each archive or unnamed host gets a folder of its own in it."""
        kind = self._url.partition(":")[0]
        # Each thread and worker would otherwise make a temporary folder of its own, and fetch everything again.
        options.pop("cache_storage", None)
        options[kind] = options.get(kind, {}) | {"cache_storage": cache.storage}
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
        options = {key: dict(value) if type(value) is dict else value for key, value in self._options.items()}
        system, name = url_to_fs(self._url, **options)  # which writes into those dicts
        system.invalidate_cache()
        self._own.system = system
        return system, name

    @property
    def system(self) -> Any:
        return self._shared or getattr(self._own, "system", None) or self._open()[0]

    def read(self, name: str, start: int, stop: int) -> bytes:
        system = self.system
        if isinstance(system, AbstractArchiveFileSystem):
            return self._read_member(name, start, stop)
        if isinstance(system, SimpleCacheFileSystem):
            self._copy(system, name)
        elif system.async_impl or type(system).cat_file is not AbstractFileSystem.cat_file:
            return bytes(system.cat_file(name, start=start, end=stop))
        with system.open(name, "rb") as file:
            if isinstance(file, AbstractBufferedFile):  # its cache would fetch a block more, only to drop it
                file.cache = BaseCache(0, file.cache.fetcher, file.size)
            file.seek(start)
            return bytes(file.read(stop - start))

    def _read_member(self, name: str, start: int, stop: int) -> bytes:
        """A member stays open, since zipfile seeks by reading from the start."""
        try:
            file = self._member(name)
            file.seek(start)
            return bytes(file.read(stop - start))
        except BaseException:
            self._member.cache_clear()
            raise

    def _copy(self, cache: Any, name: str) -> None:
        """simplecache downloads straight to the final name, where other workers would read the unfinished file."""
        if name in self._copied:
            return
        copy = os.path.join(cache.storage[-1], cache.hash_name(name))
        with FileLock(f"{copy}.lock"):
            places = [os.path.join(folder, cache.hash_name(name)) for folder in cache.storage]
            found = next(filter(os.path.exists, places), None)
            if not found or os.path.getsize(found) != cache.fs.info(name)["size"]:
                cache.fs.get_file(name, f"{copy}.part")
                os.replace(f"{copy}.part", found or copy)
            self._copied.add(name)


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


def _keep_inherited_objects() -> None:
    """In a forked child fsspec lets go of its parent's file systems. Collecting one takes its sockets out of the
    epoll set that both processes share, and the parent then waits for ever for its replies."""
    global _process
    if _process != os.getpid():
        _process = os.getpid()
        gc.freeze()
