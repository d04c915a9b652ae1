"""Taking counts, offsets and features from the files beside the shards, where they match."""

from __future__ import annotations

import os
import re
import warnings
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch_tfrecord.errors import DataError, printable
from torch_tfrecord.features import Features
from torch_tfrecord.storage import tfds
from torch_tfrecord.storage.index import (
    UNKNOWN_FEATURES,
    BadIndex,
    Index,
    Listing,
    is_plausible,
    parse_index,
    parse_offset_list,
)
from torch_tfrecord.storage.patterns import INDEX_SUFFIX, OFFSET_LIST_SUFFIXES, Files, find_shards
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.stores import Entry, Store

MAX_INDEX_BYTES = 2**27


class _Claim(NamedTuple):
    """One index's word on a shard."""

    listing: Listing
    file: Shard
    features: Features | None = None


@dataclass
class Sidecars:
    """What was learned, beyond the counts and offsets that are set on the shards."""

    features: dict[int, Features] = field(default_factory=dict)  # by shard number, from our index
    tfds_features: dict[int, tuple[Store, Entry]] = field(default_factory=dict)
    problems: list[DataError] = field(default_factory=list)  # files that were not trusted
    lost_features: bool = False  # one of them had features for a shard

    def warn(self) -> None:
        if self.problems:
            more = f" ({len(self.problems) - 1} more like this.)" if len(self.problems) > 1 else ""
            if self.lost_features:
                more += " Stored features are not used, so arrays may come flat or as bytes: pass features=."
            warnings.warn(f"{self.problems[0]}{more}", stacklevel=2)


def read_sidecars(shards: list[Shard], index: Files | None, storage_options: dict[str, Any] | None) -> Sidecars:
    """Fill in `shards` from the given index files, or else from those in their own folders."""
    sidecars = Sidecars()
    if index is not None:
        files = find_shards(index, storage_options, lambda base: base.startswith("."))
        if not _apply_indexes(shards, files, sidecars, given=True):
            cause = "index= lists none of the shards. Run `torch-tfrecord index` on them, or leave index= out."
            raise DataError(cause, path=files[0].path)
    folders: dict[str, list[Shard]] = defaultdict(list)
    for shard in shards:
        folders[os.path.dirname(shard.path)].append(shard)
    for members in folders.values():
        store = members[0].store
        found = _beside(store, os.path.dirname(members[0].entry.name))
        if index is None:
            files = [Shard(store, entry, store.path(entry.name)) for entry in found.values()]
            _apply_indexes(members, files, sidecars, given=False)
        if tfds.INFO in found:
            _apply_tfds(members, found, sidecars)
    return sidecars


def _beside(store: Store, folder: str) -> dict[str, Entry]:
    def wanted(base: str) -> bool:
        return base.endswith((INDEX_SUFFIX, *OFFSET_LIST_SUFFIXES)) or base in (tfds.INFO, tfds.FEATURES)

    try:
        entries = store.children(folder, wanted)
    except (PermissionError, FileNotFoundError):  # reading a file does not need the right to list its folder
        return {}
    return {
        entry.base: entry for entry in sorted(entries) if not (entry.is_folder or entry.flaw or entry.base[0] == ".")
    }


def _distrust(sidecars: Sidecars, file: str, cause: str) -> None:
    fix = "Run `torch-tfrecord index` on the shards, or restore them if they should not have changed."
    sidecars.problems.append(DataError(f"this index is ignored, because {cause}. {fix}", path=file))


def _read(file: Shard) -> bytes:
    if file.size > MAX_INDEX_BYTES:
        raise BadIndex(f"it is larger than {MAX_INDEX_BYTES >> 20} MiB")
    try:
        return file.head(file.size)
    except (PermissionError, FileNotFoundError) as error:
        raise BadIndex(f"it cannot be opened ({error.strerror})") from None


def _apply_indexes(shards: list[Shard], files: list[Shard], sidecars: Sidecars, given: bool) -> bool:
    """Returns whether any file spoke of any shard."""
    claims: dict[str, list[_Claim]] = defaultdict(list)
    ours = [file for file in files if file.path.endswith(INDEX_SUFFIX if not given else ".json")]
    lists = [file for file in files if file.path.endswith(OFFSET_LIST_SUFFIXES) or (given and file not in ours)]
    problems = len(sidecars.problems)
    for file in ours:
        try:
            index = parse_index(_read(file), file.path) or Index([])
        except BadIndex as error:
            _distrust(sidecars, file.path, str(error))
            continue
        except DataError as newer:
            # Its shards may need what only it can say. It need not stop the reading of others in the folder.
            stem = file.entry.base.removesuffix(INDEX_SUFFIX)
            if given or any(shard.entry.base.startswith(stem) for shard in shards):
                raise
            sidecars.problems.append(newer)
            continue
        _refuse_unfinished(index, file, shards)
        if index.unknown_features and {one.name for one in index.listings} & {shard.entry.base for shard in shards}:
            sidecars.problems.append(DataError(f"{UNKNOWN_FEATURES}. Its counts still serve.", path=file.path))
            sidecars.lost_features = True
        for listing in index.listings:
            claims[listing.name].append(_Claim(listing, file, index.features))
    paired = _pair(shards, lists, given)
    spoke, trusted = len(sidecars.problems) > problems, set()
    for shard in shards:
        own = claims.get(shard.entry.base, [])
        if not own and shard.number in paired:
            file = paired[shard.number]
            try:
                own = [_Claim(parse_offset_list(_read(file)), file)]
            except BadIndex as error:
                _distrust(sidecars, file.path, str(error))
        spoke |= bool(own) or shard.number in paired
        _accept(shard, own, sidecars)
        trusted.add(shard.counted_by)
    # One shard that was cut must not cost the whole series its dtypes and shapes. Decoding checks them anyway.
    for shard in shards:
        for claim in claims.get(shard.entry.base, []) if shard.count is None else ():
            if claim.features and claim.file.path in trusted:
                sidecars.features[shard.number] = claim.features
            sidecars.lost_features |= bool(claim.features) and shard.number not in sidecars.features
    return spoke


def _refuse_unfinished(index: Index, file: Shard, shards: list[Shard]) -> None:
    if index.unfinished:
        series = re.compile(re.escape(index.unfinished["prefix"]) + r"-\d+-of-\d+")
        if any(series.fullmatch(shard.entry.base) for shard in shards):
            folder = printable(index.unfinished["folder"])
            cause = "write_shards is replacing these shards, or was killed while it did, so some are missing."
            raise DataError(f"{cause} Write them again. The others, old and new, are in {folder}.", path=file.path)


def _pair(shards: list[Shard], lists: list[Shard], given: bool) -> dict[int, Shard]:
    """An offset list belongs to the shard whose name it has. Lists given by hand may also go in order."""
    by_stem = {os.path.splitext(file.entry.base)[0]: file for file in lists} | {f.entry.base: f for f in lists}
    paired = {}
    for shard in shards if lists else ():
        base = shard.entry.base
        if file := by_stem.get(base) or by_stem.get(os.path.splitext(base)[0]):
            paired[shard.number] = file
    if given and len(lists) == len(shards) and len(set(paired.values())) < len(shards):
        return {shard.number: file for shard, file in zip(shards, lists, strict=True)}
    return paired


def _accept(shard: Shard, claims: list[_Claim], sidecars: Sidecars) -> None:
    # One that has features comes first: `write_shards` knew dtypes that the records do not show.
    for listing, file, features in sorted(claims, key=lambda claim: claim.features is None):
        if listing.size == shard.size and _same_tail(shard, listing, file, len(claims) > 1):
            shard.count, shard.counted_by = listing.records, file.path
            shard.compression = shard.compression or listing.compression
            if shard.compression == "none":
                shard.offsets, shard.stride = listing.offsets, listing.stride
            if features:
                sidecars.features[shard.number] = features
            return
    if claims:
        listing, name = claims[0].listing, printable(shard.path)
        cause = f"it gives {name} {listing.records} records in {listing.size} bytes, and the file has {shard.size}"
        _distrust(sidecars, claims[0].file.path, cause if listing.size != shard.size else f"{name} has changed")


def _same_tail(shard: Shard, listing: Listing, file: Shard, contested: bool) -> bool:
    """Opening every shard is too slow for large data, so only one that may be newer than its index is."""
    times = shard.entry.modified, file.entry.modified
    newer = times[0] is not None and times[1] is not None and times[0] > times[1]
    if listing.tail is None or not (contested or (newer and not shard.store.remote)):
        return True
    return shard.tail() == listing.tail


def _apply_tfds(shards: list[Shard], found: dict[str, Entry], sidecars: Sidecars) -> None:
    store, info = shards[0].store, found[tfds.INFO]
    try:
        splits = tfds.read_splits(store, info)
    except DataError as error:  # the shards were named without its help
        sidecars.problems.append(error)
        return
    for split in splits.values():
        members = [shard for shard in shards if shard.entry.base in split.counts]
        if tfds.FEATURES in found:
            sidecars.tfds_features |= {shard.number: (store, found[tfds.FEATURES]) for shard in members}
        size, frames = sum(shard.size for shard in members), 16 * sum(split.counts.values())
        # TFDS has counted numBytes both with and without the frames.
        if len(members) == len(split.counts) and split.size and size not in (split.size, split.size + frames):
            cause = f"it gives the split {split.size + frames} bytes, and the files have {size}"
            if any(shard.count is None for shard in members):
                _distrust(sidecars, store.path(info.name), cause)
            continue
        for shard in members:
            if shard.count is None and is_plausible(split.counts[shard.entry.base], shard.size, plain=False):
                shard.count, shard.counted_by = split.counts[shard.entry.base], store.path(info.name)
