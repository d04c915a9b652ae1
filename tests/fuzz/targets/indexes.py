"""Index files. They are parsed in Python alone, so each is refused as an index or gives listings that make sense."""

import json

import numpy as np

from tests.fuzz.documents import check_specs, disturb
from tests.fuzz.tools import mutate
from torch_tfrecord.errors import DataError
from torch_tfrecord.features import (
    Fixed,
    Hashed,
    Image,
    Lookup,
    Ragged,
    Raw,
    Sequence,
    Serialized,
    Shaped,
    Stack,
    VarLen,
)
from torch_tfrecord.index.files import BadIndex, Index, Listing, dump_index, parse_index, parse_offset_list

_SPECS = (
    Fixed("float32", (2,), float("inf")),
    Fixed("bytes", default=b"\xff"),
    VarLen("int32", (2,), -1, 5),
    VarLen(Image("L", 4)),
    Raw("uint16", (-1, "width"), "int32"),
    Stack(["x", "y"], "float32", (0, 1)),
    Sequence(VarLen("str")),
    Ragged(Hashed(7), max_len=3),
    VarLen(Stack(["x", "y"], Lookup(["a", b"b"], -1), "a")),
    Serialized("int8", (-1, 2)),
    Shaped(VarLen("int64"), (2, 3)),
)


def generate(rng):
    lengths = np.array([rng.randint(16, 99) for _ in range(rng.randrange(5))], np.int64)
    offsets = np.cumsum(lengths) - lengths
    if rng.random() < 0.2:
        lines = b"".join(b"%d %d\n" % pair for pair in zip(offsets.tolist(), lengths.tolist(), strict=True))
        return False, mutate(rng, lines, b"0199 \n-+e._\0\xff") if rng.random() < 0.8 else lines
    compression = rng.choice(("none", "gzip", "zstd"))
    text_options = rng.choice(((), ({"format": "csv", "start": 7},)))
    kept = offsets + 7 * len(text_options) if compression == "none" else None
    listing = Listing("shard", int(lengths.sum()), len(lengths), compression, "00", 1, kept, text_options)
    features = {f"f{i}": spec for i, spec in enumerate(rng.sample(_SPECS, rng.randrange(3)))}
    data = json.dumps(disturb(rng, json.loads(dump_index(Index([listing], features))))).encode()
    return True, mutate(rng, data, b'[]{}",:-09e\\\xff') if rng.random() < 0.2 else data


def check(native, ours, data):
    try:
        index = parse_index(data, "index") if ours else Index([parse_offset_list(data)])
    except (BadIndex, DataError):
        return False
    for listing in index.listings if index else ():
        assert listing.records >= 0 and listing.size >= 0 and listing.stride >= 1
        assert all(isinstance(layout["format"], str) for layout in listing.text_options)
        if listing.offsets is not None:
            offsets = listing.offsets.tolist()
            assert len(offsets) == -(-listing.records // listing.stride)
            assert min(offsets, default=0) >= 0 and (listing.text_options or offsets[:1] in ([], [0]))
            assert offsets == sorted(set(offsets)) and all(offset < listing.size for offset in offsets)
    check_specs(index.features if index and index.features else {})
    return index is not None
