"""From paths, globs, folders and `name@N` to a sorted list of shards.

What names such as `train-00003-of-00008` show: a shard that is missing, or two versions of one dataset.
"""

from __future__ import annotations

import fnmatch
import functools
import glob
import itertools
import os
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

from torch_tfrecord.errors import DataError, MissingShardError, printable, quote, quote_some
from torch_tfrecord.storage.remote import RemoteStore
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.stores import Entry, LocalStore, Store, is_http, public
from torch_tfrecord.threads import side_by_side

MEANT = "To read without it, pass a list of files, or a pattern that leaves it out."
_NAME = re.compile(r"(.*\D|)(\d{1,6})-of-(\d{1,6})(?!\d)(.*)", re.DOTALL)
_COMPRESSED = re.compile(r"\.(gz|gzip|zz|zlib|bz2|xz|zst|zstd)$")


class _Series(NamedTuple):
    stem: str
    extension: str  # without that of a compression, or any checksum that comes before it
    total: int


class _Member(NamedTuple):
    shard: Shard
    digits: str
    rest: str  # of the name after the digits


def plain_name(base: str) -> str:
    """What a file was called before `gzip` or the like."""
    return _COMPRESSED.sub("", base)


def series_of(base: str) -> _Series | None:
    if "-of-" not in base or not (match := _NAME.fullmatch(base)) or int(match[2]) > int(match[3]):
        return None
    return _Series(match[1], plain_name(match[4]).partition(".")[2], int(match[3]))


def suspect_a_shell(shards: list[Shard], ignored: Callable[[str], bool]) -> None:
    """A command cannot tell a list from a glob that a shell expanded. So all that exist of a series count as a glob."""
    folders = defaultdict(list)
    for shard in shards:
        if not shard.store.remote:
            folders[os.path.dirname(shard.entry.name)].append(shard)
    any_matches = functools.cache(lambda names, pattern: bool(fnmatch.filter(names, pattern)))
    for folder, own in folders.items():
        named = [shard for shard in own if not shard.patterns]
        entries = own[0].store.readable_children(folder, lambda base: not ignored(base)) if named else []
        unnamed = frozenset({entry.base for entry in entries} - {shard.entry.base for shard in own})
        for shard in named if entries else ():
            shard.unnamed = unnamed
            if (series := series_of(shard.entry.base)) and (match := _NAME.fullmatch(shard.entry.base)):
                start = f"{glob.escape(series.stem)}[0-9]*-of-"
                globs = start + glob.escape(match[3] + match[4]), f"{start}*{glob.escape(series.extension)}*"
                shard.patterns = tuple(pattern for pattern in globs if not any_matches(unnamed, pattern))


def series_problems(shards: list[Shard], are_one: Callable[[list[Shard]], bool] | None = None) -> Iterator[DataError]:
    """Only globs and folders are held to a series. Files that are named one by one are meant as they are.

    `are_one` says whether shards in several folders are known to be of one series.
    """
    found: dict[_Series, dict[str, list[_Member]]] = defaultdict(lambda: defaultdict(list))
    first_matches: dict[tuple[str, ...], tuple[Shard, int]] = {}
    for shard in shards:
        base = shard.entry.base
        if not ((series := series_of(base)) and (match := _NAME.fullmatch(base))):
            continue
        folder = f"{shard.store.origin} {os.path.dirname(shard.entry.name)}"
        found[series][folder].append(_Member(shard, match[2], base[match.end(2) :]))
        for pattern in shard.patterns:
            # One prefix has one total, and a shard is not there both plain and compressed.
            first, total = first_matches.setdefault((folder, pattern, *series[:2]), (shard, series.total))
            copy, _ = first_matches.setdefault((folder, pattern, plain_name(base)), (shard, series.total))
            if total != series.total or copy is not shard:
                yield _two_series(first if copy is shard else copy, shard)
                break
    for series, folders in found.items():
        yield from _missing(series, list(folders.values()), are_one)


def _two_series(first: Shard, second: Shard) -> DataError:
    cause = f"it is of another series than {printable(first.path)}, under the same prefix, so records may come twice."
    fix = "Delete the old series, or pass a pattern that matches one. To read both, pass a quoted pattern for each."
    return DataError(f"{cause} {fix}", path=second.path)


def _missing(
    series: _Series, folders: list[list[_Member]], are_one: Callable[[list[Shard]], bool] | None
) -> Iterator[DataError]:
    partial = [(members, {int(one.digits): one.shard for one in members}) for members in folders]
    partial = [(members, own) for members, own in partial if len(own) < series.total]
    everywhere = {number: shard for _, own in partial for number, shard in own.items()}
    may_be_spread = len(everywhere) == sum(len(own) for _, own in partial)  # as over several disks
    doubt = None
    for members, own in partial:
        numbers = everywhere if may_be_spread else own
        patterns = {one.shard.patterns: one for one in members if one.shard.patterns}
        start, width = int(series.total in numbers), min(len(one.digits) for one in members)
        for number in range(start, start + series.total) if patterns else ():
            for shard, _, rest in () if number in own else patterns.values():
                if shard.matches(base := f"{series.stem}{number:0{width}}{rest}"):
                    if number in numbers:
                        doubt = doubt or _elsewhere(shard.beside(base), numbers[number])
                    else:
                        cause = f"this shard is missing: {len(numbers)} of a series of {series.total} were found."
                        yield MissingShardError(f"{cause} Restore it. {MEANT}", path=shard.beside(base))
                    break
    if doubt and not (are_one and are_one(list(everywhere.values()))):
        yield doubt


def _elsewhere(path: str, other: Shard) -> DataError:
    cause = f"this shard is missing, unless {printable(other.path)} is of the same series, spread over folders."
    fix = "If so, pass a list of files, or a pattern for each folder that leaves out what it lacks. If not, restore it."
    return MissingShardError(f"{cause} {fix}", path=path)


Path: TypeAlias = str | os.PathLike[str]
Files: TypeAlias = Path | Iterable[Path]

INDEX_SUFFIX = ".index.json"
_ANY_INDEX = f"*{INDEX_SUFFIX}"
OFFSET_LIST_SUFFIXES = (".idx", ".index", ".tfindex")
_SIDECAR = re.compile(
    r"\..*|_SUCCESS|_(common_)?metadata|_(committed|started)_\d+|.*_\$folder\$"
    r"|(dataset_info|features|metadata|mixer)\.json|.*\.labels\.txt|.*\.index\.json|schema\.pbtxt",
    re.DOTALL,
)
# Other formats may well have data under these names.
_NO_TFRECORD = re.compile(
    r"(?is).*\.(json|pbtxt|textproto|ya?ml|toml|md|md5|sha\d+)|(readme|licen[cs]e|(md5|sha\d+)sums)(\.txt)?"
)
_SHARD_SPEC = re.compile(r"(.+)@(\d+)([^/@]*)", re.DOTALL)


def open_store(path: Path, storage_options: dict[str, Any] | None) -> tuple[Store, str]:
    """The store that holds a path or URL, and its name there."""
    path = os.fspath(path).removeprefix("file://")
    if "://" not in path:
        return LocalStore(), os.path.expanduser(path)
    store = RemoteStore(path, storage_options or {})
    return store, store.name


def is_metadata(base: str) -> bool:
    return bool(_SIDECAR.fullmatch(base))


def is_tfrecord_metadata(base: str) -> bool:
    return is_metadata(base) or base.endswith(OFFSET_LIST_SUFFIXES) or bool(_NO_TFRECORD.fullmatch(base))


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
    ignored: Callable[[str], bool] = is_metadata,
    compression: str | None = None,
    complete: bool = True,
) -> list[Shard]:
    """Every file that `files` names, once, sorted. Each pattern must match something.

    If `complete`, a glob or folder must match one whole series under each prefix.
    """

    def expand(place: tuple[Store, str]) -> list[Shard]:
        store = place[0]
        return [
            Shard(store, entry, store.path(entry.name), compression=compression, patterns=(pattern,) if pattern else ())
            for entry, pattern in _expand(*place, ignored)
        ]

    places = [open_store(path, storage_options) for path in as_paths(files)]
    each = side_by_side(expand, places) if any(store.remote for store, _ in places) else map(expand, places)
    matches = list(itertools.chain.from_iterable(each))
    # A shell that expands a glob hands over the index along with the shards.
    shards = _each_once([shard for shard in matches if not ignored(shard.entry.base)] or matches)
    paths = Counter(shard.path for shard in shards)
    for number, shard in enumerate(shards):
        _require_readable(shard.store, shard.entry)
        shard.number = number
        if paths[shard.path] > 1 and isinstance(shard.store, RemoteStore):
            shard.path = shard.store.full_path(shard.entry.name)
    if indexes := [file for file in matches if file.patterns and ignored(file.entry.base) and not file.entry.flaw]:
        folders = {_folder_of(shard) for shard in matches if not ignored(shard.entry.base)}
        shards[0].lone_indexes = tuple(file for file in indexes if _folder_of(file) not in folders)
    if complete and (problem := next(series_problems(shards), None)):
        raise problem
    return shards


def _folder_of(file: Shard) -> tuple[str, str]:
    return file.store.origin, os.path.dirname(file.entry.name)


def _each_once(matches: list[Shard]) -> list[Shard]:
    """Sorted. Where a link, such as `latest`, names a file or a folder again, its own name is kept."""
    real, absolute = functools.cache(os.path.realpath), functools.cache(os.path.abspath)
    by_file: dict[tuple[str, str, str], list[tuple[bool, str, Shard]]] = defaultdict(list)
    for shard in matches:
        folder, base = os.path.split(shard.store.url(shard.entry.name))
        spelled, resolved = (folder, folder) if shard.store.remote else (absolute(folder), real(folder))
        by_file[shard.store.origin, resolved, base].append((spelled != resolved, spelled, shard))
    shards, repeats = [], 0

    def is_alias(folder: str, base: str) -> bool:
        """Links to one blob in a cache are not, since it is no match. Nor is a shard that links to its equal."""
        path = os.path.join(folder, base)
        while os.path.islink(path):
            folder, target = os.path.split(os.path.join(folder, os.readlink(path)))
            path = os.path.join(folder := real(folder), target)
            if ("", folder, target) in by_file and (target == base or not (series_of(base) and series_of(target))):
                return True
        return False

    for (_, folder, base), namings in by_file.items():
        kept = min(namings, key=lambda naming: naming[:2])[2]
        if not (kept.store.remote or kept.entry.flaw) and is_alias(folder, base):
            continue
        if len(namings) > 1:
            kept.patterns = tuple(dict.fromkeys(pattern for *_, shard in namings for pattern in shard.patterns))
            repeats += len(namings) - len({spelled for _, spelled, _ in namings})
        shards.append(kept)
    if repeats:
        warnings.warn(f"{repeats} files are named more than once. Each is read once.", stacklevel=3)
    return sorted(shards, key=lambda shard: (os.fsencode(shard.store.url(shard.entry.name)), shard.store.origin))


def _require_readable(store: Store, entry: Entry) -> Entry:
    if entry.flaw:
        raise DataError(entry.flaw, path=store.path(entry.name))
    return entry


def _expand(store: Store, name: str, ignored: Callable[[str], bool]) -> list[tuple[Entry, str | None]]:
    """The shards and any index files near them, each with the pattern for names in its folder."""
    literal = store.entry(name)
    if literal and not literal.is_folder:
        return [(literal, None)]
    if not literal and (spec := _SHARD_SPEC.fullmatch(name)):
        stem, count, suffix = spec[1], int(spec[2]), spec[3]
        names = (f"{stem}-{i:05}-of-{count:05}{suffix}" for i in range(max(count, 1)))
        return [(entry, None) for entry in require_all(store, names, public(name))]
    folder, pattern = os.path.split(name)
    also = _ANY_INDEX if pattern and glob.has_magic(folder) and ignored(_ANY_INDEX) else None
    matches = [literal] if literal else store.glob(name, also) if glob.has_magic(name) else []
    found: list[tuple[Entry, str | None]] = []
    for match in matches:
        if match.is_folder and (literal or ("**" not in name and not ignored(match.base))):
            found += [(entry, "*") for entry in _folder(store, match.name, ignored)]
        elif not match.is_folder and (_is_index(match.base) or not ignored(match.base)):
            found.append((match, pattern.replace("[^", "[!")))
    if all(ignored(entry.base) for entry, _ in found):
        raise MissingShardError(
            f"no shard matches. {_what_is_there(store, name, bool(literal))}", path=store.path(name)
        )
    return found


def _is_index(base: str) -> bool:
    return base.endswith(INDEX_SUFFIX) and not base.startswith(".")


def _folder(store: Store, folder: str, ignored: Callable[[str], bool]) -> list[Entry]:
    """Only Spark's `key=value` folders are entered: others may well be train and test."""
    entries = []
    for entry in store.children(folder, lambda base: _is_index(base) or not ignored(base)):
        if not entry.is_folder:
            entries.append(entry)
        elif "=" in (unquote(entry.base) if is_http(entry.name) else entry.base):
            entries += _folder(store, entry.name, ignored)
    return entries


def require_all(store: Store, names: Iterable[str], owner: str) -> list[Entry]:
    """The entries of files in one folder that `owner` says exist."""
    names = iter(names)
    first = list(itertools.islice(names, 1))
    present = {entry.base: entry for name in first for entry in store.readable_children(os.path.dirname(name))}

    def look_up(name: str) -> Entry:
        # Reading a file does not need the right to list its folder.
        if entry := present.get(os.path.basename(name)) or store.entry(name):
            return _require_readable(store, entry)
        cause = f"this shard of {printable(owner)} is missing. Restore it. {MEANT}"
        raise MissingShardError(cause, path=store.path(name))

    names = itertools.chain(first, names)
    return list(side_by_side(look_up, names) if store.remote and not present else map(look_up, names))


def _what_is_there(store: Store, name: str, is_folder: bool) -> str:
    folder = name if is_folder else os.path.dirname(name)
    if glob.has_magic(folder) and not is_folder:
        return "Check the pattern."
    try:
        found = store.entry(folder)
    except PermissionError as error:
        return f"Its folder may not be listed ({error.strerror}). Check the path, and use a list or name@N."
    if store.remote and found and not found.is_folder:  # over HTTP a folder is a page
        return "Check the path."
    if not found or not found.is_folder:
        return f"There is no folder {quote(store.path(folder))}. Check the path."
    names = sorted(entry.base + "/" * entry.is_folder for entry in store.readable_children(folder))
    return f"The folder holds: {quote_some(names, 8)}. Pass a path or a glob that names the shards."
