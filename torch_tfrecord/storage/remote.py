"""The store for any URL. It lists and reads through fsspec, retries failed requests, and translates their errors.

Each back end of fsspec raises errors of its own, whose text may hold secrets. The last functions here sort them out.
"""

from __future__ import annotations

import errno
import glob
import os
import posixpath
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from fnmatch import fnmatchcase
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from torch_tfrecord.errors import DataError, MissingShardError, printable
from torch_tfrecord.storage.stores import (
    UNLISTED,
    Entry,
    Refused,
    Store,
    StoreError,
    as_in_shell,
    etag_of,
    is_http,
    modified_at,
    public,
    signed_like,
    unquoter,
    unsigned,
    without_secrets,
)
from torch_tfrecord.threads import map_in_threads

if TYPE_CHECKING:
    from torch_tfrecord.storage.connection import Connection

T = TypeVar("T")
Infos: TypeAlias = dict[str, dict[str, Any]]  # fsspec's `info` for each name

ATTEMPTS = 8  # for each request, with pauses that double
FIRST_PAUSE = 0.05
_LEAST_REQUEST = 2**15  # retries shrink a request no further, or reading over a bad link would crawl for ever
_UNRANGED_BYTES = 4 * 2**20  # the largest file that is taken whole from a server that ignores byte ranges
_LOOKS_LIKE_PATTERN = re.compile(r"^[^?]*[*\[]|@\d+[^/@]*$|\?[^=]*$")  # a glob or name@N
_HTTP_PHRASES = {status.value: status.phrase for status in HTTPStatus}
# SMB's errors are all of one class. These two have no errno either: access is denied, and a name has a wildcard.
_SMB_STATUSES: dict[int, type[DataError]] = {0xC0000022: Refused, 0xC0000033: MissingShardError}


class RemoteStore(Store):
    """An fsspec file system. It connects on first use in each process, since a connection does not survive a fork.

    Its names hold no user and no signature. `signed` puts those back for each request.
    """

    remote = True

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._url, self._options, self._created = url, dict(options), time.time()
        self._connections: dict[int, Connection] = {}  # by process. A child keeps its parent's, so as not to close it.
        self._given = self._connection.name  # fsspec's name for `url`, with any secrets
        self.name = self._unsigned(self._given)
        self.origin = self._connection.origin

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_connections": {}}

    @property
    def _connection(self) -> Connection:
        if os.getpid() not in self._connections:
            from torch_tfrecord.storage.connection import Connection  # fsspec is slow to import

            made = self._retried(None, lambda _: Connection(self._url, self._options, self._created))
            self._connections.setdefault(os.getpid(), made)
        return self._connections[os.getpid()]

    @property
    def system(self) -> Any:
        """The fsspec file system for the calling thread. Use it inside `with store.errors():`."""
        return self._connection.system

    @property
    def serial(self) -> bool:
        """Whether this store serves only one request at a time."""
        return self._connection.serial

    @contextmanager
    def errors(self, name: str | None, offset: int | None = None, attempts: int = 1) -> Iterator[None]:
        """Turn the file system's errors into ours, with no secret in them or in an exception behind them."""
        try:
            yield
        except (DataError, ImportError):
            raise
        except Exception as error:
            path = public(self._url) if name is None else self.path(name)
            clean = partial(without_secrets, url=self._url, options=self._options)
            ours = _translated(error, clean, path, offset, attempts)
            try:
                raise ours from None
            finally:
                ours.__context__ = None  # which `from None` only hides

    def _retried(self, name: str | None, call: Callable[[int], T], offset: int | None = None) -> T:
        """Make a request until it succeeds. `call` is given the number of the attempt.

        `name` is None for connecting. `offset` is given when a file is being read.
        """
        lock = nullcontext() if name is None else self._connection.lock
        for attempt in range(ATTEMPTS):
            with self.errors(name, offset, attempt + 1), lock:
                try:
                    return call(attempt)
                except Exception as error:
                    if attempt == ATTEMPTS - 1 or not _is_transient(error, reading=offset is not None):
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
            # Someone who may not list a folder is refused, and not told that a name is absent from it.
            if _LOOKS_LIKE_PATTERN.search(name):
                return None
            raise

    def glob(self, pattern: str, also: str | None = None) -> list[Entry]:
        if pattern.endswith("/") and "**" not in pattern:
            return [entry for entry in self.glob(pattern.rstrip("/")) if entry.is_folder]
        pattern = as_in_shell(pattern, self._is_bracketed_folder)
        found = self._matches(pattern, also)
        return self._entries([info for name, info in found.items() if not _is_hidden(name, pattern)])

    def _is_bracketed_folder(self, name: str) -> bool:
        """Whether `name` is a real folder with a "[" in it. A real "*" or "?" is too rare to be worth a request."""
        entry = self.entry(name) if "[" in name else None
        return bool(entry and entry.is_folder)

    def _matches(self, pattern: str, also: str | None) -> Infos:
        """Return all that matches, hidden or not.

        Where each folder takes a request, we list them ourselves. fsspec would list one after another, and silently
        skip any whose listing fails.
        """
        from fsspec.utils import glob_translate  # fsspec is slow to import

        folder, lists_by_folder = posixpath.dirname(pattern), self._connection.lists_by_folder
        patterns = [pattern, posixpath.join(folder, also)] if also else [pattern]
        if "**" in pattern and lists_by_folder:
            found = self._below(pattern)
        elif "**" not in pattern and glob.has_magic(folder) and (lists_by_folder or not self.serial):
            found = self._inside_all([entry.name for entry in self.glob(f"{folder}/")])
        elif lists_by_folder:
            found = self._inside_root(folder)
        else:
            found = {}
            for asked in patterns:
                found |= self._listing(asked, lambda name: self.system.glob(name, detail=True).values())
            return found
        plain = unquoter(pattern)
        fits = re.compile("|".join(glob_translate(plain(asked)) for asked in patterns)).match
        return {name: info for name, info in found.items() if fits(plain(name))}

    def _below(self, pattern: str) -> Infos:
        """Return everything in the folders that a pattern with ** leads into, listing them a level at a time."""
        parts = pattern.split("/")
        leading = parts[: next(number for number, part in enumerate(parts) if "**" in part)]
        plain = unquoter(pattern)

        def is_entered(name: str) -> bool:
            pairs = zip(name.split("/"), leading, strict=False)
            on_the_way = all(fnmatchcase(plain(part), plain(wanted)) for part, wanted in pairs)
            return on_the_way and not _is_hidden(name, pattern)

        found: Infos = {}
        level = self._inside_root(posixpath.dirname(re.split(r"[*?\[]", pattern)[0]))
        while level:
            folders = [name for name, info in level.items() if info["type"] == "directory" and name not in found]
            found |= level
            level = self._inside_all(list(filter(is_entered, folders)))
        return found

    def _inside_root(self, folder: str) -> Infos:
        """List the folder in which a pattern starts. It need not exist."""
        try:
            return self._inside(f"{folder}/" if is_http(folder) else folder)
        except MissingShardError:
            return {}
        except Refused as error:
            fix = "Where a folder may not be listed, use a list or name@N."
            raise Refused(f"{error.cause} {fix}", path=error.path) from None

    def _inside_all(self, folders: list[str]) -> Infos:
        """List the folders that a wildcard has matched, all at once. Any that cannot be listed is an error."""

        def searched(folder: str) -> Infos:
            try:
                return self._inside(folder)
            except (MissingShardError, Refused) as error:
                raise type(error)(f"{error.cause} {UNLISTED}", path=error.path) from None

        return {name: info for found in map_in_threads(searched, folders) for name, info in found.items()}

    def children(self, folder: str, wanted: Callable[[str], bool] = bool) -> list[Entry]:
        return self._entries([info for name, info in self._inside(folder).items() if wanted(posixpath.basename(name))])

    def _inside(self, folder: str) -> Infos:
        found = self._listing(folder, lambda name: self.system.ls(name, detail=True))
        found.pop(folder.rstrip("/"), None)
        return found

    def _listing(self, name: str, request: Callable[[str], Iterable[dict[str, Any]]]) -> Infos:
        """Make an `ls` or `glob` request, and tidy the names and types in its answer."""
        # Over HTTP the query is left out, since fsspec would join the page's links to it.
        asked = self.signed(name).partition("?")[0] if is_http(name) else name
        infos = self._retried(name, lambda _: list(request(asked)))
        if is_http(name):  # a page may link to "./name", and to itself in another order
            infos = [info | {"name": info["name"].replace("/./", "/")} for info in infos]
            infos = [info for info in infos if not re.search("/[?#]", info["name"])]
        found = {self._unsigned(info["name"]).rstrip("/"): info for info in infos}
        parents = set(map(posixpath.dirname, found))
        for listed, info in found.items():
            # Consoles and Hadoop mark a folder with an empty object.
            is_marker = not info.get("size") and (info["name"].endswith("/") or listed in parents)
            found[listed] = info | {"name": listed, "type": "directory" if is_marker else info["type"]}
        return found

    def _entries(self, infos: list[dict[str, Any]]) -> list[Entry]:
        def sized(info: dict[str, Any]) -> dict[str, Any]:
            return self._info(info["name"]) if lacks_size(info) else info

        def lacks_size(info: dict[str, Any]) -> bool:  # an HTTP listing gives names only
            return info.get("size") is None and info["type"] != "directory"

        return list(map(self._entry, map_in_threads(sized, infos) if any(map(lacks_size, infos)) else infos))

    def _entry(self, info: dict[str, Any]) -> Entry:
        is_listing = info["name"].endswith("/") and info.get("mimetype") == "text/html"
        name, is_folder = info["name"].rstrip("/"), info["type"] == "directory" or is_listing
        if info.get("size") is None and not is_folder:
            raise DataError("the server does not give its size. Copy it first.", path=self.path(name))
        return Entry(name, *os.path.split(name), info.get("size") or 0, modified_at(info), is_folder, etag_of(info))

    def forget(self, name: str) -> None:
        """Drop what fsspec has cached about a file, so that the next question about it goes to the server."""
        self.system.invalidate_cache(name)
        self.system.invalidate_cache(posixpath.dirname(name))

    def has_changed(self, entry: Entry) -> bool:
        """Ask the server whether a file has changed since it was listed. No answer counts as no change."""
        try:
            with self._connection.lock:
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
        """Once `read` has had to shrink a request, the later ones start at that size, and so need not fail first."""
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
        """Return the path with its host and archive, which fsspec leaves out of its names."""
        host, *rest = self.origin.split("::")
        return public("::".join([self.url(name).replace("://", f"://{host}", 1), *rest]))


def _is_hidden(name: str, pattern: str) -> bool:
    """Whether a part of the name starts with a dot that the pattern does not spell out."""
    spelled = [part for part in pattern.split("/") if part.startswith(".")]
    dotted = (part for part in name.split("/") if part.startswith("."))
    return any(not any(part == wanted or fnmatchcase(part, wanted) for wanted in spelled) for part in dotted)


def _translated(
    error: Exception, clean: Callable[[str], str], path: str, offset: int | None, attempts: int
) -> DataError:
    """Return our error for one of fsspec's. `clean` takes the secrets out of a message."""
    root = _root_cause(error)
    kind, status = _our_class(root, offset is not None), _http_status(root)
    if status:
        found = f"the server answers {status} {_HTTP_PHRASES.get(status, 'Error')}"
    else:
        found = printable(clean(f"{type(root).__name__}: {root}")).rstrip(".: ")
    if kind is MissingShardError:
        cause = f"it does not exist, or no longer does ({found}). Check the path, or restore it."
    elif kind is Refused:
        cause = f"access is refused ({found}). Check the credentials in the URL or storage_options=, and their expiry."
    else:
        failed = f"reading failed after {attempts} attempts" if attempts > 1 else "the store failed"
        cause = f"{failed} ({found}). Check the connection and storage_options=."
    ours = kind(cause, path=path, offset=offset)
    assert isinstance(ours, OSError)
    ours.strerror = found
    return ours


def _is_transient(error: Exception, reading: bool) -> bool:
    """Whether a retry may help. Until a file is being read, an error that is not the network's means a wrong option."""
    root = _root_cause(error)
    is_network = (_is_network(root) and not isinstance(root, ValueError)) or _http_status(root) is not None
    return _our_class(root, reading) is StoreError and (reading or is_network)


def _our_class(error: BaseException, reading: bool) -> type[DataError]:
    """Return `MissingShardError`, `Refused`, or for any other failure `StoreError`."""
    status = _http_status(error)
    if kind := _SMB_STATUSES.get(getattr(error, "ntstatus", 0)):
        return kind
    if isinstance(error, FileNotFoundError) or getattr(error, "errno", None) == errno.ENOENT or status in (404, 410):
        return MissingShardError
    if status:
        return Refused if status == 501 or (status < 500 and status not in (408, 429)) else StoreError
    # gcsfs raises a plain OSError for a 403.
    is_plain = type(error) is OSError and error.errno is None and (not reading or "Forbidden" in str(error))
    return Refused if is_plain or isinstance(error, PermissionError | NotImplementedError) else StoreError


def _root_cause(error: BaseException) -> BaseException:
    """Look behind a FileNotFoundError, which fsspec's HTTP back end raises for every failure of `info`."""
    cause = error.__cause__
    return cause if cause and isinstance(error, FileNotFoundError) and _is_network(cause) else error


def _is_network(error: BaseException) -> bool:
    return isinstance(error, OSError) or type(error).__module__.startswith("aiohttp")


def _http_status(error: BaseException) -> int | None:
    """Return the status of a failed request, from wherever aiohttp, gcsfs or httpx keep it."""
    status = getattr(error, "status", None) or getattr(error, "code", None)
    status = status or getattr(getattr(error, "response", None), "status_code", None)
    return status if isinstance(status, int) and 400 <= status < 600 else None
