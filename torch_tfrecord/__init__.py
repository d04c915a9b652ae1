"""TFRecord, CSV and fixed-length record files as fast, exact PyTorch datasets."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from torch_tfrecord._version import __version__ as __version__
from torch_tfrecord.errors import CorruptRecordError, DataError, FeatureError

if TYPE_CHECKING:
    from torch_tfrecord import proto, queues
    from torch_tfrecord.datasets.base import RecordDataset
    from torch_tfrecord.datasets.builtin import (
        CSVDataset,
        FixedLengthDataset,
        TextLineDataset,
        TFRecordDataset,
    )
    from torch_tfrecord.datasets.collation import collate
    from torch_tfrecord.datasets.mixture import mix
    from torch_tfrecord.features import Fixed, Image, Raw, Sequence, Stack, VarLen
    from torch_tfrecord.formats.custom import Format
    from torch_tfrecord.formats.tfrecord import read_records
    from torch_tfrecord.native import backend
    from torch_tfrecord.order.shuffle import shuffle
    from torch_tfrecord.writing.shards import write_shards
    from torch_tfrecord.writing.writer import TFRecordWriter

__all__ = [
    "CSVDataset",
    "CorruptRecordError",
    "DataError",
    "FeatureError",
    "Fixed",
    "FixedLengthDataset",
    "Format",
    "Image",
    "Raw",
    "RecordDataset",
    "Sequence",
    "Stack",
    "TFRecordDataset",
    "TFRecordWriter",
    "TextLineDataset",
    "VarLen",
    "backend",
    "collate",
    "mix",
    "proto",
    "queues",
    "read_records",
    "shuffle",
    "write_shards",
]

# Names load on first use, so that writing, `read_records` and the command never import torch.
_HOMES = {
    "datasets.base": ("RecordDataset",),
    "datasets.builtin": ("CSVDataset", "FixedLengthDataset", "TextLineDataset", "TFRecordDataset"),
    "datasets.collation": ("collate",),
    "datasets.mixture": ("mix",),
    "features": ("Fixed", "Image", "Raw", "Sequence", "Stack", "VarLen"),
    "formats.custom": ("Format",),
    "formats.tfrecord": ("read_records",),
    "native": ("backend",),
    "order.shuffle": ("shuffle",),
    "writing.shards": ("write_shards",),
    "writing.writer": ("TFRecordWriter",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("proto", "queues"):
            return importlib.import_module(f"{__name__}.{name}")
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
