"""Taking counts, offsets and features from the files beside the shards, where they match."""

from __future__ import annotations

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch_tfrecord.errors import CorruptRecordError, DataError, FeatureError, printable
from torch_tfrecord.features import Features, can_be_inferred
from torch_tfrecord.features.stored import merge_features
from torch_tfrecord.index import tfds
from torch_tfrecord.index.files import (
    UNKNOWN_FEATURES,
    BadIndex,
    Index,
    Layout,
    Listing,
    is_plausible,
    parse_offset_list,
)
from torch_tfrecord.index.folders import Folder, fetch_each, find_folders, find_indexes, missing_shards, read_whole
from torch_tfrecord.storage.patterns import INDEX_SUFFIX, OFFSET_LIST_SUFFIXES, Files, plain_name
from torch_tfrecord.storage.shard import Shard
from torch_tfrecord.storage.stores import Entry, Refused, Store, StoreError

RENEW = "Run `torch-tfrecord index` on the shards, or restore them if they should not have changed."


class _Claim(NamedTuple):
    """One index's word on a shard."""

    listing: Listing
    file: Shard
    features: Features | None = None


@dataclass
class Indexes:
    """What was learned, beyond the counts and offsets that are set on the shards."""

    folders: list[Folder] = field(default_factory=list)  # with their indexes
    features: dict[int, Features] = field(default_factory=dict)  # by shard number, from our index
    tfds_folders: list[Folder] = field(default_factory=list)
    tfds_features: dict[int, tuple[Store, Entry]] = field(default_factory=dict)
    problems: list[DataError] = field(default_factory=list)  # files that were not trusted, at the cost of their counts
    missing: list[DataError] = field(default_factory=list)  # shards that an index lists
    shrunk: list[DataError] = field(default_factory=list)  # shards that have lost records since they were indexed
    lost_features: DataError | None = None  # why stored specs, which the records do not show, cannot be used

    def check(self, tolerant: bool = False, needs_features: bool = False) -> None:
        """Raise where records, or the specs that are needed, are lost. Other problems only cost a count.

        `tolerant` is `on_error="skip"`, which asks for what is left of a shard.
        """
        if self.missing:
            raise self.missing[0]
        if self.shrunk and not tolerant:
            raise CorruptRecordError(self.shrunk[0].cause, path=self.shrunk[0].path, skippable=True)
        if needs_features and (lost := self.lost_features):
            cause = f"{lost.cause} Or pass features=, since without its specs arrays would come flat or as bytes."
            raise FeatureError(cause, path=lost.path)
        for kind, found in ("Skipped: ", self.shrunk), ("", self.problems):
            if found:
                more = f" ({len(found) - 1} more like this.)" if len(found) > 1 else ""
                warnings.warn(f"{kind}{found[0]}{more}", stacklevel=2)

    def merged_features(self, shards: list[Shard]) -> tuple[Features, list[str]] | None:
        """As `merge_features`, over the indexes of these shards. None unless each shard with records has some."""
        found = [self.features.get(shard.number) for shard in shards if shard.size and shard.count != 0]
        parts = {id(features): features for features in found if features}
        return merge_features(list(parts.values())) if found and all(found) else None


def read_indexes(
    shards: list[Shard],
    index: Files | None,
    storage_options: dict[str, Any] | None,
    layout: Callable[[Shard], Layout] | None = None,
) -> Indexes:
    """Fill in `shards` from the given index files, or else from those in their own folders.

    Shards of text need `layout`, since options decide what their records are.
    """
    beside = find_folders(shards)
    indexes = Indexes(find_indexes(beside, index, storage_options))
    for folder in indexes.folders:
        if not _apply_indexes(folder, indexes, layout) and folder.given:
            cause = "index= lists none of the shards. Run `torch-tfrecord index` on them, or leave index= out."
            raise DataError(cause, path=folder.files[0].path)
    indexes.missing += missing_shards(shards, indexes.folders, layout is not None)
    if layout is None:
        described = [folder for folder in beside + find_folders(shards, of_tfds=True) if folder.file(tfds.INFO)]
        for folder in described:
            _apply_tfds(folder, indexes)
    return indexes


def _distrust(file: Shard, cause: str, fix: str = RENEW) -> DataError:
    return DataError(f"this index is ignored, because {cause}. {fix}", path=file.path)


def _apply_indexes(folder: Folder, indexes: Indexes, layout: Callable[[Shard], Layout] | None) -> bool:
    """Returns whether any file spoke of any shard."""
    problems, shards = len(indexes.problems), folder.shards
    claims = _claims(folder, indexes, layout is not None)
    lists = _pair(folder) if layout is None else {}

    def apply(shard: Shard) -> _Claim | DataError | None:
        own = claims.get(shard.entry.base, [])
        if not own and (file := lists.get(shard.number)):
            try:
                own = [_Claim(parse_offset_list(read_whole(file)), file)]
            except BadIndex as error:
                return _distrust(file, str(error))
        return _accept(shard, own, layout(shard) if own and layout else None)

    remote = any(file.store.remote for file in (*shards, *folder.files))
    outcomes = fetch_each(apply, shards, remote and bool(claims or lists))
    trusted = {shard.counted_by for shard in shards}
    for shard, outcome in zip(shards, outcomes, strict=True):
        has_shrunk = isinstance(outcome, CorruptRecordError)
        if isinstance(outcome, DataError):
            (indexes.shrunk if has_shrunk else indexes.problems).append(outcome)
            for _, file, features in claims.get(shard.entry.base, []):
                # One shard that was cut must not cost the series its dtypes and shapes. Decoding checks them anyway.
                if features and (has_shrunk or file.path in trusted):
                    indexes.features[shard.number] = features
                elif features and not all(map(can_be_inferred, features.values())):
                    indexes.lost_features = outcome
        elif outcome and outcome.features:
            indexes.features[shard.number] = outcome.features
    if layout is None:
        _keep_specs(folder, [shard for shard in shards if shard.entry.base not in claims], indexes)
    return len(indexes.problems) > problems or any(outcomes)


def _keep_specs(folder: Folder, unlisted: list[Shard], indexes: Indexes) -> None:
    """Shards that were compressed or renamed after they were indexed still hold the same features."""
    present = {shard.entry.base for shard in folder.shards}
    for _, index, _ in folder.indexes if unlisted else ():
        if index and index.features:
            gone = [one for one in index.listings if one.name not in present]
            names, by_size = {plain_name(one.name) for one in gone}, defaultdict(list)
            for listing in gone:
                by_size[listing.size].append(listing)
            for shard in unlisted:
                if plain_name(shard.entry.base) in names or any(one.is_of(shard) for one in by_size[shard.size]):
                    indexes.features[shard.number] = index.features


def _claims(folder: Folder, indexes: Indexes, of_text: bool) -> dict[str, list[_Claim]]:
    """What our indexes say, by the shard's name."""
    claims, names = defaultdict(list), {shard.entry.base for shard in folder.shards}
    for file, index, flaw in folder.indexes:
        if flaw:
            # Its shards may need what only it can say. It need not stop the reading of others in the folder.
            stem = file.entry.base.removesuffix(INDEX_SUFFIX)
            is_needed = folder.given or any(name.startswith(stem) for name in names)
            if is_needed and isinstance(flaw, DataError):
                raise flaw
            indexes.problems.append(flaw if isinstance(flaw, DataError) else _distrust(file, str(flaw)))
            if is_needed:
                indexes.lost_features = indexes.problems[-1]
        elif index:
            _refuse_unfinished(index, file, names)
            listings = [one for one in index.listings if one.name in names and bool(one.layouts) == of_text]
            if index.unknown_features and listings:
                indexes.problems.append(DataError(f"{UNKNOWN_FEATURES}.", path=file.path))
                indexes.lost_features = indexes.problems[-1]
            for listing in listings:
                claims[listing.name].append(_Claim(listing, file, None if of_text else index.features))
    return claims


def _refuse_unfinished(index: Index, file: Shard, names: set[str]) -> None:
    if index.unfinished:
        series = re.compile(re.escape(index.unfinished["prefix"]) + r"-\d+-of-\d+")
        if any(map(series.fullmatch, names)):
            folder = printable(index.unfinished["folder"])
            cause = "write_shards is replacing these shards, or was killed while it did, so some are missing."
            raise DataError(f"{cause} Write them again. The others, old and new, are in {folder}.", path=file.path)


def _pair(folder: Folder) -> dict[int, Shard]:
    """An offset list belongs to the shard whose name it has. Lists given by hand may also go in order."""
    shards, ours = folder.shards, {one.file for one in folder.indexes}
    lists = [f for f in folder.files if f.entry.base.endswith(OFFSET_LIST_SUFFIXES) or (folder.given and f not in ours)]
    by_stem = {os.path.splitext(file.entry.base)[0]: file for file in lists} | {f.entry.base: f for f in lists}
    paired = {}
    for shard in shards if lists else ():
        base = shard.entry.base
        if file := by_stem.get(base) or by_stem.get(os.path.splitext(base)[0]):
            paired[shard.number] = file
    if folder.given and len(lists) == len(shards) and len(set(paired.values())) < len(shards):
        return {shard.number: file for shard, file in zip(shards, lists, strict=True)}
    return paired


def _accept(shard: Shard, claims: list[_Claim], layout: Layout | None) -> _Claim | DataError | None:
    """Count the shard by the first claim that holds, and return that. Or else say why none does."""
    if layout:  # whoever reads a table as lines has no use for its index, and has made no mistake
        claims = [claim for claim in claims if claim.listing.layouts[0]["format"] == layout["format"]]
    doubt = None
    # One that has features comes first: `write_shards` knew dtypes that the records do not show.
    for claim in sorted(claims, key=lambda claim: claim.features is None):
        if problem := _mismatch(shard, claim, layout, contested=len(claims) > 1):
            doubt = doubt or problem
            continue
        shard.count, shard.counted_by = claim.listing.records, claim.file.path
        shard.compression = shard.compression or claim.listing.compression
        if shard.compression == "none":
            shard.offsets, shard.stride = claim.listing.offsets, claim.listing.stride
        return claim
    return doubt


def _has_shrunk(shard: Shard, claim: _Claim) -> bool:
    listing = claim.listing
    if shard.size >= listing.size or not listing.records:
        return False
    # An offset list may be for the shard before its compression. A cut inside a record shows when it is read.
    return listing.tail is not None or listing.offsets is None or shard.size in listing.offsets


def _shrunk(shard: Shard, index: Shard, held: str) -> CorruptRecordError:
    if not shard.size:
        cause = f"the file is empty, but {printable(index.path)} gives it {held}. Restore it, or leave it out."
        return CorruptRecordError(cause, path=shard.path)
    cause = f"it gives {printable(shard.path)} {held}, and the file has only {shard.size}, so records may be lost."
    return CorruptRecordError(f"{cause} {RENEW}", path=index.path)


def _mismatch(shard: Shard, claim: _Claim, layout: Layout | None, contested: bool) -> DataError | None:
    listing, file, name = claim.listing, claim.file, printable(shard.path)
    if _has_shrunk(shard, claim):
        return _shrunk(shard, file, f"{listing.records} records in {listing.size} bytes")
    if listing.size != shard.size:
        cause = f"it gives {name} {listing.records} records in {listing.size} bytes, and the file has {shard.size}"
        return _distrust(file, cause)
    # Opening every shard is too slow for large data. Text is opened anyway, and has no checksums to fall back on.
    times = shard.entry.modified, file.entry.modified
    newer = times[0] is not None and times[1] is not None and times[0] > times[1] and not shard.store.remote
    if (layout or contested or newer) and not listing.is_of(shard):
        return _distrust(file, f"{name} has changed")
    if layout and layout not in listing.layouts:
        made = listing.layouts[0]
        changes = ", ".join(
            f"{key} {made.get(key)!r}, not {own!r}" for key, own in layout.items() if own != made.get(key)
        )
        cause = f"it was made with other options, which read {name} with {printable(changes)}"
        return _distrust(file, cause, "Run `torch-tfrecord index` with flags for the options that you read with.")
    return None


def _apply_tfds(folder: Folder, indexes: Indexes) -> None:
    info, features = folder.file(tfds.INFO), folder.file(tfds.FEATURES)
    assert info is not None
    try:
        formats = tfds.read_splits(info.store, info.entry)
    except DataError as error:  # the shards were named without its help
        if isinstance(error, StoreError) and not isinstance(error, Refused):
            raise  # a passing failure must not leave the ranks with different counts
        indexes.problems.append(error)
        if features:
            indexes.lost_features = error
        return
    names = {shard: shard.entry.name.removeprefix(folder.name or "").lstrip("/" + os.sep) for shard in folder.shards}
    for split in (split for splits in formats for split in splits.values()):
        members = {shard: split.counts[name] for shard, name in names.items() if name in split.counts}
        if members and folder not in indexes.tfds_folders:
            indexes.tfds_folders.append(folder)
        if features:
            indexes.tfds_features |= {shard.number: (features.store, features.entry) for shard in members}
        sizes = {names[shard]: shard.size for shard in members}
        size, frames = sum(sizes.values()), 16 * sum(split.counts.values())
        # TFDS has counted numBytes both with and without the frames. Where the files have fewer bytes, the counts
        # stay, so that reading shows which records are gone.
        if len(sizes) == len(split.counts) and split.size and size > split.size + frames:
            if any(shard.count is None for shard in members):
                cause = f"it gives the split {split.size + frames} bytes, and the files have {size}"
                indexes.problems.append(_distrust(info, cause))
            continue
        for shard, count in members.items():
            if shard.count is None and is_plausible(count, shard.size, "gzip"):
                shard.count, shard.counted_by = count, info.path
            elif count and not shard.size and shard.count is None:
                indexes.shrunk.append(_shrunk(shard, info, f"{count} records"))
