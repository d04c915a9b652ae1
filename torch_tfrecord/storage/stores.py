"""Files and where they are kept: the methods of every `Store`, the `Shard`s in one, and the store for the local disk.

The last part is for URLs. It keeps their passwords and signatures out of messages, and tells versions of a remote file
apart.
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
from dataclasses import dataclass
from datetime import datetime
from email.utils import parsedate_to_datetime
from fnmatch import fnmatchcase
from io import FileIO
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError, MissingShardError
from torch_tfrecord.threads import map_in_threads

T = TypeVar("T")
U = TypeVar("U")

UNLISTED = "The pattern leads into this folder, which may hold shards. If it holds none, leave it out of the pattern."

_HTTP = re.compile(r"https?://")
# The "user:password@" of a URL. A password may hold "/" or "@". A user's name alone is a secret only in HTTP, where it
# stands for a token.
_USER = re.compile(r"(?<=://)[^/?:]*:(?!\d+[/?])[^@]*@(?:[^/?]*@)?|(?:(?<=http://)|(?<=https://))[^/?]*@")
# An address and its query. Outside HTTP, a "?" is a wildcard unless "key=" follows.
_QUERY = re.compile(r"(https?://[^?#]*[?#]|[^?]*\?(?=[\w-]+=))(.*)", re.DOTALL)
_SIGNATURE_FIELD = re.compile(r"(?i)(.*(signature|token|secret|password|api[-_]?key)|sig|jwt|hmac|auth)=")
_HARMLESS_FIELD = re.compile(r"(?i)(id|file|filename|name|path|download|dl|raw|alt|format|generation|versionid)=")
_HARMLESS_OPTIONS = ("cache_storage", "host", "region_name")

# Keys of the dict that fsspec's `info` returns, which differ from one back end to the next.
_ETAG_KEYS = ("ETag", "etag", "blob_id", "CRC")  # of S3 and HTTP; GCS and Azure; Hugging Face; zip
_TIME_KEYS = ("LastModified", "mtime", "Last-Modified", "modificationTime", "created")


class StoreError(DataError, OSError):
    """A store does not answer, or answers with an error."""


class Refused(StoreError, PermissionError):
    """A store refuses the request, so there is no use in trying again."""


@dataclass(slots=True, order=True, unsafe_hash=True)  # it never changes, but a frozen one is slow to make
class Entry:
    """A file or folder, as its store lists it."""

    name: str  # its whole path, as the store spells it
    folder: str  # this and `base` are the two parts that `os.path.split` makes of it
    base: str
    size: int
    modified: float | None
    is_folder: bool
    version: str | None = None  # an ETag or the like, which an object store changes whenever the content changes
    flaw: str | None = None  # why it cannot be read. That is an error only if the file turns out to be a shard.
    is_link: bool = False  # a symbolic link on the local disk. The other fields describe its target.


class Store(ABC):
    """Lists files, and reads ranges of their bytes. Its methods take a file's `name`, as in `Entry`."""

    remote: bool
    origin = ""  # the host or archive, if the names leave that out. It may hold a secret.

    @abstractmethod
    def entry(self, name: str) -> Entry | None:
        """Return the file or folder of this name, or None if there is none."""

    @abstractmethod
    def glob(self, pattern: str, also: str | None = None) -> list[Entry]:
        """Return what matches `pattern`. `also` is a second pattern for base names, to match in the same folders.

        As in a shell, no wildcard leads into a folder whose name starts with a dot. A folder that cannot be listed is
        an error.
        """

    @abstractmethod
    def children(self, folder: str, wanted: Callable[[str], bool] = bool) -> list[Entry]:
        """Return the entries of a folder whose base names are `wanted`."""

    @abstractmethod
    def read(self, name: str, start: int, stop: int) -> bytes:
        """Return the first part of a range of bytes: at least one byte, unless the file ends first."""

    @abstractmethod
    def path(self, name: str) -> str:
        """Return the path or URL that a user would write for the file, with no secrets."""

    def url(self, name: str) -> str:
        """Return the path with its secrets, by which files are sorted and compared."""
        return self.path(name)

    def signed(self, name: str) -> str:
        """Return the name with any user and signature that the user's URL had."""
        return name

    def readable_children(self, folder: str, wanted: Callable[[str], bool] = bool) -> list[Entry]:
        """Like `children`, but a folder that is absent, or may not be listed, has none."""
        try:
            return self.children(folder, wanted)
        except (PermissionError, FileNotFoundError, NotADirectoryError):
            return []

    def read_all(self, name: str, start: int, stop: int) -> bytes:
        """Return a whole range of bytes, or as much of it as the file has."""
        parts = []
        while start < stop and (part := self.read(name, start, stop)):
            parts.append(part)
            start += len(part)
        return b"".join(parts)


@dataclass(slots=True, eq=False)
class Shard:
    """One file of a dataset. `patterns.py` makes shards, and `index/` fills in their counts and offsets.

    An index or metadata file is also held as a `Shard`, with only the first three fields.
    """

    store: Store
    entry: Entry
    path: str  # as messages show it, with no secrets
    number: int = 0  # among the dataset's shards
    compression: str | None = None  # None until it has been detected

    # What an index or a scan has found
    count: int | None = None  # of records. A damaged place counts as one.
    counted_by: str | None = None  # the path of the index or metadata file that gave the count
    offsets: Array | range | None = None  # the byte offsets of records 0, stride, 2 * stride..., if it allows seeking
    stride: int = 1
    unreadable: int = 0  # how many of its stored bytes a scan found no record in
    garbled: tuple[str, int, int] | None = None  # a cause, record number and offset, if any record in it may be wrong

    # How it was found
    part: tuple[int, int] | None = None  # the start and stop of the records that a TFDS slice takes. It needs a count.
    tfds_folder: str | None = None  # where its TFDS metadata lies, if that is above the shard's folder
    patterns: tuple[str, ...] = ()  # the globs that matched its base name. Empty if the user named this very file.
    unnamed: frozenset[str] | None = None  # the files in its folder that were not passed, if a shell may have globbed
    lone_indexes: tuple[Shard, ...] = ()  # on a dataset's first shard: the indexes in searched folders with no shard

    @property
    def size(self) -> int:
        return self.entry.size

    def matches(self, base: str) -> bool:
        """Whether the patterns that found this shard would also have found a file called `base` in its folder."""
        plain = unquoter(self.entry.name)
        return any(fnmatchcase(plain(base), plain(pattern)) for pattern in self.patterns)

    def beside(self, base: str) -> str:
        """Return the path of a file called `base` in this shard's folder."""
        folder, _, rest = self.path.rpartition(self.entry.base)
        return folder + base + rest

    def uncounted(self) -> Shard:
        """Return the same file with no count or offsets, to read what it really holds and not what an index says."""
        return Shard(self.store, self.entry, self.path, self.number, self.compression)

    def head(self, size: int) -> bytes:
        """Return the first `size` bytes as they are stored."""
        return self.store.read_all(self.entry.name, 0, min(size, self.size))

    def tail(self) -> str:
        """Return the last 8 bytes, in hex. They hold the checksum of the last record, or of a compressed stream."""
        return self.store.read_all(self.entry.name, max(self.size - 8, 0), self.size).hex()

    def seek_point(self, number: int) -> tuple[int, int] | None:
        """Return where to seek for record `number`: the last record up to it whose offset is known, and that offset."""
        if self.offsets is None or not len(self.offsets):
            return None
        place = min(number // self.stride, len(self.offsets) - 1)
        return place * self.stride, int(self.offsets[place])

    def offset_from(self, number: int) -> int:
        """Return the first known offset from record `number` on, or else the shard's size."""
        place = -(-number // self.stride)
        return self.size if self.offsets is None or place >= len(self.offsets) else int(self.offsets[place])


class SparseOffsets:
    """Counts a shard's records as they are read or written, and keeps the offset of every `stride`-th.

    The stride doubles as the shard grows. One or two offsets remain per MiB, and at least 512 if there are that many.
    """

    def __init__(self) -> None:
        self.count, self.stride = 0, 1
        self._parts: list[Array] = []

    def add(self, offsets: Array) -> None:
        """Take the offsets of the next records."""
        self._parts.append(offsets[-self.count % self.stride :: self.stride].copy())
        self.count += len(offsets)
        while len(offsets) and self.count // self.stride > max(1024, offsets[-1] >> 19):
            self._parts = [self.offsets()[::2]]
            self.stride *= 2

    def offsets(self) -> Array:
        return np.concatenate([np.empty(0, np.int64), *self._parts])


class LocalStore(Store):
    """The local disk, and whatever is mounted on it."""

    remote = False

    def __init__(self) -> None:
        self._root = os.getcwd()  # so that relative names outlive a chdir, which Hydra and Ray both do

    def locate(self, name: str) -> str:
        """Return the absolute path."""
        return os.path.join(self._root, name)

    def entry(self, name: str) -> Entry | None:
        return _local_entry(self.locate(name), name, *os.path.split(name))

    def glob(self, pattern: str, also: str | None = None) -> list[Entry]:
        pattern = as_in_shell(pattern, lambda name: os.path.isdir(self.locate(name)))
        self._require_listable(pattern.rstrip("/"))
        names = self._glob(pattern)
        if also:
            names += self._glob(os.path.join(os.path.dirname(pattern), also))
        return [entry for name in dict.fromkeys(names) if (entry := self.entry(name))]

    def children(self, folder: str, wanted: Callable[[str], bool] = bool) -> list[Entry]:
        # Sorted now, the entries lie in memory in the order in which all later steps go through them.
        bases, prefix = sorted(filter(wanted, os.listdir(self.locate(folder)))), os.path.join(folder, "")
        located, folder = self.locate(prefix), os.path.dirname(prefix)
        return [entry for base in bases if (entry := _local_entry(located + base, prefix + base, folder, base))]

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

    def _glob(self, pattern: str) -> list[str]:
        return glob.glob(pattern, root_dir=self._root, recursive=True)

    def _require_listable(self, pattern: str) -> None:
        """Raise if a wildcard leads into a folder that we may not enter, which Python's glob would silently skip.

        A disk's lost+found is no error, since it holds no data.
        """
        folder, base = os.path.split(pattern)
        searched = pattern if base == "**" else folder
        if glob.has_magic(searched):
            self._require_listable(folder)
            mode = os.R_OK | os.X_OK if glob.has_magic(base) else os.X_OK
            for name in self._glob(os.path.join(searched, "")):
                if not os.access(self.locate(name), mode) and "lost+found" not in name:
                    raise Refused(f"access is refused. {UNLISTED}", path=name)


def _local_entry(path: str, name: str, folder: str, base: str) -> Entry | None:
    """Return the entry of the file at an absolute path, or None if there is none."""
    is_link = False
    try:
        found = os.lstat(path)
        if is_link := stat.S_ISLNK(found.st_mode):
            found = os.stat(path)
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EINVAL):  # the last is Windows's, for a wildcard
            raise
        broken = "it is a link to a file that does not exist. Fetch that file, or remove the link."
        return Entry(name, folder, base, 0, None, False, flaw=broken, is_link=True) if is_link else None
    is_folder, flaw = stat.S_ISDIR(found.st_mode), None
    if not (is_folder or stat.S_ISREG(found.st_mode)):
        flaw = "it is a pipe or a device, which cannot be read twice. Save it to a file first."
    return Entry(name, folder, base, found.st_size, found.st_mtime, is_folder, None, flaw, is_link)


def as_in_shell(pattern: str, is_folder: Callable[[str], bool]) -> str:
    """Rewrite a pattern so that Python and fsspec read it as a shell would: `[^a]` becomes `[!a]`, and `a**` `a*`.

    A leading folder that exists is meant literally, even if its name has brackets.
    """
    folder = os.path.dirname(pattern)
    while glob.has_magic(folder) and not is_folder(folder):
        folder = os.path.dirname(folder)
    parts = pattern[len(folder) :].replace("[^", "[!").split("/")
    return glob.escape(folder) + "/".join(part if part == "**" else re.sub(r"\*+", "*", part) for part in parts)


def map_requests(function: Callable[[T], U], items: Iterable[T], in_threads: bool) -> list[U]:
    """Call a function that asks a store for each item. Threads pay only if the store is remote."""
    return list(map_in_threads(function, items) if in_threads else map(function, items))


def is_http(url: str) -> bool:
    return bool(_HTTP.match(url))


def unquoter(url: str) -> Callable[[str], str]:
    """Return the function that readies names like `url` for matching. Only in HTTP does "%20" stand for a space."""
    return unquote if is_http(url) else str


def unsigned(url: str) -> str:
    """Return the lasting name of a file: its URL with no user, and nothing that changes with a new signature."""
    url = _USER.sub("", url, count=1)
    address, fields = _split_query(url)
    if not any(map(_SIGNATURE_FIELD.match, fields)):
        return url
    return _join_query(address, list(filter(_HARMLESS_FIELD.match, fields)))


def signed_like(url: str, model: str) -> str:
    """Give an unsigned URL the user and the signature of `model`. One signature may hold for a whole folder."""
    if url == unsigned(model):
        return model
    if user := _USER.search(model):
        url = url.replace("://", f"://{user[0]}", 1)
    address, fields = _split_query(url)
    lasting = _split_query(unsigned(model))[1]
    signature = [field for field in _split_query(model)[1] if field not in lasting]
    return _join_query(address, fields + signature)


def public(url: str) -> str:
    """Return a path or URL as it may be shown. An unknown field of the query may be a secret, so it is hashed."""
    if "://" not in url:
        return url
    links = [_split_query(unsigned(link)) for link in url.split("::")]
    return "::".join(_join_query(address, list(map(_masked, fields))) for address, fields in links)


def without_secrets(text: str, url: str, options: Mapping[str, Any]) -> str:
    """Clean another library's message, which may quote the URL, an option, or a signed URL from a redirect."""
    text = re.sub(r"\w+://[^\s'\"]+", lambda match: public(match[0]), text)
    secrets = {form for secret in _secrets([url, options]) for form in (secret, quote(secret, ""), unquote(secret))}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) > 3:
            text = text.replace(secret, "***")
    return text


def _split_query(url: str) -> tuple[str, list[str]]:
    match = _QUERY.fullmatch(url)
    return (match[1][:-1], match[2].split("&")) if match else (url, [])


def _join_query(address: str, fields: list[str]) -> str:
    return f"{address}?{'&'.join(fields)}" if fields else address


def _masked(field: str) -> str:
    return field if _HARMLESS_FIELD.match(field) else hashlib.sha256(field.encode(errors="replace")).hexdigest()[:8]


def _secrets(value: object) -> Iterator[str]:
    """Yield every string in a URL, or in nested storage options, that may be a secret."""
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
            yield from (field.split("=", 1)[-1] for field in _split_query(link)[1] if not _HARMLESS_FIELD.match(field))
    elif isinstance(value, str):
        yield from value.split()  # the token of "Bearer TOKEN" may be quoted alone


def etag_of(info: dict[str, Any]) -> str | None:
    """Return the ETag in fsspec's `info`, or whatever else this store changes whenever the content changes."""
    return next((str(info[key]).strip('"') for key in _ETAG_KEYS if info.get(key)), None)


def modified_at(info: dict[str, Any]) -> float | None:
    """Return the modification time in fsspec's `info`, as a Unix time in seconds."""
    key = next((key for key in _TIME_KEYS if info.get(key)), "")
    found = info.get(key)
    if key == "Last-Modified":
        with suppress(ValueError):
            found = parsedate_to_datetime(info[key])
    if isinstance(found, datetime):
        return found.timestamp()
    return found / (1000 if key == "modificationTime" else 1) if isinstance(found, int | float) else None


def version_of(info: dict[str, Any]) -> str | None:
    """Return a string that will differ if the file is written again, or None if the store gives no such thing.

    A time in whole seconds will not do while it is recent, since a new file could still get the same one.
    """
    if etag := etag_of(info):
        return etag
    modified = modified_at(info)
    if modified is None or (modified % 1 == 0 and time.time() < modified + 2):
        return None
    return str(modified)
