"""TFRecord, CSV and fixed-length record files as fast, exact PyTorch datasets."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from torch_tfrecord._version import __version__ as __version__
from torch_tfrecord.errors import CorruptRecordError, DataError, FeatureError

if TYPE_CHECKING:
    from torch_tfrecord import proto, queues
    from torch_tfrecord.features import (
        CenterCrop,
        Fixed,
        Hashed,
        Image,
        Lookup,
        Mask,
        Ragged,
        RandomResizedCrop,
        Raw,
        Sequence,
        Serialized,
        Stack,
        VarLen,
    )
    from torch_tfrecord.formats.custom import Format
    from torch_tfrecord.formats.tfrecord import read_records
    from torch_tfrecord.native import backend
    from torch_tfrecord.order.shuffle import shuffle
    from torch_tfrecord.padding import Pad
    from torch_tfrecord.pytorch.chain import Chain, mix
    from torch_tfrecord.pytorch.datasets import (
        CSVDataset,
        FixedLengthDataset,
        RecordDataset,
        TextLineDataset,
        TFRecordDataset,
    )
    from torch_tfrecord.pytorch.loader import DataLoader
    from torch_tfrecord.tensors.collation import collate
    from torch_tfrecord.tensors.conversion import decode_image
    from torch_tfrecord.tensors.sample import Sample
    from torch_tfrecord.writing.reshard import reshard
    from torch_tfrecord.writing.shards import write_shards
    from torch_tfrecord.writing.writer import TFRecordWriter

__all__ = [
    "CSVDataset",
    "CenterCrop",
    "Chain",
    "CorruptRecordError",
    "DataError",
    "DataLoader",
    "FeatureError",
    "Fixed",
    "FixedLengthDataset",
    "Format",
    "Hashed",
    "Image",
    "Lookup",
    "Mask",
    "Pad",
    "Ragged",
    "RandomResizedCrop",
    "Raw",
    "RecordDataset",
    "Sample",
    "Sequence",
    "Serialized",
    "Stack",
    "TFRecordDataset",
    "TFRecordWriter",
    "TextLineDataset",
    "VarLen",
    "backend",
    "collate",
    "decode_image",
    "mix",
    "proto",
    "queues",
    "read_records",
    "reshard",
    "shuffle",
    "write_shards",
]

# Names load on first use, so that writing, `read_records` and the command never import torch.
_HOMES = {
    "pytorch.datasets": ("CSVDataset", "FixedLengthDataset", "RecordDataset", "TextLineDataset", "TFRecordDataset"),
    "tensors.collation": ("collate",),
    "tensors.conversion": ("decode_image",),
    "pytorch.chain": ("Chain", "mix"),
    "tensors.sample": ("Sample",),
    "features": ("Fixed", "Hashed", "Lookup", "Ragged", "Raw", "Sequence", "Serialized", "Stack", "VarLen"),
    "features.images": ("CenterCrop", "Image", "Mask", "RandomResizedCrop"),
    "formats.custom": ("Format",),
    "formats.tfrecord": ("read_records",),
    "pytorch.loader": ("DataLoader",),
    "native": ("backend",),
    "order.shuffle": ("shuffle",),
    "padding": ("Pad",),
    "writing.reshard": ("reshard",),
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
