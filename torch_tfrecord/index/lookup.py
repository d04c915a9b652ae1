"""Takes the shards' counts, offsets and features from the files that describe them, where those can be trusted.

Our own index comes first, then an offset list, then TFDS's metadata. A file that does not match its shard is ignored
with a warning, unless it shows that records have been lost, which is an error. So is a shard that an index lists, and
that should have been found and was not.
"""

from __future__ import annotations

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch_tfrecord.errors import CorruptRecordError, DataError, FeatureError, MissingShardError, printable
from torch_tfrecord.features import Features, can_be_inferred
from torch_tfrecord.features.stored import merge_features
from torch_tfrecord.index import tfds
from torch_tfrecord.index.files import (
    FRAME_BYTES,
    UNKNOWN_FEATURES,
    BadIndex,
    Folder,
    Index,
    Listing,
    TextOptions,
    find_folders,
    is_plausible,
    load_indexes,
    parse_offset_list,
    read_whole,
    with_indexes,
)
from torch_tfrecord.storage.patterns import (
    HOW_TO_LEAVE_OUT,
    INDEX_SUFFIX,
    OFFSET_LIST_SUFFIXES,
    Files,
    plain_name,
    series_of,
)
from torch_tfrecord.storage.stores import Entry, Refused, Shard, Store, StoreError, map_requests

RENEW = "Run `torch-tfrecord index` on the shards, or restore them if they should not have changed."


class _Claim(NamedTuple):
    """What one index file says about one shard."""

    listing: Listing
    file: Shard
    features: Features | None = None


@dataclass
class Indexes:
    """All that `read_indexes` has learned, besides the counts and offsets that it sets on the shards."""

    folders: list[Folder] = field(default_factory=list)  # the shards' folders, with their indexes
    features: dict[int, Features] = field(default_factory=dict)  # from our index, by shard number
    tfds_folders: list[Folder] = field(default_factory=list)  # those whose metadata lists any of the shards
    tfds_features: dict[int, tuple[Store, Entry]] = field(default_factory=dict)  # features.json, by shard number
    problems: list[DataError] = field(default_factory=list)  # files that were ignored, which costs only their counts
    missing: list[DataError] = field(default_factory=list)  # shards that an index lists, and that are gone
    shrunk: list[DataError] = field(default_factory=list)  # shards that have lost records since they were indexed
    lost_features: DataError | None = None  # why stored specs cannot be used, if the records alone do not show them

    def check(self, skip_errors: bool = False, needs_features: bool = False) -> None:
        """Raise if records are lost, or specs are lost and `needs_features`. Warn of the other problems.

        With `skip_errors`, a shard that has shrunk only warns, since the user has asked for whatever is left.
        """
        if self.missing:
            raise self.missing[0]
        if self.shrunk and not skip_errors:
            raise CorruptRecordError(self.shrunk[0].cause, path=self.shrunk[0].path, skippable=True)
        if needs_features and (lost := self.lost_features):
            cause = f"{lost.cause} Or pass features=, since without its specs arrays would come flat or as bytes."
            raise FeatureError(cause, path=lost.path)
        for kind, found in ("Skipped: ", self.shrunk), ("", self.problems):
            if found:
                more = f" ({len(found) - 1} more like this.)" if len(found) > 1 else ""
                warnings.warn(f"{kind}{found[0]}{more}", stacklevel=2)

    def merged_features(self, shards: list[Shard]) -> tuple[Features, list[str]] | None:
        """Return `merge_features` of these shards' stored specs, or None if a shard with records has none."""
        found = [self.features.get(shard.number) for shard in shards if shard.size and shard.count != 0]
        parts = {id(features): features for features in found if features}
        return merge_features(list(parts.values())) if found and all(found) else None


def read_indexes(
    shards: list[Shard],
    index: Files | None,
    storage_options: dict[str, Any] | None,
    options_of: Callable[[Shard], TextOptions] | None = None,
) -> Indexes:
    """Set the shards' counts and offsets from the `index` files, or else from the files in their own folders.

    For CSV and text, pass `options_of`. It gives the options that a shard is read with, which decide its records.
    """
    is_text = options_of is not None
    folders = find_folders(shards)
    indexes = Indexes(with_indexes(folders, index, storage_options))
    for folder in indexes.folders:
        if not _apply_indexes(folder, indexes, options_of) and folder.given:
            cause = "index= lists none of the shards. Run `torch-tfrecord index` on them, or leave index= out."
            raise DataError(cause, path=folder.files[0].path)
    indexes.missing += _missing_shards(shards, indexes.folders, is_text)
    if not is_text:
        for folder in folders + find_folders(shards, of_tfds=True):
            if info := folder.file(tfds.INFO):
                _apply_tfds(folder, info, indexes)
    return indexes


def _apply_indexes(folder: Folder, indexes: Indexes, options_of: Callable[[Shard], TextOptions] | None) -> bool:
    """Apply one folder's indexes and offset lists. Returns whether any of them was used, or gave a problem."""
    if not options_of and _apply_exact_index(folder, indexes):
        return True
    problems_before, shards, is_text = len(indexes.problems), folder.shards, options_of is not None
    claims = _collect_claims(folder, indexes, is_text)
    offset_lists = {} if is_text else _pair_offset_lists(folder)

    def apply(shard: Shard) -> _Claim | DataError | None:
        candidates = claims.get(shard.entry.base, [])
        if not candidates and (file := offset_lists.get(shard.number)):
            try:
                candidates = [_Claim(parse_offset_list(read_whole(file)), file)]
            except BadIndex as error:
                return _ignored(file, str(error))
        return _accept(shard, candidates, options_of(shard) if candidates and options_of else None)

    remote = any(file.store.remote for file in (*shards, *folder.files))
    outcomes = map_requests(apply, shards, remote and bool(claims or offset_lists))
    trusted = {shard.counted_by for shard in shards}
    for shard, outcome in zip(shards, outcomes, strict=True):
        if isinstance(outcome, DataError):
            has_shrunk = isinstance(outcome, CorruptRecordError)
            (indexes.shrunk if has_shrunk else indexes.problems).append(outcome)
            for _, file, features in claims.get(shard.entry.base, []):
                # One shard that was cut must not cost the series its dtypes and shapes. Decoding checks them anyway.
                if features and (has_shrunk or file.path in trusted):
                    indexes.features[shard.number] = features
                elif features and not all(map(can_be_inferred, features.values())):
                    indexes.lost_features = outcome
        elif outcome and outcome.features:
            indexes.features[shard.number] = outcome.features
    if not is_text:
        _keep_features(folder, [shard for shard in shards if shard.entry.base not in claims], indexes)
    return len(indexes.problems) > problems_before or any(outcomes)


def _apply_exact_index(folder: Folder, indexes: Indexes) -> bool:
    """A quick way for the usual case: one sound index lists just these TFRecord shards, in order, and none has changed.

    Returns False, and does nothing, in any other case.
    """
    if len(folder.indexes) != 1 or folder.given:
        return False
    file, index, _ = folder.indexes[0]
    if not index or index.unfinished or index.unknown_features or len(index.listings) != len(folder.shards):
        return False
    indexed = file.entry.modified or 0
    for shard, listing in zip(folder.shards, index.listings, strict=True):
        entry = shard.entry
        is_newer = (entry.modified or 0) > indexed
        if entry.base != listing.name or entry.size != listing.size or listing.text_options or is_newer:
            return False
    if len({listing.name for listing in index.listings}) < len(index.listings):
        return False
    for shard, listing in zip(folder.shards, index.listings, strict=True):
        _count(shard, listing, file)
    if index.features:
        indexes.features |= {shard.number: index.features for shard in folder.shards}
    return True


def _keep_features(folder: Folder, unlisted: list[Shard], indexes: Indexes) -> None:
    """Give shards that were compressed or renamed after they were indexed the features of their old listings."""
    if not unlisted:
        return
    present = {shard.entry.base for shard in folder.shards}
    for _, index, _ in folder.indexes:
        if not (index and index.features):
            continue
        old_names, by_size = set(), defaultdict(list)
        for listing in index.listings:
            if listing.name not in present:
                old_names.add(plain_name(listing.name))
                by_size[listing.size].append(listing)
        for shard in unlisted:
            if plain_name(shard.entry.base) in old_names or any(old.is_of(shard) for old in by_size[shard.size]):
                indexes.features[shard.number] = index.features


def _collect_claims(folder: Folder, indexes: Indexes, of_text: bool) -> dict[str, list[_Claim]]:
    """Return what our indexes say about the folder's shards, by base name. Flawed indexes are noted in `indexes`."""
    claims, names = defaultdict(list), {shard.entry.base for shard in folder.shards}
    for file, index, flaw in folder.indexes:
        if flaw:
            # Shards with this index's prefix may need specs that only it has. Other shards can do without it.
            stem = file.entry.base.removesuffix(INDEX_SUFFIX)
            is_needed = folder.given or any(name.startswith(stem) for name in names)
            if is_needed and isinstance(flaw, DataError):
                raise flaw
            indexes.problems.append(flaw if isinstance(flaw, DataError) else _ignored(file, str(flaw)))
            if is_needed:
                indexes.lost_features = indexes.problems[-1]
        elif index:
            _refuse_unfinished(index, file, names)
            listings = [listing for listing in index.listings if listing.name in names and listing.is_text == of_text]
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


def _pair_offset_lists(folder: Folder) -> dict[int, Shard]:
    """Return the offset list of each shard that has one, by shard number.

    A list belongs to the shard whose name it has. If the names in `index=` do not all match, but there is one list for
    each shard, they are paired in order.
    """
    shards, ours = folder.shards, {index.file for index in folder.indexes}
    lists = [
        file
        for file in folder.files
        if file.entry.base.endswith(OFFSET_LIST_SUFFIXES) or (folder.given and file not in ours)
    ]
    if not lists:
        return {}
    by_name = {os.path.splitext(file.entry.base)[0]: file for file in lists} | {file.entry.base: file for file in lists}
    paired = {}
    for shard in shards:
        base = shard.entry.base
        if file := by_name.get(base) or by_name.get(os.path.splitext(base)[0]):
            paired[shard.number] = file
    if folder.given and len(lists) == len(shards) and len(set(paired.values())) < len(shards):
        return {shard.number: file for shard, file in zip(shards, lists, strict=True)}
    return paired


def _accept(shard: Shard, claims: list[_Claim], options: TextOptions | None) -> _Claim | DataError | None:
    """Count the shard by the first claim that holds, and return that claim. If all fail, return the first's error."""
    if options:  # reading a CSV file as lines is no mistake, so its index is passed over in silence
        claims = [claim for claim in claims if claim.listing.text_options[0]["format"] == options["format"]]
    doubt = None
    # A claim with features comes first, since `write_shards` knew dtypes that the records do not show.
    contested = len(claims) > 1
    for claim in sorted(claims, key=lambda claim: claim.features is None) if contested else claims:
        if problem := _mismatch(shard, claim, options, contested):
            doubt = doubt or problem
            continue
        _count(shard, claim.listing, claim.file)
        return claim
    return doubt


def _count(shard: Shard, listing: Listing, file: Shard) -> None:
    shard.count, shard.counted_by = listing.records, file.path
    shard.compression = shard.compression or listing.compression
    if shard.compression == "none":
        shard.offsets, shard.stride = listing.offsets, listing.stride


def _mismatch(shard: Shard, claim: _Claim, options: TextOptions | None, contested: bool) -> DataError | None:
    """Return why the claim does not hold for the shard, or None if it does. `contested`: there are other claims."""
    listing, file = claim.listing, claim.file
    if listing.size != shard.entry.size:
        held = f"{listing.records} records in {listing.size} bytes"
        if _has_shrunk(shard, listing):
            return _shrunk(shard, file, held)
        return _ignored(file, f"it gives {printable(shard.path)} {held}, and the file has {shard.size}")
    # Opening every shard is too slow for large data, so a fingerprint is compared only where there is doubt. Text is
    # opened anyway, and has no checksums to fall back on.
    written, indexed = shard.entry.modified, file.entry.modified
    is_newer = written is not None and indexed is not None and written > indexed and not shard.store.remote
    if (options or contested or is_newer) and not listing.is_of(shard):
        return _ignored(file, f"{printable(shard.path)} has changed")
    if options and options not in listing.text_options:
        stored = listing.text_options[0]
        changes = ", ".join(
            f"{key} {stored.get(key)!r}, not {value!r}" for key, value in options.items() if value != stored.get(key)
        )
        cause = f"it was made with other options, which read {printable(shard.path)} with {printable(changes)}"
        return _ignored(file, cause, "Run `torch-tfrecord index` with flags for the options that you read with.")
    return None


def _has_shrunk(shard: Shard, listing: Listing) -> bool:
    if shard.size >= listing.size or not listing.records:
        return False
    # An offset list may describe the shard before it was compressed. So it shows a loss only if the shard ends just
    # where a record should start. A cut inside a record shows when that is read.
    return listing.tail is not None or listing.offsets is None or shard.size in listing.offsets


def _apply_tfds(folder: Folder, info: Shard, indexes: Indexes) -> None:
    """Take the counts that are still unknown from a TFDS folder's dataset_info.json, and note its features.json."""
    features = folder.file(tfds.FEATURES)
    try:
        formats = tfds.read_splits(info.store, info.entry)
    except DataError as error:  # the shards were found without this file, so they can be read without it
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
        size, frames = sum(sizes.values()), FRAME_BYTES * sum(split.counts.values())
        # TFDS has counted numBytes both with and without the frames, so the larger sum is allowed. If the files have
        # fewer bytes, the counts are kept, so that reading shows which records are gone.
        if len(sizes) == len(split.counts) and split.size and size > split.size + frames:
            if any(shard.count is None for shard in members):
                cause = f"it gives the split {split.size + frames} bytes, and the files have {size}"
                indexes.problems.append(_ignored(info, cause))
            continue
        for shard, count in members.items():
            if shard.count is None and is_plausible(count, shard.size, "gzip"):
                shard.count, shard.counted_by = count, info.path
            elif count and not shard.size and shard.count is None:
                indexes.shrunk.append(_shrunk(shard, info, f"{count} records"))


def _ignored(file: Shard, cause: str, fix: str = RENEW) -> DataError:
    return DataError(f"this index is ignored, because {cause}. {fix}", path=file.path)


def _shrunk(shard: Shard, index: Shard, held: str) -> CorruptRecordError:
    if not shard.size:
        cause = f"the file is empty, but {printable(index.path)} gives it {held}. Restore it, or leave it out."
        return CorruptRecordError(cause, path=shard.path)
    cause = f"it gives {printable(shard.path)} {held}, and the file has only {shard.size}, so records may be lost."
    return CorruptRecordError(f"{cause} {RENEW}", path=index.path)


def _missing_shards(shards: list[Shard], folders: list[Folder], of_text: bool) -> Iterator[DataError]:
    """Yield an error for each shard that an index lists, and that the dataset should have but lacks.

    A listed shard that is not in the index's folder is no error in four cases:

    1. The user's patterns would not have matched it (`_would_be_found`).
    2. The file is there, and was left out on purpose (`_absent`).
    3. The whole index is left over from other data (`_absent`).
    4. The shard has moved to another of the dataset's folders (here).
    """
    if not folders[0].given:  # a searched folder may have lost all its shards
        lone = load_indexes(list(shards[0].lone_indexes))
        folders = folders + [Folder(os.path.dirname(index.file.entry.name), [], [], [index]) for index in lone]
    absent = {folder: found for folder in folders if (found := list(_absent(folder, shards, of_text)))}
    if not absent:
        return
    # A moved shard has no index in its new folder, or one that lacks shards too, as when each disk has a copy of it.
    may_have_moved = defaultdict(list)
    for folder in folders:
        for shard in folder.shards:
            if folder in absent or not shard.counted_by:
                may_have_moved[shard.entry.base].append(shard)
    for found in absent.values():
        for listing, error in found:
            if not any(_describes(listing, shard) for shard in may_have_moved[listing.name]):
                yield error


def _absent(folder: Folder, shards: list[Shard], of_text: bool) -> Iterator[tuple[Listing, DataError]]:
    """Yield each listing whose shard should be in this folder and is not, with its error. `shards` is the dataset's."""
    present = {shard.entry.base for shard in folder.shards}
    if all(listing.name in present for index in folder.indexes for listing in index.listings):
        return
    present |= {name.rpartition(".")[0] for name in present}  # after `gzip a`, the file a.gz stands for a
    neighbours = _neighbours(folder)
    for index in folder.indexes:
        listed = {listing.name: listing for listing in index.listings if listing.is_text == of_text}
        lacking = [name for name in listed if name not in present and plain_name(name) not in present]
        wanted = {
            name: neighbour
            for name in lacking
            for neighbour in neighbours.get(_family(name) if folder.given else "", ())
            if _would_be_found(name, neighbour, listed)
        }
        if not wanted:
            continue
        first, neighbour = next(iter(wanted.items()))
        left_out = neighbour.store.readable_children(os.path.dirname(neighbour.entry.name), listed.__contains__)
        if left_out or len(lacking) < len(listed):  # some of the index's shards still exist
            output = f" --output {printable(index.file.path)}" if folder.given else ""
            fix = f" If it is gone for good, run `torch-tfrecord index --allow-missing{output}` on the others."
            if series_of(first):  # a new index would not help, since the names would still show the gap
                fix = ""
        elif _is_lost_part(first, neighbour, folder, shards):
            fix = " If it is gone for good, delete that index."
        else:  # the index is left over from other data
            continue
        for name in sorted(wanted.keys() - {entry.base for entry in left_out}):
            cause = f"this shard is missing: {printable(index.file.path)} lists it with {listed[name].records} records."
            path = wanted[name].beside(name)
            yield listed[name], MissingShardError(f"{cause} Restore it. {HOW_TO_LEAVE_OUT}{fix}", path=path)


def _neighbours(folder: Folder) -> dict[str, list[Shard]]:
    """Return one file for each way in which the folder's files were found, to ask what else that would have found.

    An `index=` may cover other folders too, so there a file speaks only for names of its `_family`, which is the key.
    Otherwise all are under the key "".
    """
    found: dict[str, dict[object, Shard]] = defaultdict(dict)
    for file in folder.shards or [folder.indexes[0].file]:
        found[_family(file.entry.base) if folder.given else ""][file.patterns, file.unnamed] = file
    return {family: list(files.values()) for family, files in found.items()}


def _would_be_found(name: str, neighbour: Shard, listed: dict[str, Listing]) -> bool:
    """Whether a file called `name` would have been found along with `neighbour`.

    If a command was passed every listed file that exists, we take it that a shell expanded a glob for all of them.
    """
    return neighbour.matches(name) or (neighbour.unnamed is not None and neighbour.unnamed.isdisjoint(listed))


def _is_lost_part(name: str, neighbour: Shard, folder: Folder, shards: list[Shard]) -> bool:
    """For an index whose shards are all gone: whether `name` was a part of this dataset, as `part1-*` beside `part0-*`.

    It was not if another series has taken its prefix, or if the user has left out other files of its family.
    """
    family, series = _family(name), series_of(name)
    if series and any(shard.entry.base.startswith(series.stem) for shard in folder.shards):
        return False
    if family in map(_family, neighbour.unnamed or ()):
        return False
    return any(_family(shard.entry.base) == family for shard in shards)


def _family(name: str) -> str:
    """Return what names share that differ only in their numbers: "part0-0" for "part12-003"."""
    return re.sub(r"\d+", "0", name)


def _describes(listing: Listing, shard: Shard) -> bool:
    return shard.size == listing.size and listing.is_of(shard)


def one_index_lists(folders: list[Folder], shards: list[Shard]) -> bool:
    """Whether one index lists all these shards, as they are or under their names before they were compressed."""

    def has(listed: dict[str, Listing], shard: Shard) -> bool:
        base = shard.entry.base
        return _describes(listed[base], shard) if base in listed else plain_name(base) in listed

    for folder in folders:
        for index in folder.indexes:
            listed = {listing.name: listing for listing in index.listings}
            if index.content and all(has(listed, shard) for shard in shards):
                return True
    return False
