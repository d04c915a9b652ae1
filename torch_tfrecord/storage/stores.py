"""Where files are kept: what every store does, and the local disk.

What a store's errors mean. Each back end of fsspec has its own, and their text may hold secrets.

The secrets in URLs and storage options: what may be shown, and what goes to the server alone.

How each kind of store shows that a file has been written again.
"""

from __future__ import annotations

import errno
import glob
import hashlib
import os
import re
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from io import FileIO
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from torch_tfrecord.errors import DataError, MissingShardError, printable

_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class StoreError(DataError, OSError):
    """A store does not answer, or answers with an error."""


class Refused(StoreError, PermissionError):
    """A store will not do this for us, so it is no use to ask again."""


# SMB's errors are all of one class. These have no errno either: access is denied, and a name has a wildcard.
_SMB_STATUSES: dict[int, type[DataError]] = {0xC0000022: Refused, 0xC0000033: MissingShardError}


def _root(error: BaseException) -> BaseException:
    """fsspec's HTTP back end turns every failure of `info` into a FileNotFoundError."""
    cause = error.__cause__
    return cause if cause and isinstance(error, FileNotFoundError) and _is_network(cause) else error


def _is_network(error: BaseException) -> bool:
    return isinstance(error, OSError) or type(error).__module__.startswith("aiohttp")


def _status(error: BaseException) -> int | None:
    """The HTTP status, where aiohttp, gcsfs or httpx keep it."""
    status = getattr(error, "status", None) or getattr(error, "code", None)
    status = status or getattr(getattr(error, "response", None), "status_code", None)
    return status if isinstance(status, int) and 400 <= status < 600 else None


def _kind(error: BaseException, reading: bool) -> type[DataError]:
    status = _status(error)
    if kind := _SMB_STATUSES.get(getattr(error, "ntstatus", 0)):
        return kind
    if isinstance(error, FileNotFoundError) or getattr(error, "errno", None) == errno.ENOENT or status in (404, 410):
        return MissingShardError
    if status:
        return Refused if status == 501 or (status < 500 and status not in (408, 429)) else StoreError
    # gcsfs raises a plain OSError for a 403.
    is_plain = type(error) is OSError and error.errno is None and (not reading or "Forbidden" in str(error))
    return Refused if is_plain or isinstance(error, PermissionError | NotImplementedError) else StoreError


def may_pass(error: Exception, reading: bool) -> bool:
    """Whether to try again. Before a file has been found, an error that is not the network's is a wrong option."""
    root = _root(error)
    is_network = (_is_network(root) and not isinstance(root, ValueError)) or _status(root) is not None
    return _kind(root, reading) is StoreError and (reading or is_network)


def translated(
    error: Exception, clean: Callable[[str], str], path: str, offset: int | None, attempts: int
) -> DataError:
    root = _root(error)
    kind, status = _kind(root, offset is not None), _status(root)
    if status:
        found = f"the server answers {status} {_PHRASES.get(status, 'Error')}"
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


_HTTP = re.compile(r"https?://")
# A password may hold "/" or "@". A user's name alone is a secret only in HTTP, where it stands for a token.
_USER = re.compile(r"(?<=://)[^/?:]*:(?!\d+[/?])[^@]*@(?:[^/?]*@)?|(?:(?<=http://)|(?<=https://))[^/?]*@")
_QUERY = re.compile(r"(https?://[^?#]*[?#]|[^?]*\?(?=[\w-]+=))(.*)", re.DOTALL)  # elsewhere "?" is a wildcard
_SIGNATURE = re.compile(r"(?i)(.*(signature|token|secret|password|api[-_]?key)|sig|jwt|hmac|auth)=")
_HARMLESS = re.compile(r"(?i)(id|file|filename|name|path|download|dl|raw|alt|format|generation|versionid)=")
_HARMLESS_OPTIONS = ("cache_storage", "host", "region_name")


def is_http(url: str) -> bool:
    return bool(_HTTP.match(url))


def _split_query(url: str) -> tuple[str, list[str]]:
    match = _QUERY.fullmatch(url)
    return (match[1][:-1], match[2].split("&")) if match else (url, [])


def _join_query(address: str, fields: list[str]) -> str:
    return f"{address}?{'&'.join(fields)}" if fields else address


def unsigned(url: str) -> str:
    """What names the file for good: no user, and nothing that changes when a signature is renewed."""
    url = _USER.sub("", url, count=1)
    address, fields = _split_query(url)
    if not any(map(_SIGNATURE.match, fields)):
        return url
    return _join_query(address, list(filter(_HARMLESS.match, fields)))


def signed_like(url: str, model: str) -> str:
    """An unsigned URL with the user and the signature of `model`, which may hold for a whole folder."""
    if url == unsigned(model):
        return model
    if user := _USER.search(model):
        url = url.replace("://", f"://{user[0]}", 1)
    address, own = _split_query(url)
    kept = _split_query(unsigned(model))[1]
    return _join_query(address, own + [field for field in _split_query(model)[1] if field not in kept])


def public(url: str) -> str:
    """A path or URL as it may be shown. A field that we do not know may be a secret, so a digest stands for it."""
    if "://" not in url:
        return url
    links = [_split_query(unsigned(link)) for link in url.split("::")]
    return "::".join(_join_query(address, list(map(_masked, fields))) for address, fields in links)


def _masked(field: str) -> str:
    return field if _HARMLESS.match(field) else hashlib.sha256(field.encode(errors="replace")).hexdigest()[:8]


def without_secrets(text: str, url: str, options: Mapping[str, Any]) -> str:
    """Another library's message, which may quote the URL, an option, or a signed URL that it was sent on to."""
    text = re.sub(r"\w+://[^\s'\"]+", lambda match: public(match[0]), text)
    secrets = {form for secret in _secrets([url, options]) for form in (secret, quote(secret, ""), unquote(secret))}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) > 3:
            text = text.replace(secret, "***")
    return text


def _secrets(value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = [item for key, item in value.items() if key not in _HARMLESS_OPTIONS]
    if isinstance(value, bytes):
        value = value.decode("latin-1")
    if isinstance(value, list | tuple):
        for item in value:
            yield from _secrets(item)
    elif isinstance(value, str) and "://" in value:
        for link in value.split("::"):
            for user in _USER.findall(link):
                yield from re.split("[:@/]", user)
            yield from (field.split("=", 1)[-1] for field in _split_query(link)[1] if not _HARMLESS.match(field))
    elif isinstance(value, str):
        yield from value.split()  # the token of "Bearer TOKEN" may be quoted alone


# As fsspec's back ends name them: S3 and HTTP, GCS and Azure, Hugging Face, zip.
_TAGS = ("ETag", "etag", "blob_id", "CRC")
_TIMES = ("LastModified", "mtime", "Last-Modified", "modificationTime", "created")


def tag_of(info: dict[str, Any]) -> str | None:
    """What the store changes whenever the content does."""
    return next((str(info[key]).strip('"') for key in _TAGS if info.get(key)), None)


def modified_at(info: dict[str, Any]) -> float | None:
    key = next((key for key in _TIMES if info.get(key)), "")
    found = info.get(key)
    if key == "Last-Modified":
        with suppress(ValueError):
            found = parsedate_to_datetime(info[key])
    if isinstance(found, datetime):
        return found.timestamp()
    return found / (1000 if key == "modificationTime" else 1) if isinstance(found, int | float) else None


def version_of(info: dict[str, Any]) -> str | None:
    """None where a new file could pass for this one, as it could within the second that a coarse clock shows."""
    if tag := tag_of(info):
        return tag
    modified = modified_at(info)
    if modified is None or (modified % 1 == 0 and time.time() < modified + 2):
        return None
    return str(modified)


UNLISTED = "The pattern leads into this folder, which may hold shards. If it holds none, leave it out of the pattern."


class Entry(NamedTuple):
    name: str  # as its store knows it
    size: int
    modified: float | None
    is_folder: bool
    version: str | None = None  # what an object store changes whenever the content does
    flaw: str | None = None  # why it cannot be read, which matters only if it is asked for

    @property
    def base(self) -> str:
        return os.path.basename(self.name)


def as_in_shell(pattern: str, is_folder: Callable[[str], bool]) -> str:
    """The pattern as Python and fsspec must be given it. A folder that exists is meant as spelled, brackets and all."""
    folder = os.path.dirname(pattern)
    while glob.has_magic(folder) and not is_folder(folder):
        folder = os.path.dirname(folder)
    parts = pattern[len(folder) :].replace("[^", "[!").split("/")
    return glob.escape(folder) + "/".join(part if part == "**" else re.sub(r"\*+", "*", part) for part in parts)


class Store(ABC):
    remote: bool
    origin = ""  # the host or archive, where names leave that out. It may hold a secret.

    def signed(self, name: str) -> str:
        """The name with any secret that the user's URL had."""
        return name

    @abstractmethod
    def entry(self, name: str) -> Entry | None: ...

    @abstractmethod
    def glob(self, pattern: str, also: str | None = None) -> list[Entry]:
        """As in a shell, a wildcard does not lead into a folder whose name starts with a dot.

        `also` is a second pattern for the last part. A folder that cannot be listed is an error.
        """

    @abstractmethod
    def children(self, folder: str, wanted: Callable[[str], bool] = bool) -> list[Entry]:
        """The entries of a folder whose base names are `wanted`."""

    @abstractmethod
    def read(self, name: str, start: int, stop: int) -> bytes:
        """Some of a range of bytes: at least one byte, unless the file ends first."""

    @abstractmethod
    def path(self, name: str) -> str:
        """The name as users spell it, less its secrets."""

    def url(self, name: str) -> str:
        """The same with its secrets, to sort and compare by."""
        return self.path(name)

    def readable_children(self, folder: str, wanted: Callable[[str], bool] = bool) -> list[Entry]:
        """No entries, if the folder is absent or may not be listed."""
        try:
            return self.children(folder, wanted)
        except (PermissionError, FileNotFoundError, NotADirectoryError):
            return []

    def read_all(self, name: str, start: int, stop: int) -> bytes:
        parts = []
        while start < stop and (part := self.read(name, start, stop)):
            parts.append(part)
            start += len(part)
        return b"".join(parts)


class LocalStore(Store):
    remote = False

    def __init__(self) -> None:
        self._root = os.getcwd()  # relative names outlive a chdir, which Hydra and Ray both do

    def locate(self, name: str) -> str:
        return os.path.join(self._root, name)

    def entry(self, name: str) -> Entry | None:
        try:
            found = os.stat(self.locate(name))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EINVAL):  # the last is Windows's, for a wildcard
                raise
            flaw = "it is a link to a file that does not exist. Fetch that file, or remove the link."
            return Entry(name, 0, None, False, flaw=flaw) if os.path.islink(self.locate(name)) else None
        entry = Entry(name, found.st_size, found.st_mtime, stat.S_ISDIR(found.st_mode))
        if entry.is_folder or stat.S_ISREG(found.st_mode):
            return entry
        return entry._replace(flaw="it is a pipe or a device, which cannot be read twice. Save it to a file first.")

    def _entries(self, names: Iterable[str]) -> list[Entry]:
        return [entry for name in names if (entry := self.entry(name))]

    def glob(self, pattern: str, also: str | None = None) -> list[Entry]:
        pattern = as_in_shell(pattern, lambda name: os.path.isdir(self.locate(name)))
        self._require_listable(pattern.rstrip("/"))
        names = self._glob(pattern) + (self._glob(os.path.join(os.path.dirname(pattern), also)) if also else [])
        return self._entries(dict.fromkeys(names))

    def _glob(self, pattern: str) -> list[str]:
        return glob.glob(pattern, root_dir=self._root, recursive=True)

    def _require_listable(self, pattern: str) -> None:
        """Python's glob passes over a folder that it may not enter. Each disk has a lost+found, which holds no data."""
        folder, base = os.path.split(pattern)
        searched = pattern if base == "**" else folder
        if glob.has_magic(searched):
            self._require_listable(folder)
            mode = os.R_OK | os.X_OK if glob.has_magic(base) else os.X_OK
            for name in self._glob(os.path.join(searched, "")):
                if not os.access(self.locate(name), mode) and "lost+found" not in name:
                    raise Refused(f"access is refused. {UNLISTED}", path=name)

    def children(self, folder: str, wanted: Callable[[str], bool] = bool) -> list[Entry]:
        return self._entries(os.path.join(folder, base) for base in os.listdir(self.locate(folder)) if wanted(base))

    def open(self, name: str) -> FileIO:
        try:
            return FileIO(self.locate(name))
        except FileNotFoundError:
            cause = "the file was deleted or moved while in use. Restore it, or make the dataset again."
            raise MissingShardError(cause, path=name) from None

    def read(self, name: str, start: int, stop: int) -> bytes:
        with self.open(name) as file:
            file.seek(start)
            return file.read(stop - start)

    def path(self, name: str) -> str:
        return name
