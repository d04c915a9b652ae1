"""A `RemoteStore`'s connection in one process: the fsspec file system, and all that works around its quirks.

These concern threads, forks, archives and local caches. A URL may be a chain of links, such as the three in
`zip://*::simplecache::s3://bucket/a.zip`. This module is imported late, since importing fsspec is slow.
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

_SESSION_PROTOCOLS = ("ftp", "sftp", "ssh", "smb")  # their servers allow a client only a few sessions
_CACHES = ("simplecache", "filecache", "blockcache", "cached")
_OPEN_MEMBERS = 32  # how many files in an archive stay open
_GCS_OVER_HTTP = "torch_tfrecord_gs"


_held: list[object] = []  # the parent holds these during a fork, and the child for as long as it lives


class Connection:
    """Gives each thread an fsspec file system that it may use, and reads ranges of bytes through it.

    Threads share an asynchronous file system. Other kinds are not thread-safe, so each thread gets its own, as in
    fsspec's own cache. Where that is costly, `serial` is true, and all threads take turns at one, by `lock`.
    """

    def __init__(self, url: str, options: dict[str, Any], since: float) -> None:
        """`since` is the time when the dataset was made. A cache's folder is added to `options`, for workers."""
        self._url, self._since = url, since
        _refresh_cached_archive(url, options, since)
        self._options = _without_http_compression(url, options)
        self._per_thread = threading.local()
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
        self.serial = any(map(_is_serial, layers))
        self.lists_by_folder = _lists_by_folder(layers[-1])
        self.lock = threading.RLock() if self.serial else nullcontext()
        self._shared = first if self.serial or layers[-1].async_impl else None
        self._open_member = lru_cache(_OPEN_MEMBERS)(first.open)
        # The files that are up to date in the cache, each with the path of its whole copy, if it has one.
        self._copies: dict[str, str | None] = {}

    def _settle_cache(self, cache: Any, options: dict[str, Any]) -> Any:
        """Choose the cache's folders, and return the file system opened with them.

        A cache knows a file by its name alone, so each archive, or host that names leave out, gets a subfolder.
        """
        kind = self._url.partition(":")[0]
        options.pop("cache_storage", None)
        _share_folder(cache, kind, options)
        if self.origin:
            host, *archives = self.origin.split("::")
            places = [
                public(f"://{host}"),
                *(public(archive) if "://" in archive else os.path.abspath(archive) for archive in archives),
            ]
            subfolder = hashlib.sha256(os.fsencode("::".join(places))).hexdigest()[:16]
            folders = [os.path.join(folder, subfolder) for folder in cache.storage]
            options = options | {kind: options[kind] | {"cache_storage": folders}}
        self._options = _without_http_compression(self._url, options)
        return self._open()[0]

    def _open(self) -> tuple[Any, str]:
        system, name = _file_system(self._url, self._options)
        self._per_thread.system = system
        return system, name

    @property
    def system(self) -> Any:
        return self._shared or getattr(self._per_thread, "system", None) or self._open()[0]

    def read(self, name: str, start: int, stop: int) -> bytes:
        system = self.system
        if isinstance(system, AbstractArchiveFileSystem):
            return self._read_member(name, start, stop)
        if isinstance(system, CachingFileSystem) and name not in self._copies:
            self._copies[name] = _refresh(system, name, self._since)
        if copy := self._copies.get(name):
            return self._read_copy(name, copy, start, stop)
        if system.async_impl or type(system).cat_file is not AbstractFileSystem.cat_file:
            return bytes(system.cat_file(name, start=start, end=stop))
        with system.open(name, "rb") as file:
            if isinstance(file, AbstractBufferedFile):  # its cache would read ahead, only to drop those bytes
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
        """Read from a file in an archive. It stays open, since zipfile seeks by reading from the start."""
        try:
            file = self._open_member(name)
            file.seek(start)
            return bytes(file.read(stop - start))
        except BaseException:
            self._open_member.cache_clear()
            raise


def _file_system(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    """Return fsspec's file system for a URL, and the URL's name in it."""
    options = {key: dict(value) if type(value) is dict else value for key, value in options.items()}
    scheme = url.split("::")[-1].partition(":")[0]
    if scheme in ("gs", "gcs") and _is_default_gcsfs(scheme):
        # The default class talks gRPC, which hangs or aborts in a forked worker. Its base class needs only HTTP.
        register_implementation(_GCS_OVER_HTTP, "gcsfs.core.GCSFileSystem")
        options |= {"protocol": _GCS_OVER_HTTP, _GCS_OVER_HTTP: options.pop(scheme, {})}
    system, name = url_to_fs(url, **options)  # it changes nested dicts, which is why they were copied
    system.invalidate_cache()
    return system, name


def _is_default_gcsfs(scheme: str) -> bool:
    """Whether the user has left the class for GCS at its default: no other is registered, or chosen in gcsfs."""
    is_gcsfs: bool = get_filesystem_class(scheme).__module__.partition(".")[0] == "gcsfs"
    return is_gcsfs and "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT" not in os.environ


def _share_folder(cache: Any, kind: str, options: dict[str, Any]) -> None:
    """Put the cache's folder in `options`. Or each thread and worker would make a temporary one, and fetch anew."""
    options[kind] = options.get(kind, {}) | {"cache_storage": cache.storage}


def _refresh_cached_archive(url: str, options: dict[str, Any], since: float) -> None:
    """Refresh the cached copy of an archive, as in `zip://*::simplecache::s3://bucket/a.zip`, before it is opened."""
    links = url.split("::")
    for number, link in enumerate(links[1:], 1):
        if (kind := link.removesuffix("://")) in _CACHES:
            inner_url = "::".join(links[number:])
            protocols = {inner.partition(":")[0] for inner in links[number:]}
            inner_options = {key: options[key] for key in protocols & options.keys()}
            cache, name = _file_system(inner_url, _without_http_compression(inner_url, inner_options))
            _share_folder(cache, kind, options)
            _refresh(cache, name, since)


def _refresh(cache: Any, name: str, since: float) -> str | None:
    """Replace the cached copy of a file if the store has another version. `simplecache::` would serve it for ever.

    If the store shows no versions, a copy is current if it was fetched after `since`, when the dataset was made.
    Returns the path of the whole copy for `simplecache::`, and None for other caches.
    """
    paths: list[str] = [os.path.join(folder, cache.hash_name(name)) for folder in cache.storage]
    writable = paths[-1]  # the other folders are only read
    with FileLock(f"{writable}.lock"):
        info = cache.fs.info(name)
        now = {"size": info["size"], "version": version_of(info), "fetched": time.time()}
        current = [path for path in paths if _is_current(path, now, since)]
        if not isinstance(cache, SimpleCacheFileSystem):  # the others fetch what they lack by themselves
            cache.load_cache()
            if not current:
                cache.pop_from_cache(name)
                Path(f"{writable}.version").write_text(json.dumps(now))
            return None
        for path in current:
            if os.path.exists(path) and os.path.getsize(path) == info["size"]:
                return path
        # fsspec would download straight to the final name, where other workers would read the unfinished file.
        cache.fs.get_file(name, f"{writable}.part")
        os.replace(f"{writable}.part", writable)
        Path(f"{writable}.version").write_text(json.dumps(now))
        return writable


def _is_current(path: str, now: dict[str, Any], since: float) -> bool:
    with suppress(FileNotFoundError, ValueError):
        old = json.loads(Path(f"{path}.version").read_text())
        is_same = old["version"] == now["version"] if old["version"] else old["fetched"] >= since
        return bool(is_same and old["size"] == now["size"])
    return False


def _origin(links: list[str], named: str) -> str:
    """Return the host and the archives of a URL, as far as they are missing from `named`, fsspec's spelling of it."""
    host, named_host = (link.partition("://")[2].lstrip("/").split("/")[0] for link in (links[0], named))
    return "::".join(["" if host == named_host else host, *links[1:]])


def _starts_with_dots(system: Any) -> bool:
    """Whether this is an archive whose names all start with "./", as `tar cf a.tar .` gives them."""
    return isinstance(system, AbstractArchiveFileSystem) and system.ls("", detail=False) == ["."]


def _is_serial(system: Any) -> bool:
    """Whether threads must take turns at one instance: a cache with a metadata file, an archive, or a session."""
    has_metadata = isinstance(system, CachingFileSystem) and not isinstance(system, SimpleCacheFileSystem)
    protocol = system.protocol if isinstance(system.protocol, str) else system.protocol[0]
    return has_metadata or isinstance(system, AbstractArchiveFileSystem) or protocol in _SESSION_PROTOCOLS


def _lists_by_folder(system: Any) -> bool:
    """Whether listing a tree takes a request for each folder. Object stores list a whole tree at once."""
    if system.async_impl:
        return type(system)._find is AsyncFileSystem._find
    return type(system).find is AbstractFileSystem.find and not isinstance(system, AbstractArchiveFileSystem)


def _without_http_compression(url: str, options: dict[str, Any]) -> dict[str, Any]:
    """Add the header that asks an HTTP server for the bytes as stored. Ranges would count a compressed reply's."""
    last = url.split("::")[-1]
    if not is_http(last):
        return options
    scheme = last.partition(":")[0]
    given = options.get(scheme, {}) | (options if last == url else {})
    headers = {"headers": dict(given.get("headers") or {}) | {"Accept-Encoding": "identity"}}
    return options | (headers if last == url else {scheme: given | headers})


def _before_fork() -> None:
    """Keep a forked child, such as a DataLoader's worker, from closing the connections of its parent.

    In a child, fsspec lets go of the file systems that it has cached. Freeing one takes its sockets out of the epoll
    set that both processes share, and the parent then waits in vain for its replies. Python may collect garbage at any
    moment after the fork, so we take hold of the file systems before it.
    """
    _held.append(_cached_instances(AbstractFileSystem))


def _cached_instances(kind: type[AbstractFileSystem]) -> list[AbstractFileSystem]:
    """Return the file systems that fsspec has cached, of this class and of those derived from it."""
    instances = list(kind._cache.values())
    for subclass in kind.__subclasses__():
        instances += _cached_instances(subclass)
    return instances


def _after_fork_in_child() -> None:
    gc.freeze()  # the parent's garbage is the parent's to close: that takes fsspec's thread, which a child lacks
    if smb := sys.modules.get("smbclient._pool"):  # the threads that served these did not survive the fork
        _held.append(smb._SMB_CONNECTIONS.copy())
        smb._SMB_CONNECTIONS.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_held.pop, after_in_child=_after_fork_in_child)
