"""Index files: our `*.index.json`, and the `offset length` lists of DALI and the `tfrecord` package."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torch_tfrecord.dtypes import Array
from torch_tfrecord.errors import DataError
from torch_tfrecord.features import Features, from_json, to_json
from torch_tfrecord.storage.shard import Shard, SparseOffsets

FORMAT = "torch_tfrecord.index"
VERSION = 1
UNKNOWN_FEATURES = "this release cannot read the features in this index. Upgrade torch_tfrecord"
_FRAME_BYTES = 16
_MAX_OFFSETS = 2**20


class BadIndex(ValueError):
    """The file cannot be an index of any shard."""


@dataclass(slots=True)
class Listing:
    """What an index says about one shard."""

    name: str
    size: int
    records: int
    compression: str
    tail: str | None  # see Shard.tail
    stride: int
    offsets: Array | None  # None if compressed


def listing_of(shard: Shard, found: SparseOffsets) -> Listing:
    """For a shard whose compression is known, and whose records have all been seen."""
    compression = shard.compression or "none"
    offsets = found.offsets() if compression == "none" else None
    return Listing(shard.entry.base, shard.size, found.count, compression, shard.tail(), found.stride, offsets)


class Index(NamedTuple):
    listings: list[Listing]
    features: Features | None = None
    unfinished: dict[str, str] | None = None  # the `prefix` being replaced, and the `folder` with both versions
    unknown_features: bool = False  # it has features that this release cannot parse


def dump_index(index: Index) -> bytes:
    """The file's bytes. Offsets are thinned to about one per MiB, or a thousand in all if that is more."""
    records = sum(listing.records for listing in index.listings)
    size = sum(listing.size for listing in index.listings)
    spacing = max(min(records * 2**20 // max(size, 1), records // 512), 2 * records // _MAX_OFFSETS, 1)
    shards = []
    for listing in index.listings:
        factor = max((1 << spacing.bit_length() - 1) // listing.stride, 1)
        shard = {key: getattr(listing, key) for key in ("name", "size", "records", "compression", "tail")}
        if listing.offsets is not None:
            shard |= {"stride": listing.stride * factor, "offsets": listing.offsets[::factor].tolist()}
        shards.append(shard)
    features = {name: to_json(spec) for name, spec in index.features.items()} if index.features else None
    stored = {"format": FORMAT, "version": VERSION, "features": features, "shards": shards}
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
        return Index(
            [_listing(shard) for shard in stored["shards"]], features or None, unfinished or None, features is None
        )
    except DataError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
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
    if not isinstance(shard["name"], str) or compression not in ("none", "gzip", "zlib"):
        raise ValueError("a shard has no name or no known compression")
    if not is_plausible(records, size, compression == "none"):
        raise ValueError(f"{records} records cannot make {size} bytes")
    stride, offsets = 1, None
    if compression == "none":
        stride, offsets = _whole(shard["stride"], 1), np.array(shard["offsets"], np.int64)
        if offsets.shape != (-(-records // stride),) or not _ascend(shard["offsets"], size):
            raise ValueError("the offsets do not suit the count and size")
    return Listing(shard["name"], size, records, compression, str(shard["tail"]), stride, offsets)


def _ascend(offsets: Sequence[int], size: int) -> bool:
    return not offsets or (offsets[0] == 0 and all(map(int.__lt__, offsets, [*offsets[1:], size])))


def is_plausible(records: int, size: int, plain: bool) -> bool:
    """Whether a shard of this size can hold so many records. Deflate shrinks data at most 1,032 times."""
    if plain:
        return records * _FRAME_BYTES <= size and (records > 0 or size == 0)
    return records * _FRAME_BYTES <= size * 1032 and (records > 0 or size <= 512)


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
