"""TFRecord, CSV and fixed-length record files as fast, exact PyTorch datasets.

Start with `TFRecordDataset`, `CSVDataset` or `FixedLengthDataset`, which go into any DataLoader. `Chain` has their
methods, `DataLoader` adds a state to resume from, and `write_shards` writes TFRecord files.

Each name is imported when it is first used, so that writing, `read_records` and the command never import torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from torch_tfrecord._version import __version__ as __version__

_PUBLIC_MODULES = ["proto", "queues"]
_NAMES_BY_MODULE = {
    "errors": ["CorruptRecordError", "DataError", "FeatureError"],
    "features": [
        "CenterCrop",
        "Fixed",
        "Hashed",
        "Image",
        "Lookup",
        "Mask",
        "Ragged",
        "RandomResizedCrop",
        "Raw",
        "Sequence",
        "Serialized",
        "Stack",
        "VarLen",
    ],
    "formats.custom": ["Format"],
    "formats.tfrecord": ["read_records"],
    "native": ["backend"],
    "order.shuffle": ["shuffle"],
    "padding": ["Pad"],
    "pytorch.chain": ["Chain"],
    "pytorch.datasets": ["CSVDataset", "FixedLengthDataset", "RecordDataset", "TextLineDataset", "TFRecordDataset"],
    "pytorch.loader": ["DataLoader"],
    "pytorch.mixing": ["mix"],
    "tensors.collation": ["collate"],
    "tensors.conversion": ["decode_image"],
    "tensors.language_models": ["causal_lm"],
    "tensors.sample": ["Sample"],
    "writing.reshard": ["reshard"],
    "writing.shards": ["write_shards"],
    "writing.writer": ["TFRecordWriter"],
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = sorted([*_PUBLIC_MODULES, *_MODULE_OF])

if TYPE_CHECKING:  # the same names, for editors and type checkers
    from torch_tfrecord import proto as proto, queues as queues
    from torch_tfrecord.errors import (
        CorruptRecordError as CorruptRecordError,
        DataError as DataError,
        FeatureError as FeatureError,
    )
    from torch_tfrecord.features import (
        CenterCrop as CenterCrop,
        Fixed as Fixed,
        Hashed as Hashed,
        Image as Image,
        Lookup as Lookup,
        Mask as Mask,
        Ragged as Ragged,
        RandomResizedCrop as RandomResizedCrop,
        Raw as Raw,
        Sequence as Sequence,
        Serialized as Serialized,
        Stack as Stack,
        VarLen as VarLen,
    )
    from torch_tfrecord.formats.custom import Format as Format
    from torch_tfrecord.formats.tfrecord import read_records as read_records
    from torch_tfrecord.native import backend as backend
    from torch_tfrecord.order.shuffle import shuffle as shuffle
    from torch_tfrecord.padding import Pad as Pad
    from torch_tfrecord.pytorch.chain import Chain as Chain
    from torch_tfrecord.pytorch.datasets import (
        CSVDataset as CSVDataset,
        FixedLengthDataset as FixedLengthDataset,
        RecordDataset as RecordDataset,
        TextLineDataset as TextLineDataset,
        TFRecordDataset as TFRecordDataset,
    )
    from torch_tfrecord.pytorch.loader import DataLoader as DataLoader
    from torch_tfrecord.pytorch.mixing import mix as mix
    from torch_tfrecord.tensors.collation import collate as collate
    from torch_tfrecord.tensors.conversion import decode_image as decode_image
    from torch_tfrecord.tensors.language_models import causal_lm as causal_lm
    from torch_tfrecord.tensors.sample import Sample as Sample
    from torch_tfrecord.writing.reshard import reshard as reshard
    from torch_tfrecord.writing.shards import write_shards as write_shards
    from torch_tfrecord.writing.writer import TFRecordWriter as TFRecordWriter
else:

    def __getattr__(name: str) -> Any:
        if name in _PUBLIC_MODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
