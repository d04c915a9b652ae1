"""What names such as `train-00003-of-00008` show: a shard that is missing, or two versions of one dataset."""

from __future__ import annotations

import fnmatch
import functools
import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch_tfrecord.errors import DataError, MissingShardError, printable
from torch_tfrecord.storage.shard import Shard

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
