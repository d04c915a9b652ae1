"""Which features some shards of Examples have: by our index, by TFDS's metadata, or by their records."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

from torch_tfrecord.catalog import tfds
from torch_tfrecord.catalog.sidecars import Sidecars
from torch_tfrecord.decoders.survey import Conflict, Survey
from torch_tfrecord.errors import BadRow, DataError, quote_some
from torch_tfrecord.features import Features
from torch_tfrecord.formats.codec import Codec
from torch_tfrecord.formats.tfds_features import tfds_features
from torch_tfrecord.records import Records

_NO_VALUES = "no record holds a value: the payloads are empty, or are not Examples. Pass parse=False for their bytes."


class Inference(Survey):
    """A survey of a codec's records, which knows where the first bad one is."""

    def __init__(self, only: Iterable[str] | None = None) -> None:
        super().__init__(only)
        self.failures = 0
        self.first_failure: DataError | None = None
        self._no_values: DataError | None = None

    def read(self, codec: Codec, tolerant: bool, chunks: Iterable[Records] | None = None) -> Inference:
        """Take in `chunks`, or else the sample. Unless `tolerant`, a record that conflicts with others is an error."""
        for records in codec.sample() if chunks is None else chunks:
            if self._no_values is None and records.size:
                self._no_values = codec.locate(records, BadRow(0, _NO_VALUES))
            for bad in self.add(records):
                if isinstance(bad, Conflict) and not tolerant:
                    raise codec.locate(records, bad)
                self.failures += 1
                self.first_failure = self.first_failure or codec.locate(records, bad)
            if self.failures > max(self.records, 100):
                break
        return self

    def checked_features(self) -> Features:
        """Raises if the payloads are not Examples."""
        if self.first_failure and self.failures > self.records:
            raise self.first_failure
        if self._no_values and not any(seen.kind for seen in self.seen.values()):
            raise self._no_values
        return self.features()


def stored_features(payloads: Codec, sidecars: Sidecars) -> Features | None:
    """The specs in our index or TFDS's metadata. Those that they fail to give come from the records."""
    return _indexed(payloads, sidecars) or _from_tfds(payloads, sidecars) or None


def _indexed(payloads: Codec, sidecars: Sidecars) -> Features:
    merged = sidecars.merged_features(payloads.shards)
    if merged is None:
        if any(shard.count != 0 and shard.number in sidecars.features for shard in payloads.shards):
            cause = "The shards' indexes do not all give the same features, so they are inferred from the records."
            warnings.warn(f"{cause} Arrays may come flat or as bytes: pass features=.", stacklevel=2)
        return {}
    features, clashing = merged
    if clashing:
        cause = f"The shards' indexes do not all give the same features: no one spec reads {quote_some(clashing)}."
        warnings.warn(f"{cause} They come as they are stored, flat or as bytes: pass features=.", stacklevel=2)
        features |= Inference(clashing).read(payloads, tolerant=True).features()
    return features


def _from_tfds(payloads: Codec, sidecars: Sidecars) -> Features:
    if len(sidecars.tfds_features) < len(payloads.shards):
        return {}
    files = {entry.name: (store, entry) for store, entry in sidecars.tfds_features.values()}
    first, *rest = (tfds.load_json(*file) for file in files.values())
    if any(other != first for other in rest):
        return {}
    features, others = tfds_features(first)
    if others:
        cause = f"TFDS features of unsupported types come as they are stored: {quote_some(others)}."
        warnings.warn(cause, stacklevel=2)
        stored = Inference().read(payloads, tolerant=True).checked_features()
        features |= {name: spec for name, spec in stored.items() if name not in features}
    return features
