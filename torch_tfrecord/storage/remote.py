"""Stores behind fsspec: their listings, requests and retries."""

from __future__ import annotations

import glob
import os
import posixpath
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar
from urllib.parse import unquote

from torch_tfrecord.errors import DataError, MissingShardError
from torch_tfrecord.storage.stores import (
    UNLISTED,
    Entry,
    Refused,
    Store,
    as_in_shell,
    is_http,
    may_pass,
    modified_at,
    public,
    signed_like,
    tag_of,
    translated,
    unsigned,
    without_secrets,
)
from torch_tfrecord.threads import side_by_side

if TYPE_CHECKING:
    from torch_tfrecord.storage.connection import Connection

T = TypeVar("T")
Listing: TypeAlias = dict[str, dict[str, Any]]  # what fsspec says of each name
ATTEMPTS = 8  # for each remote request, with pauses that double
FIRST_PAUSE = 0.05
_LEAST_REQUEST = 2**15  # a link that cannot carry this much at a time would crawl for ever
_UNRANGED_BYTES = 4 * 2**20  # the largest file that is taken whole from a server that knows no ranges
_PATTERN = re.compile(r"^[^?]*[*\[]|@\d+[^/@]*$|\?[^=]*$")


def _is_hidden(name: str, pattern: str) -> bool:
    """Whether a part of the name starts with a dot that the pattern does not spell out."""
    named = [part for part in pattern.split("/") if part.startswith(".")]
    dotted = (part for part in name.split("/") if part.startswith("."))
    return any(not any(part == own or fnmatchcase(part, own) for own in named) for part in dotted)


class RemoteStore(Store):
    """Connects on first use in each process, since a connection does not survive a fork.

    Its names hold no user and no signature. Those are put back for each request.
    """

    remote = True

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._url, self._options, self._made = url, dict(options), time.time()
        self._connections: dict[int, Connection] = {}  # a child keeps its parent's, which it must not close
        self._given = self._connection.name
        self.name = self._unsigned(self._given)  # the store's own name for the URL it was made from
        self.origin = self._connection.origin

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_connections": {}}

    @property
    def _connection(self) -> Connection:
        if os.getpid() not in self._connections:
            from torch_tfrecord.storage.connection import Connection  # fsspec is slow to import

            made = self._retried(None, lambda _: Connection(self._url, self._options, self._made))
            self._connections.setdefault(os.getpid(), made)
        return self._connections[os.getpid()]

    @property
    def system(self) -> Any:
        """The fsspec file system for the calling thread. Call it inside `errors`."""
        return self._connection.system

    @property
    def serial(self) -> bool:
        """Whether it serves one request at a time."""
        return self._connection.serial

    @contextmanager
    def errors(self, name: str | None = None, offset: int | None = None, attempts: int = 1) -> Iterator[None]:
        """Turns the file system's errors into ours, with no secret in them or in an exception behind them."""
        try:
            yield
        except (DataError, ImportError):
            raise
        except Exception as error:
            path = public(self._url) if name is None else self.path(name)
            clean = partial(without_secrets, url=self._url, options=self._options)
            ours = translated(error, clean, path, offset, attempts)
            try:
                raise ours from None
            finally:
                ours.__context__ = None  # which `from None` only hides

    def _retried(self, name: str | None, call: Callable[[int], T], offset: int | None = None) -> T:
        """`call` is given the number of the attempt."""
        turn = nullcontext() if name is None else self._connection.turn
        for attempt in range(ATTEMPTS):
            with self.errors(name, offset, attempt + 1), turn:
                try:
                    return call(attempt)
                except Exception as error:
                    if attempt == ATTEMPTS - 1 or not may_pass(error, reading=offset is not None):
                        raise
            time.sleep(FIRST_PAUSE * 2**attempt)
        raise AssertionError("the last attempt returns or raises")

    def signed(self, name: str) -> str:
        return signed_like(name, self._given) if is_http(name) else name

    def _unsigned(self, name: str) -> str:
        return unsigned(name) if is_http(name) else name

    def _info(self, name: str) -> dict[str, Any]:
        return self._retried(name, lambda _: dict(self.system.info(self.signed(name)), name=name))

    def entry(self, name: str) -> Entry | None:
        try:
            return self._entry(self._info(name))
        except MissingShardError:
            return None
        except Refused:
            if _PATTERN.search(name):  # who may not list a folder is not told that a name is absent from it
                return None
            raise

    def glob(self, pattern: str, also: str | None = None) -> list[Entry]:
        if pattern.endswith("/") and "**" not in pattern:
            return [entry for entry in self.glob(pattern.rstrip("/")) if entry.is_folder]
        pattern = as_in_shell(pattern, self._is_bracketed_folder)
        found = self._matches(pattern, also)
        return self._entries([info for name, info in found.items() if not _is_hidden(name, pattern)])

    def _is_bracketed_folder(self, name: str) -> bool:
        """Few names hold a "*" or a "?", so those are not worth a request."""
        entry = self.entry(name) if "[" in name else None
        return bool(entry and entry.is_folder)

    def _matches(self, pattern: str, also: str | None) -> Listing:
        """fsspec would list folders one after another, and pass over any whose listing fails."""
        from fsspec.utils import glob_translate  # fsspec is slow to import

        folder, walks = posixpath.dirname(pattern), self._connection.walks
        patterns = [pattern, posixpath.join(folder, also)] if also else [pattern]
        if "**" in pattern and walks:
            found = self._below(pattern)
        elif "**" not in pattern and glob.has_magic(folder) and (walks or not self.serial):
            found = self._inside_all([entry.name for entry in self.glob(f"{folder}/")])
        elif walks:
            found = self._inside_root(folder)
        else:
            each = (self._listing(one, lambda name: self.system.glob(name, detail=True).values()) for one in patterns)
            return {name: info for listing in each for name, info in listing.items()}
        plain = unquote if is_http(pattern) else str
        fits = re.compile("|".join(glob_translate(plain(one)) for one in patterns)).match
        return {name: info for name, info in found.items() if fits(plain(name))}

    def _below(self, pattern: str) -> Listing:
        """All that lies in the folders which a pattern with ** leads into."""
        parts = pattern.split("/")
        fixed = parts[: next(number for number, part in enumerate(parts) if "**" in part)]
        plain = unquote if is_http(pattern) else str

        def is_entered(name: str) -> bool:
            own = name.split("/")
            on_the_way = all(fnmatchcase(plain(one), plain(part)) for one, part in zip(own, fixed, strict=False))
            return on_the_way and not _is_hidden(name, pattern)

        found: Listing = {}
        level = self._inside_root(posixpath.dirname(re.split(r"[*?\[]", pattern)[0]))
        while level:
            folders = [name for name, info in level.items() if info["type"] == "directory" and name not in found]
            found |= level
            level = self._inside_all(list(filter(is_entered, folders)))
        return found

    def _inside_root(self, folder: str) -> Listing:
        """Of the folder in which a pattern starts, which need not exist."""
        try:
            return self._inside(f"{folder}/" if is_http(folder) else folder)
        except MissingShardError:
            return {}
        except Refused as error:
            fix = "Where a folder may not be listed, use a list or name@N."
            raise Refused(f"{error.cause} {fix}", path=error.path) from None

    def _inside_all(self, folders: list[str]) -> Listing:
        def searched(folder: str) -> Listing:
            try:
                return self._inside(folder)
            except (MissingShardError, Refused) as error:
                raise type(error)(f"{error.cause} {UNLISTED}", path=error.path) from None

        return {name: info for found in side_by_side(searched, folders) for name, info in found.items()}

    def children(self, folder: str, wanted: Callable[[str], bool] = bool) -> list[Entry]:
        return self._entries([info for name, info in self._inside(folder).items() if wanted(posixpath.basename(name))])

    def _inside(self, folder: str) -> Listing:
        found = self._listing(folder, lambda name: self.system.ls(name, detail=True))
        found.pop(folder.rstrip("/"), None)
        return found

    def _listing(self, name: str, list_: Callable[[str], Iterable[dict[str, Any]]]) -> Listing:
        # fsspec would join a page's links to the query.
        asked = self.signed(name).partition("?")[0] if is_http(name) else name
        infos = self._retried(name, lambda _: list(list_(asked)))
        if is_http(name):  # a page may link to "./name", and to itself in another order
            infos = [info | {"name": info["name"].replace("/./", "/")} for info in infos]
            infos = [info for info in infos if not re.search("/[?#]", info["name"])]
        found = {self._unsigned(info["name"]).rstrip("/"): info for info in infos}
        parents = set(map(posixpath.dirname, found))
        for own, info in found.items():
            # Consoles and Hadoop mark a folder with an empty object.
            is_marker = not info.get("size") and (info["name"].endswith("/") or own in parents)
            found[own] = info | {"name": own, "type": "directory" if is_marker else info["type"]}
        return found

    def _entries(self, infos: list[dict[str, Any]]) -> list[Entry]:
        def sized(info: dict[str, Any]) -> dict[str, Any]:
            return self._info(info["name"]) if lacks_size(info) else info

        def lacks_size(info: dict[str, Any]) -> bool:  # an HTTP listing gives names only
            return info.get("size") is None and info["type"] != "directory"

        return list(map(self._entry, side_by_side(sized, infos) if any(map(lacks_size, infos)) else infos))

    def _entry(self, info: dict[str, Any]) -> Entry:
        is_listing = info["name"].endswith("/") and info.get("mimetype") == "text/html"
        name, is_folder = info["name"].rstrip("/"), info["type"] == "directory" or is_listing
        if info.get("size") is None and not is_folder:
            raise DataError("the server does not give its size. Copy it first.", path=self.path(name))
        return Entry(name, info.get("size") or 0, modified_at(info), is_folder, tag_of(info))

    def forget(self, name: str) -> None:
        """Drop the listings from which the file system would answer for a file."""
        for one in name, posixpath.dirname(name):
            self.system.invalidate_cache(one)

    def has_changed(self, entry: Entry) -> bool:
        """Ask the server again. One that does not answer is no evidence of a change."""
        try:
            with self._connection.turn:
                self.forget(entry.name)
                now = self._entry(dict(self.system.info(self.signed(entry.name)), name=entry.name))
        except Exception:
            return False
        return now.size != entry.size or bool(now.version and entry.version and now.version != entry.version)

    def read(self, name: str, start: int, stop: int) -> bytes:
        def request(attempt: int) -> tuple[bytes, int]:
            # A connection that cannot last for one request may last for a smaller one.
            end = min(start + max((stop - start) >> attempt, _LEAST_REQUEST), stop)
            if data := self._connection.read(self.signed(name), start, end):
                return data, end
            raise ConnectionError("no bytes came")

        data, end = self._retried(name, request, start)
        if len(data) <= end - start:
            return data
        if len(data) > _UNRANGED_BYTES:
            raise DataError("the server ignores byte ranges. Put simplecache:: before the URL.", path=self.path(name))
        return data[start:end]

    def read_all(self, name: str, start: int, stop: int) -> bytes:
        """Once a request has had to shrink, the rest are no larger, and so need not fail first."""
        parts, size = [], stop - start
        while start < stop and (part := self.read(name, start, min(start + size, stop))):
            parts.append(part)
            start, size = start + len(part), max(len(part), _LEAST_REQUEST)
        return b"".join(parts)

    def url(self, name: str) -> str:
        return str(self._connection.unstrip_protocol(self.signed(name)))

    def path(self, name: str) -> str:
        return public(self.url(name))

    def full_path(self, name: str) -> str:
        """The path with its host and archive, which fsspec leaves out."""
        host, *rest = self.origin.split("::")
        return public("::".join([self.url(name).replace("://", f"://{host}", 1), *rest]))
