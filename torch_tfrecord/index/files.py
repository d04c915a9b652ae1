"""Index files: our `*.index.json`, and the `offset length` lists of DALI and the `tfrecord` package."""

from __future__ import annotations

import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError
from torch_tfrecord.features import Features, from_json, to_json
from torch_tfrecord.storage.compression import COMPRESSIONS
from torch_tfrecord.storage.shard import Shard, SparseOffsets

FORMAT = "torch_tfrecord.index"
VERSION = 1
UNKNOWN_FEATURES = "this release cannot read the features in this index. Upgrade torch_tfrecord"
_FRAME_BYTES = 16
_MAX_OFFSETS = 2**20
_WINDOW = 2**16
# Release 1.0.0 passes over keys that it does not know, so what it could not read is listed apart from "shards".
_OTHERS = "other_shards"
_FIRST_COMPRESSIONS = ("none", "gzip", "zlib")

Layout: TypeAlias = dict[str, Any]  # of a text file: its "format", and what else decides where its records lie


class BadIndex(ValueError):
    """The file cannot be an index of any shard."""


@dataclass(slots=True)
class Listing:
    """What an index says about one shard."""

    name: str
    size: int
    records: int
    compression: str
    tail: str | None  # see `_mark`
    stride: int
    offsets: Array | None  # None if compressed or recoded
    layouts: tuple[Layout, ...] = ()  # under which this holds. TFRecord needs none.

    def is_of(self, shard: Shard) -> bool:
        """Whether a shard of the right size still has the content that was indexed, as far as a glance tells."""
        return self.tail is None or self.tail == _mark(shard, bool(self.layouts))


def _mark(shard: Shard, is_text: bool) -> str:
    """A TFRecord shard ends with a checksum. Text has none, so its start, middle and end get one."""
    if not is_text:
        return shard.tail()
    if shard.size <= 3 * _WINDOW:
        return f"{zlib.crc32(shard.head(shard.size)):08x}"
    starts = 0, (shard.size - _WINDOW) // 2, shard.size - _WINDOW
    return f"{zlib.crc32(b''.join(shard.store.read_all(shard.entry.name, at, at + _WINDOW) for at in starts)):08x}"


def listing_of(shard: Shard, found: SparseOffsets, layout: Layout | None = None) -> Listing:
    """For a shard whose compression is known, and whose records have all been seen."""
    compression, layouts = shard.compression or "none", (layout,) if layout else ()
    offsets, mark = found.offsets() if compression == "none" else None, _mark(shard, bool(layout))
    return Listing(shard.entry.base, shard.size, found.count, compression, mark, found.stride, offsets, layouts)


class Index(NamedTuple):
    listings: list[Listing]
    features: Features | None = None
    unfinished: dict[str, str] | None = None  # the `prefix` being replaced, and the `folder` with both versions
    unknown_features: bool = False  # it has features that this release cannot parse
    class_names: dict[str, list[str]] | None = None  # by feature


def dump_index(index: Index) -> bytes:
    """The file's bytes. Offsets are thinned to about one per MiB, or a thousand in all if that is more."""
    records = sum(listing.records for listing in index.listings)
    size = sum(listing.size for listing in index.listings)
    spacing = max(min(records * 2**20 // max(size, 1), records // 512), 2 * records // _MAX_OFFSETS, 1)
    features = {name: to_json(spec) for name, spec in index.features.items()} if index.features else None
    stored: dict[str, Any] = {"format": FORMAT, "version": VERSION, "features": features, "shards": []}
    for listing in index.listings:
        factor = max((1 << spacing.bit_length() - 1) // listing.stride, 1)
        shard = {key: getattr(listing, key) for key in ("name", "size", "records", "compression", "tail")}
        if listing.offsets is not None:
            shard |= {"stride": listing.stride * factor, "offsets": listing.offsets[::factor].tolist()}
        if listing.layouts:
            shard["layouts"] = listing.layouts
        is_new = listing.layouts or listing.compression not in _FIRST_COMPRESSIONS
        stored.setdefault(_OTHERS if is_new else "shards", []).append(shard)
    if index.class_names:
        stored["class_names"] = index.class_names
    if index.unfinished:
        stored["unfinished"] = index.unfinished
    return json.dumps(stored, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def parse_index(data: bytes, path: str) -> Index | None:
    """None for another program's JSON. Raises `BadIndex` if it is damaged, and `DataError` if it is newer."""
    try:
        stored = json.loads(data)
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            return None
        if _whole(stored["version"], 1) > VERSION:
            cause = f"the index has version {stored['version']}, and this release reads up to {VERSION}."
            raise DataError(f"{cause} Upgrade torch_tfrecord.", path=path)
        features = _features(stored["features"] or {})
        unfinished = stored.get("unfinished") and {key: str(stored["unfinished"][key]) for key in ("prefix", "folder")}
        listings = [_listing(shard) for shard in (*stored["shards"], *stored.get(_OTHERS, ()))]
        classes = {name: list(map(str, names)) for name, names in stored.get("class_names", {}).items()}
        return Index(listings, features or None, unfinished or None, features is None, classes or None)
    except DataError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise BadIndex(f"it is damaged ({type(error).__name__}: {error})") from None


def _features(stored: dict[str, Any]) -> Features | None:
    """None if any has a type, field or value that this release does not know."""
    try:
        return {name: from_json(spec) for name, spec in stored.items()}
    except (ValueError, KeyError, TypeError):
        return None


def _whole(value: Any, least: int) -> int:
    if type(value) is not int or not least <= value < 2**62:
        raise ValueError(f"{value!r} is not a whole number from {least} up")
    return value


def _listing(shard: dict[str, Any]) -> Listing:
    size, records, compression = _whole(shard["size"], 0), _whole(shard["records"], 0), shard["compression"]
    if not isinstance(shard["name"], str) or compression not in COMPRESSIONS:
        raise ValueError("a shard has no name or no known compression")
    layouts = tuple(shard.get("layouts", ()))
    if not all(isinstance(layout["format"], str) for layout in layouts):
        raise ValueError("a layout has no format")
    if not is_plausible(records, size, compression, bool(layouts)):
        raise ValueError(f"{records} records cannot make {size} bytes")
    stride, offsets = 1, None
    if compression == "none" and (not layouts or "offsets" in shard):
        stride, offsets = _whole(shard["stride"], 1), np.array(shard["offsets"], np.int64)
        starts_well = not records or offsets[0] == 0 or (layouts and offsets[0] > 0)  # text may have a header
        if offsets.shape != (-(-records // stride),) or not (starts_well and _ascend(shard["offsets"], size)):
            raise ValueError("the offsets do not suit the count and size")
    return Listing(shard["name"], size, records, compression, str(shard["tail"]), stride, offsets, layouts)


def _ascend(offsets: Sequence[int], size: int) -> bool:
    return all(map(int.__lt__, offsets, [*offsets[1:], size]))


def is_plausible(records: int, size: int, compression: str, is_text: bool = False) -> bool:
    """Whether a shard of this size can hold so many records. Deflate shrinks data at most 1,032 times."""
    most = size * {"none": 1, "gzip": 1032, "zlib": 1032}.get(compression, 2**32)
    if is_text:  # which may be all header
        return records <= most
    return records * _FRAME_BYTES <= most and (records > 0 or size <= (0 if compression == "none" else 512))


def parse_offset_list(data: bytes) -> Listing:
    """Lines of `offset length`, which must tile a plain shard from its first byte."""
    try:
        offsets, lengths = np.array(data.split(), np.int64).reshape(-1, 2).T
    except (ValueError, OverflowError):
        raise BadIndex("it is not lines of an offset and a length") from None
    ends = np.cumsum(lengths)
    if ((lengths < _FRAME_BYTES) | (lengths > 2**40) | (ends - lengths != offsets)).any():
        raise BadIndex("its records do not follow one another from byte 0")
    return Listing("", int(ends[-1]) if len(ends) else 0, len(offsets), "none", None, 1, offsets.copy())
