"""Turns what the user passes as `files` (paths, globs, folders and `name@N`) into a sorted list of shards.

This is the first step in making a dataset. The second half checks each *series*: the shards that are numbered as in
`train-00003-of-00008`. Their names show if one is missing, or if two versions of a dataset lie under one prefix.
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
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from torch_tfrecord.errors import DataError, MissingShardError, printable, quote, quote_some
from torch_tfrecord.storage.remote import RemoteStore
from torch_tfrecord.storage.stores import Entry, LocalStore, Shard, Store, map_requests, public, unquoter

Path: TypeAlias = str | os.PathLike[str]
Files: TypeAlias = Path | Iterable[Path]
_Found: TypeAlias = tuple[list[Entry], tuple[str, ...]]

INDEX_SUFFIX = ".index.json"
OFFSET_LIST_SUFFIXES = (".idx", ".index", ".tfindex")
HOW_TO_LEAVE_OUT = "To read without it, pass a list of files, or a pattern that leaves it out."

_ANY_INDEX = f"*{INDEX_SUFFIX}"
_METADATA = re.compile(
    r"\..*|_SUCCESS|_(common_)?metadata|_(committed|started)_\d+"
    r"|(dataset_info|features|metadata|mixer)\.json|schema\.pbtxt",
    re.DOTALL,
)
_METADATA_SUFFIXES = ("_$folder$", ".labels.txt", INDEX_SUFFIX)
# The further names here are no TFRecord files, though other formats may well have data under them.
_NO_TFRECORD = re.compile(
    rf"{_METADATA.pattern}|(?i:.*\.(json|pbtxt|textproto|ya?ml|toml|md|md5|sha\d+)"
    r"|(readme|licen[cs]e|(md5|sha\d+)sums)(\.txt)?)",
    re.DOTALL,
)
_NO_TFRECORD_SUFFIXES = _METADATA_SUFFIXES + OFFSET_LIST_SUFFIXES
_NAME_AT_COUNT = re.compile(r"(.+)@(\d+)([^/@]*)", re.DOTALL)  # train@8
_NUMBERED = re.compile(r"(.*\D|)(\d{1,6})-of-(\d{1,6})(?!\d)(.*)", re.DOTALL)  # stem, number, total and the rest
_COMPRESSED = re.compile(r"\.(gz|gzip|zz|zlib|bz2|xz|zst|zstd)$")
_folder_of = attrgetter("store.origin", "entry.folder")


def is_metadata(base: str) -> bool:
    """Whether a file of this name is never a shard, in any format: it is hidden, or only describes the shards."""
    return base.endswith(_METADATA_SUFFIXES) or bool(_METADATA.fullmatch(base))


def is_tfrecord_metadata(base: str) -> bool:
    """Whether a file of this name is never a TFRecord shard."""
    return base.endswith(_NO_TFRECORD_SUFFIXES) or bool(_NO_TFRECORD.fullmatch(base))


def find_shards(
    files: Files,
    storage_options: dict[str, Any] | None = None,
    ignored: Callable[[str], bool] = is_metadata,
    compression: str | None = None,
    complete: bool = True,
) -> list[Shard]:
    """Return every file that `files` names, once each and sorted. Each pattern must match something.

    Files whose base names are `ignored` are left out, unless the user has named only such files. If `complete`, a
    glob or folder must match one whole series under each prefix.
    """

    def expand(place: tuple[Store, str]) -> list[Shard]:
        store, name = place
        return [
            Shard(store, entry, store.path(entry.name), compression=compression, patterns=patterns)
            for entries, patterns in _expand(store, name, ignored)
            for entry in entries
        ]

    places = [open_store(path, storage_options) for path in as_paths(files)]
    expanded = map_requests(expand, places, any(store.remote for store, _ in places))
    data: list[Shard] = []
    others: list[Shard] = []  # a shell that expands a glob passes the index along with the shards
    for file in itertools.chain.from_iterable(expanded):
        may_be_ignored = not file.patterns or INDEX_SUFFIX in file.entry.base  # `_expand` has left out the rest
        (others if may_be_ignored and ignored(file.entry.base) else data).append(file)
    shards = _each_once(data or others)
    paths = Counter(shard.path for shard in shards if shard.store.remote)
    for number, shard in enumerate(shards):
        _require_readable(shard.store, shard.entry)
        shard.number = number
        if paths and paths[shard.path] > 1 and isinstance(shard.store, RemoteStore):  # one name on several hosts
            shard.path = shard.store.full_path(shard.entry.name)
    if indexes := [file for file in others if file.patterns and not file.entry.flaw]:
        with_shards = set(map(_folder_of, data))
        shards[0].lone_indexes = tuple(file for file in indexes if _folder_of(file) not in with_shards)
    if complete and (problem := next(series_problems(shards), None)):
        raise problem
    return shards


def as_paths(files: Files) -> list[str]:
    """Check the user's `files`, and return it as a list."""
    if not isinstance(files, os.PathLike | Iterable):
        raise TypeError(f"files must be a path, a glob, a folder or a list of them, not {files!r}.")
    paths = [os.fspath(path) for path in ([files] if isinstance(files, str | os.PathLike) else files)]
    if not paths or "" in paths:
        raise MissingShardError("The path or list of files is empty. Pass a path, a glob, a folder or a list of them.")
    return paths


def open_store(path: Path, storage_options: dict[str, Any] | None) -> tuple[Store, str]:
    """Return the store that holds a path or URL, and its name there."""
    path = os.fspath(path).removeprefix("file://")
    if "://" not in path:
        return LocalStore(), os.path.expanduser(path)
    store = RemoteStore(path, storage_options or {})
    return store, store.name


def require_all(store: Store, names: Iterable[str], owner: str) -> list[Entry]:
    """Return the entries of files in one folder, which must all exist. `owner` says what they are the shards of."""
    names = iter(names)
    first = list(itertools.islice(names, 1))
    listed = {entry.base: entry for name in first for entry in store.readable_children(os.path.dirname(name))}

    def look_up(name: str) -> Entry:
        # The listing may be empty, since reading a file does not need the right to list its folder.
        if entry := listed.get(os.path.basename(name)) or store.entry(name):
            return _require_readable(store, entry)
        cause = f"this shard of {printable(owner)} is missing. Restore it. {HOW_TO_LEAVE_OUT}"
        raise MissingShardError(cause, path=store.path(name))

    return map_requests(look_up, itertools.chain(first, names), store.remote and not listed)


def _expand(store: Store, name: str, ignored: Callable[[str], bool]) -> list[_Found]:
    """Return the shards that one item of `files` stands for, and any of our index files that turn up among them.

    They come in groups, each with its `Shard.patterns`.
    """
    literal = store.entry(name)
    if literal and not literal.is_folder:
        return [([literal], ())]
    if not literal and (match := _NAME_AT_COUNT.fullmatch(name)):
        stem, count, suffix = match[1], int(match[2]), match[3]
        names = (f"{stem}-{number:05}-of-{count:05}{suffix}" for number in range(max(count, 1)))
        return [(require_all(store, names, public(name)), ())]
    folder, pattern = os.path.split(name)
    # A wildcard may lead into a folder that has lost all its shards. Only the index that is left there shows that.
    also = _ANY_INDEX if pattern and glob.has_magic(folder) and ignored(_ANY_INDEX) else None
    matches = [literal] if literal else store.glob(name, also) if glob.has_magic(name) else []
    found: list[_Found] = []
    patterns = (pattern.replace("[^", "[!"),) if pattern else ()
    for entry in matches:
        if entry.is_folder and (literal or ("**" not in name and not ignored(entry.base))):
            found.append((_files_in(store, entry.name, ignored), ("*",)))
        elif not entry.is_folder and (_is_index(entry.base) or not ignored(entry.base)):
            found.append(([entry], patterns))
    if all(ignored(entry.base) for entries, _ in found for entry in entries):
        advice = _what_is_there(store, name, bool(literal))
        raise MissingShardError(f"no shard matches. {advice}", path=store.path(name))
    return found


def _files_in(store: Store, folder: str, ignored: Callable[[str], bool]) -> list[Entry]:
    """List a folder. Only subfolders named as Spark's `key=value` are entered: others may well be train and test."""
    entries = []
    for entry in store.children(folder, lambda base: not ignored(base) or _is_index(base)):
        if not entry.is_folder:
            entries.append(entry)
        elif "=" in unquoter(entry.name)(entry.base):
            entries += _files_in(store, entry.name, ignored)
    return entries


def _what_is_there(store: Store, name: str, is_folder: bool) -> str:
    """Return the advice for a path or pattern that matches no shard."""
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


def _each_once(matches: list[Shard]) -> list[Shard]:
    """Drop repeats, and sort. If a link such as `latest` leads to a file again, the file keeps its real name."""
    plain = {shard.entry.base for shard in matches if not (shard.store.remote or shard.entry.is_link)}
    if len(plain) == len(matches) and len({shard.entry.folder for shard in matches}) == 1 and "".join(plain).isascii():
        return sorted(matches, key=attrgetter("entry.name"))  # the usual case, in which nothing can repeat
    real, absolute = functools.cache(os.path.realpath), functools.cache(os.path.abspath)
    # For each file, every way it was named: whether through a linked folder, that folder as spelled, and the shard.
    by_file: dict[tuple[str, str, str], list[tuple[bool, str, Shard]]] = defaultdict(list)
    for shard in matches:
        folder, base = os.path.split(shard.store.url(shard.entry.name))
        spelled, resolved = (folder, folder) if shard.store.remote else (absolute(folder), real(folder))
        by_file[shard.store.origin, resolved, base].append((spelled != resolved, spelled, shard))

    def is_alias(folder: str, base: str) -> bool:
        """Whether this file is a link to another of the matches.

        Links to one blob in a cache are not, since the blob is no match. Nor is a numbered shard that links to another
        numbered shard, which it happens to equal.
        """
        path = os.path.join(folder, base)
        while os.path.islink(path):
            folder, target = os.path.split(os.path.join(folder, os.readlink(path)))
            folder = real(folder)
            path = os.path.join(folder, target)
            if ("", folder, target) in by_file and (target == base or not (series_of(base) and series_of(target))):
                return True
        return False

    shards, repeats = [], 0
    for (_, folder, base), namings in by_file.items():
        kept = min(namings, key=lambda naming: naming[:2])[2]
        if kept.entry.is_link and not kept.entry.flaw and is_alias(folder, base):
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


def _is_index(base: str) -> bool:
    return base.endswith(INDEX_SUFFIX) and not base.startswith(".")


class _Series(NamedTuple):
    """What the names of one series share. For `train-00003-of-00008.rec.gz` that is "train-", "rec" and 8."""

    stem: str
    extension: str  # without a compression's suffix, or a hash that stands before the dot
    total: int


class _Member(NamedTuple):
    """A shard of a series. For the name above, `digits` is "00003" and `rest` is "-of-00008.rec.gz"."""

    shard: Shard
    digits: str
    rest: str


def plain_name(base: str) -> str:
    """Return what a file was called before `gzip` or the like added a suffix."""
    return _COMPRESSED.sub("", base)


def series_of(base: str) -> _Series | None:
    """Return the series that a file's name puts it in, if any."""
    if "-of-" not in base or not (match := _NUMBERED.fullmatch(base)) or int(match[2]) > int(match[3]):
        return None
    return _Series(match[1], plain_name(match[4]).partition(".")[2], int(match[3]))


def series_problems(
    shards: list[Shard], are_one_series: Callable[[list[Shard]], bool] | None = None
) -> Iterator[DataError]:
    """Yield an error for each shard that its series lacks, and for each that is of a second series under one prefix.

    This concerns only what globs and folders matched. Files that are named one by one are meant as they are.
    `are_one_series` says whether shards in several folders are known to belong together.
    """
    if _are_one_whole_series(shards):
        return
    found: dict[_Series, dict[tuple[str, str], list[_Member]]] = defaultdict(lambda: defaultdict(list))
    first_matches: dict[tuple[object, ...], tuple[Shard, int]] = {}
    for shard in shards:
        base = shard.entry.base
        if not ((series := series_of(base)) and (match := _NUMBERED.fullmatch(base))):
            continue
        folder = _folder_of(shard)
        found[series][folder].append(_Member(shard, match[2], base[match.end(2) :]))
        for pattern in shard.patterns:
            # One prefix has one total, and a shard is not there both plain and compressed.
            first, total = first_matches.setdefault((folder, pattern, *series[:2]), (shard, series.total))
            copy, _ = first_matches.setdefault((folder, pattern, plain_name(base)), (shard, series.total))
            if total != series.total or copy is not shard:
                yield _two_series(first if copy is shard else copy, shard)
                break
    for series, folders in found.items():
        yield from _gaps(series, list(folders.values()), are_one_series)


def _are_one_whole_series(shards: list[Shard]) -> bool:
    """A quick test for the usual case: one folder's shards, numbered from 0 to the last, and nothing else."""
    match = _NUMBERED.fullmatch(shards[0].entry.base) if shards else None
    if not match or int(match[3]) != len(shards) or len(set(map(_folder_of, shards))) > 1:
        return False
    stem, width, rest = match[1], len(match[2]), match.string[match.end(2) :]
    return all(shard.entry.base == f"{stem}{str(number).zfill(width)}{rest}" for number, shard in enumerate(shards))


def _gaps(
    series: _Series, folders: list[list[_Member]], are_one_series: Callable[[list[Shard]], bool] | None
) -> Iterator[DataError]:
    """Yield an error for each missing shard of a series, whose members are given folder by folder.

    If the folders that lack shards have no number twice, they may hold one series between them, as on several disks.
    They may as well hold one series each, with gaps. That is an error too, unless `are_one_series` settles it.
    """
    numbered = [(members, {int(member.digits): member.shard for member in members}) for members in folders]
    incomplete = [(members, here) for members, here in numbered if len(here) < series.total]
    anywhere = {number: shard for _, here in incomplete for number, shard in here.items()}
    may_be_spread = len(anywhere) == sum(len(here) for _, here in incomplete)
    doubt = None
    for members, here in incomplete:
        present = anywhere if may_be_spread else here
        first = int(series.total in present)  # some series count from 1
        lacking = (number for number in range(first, first + series.total) if number not in here)
        for number, path in _would_match(series, members, lacking):
            if number in present:
                doubt = doubt or _perhaps_elsewhere(path, present[number])
            else:
                cause = f"this shard is missing: {len(present)} of a series of {series.total} were found."
                yield MissingShardError(f"{cause} Restore it. {HOW_TO_LEAVE_OUT}", path=path)
    if doubt and not (are_one_series and are_one_series(list(anywhere.values()))):
        yield doubt


def _would_match(series: _Series, members: list[_Member], numbers: Iterable[int]) -> Iterator[tuple[int, str]]:
    """Yield the number and path of each of these absent shards that the members' patterns would have matched."""
    models = {member.shard.patterns: member for member in members if member.shard.patterns}
    if not models:
        return
    width = min(len(member.digits) for member in members)
    for number in numbers:
        for shard, _, rest in models.values():
            if shard.matches(base := f"{series.stem}{number:0{width}}{rest}"):
                yield number, shard.beside(base)
                break


def _two_series(first: Shard, second: Shard) -> DataError:
    cause = f"it is of another series than {printable(first.path)}, under the same prefix, so records may come twice."
    fix = "Delete the old series, or pass a pattern that matches one. To read both, pass a quoted pattern for each."
    return DataError(f"{cause} {fix}", path=second.path)


def _perhaps_elsewhere(path: str, other: Shard) -> DataError:
    cause = f"this shard is missing, unless {printable(other.path)} is of the same series, spread over folders."
    fix = "If so, pass a list of files, or a pattern for each folder that leaves out what it lacks. If not, restore it."
    return MissingShardError(f"{cause} {fix}", path=path)


def assume_shell_globs(shards: list[Shard], ignored: Callable[[str], bool]) -> None:
    """Give shards that were named on a command line the patterns that a shell may have expanded to their names.

    A command cannot tell a list of files from an expanded glob. So if it is passed every shard of a series that
    exists, that counts as a glob, and a gap in the series is an error.
    """
    folders = defaultdict(list)
    for shard in shards:
        if not shard.store.remote:
            folders[os.path.dirname(shard.entry.name)].append(shard)
    any_matches = functools.cache(lambda names, pattern: bool(fnmatch.filter(names, pattern)))
    for folder, passed in folders.items():
        named = [shard for shard in passed if not shard.patterns]
        entries = passed[0].store.readable_children(folder, lambda base: not ignored(base)) if named else []
        if not entries:
            continue
        unnamed = frozenset({entry.base for entry in entries} - {shard.entry.base for shard in passed})
        for shard in named:
            shard.unnamed = unnamed
            if (series := series_of(shard.entry.base)) and (match := _NUMBERED.fullmatch(shard.entry.base)):
                start = f"{glob.escape(series.stem)}[0-9]*-of-"
                globs = start + glob.escape(match[3] + match[4]), f"{start}*{glob.escape(series.extension)}*"
                shard.patterns = tuple(pattern for pattern in globs if not any_matches(unnamed, pattern))
