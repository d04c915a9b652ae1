"""What names such as `train-00003-of-00008` show: a shard that is missing, or two versions of one dataset."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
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


def series_problems(shards: list[Shard]) -> Iterator[DataError]:
    """Only globs and folders are held to a series. Files that are named one by one are meant as they are."""
    found: dict[_Series, dict[str, list[_Member]]] = defaultdict(lambda: defaultdict(list))
    first_matches: dict[tuple[str, ...], tuple[Shard, int]] = {}
    for shard in shards:
        base = shard.entry.base
        if "-of-" not in base or not (match := _NAME.fullmatch(base)) or int(match[2]) > int(match[3]):
            continue
        series = _Series(match[1], _COMPRESSED.sub("", match[4]).partition(".")[2], int(match[3]))
        folder = f"{shard.store.origin} {os.path.dirname(shard.entry.name)}"
        found[series][folder].append(_Member(shard, match[2], base[match.end(2) :]))
        for pattern in shard.patterns:
            # One prefix has one total, and a shard is not there both plain and compressed.
            first, total = first_matches.setdefault((folder, pattern, *series[:2]), (shard, series.total))
            copy, _ = first_matches.setdefault((folder, pattern, _COMPRESSED.sub("", base)), (shard, series.total))
            if total != series.total or copy is not shard:
                yield _two_series(first if copy is shard else copy, shard)
    for series, folders in found.items():
        yield from _missing(series, list(folders.values()))


def _two_series(first: Shard, second: Shard) -> DataError:
    cause = f"it is of another series than {printable(first.path)}, under the same prefix, so records may come twice."
    fix = "Delete the old series, or pass a pattern that matches one. To read both, pass a pattern for each."
    return DataError(f"{cause} {fix}", path=second.path)


def _missing(series: _Series, folders: list[list[_Member]]) -> Iterator[DataError]:
    partial = [(members, {int(one.digits) for one in members}) for members in folders]
    partial = [(members, numbers) for members, numbers in partial if len(numbers) < series.total]
    everywhere = [number for _, numbers in partial for number in numbers]
    is_spread = len(set(everywhere)) == len(everywhere)  # one series over several folders, as over several disks
    for members, own in partial:
        numbers = set(everywhere) if is_spread else own
        patterns = {one.shard.patterns: one for one in members if one.shard.patterns}
        start, width = int(series.total in numbers), min(len(one.digits) for one in members)
        for number in range(start, start + series.total) if patterns else ():
            for shard, _, rest in () if number in numbers else patterns.values():
                if shard.matches(base := f"{series.stem}{number:0{width}}{rest}"):
                    cause = f"this shard is missing: {len(numbers)} of a series of {series.total} were found."
                    yield MissingShardError(f"{cause} Restore it. {MEANT}", path=shard.beside(base))
                    break
