"""From paths, globs, folders and `name@N` to a sorted list of shards."""

from __future__ import annotations

import glob
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from torch_tfrecord.errors import DataError, MissingShardError, printable, quote, quote_some
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.stores import Entry, Store, open_store

Path: TypeAlias = str | os.PathLike[str]
Files: TypeAlias = Path | Iterable[Path]

INDEX_SUFFIX = ".index.json"
OFFSET_LIST_SUFFIXES = (".idx", ".index", ".tfindex")
_SIDECAR = re.compile(
    r"\..*|_SUCCESS|_(common_)?metadata|_(committed|started)_\d+|.*_\$folder\$"
    r"|(dataset_info|features|metadata)\.json|.*\.labels\.txt|.*\.index\.json",
    re.DOTALL,
)
_SHARD_SPEC = re.compile(r"(.+)@(\d+)([^/@]*)", re.DOTALL)
_SERIES = re.compile(r"(.*?)(\d+)-of-(\d+)([^/]*)", re.DOTALL)


def is_sidecar(base: str) -> bool:
    return bool(_SIDECAR.fullmatch(base))


def is_tfrecord_sidecar(base: str) -> bool:
    return is_sidecar(base) or base.endswith(OFFSET_LIST_SUFFIXES)


def as_paths(files: Files) -> list[str]:
    if not isinstance(files, os.PathLike | Iterable):
        raise TypeError(f"files must be a path, a glob, a folder or a list of them, not {files!r}.")
    paths = [os.fspath(path) for path in ([files] if isinstance(files, str | os.PathLike) else files)]
    if not paths or "" in paths:
        raise MissingShardError("The path or list of files is empty. Pass a path, a glob, a folder or a list of them.")
    return paths


def find_shards(
    files: Files,
    storage_options: dict[str, Any] | None = None,
    ignored: Callable[[str], bool] = is_sidecar,
    compression: str | None = None,
) -> list[Shard]:
    """Every file that `files` names, once, sorted. Each pattern must match something."""
    paths, matches = as_paths(files), []
    for path in paths:
        store, name = open_store(path, storage_options)
        for entry in _expand(store, name, ignored):
            matches.append(Shard(store, entry, store.path(entry.name), compression=compression))
    # A shell that expands a glob hands over the index along with the shards.
    matches = [shard for shard in matches if not ignored(shard.entry.base)] or matches
    found: dict[str, Shard] = {}
    for shard in matches:
        _require_readable(shard.store, shard.entry)
        found.setdefault(shard.path if shard.store.remote else os.path.abspath(shard.path), shard)
    if repeats := len(matches) - len(found):
        warnings.warn(f"{repeats} files are named more than once. Each is read once.", stacklevel=2)
    shards = sorted(found.values(), key=lambda shard: os.fsencode(shard.path))
    for number, shard in enumerate(shards):
        shard.number = number
    if len(shards) > 1 or shards[0].entry.base != os.path.basename(paths[0]):  # one shard, by name, is no series
        _warn_of_gaps(shards)
    return shards


def _require_readable(store: Store, entry: Entry) -> Entry:
    if entry.flaw:
        raise DataError(entry.flaw, path=store.path(entry.name))
    return entry


def _expand(store: Store, name: str, ignored: Callable[[str], bool]) -> list[Entry]:
    literal = store.entry(name)
    if literal and not literal.is_folder:
        return [literal]
    if not literal and (spec := _SHARD_SPEC.fullmatch(name)):
        stem, count, suffix = spec[1], int(spec[2]), spec[3]
        return require_all(store, (f"{stem}-{i:05}-of-{count:05}{suffix}" for i in range(max(count, 1))), name)
    matches = [literal] if literal else store.glob(name) if glob.has_magic(name) else []
    entries = []
    for match in matches:
        if match.is_folder and (literal or ("**" not in name and not ignored(match.base))):
            entries += _folder(store, match.name, ignored)
        elif not match.is_folder and not ignored(match.base):
            entries.append(match)
    if not entries:
        raise MissingShardError(
            f"no shard matches. {_what_is_there(store, name, bool(literal))}", path=store.path(name)
        )
    return entries


def _folder(store: Store, folder: str, ignored: Callable[[str], bool]) -> list[Entry]:
    """Only Spark's `key=value` folders are entered: others may well be train and test."""
    entries = []
    for entry in store.children(folder, lambda base: not ignored(base)):
        if not entry.is_folder:
            entries.append(entry)
        elif "=" in entry.base:
            entries += _folder(store, entry.name, ignored)
    return entries


def require_all(store: Store, names: Iterable[str], owner: str) -> list[Entry]:
    """The entries of files in one folder that `owner` says exist."""
    present: dict[str, Entry] | None = None
    entries = []
    for name in names:
        folder, base = os.path.split(name)
        if present is None:
            present = {entry.base: entry for entry in store.children(folder)} if store.entry(folder) else {}
        if base not in present:
            cause = f"this shard of {printable(owner)} is missing. Restore it, or pass a glob to read the rest."
            raise MissingShardError(cause, path=store.path(name))
        entries.append(_require_readable(store, present[base]))
    return entries


def _what_is_there(store: Store, name: str, is_folder: bool) -> str:
    folder = name if is_folder else os.path.dirname(name)
    if glob.has_magic(folder) and not is_folder:
        return "Check the pattern."
    found = store.entry(folder)
    if not found or not found.is_folder:
        return f"There is no folder {quote(store.path(folder))}. Check the path."
    names = sorted(entry.base + "/" * entry.is_folder for entry in store.children(folder))
    return f"The folder holds: {quote_some(names, 8)}. Pass a path or a glob that names the shards."


def _warn_of_gaps(shards: list[Shard]) -> None:
    series: dict[tuple[str, int, str], set[int]] = defaultdict(set)
    for shard in shards:
        if "-of-" in shard.path and (match := _SERIES.fullmatch(shard.path)):
            series[match[1], int(match[3]), match[4]].add(int(match[2]))
    for (stem, count, suffix), numbers in series.items():
        if len(numbers) < count:
            first = next(i for i in range(count in numbers, count + 1) if i not in numbers)
            missing = printable(f"{stem}{first:05}-of-{count:05}{suffix}")
            warnings.warn(
                f"Only {len(numbers)} of a series of {count} shards are read. The first one missing is {missing}.",
                stacklevel=3,
            )
