"""Index files: what they hold, how they are written and parsed, and how they are found beside the shards.

Our index is a `*.index.json` with a `Listing` for each shard, and the features' specs. The manual gives its keys.
An *offset list* is the index of DALI and of the `tfrecord` package: one shard's records, as lines of `offset length`.
"""

from __future__ import annotations

import json
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError
from torch_tfrecord.features import Features, from_json, to_json
from torch_tfrecord.index import tfds
from torch_tfrecord.storage.patterns import (
    INDEX_SUFFIX,
    OFFSET_LIST_SUFFIXES,
    Files,
    find_shards,
)
from torch_tfrecord.storage.stores import Shard, SparseOffsets, map_requests
from torch_tfrecord.storage.streams import COMPRESSIONS

# What decides where the records of a CSV or text file lie: its "format", and the options that it is read with.
TextOptions: TypeAlias = dict[str, Any]

FORMAT = "torch_tfrecord.index"
VERSION = 1
MAX_INDEX_BYTES = 2**27
FRAME_BYTES = 16  # what TFRecord adds to each record: its length and two checksums
UNKNOWN_FEATURES = "this release cannot read the features in this index. Upgrade torch_tfrecord"
_MAX_OFFSETS = 2**20
_KEYS = "name", "size", "records", "compression", "tail", "stride", "offsets"  # of a plain shard's listing
_SUFFIXES = (INDEX_SUFFIX, tfds.LABELS_SUFFIX, *OFFSET_LIST_SUFFIXES)  # of the files that may describe shards
_FINGERPRINT_BYTES = 2**16  # from each of three places in a text file


class BadIndex(ValueError):
    """A file is damaged or unreadable, and so cannot be the index of any shard."""


@dataclass(slots=True)
class Listing:
    """What an index says about one shard."""

    name: str  # the shard's base name
    size: int
    records: int
    compression: str
    tail: str | None  # the shard's `_fingerprint`. An offset list has none.
    stride: int
    offsets: Array | None  # of every `stride`-th record. None if the shard is compressed or recoded.
    text_options: tuple[TextOptions, ...] = ()  # each way of reading under which this listing holds. TFRecord has none.

    @property
    def is_text(self) -> bool:
        return bool(self.text_options)

    def is_of(self, shard: Shard) -> bool:
        """Whether a shard of the right size still has the content that was indexed, judging by a few of its bytes."""
        return self.tail is None or self.tail == _fingerprint(shard, self.is_text)


class Index(NamedTuple):
    """The content of one of our index files."""

    listings: list[Listing]
    features: Features | None = None
    # While `write_shards` replaces a series: its "prefix", and the "folder" that holds the old and the new shards.
    unfinished: dict[str, str] | None = None
    unknown_features: bool = False  # it has features that this release cannot parse
    class_names: dict[str, list[str]] | None = None  # by feature


class IndexFile(NamedTuple):
    """A file that was loaded as an index. With neither `content` nor a `flaw`, it is another program's JSON."""

    file: Shard
    content: Index | None
    flaw: BadIndex | DataError | None = None  # `BadIndex` if it is damaged, and `DataError` if it is of a later version

    @property
    def listings(self) -> list[Listing]:
        return self.content.listings if self.content else []


def listing_of(shard: Shard, found: SparseOffsets, options: TextOptions) -> Listing:
    """Make the listing of a shard that has been read to its end. `options` is empty for TFRecord."""
    compression = shard.compression or "none"
    offsets = found.offsets() if compression == "none" else None
    tail, text_options = _fingerprint(shard, bool(options)), (options,) if options else ()
    return Listing(shard.entry.base, shard.size, found.count, compression, tail, found.stride, offsets, text_options)


def _fingerprint(shard: Shard, is_text: bool) -> str:
    """A TFRecord shard ends with a checksum, which serves. For text we checksum the start, the middle and the end."""
    if not is_text:
        return shard.tail()
    size = _FINGERPRINT_BYTES
    if shard.size <= 3 * size:
        return f"{zlib.crc32(shard.head(shard.size)):08x}"
    starts = 0, (shard.size - size) // 2, shard.size - size
    data = b"".join(shard.store.read_all(shard.entry.name, start, start + size) for start in starts)
    return f"{zlib.crc32(data):08x}"


def dump_index(index: Index) -> bytes:
    """Return the file's bytes. Offsets are thinned to about one per MiB, or a thousand in all if that is more."""
    records = sum(listing.records for listing in index.listings)
    size = sum(listing.size for listing in index.listings)
    records_per_mib = records * 2**20 // max(size, 1)
    spacing = max(min(records_per_mib, records // 512), 2 * records // _MAX_OFFSETS, 1)
    stride = 1 << spacing.bit_length() - 1  # rounded down to a power of two
    features = {name: to_json(spec) for name, spec in index.features.items()} if index.features else None
    shards = [_dump_listing(listing, stride) for listing in index.listings]
    stored: dict[str, Any] = {"format": FORMAT, "version": VERSION, "features": features, "shards": shards}
    if index.class_names:
        stored["class_names"] = index.class_names
    if index.unfinished:
        stored["unfinished"] = index.unfinished
    return json.dumps(stored, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def _dump_listing(listing: Listing, least_stride: int) -> dict[str, Any]:
    stored = {key: getattr(listing, key) for key in ("name", "size", "records", "compression", "tail")}
    if listing.offsets is not None:
        step = max(least_stride // listing.stride, 1)
        stored |= {"stride": listing.stride * step, "offsets": listing.offsets[::step].tolist()}
    if listing.is_text:
        stored["layouts"] = listing.text_options
    return stored


def load_index(file: Shard) -> IndexFile:
    """Read and parse a file that may be one of our indexes. Only a failure of the store raises."""
    try:
        return IndexFile(file, parse_index(read_whole(file), file.path))
    except OSError:  # going on without the index after a passing failure would leave the ranks with different counts
        raise
    except (BadIndex, DataError) as flaw:
        return IndexFile(file, None, flaw)


def read_whole(file: Shard) -> bytes:
    """Return the bytes of an index or metadata file. Raises `BadIndex` if it is too large, gone or forbidden."""
    if file.size > MAX_INDEX_BYTES:
        raise BadIndex(f"it is larger than {MAX_INDEX_BYTES >> 20} MiB")
    try:
        return file.head(file.size)
    except (PermissionError, FileNotFoundError) as error:
        raise BadIndex(f"it cannot be opened ({error.strerror or 'it is gone'})") from None


def parse_index(data: bytes, path: str) -> Index | None:
    """Return None for another program's JSON. Raises `BadIndex` for damage, and `DataError` for a later version."""
    try:
        stored = json.loads(data)
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            return None
        if _whole_number(stored["version"], 1) > VERSION:
            cause = f"the index has version {stored['version']}, and this release reads up to {VERSION}."
            raise DataError(f"{cause} Upgrade torch_tfrecord.", path=path)
        features = _parse_features(stored["features"] or {})
        unfinished = stored.get("unfinished") and {key: str(stored["unfinished"][key]) for key in ("prefix", "folder")}
        # Release 1.1 listed text, bzip2, xz and zstd shards under "other_shards", to hide them from release 1.0.
        shards = *stored["shards"], *stored.get("other_shards", ())
        listings = _parse_plain_listings(shards) or list(map(_parse_listing, shards))
        classes = {name: list(map(str, names)) for name, names in stored.get("class_names", {}).items()}
        return Index(listings, features or None, unfinished or None, features is None, classes or None)
    except DataError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise BadIndex(f"it is damaged ({type(error).__name__}: {error})") from None


def _parse_features(stored: dict[str, Any]) -> Features | None:
    """Return None if any spec has a type, field or value that this release does not know."""
    try:
        return {name: from_json(spec) for name, spec in stored.items()}
    except (ValueError, KeyError, TypeError):
        return None


def _parse_plain_listings(stored: Sequence[dict[str, Any]]) -> list[Listing] | None:
    """Parse all at once, which is quicker, if each is a sound listing of an uncompressed TFRecord shard with records.

    Otherwise return None. `_parse_listing` takes all the other kinds, and names any flaw.
    """
    try:
        names, sizes, counts, compressions, tails, strides, lists = ([one[key] for one in stored] for key in _KEYS)
        flat = list(chain.from_iterable(lists))
        if (
            set(map(len, stored)) != {len(_KEYS)}
            or set(compressions) != {"none"}
            or set(map(type, chain(names, tails))) != {str}
            or set(map(type, chain(sizes, counts, strides, flat))) != {int}
        ):
            return None
        size, count, stride, length = numbers = np.array([sizes, counts, strides, list(map(len, lists))], np.int64)
        offsets = np.array(flat, np.int64)
    except (LookupError, TypeError, OverflowError):
        return None
    if numbers.min() < 1 or numbers.max() >= 2**62 or (count > size // FRAME_BYTES).any():
        return None
    stops = np.cumsum(length)
    starts, following = stops - length, np.roll(offsets, -1)
    following[stops - 1] = size
    if (length != -(-count // stride)).any() or offsets[starts].any() or (offsets >= following).any():
        return None
    parts = (offsets[start:stop] for start, stop in zip(starts.tolist(), stops.tolist(), strict=True))
    return list(map(Listing, names, sizes, counts, compressions, tails, strides, parts))


def _parse_listing(stored: dict[str, Any]) -> Listing:
    size, records = _whole_number(stored["size"], 0), _whole_number(stored["records"], 0)
    compression = stored["compression"]
    if not isinstance(stored["name"], str) or compression not in COMPRESSIONS:
        raise ValueError("a shard has no name or no known compression")
    text_options = tuple(stored.get("layouts", ()))
    if not all(isinstance(options["format"], str) for options in text_options):
        raise ValueError('an entry of "layouts" has no format')
    is_text = bool(text_options)
    if not is_plausible(records, size, compression, is_text):
        raise ValueError(f"{records} records cannot make {size} bytes")
    stride, offsets = 1, None
    if compression == "none" and (not is_text or "offsets" in stored):
        stride, offsets = _whole_number(stored["stride"], 1), np.array(stored["offsets"], np.int64)
        starts_well = not records or offsets[0] == 0 or (is_text and offsets[0] > 0)  # text may have a header
        if offsets.shape != (-(-records // stride),) or not (starts_well and _ascend(stored["offsets"], size)):
            raise ValueError("the offsets do not suit the count and size")
    return Listing(stored["name"], size, records, compression, str(stored["tail"]), stride, offsets, text_options)


def _whole_number(value: Any, least: int) -> int:
    if type(value) is not int or not least <= value < 2**62:
        raise ValueError(f"{value!r} is not a whole number from {least} up")
    return value


def _ascend(offsets: Sequence[int], size: int) -> bool:
    return all(map(int.__lt__, offsets, [*offsets[1:], size]))


def is_plausible(records: int, size: int, compression: str, is_text: bool = False) -> bool:
    """Whether a shard of this size can hold this many records. Deflate shrinks data at most 1,032 times."""
    most_bytes = size * {"none": 1, "gzip": 1032, "zlib": 1032}.get(compression, 2**32)
    if is_text:  # it may be all header, and so have no records whatever its size
        return records <= most_bytes
    return records * FRAME_BYTES <= most_bytes and (records > 0 or size <= (0 if compression == "none" else 512))


def parse_offset_list(data: bytes) -> Listing:
    """Parse lines of `offset length`, which must cover an uncompressed shard from its first byte, with no gaps."""
    try:
        offsets, lengths = np.array(data.split(), np.int64).reshape(-1, 2).T
    except (ValueError, OverflowError):
        raise BadIndex("it is not lines of an offset and a length") from None
    ends = np.cumsum(lengths)
    if ((lengths < FRAME_BYTES) | (lengths > 2**40) | (ends - lengths != offsets)).any():
        raise BadIndex("its records do not follow one another from byte 0")
    return Listing("", int(ends[-1]) if len(ends) else 0, len(offsets), "none", None, 1, offsets.copy())


@dataclass(eq=False)
class Folder:
    """Shards, and the files that may describe them: those of one folder, or else all shards and the user's `index=`."""

    name: str | None  # as the shards' store spells it, or None for `index=`
    shards: list[Shard]
    files: list[Shard]  # indexes, offset lists and TFDS metadata
    indexes: list[IndexFile] = field(default_factory=list)  # those of `files` that may be our indexes, once loaded

    @property
    def given(self) -> bool:
        """Whether the files were given as `index=`."""
        return self.name is None

    def file(self, base: str) -> Shard | None:
        return next((file for file in self.files if file.entry.base == base), None)


def find_folders(shards: list[Shard], of_tfds: bool = False) -> list[Folder]:
    """List the folders that the shards lie in. With `of_tfds`, list the TFDS folders above those."""
    members: dict[tuple[str, str, str], list[Shard]] = defaultdict(list)
    for (store, name), group in groupby(shards, attrgetter("store", "tfds_folder" if of_tfds else "entry.folder")):
        if name is not None:
            members[name, store.origin, store.url(name)].extend(group)
    folders = [Folder(name, inside, []) for (name, *_), inside in members.items()]
    map_requests(_list_files, folders, any(folder.shards[0].store.remote for folder in folders))
    return folders


def _list_files(folder: Folder) -> None:
    def wanted(base: str) -> bool:
        return (base.endswith(_SUFFIXES) and base[0] != ".") or base in (tfds.INFO, tfds.FEATURES)

    store = folder.shards[0].store
    try:
        entries = store.children(folder.name or "", wanted)
    except (PermissionError, FileNotFoundError):  # reading a file does not need the right to list its folder
        return
    files = (entry for entry in sorted(entries) if not (entry.is_folder or entry.flaw))
    folder.files = [Shard(store, entry, store.path(entry.name)) for entry in files]


def with_indexes(folders: list[Folder], index: Files | None, storage_options: dict[str, Any] | None) -> list[Folder]:
    """Return the folders with their indexes loaded. If `index` is given, return one `Folder` for it instead."""
    if index is not None:
        shards = sorted((shard for folder in folders for shard in folder.shards), key=lambda shard: shard.number)
        folders = [Folder(None, shards, find_shards(index, storage_options, lambda base: base.startswith(".")))]
    suffix = INDEX_SUFFIX if index is None else ".json"
    folder_of = {file: folder for folder in folders for file in folder.files if file.entry.base.endswith(suffix)}
    for loaded in load_indexes(list(folder_of)):
        folder_of[loaded.file].indexes.append(loaded)
    return folders


def load_indexes(files: list[Shard]) -> list[IndexFile]:
    return map_requests(load_index, files, any(file.store.remote for file in files))
