"""Datasets of crafted Examples, and their batches as plain values."""

import io

import numpy as np
import PIL.Image
import torch

import torch_tfrecord as tfr
from tests import wire
from tests.support import frame


def write(path, records):
    """A record is a payload, {name: values}, or that and {name: steps}."""
    payloads = (
        record if isinstance(record, bytes) else wire.example(*record if isinstance(record, tuple) else [record])
        for record in records
    )
    path.write_bytes(b"".join(map(frame, payloads)))
    return str(path)


def one_batch(files, features=None, **options):
    (batch,) = tfr.TFRecordDataset(files, features, batch_size=100_000, **options)
    return batch


def plain(value):
    """Tensors as lists."""
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "items"):
        return {name: plain(item) for name, item in value.items()}
    return value.tolist() if isinstance(value, torch.Tensor) else value


def typed(value):
    """The same, with each tensor's dtype and shape."""
    if isinstance(value, list):
        return [typed(item) for item in value]
    if hasattr(value, "items"):
        return {name: typed(item) for name, item in value.items()}
    return (value.dtype, tuple(value.shape), value.tolist()) if isinstance(value, torch.Tensor) else value


def noise(*shape, dtype=np.uint8, seed=0):
    return np.random.default_rng(seed).integers(0, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def encoded(picture, format="PNG", **options):
    file = io.BytesIO()
    (PIL.Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(file, format, **options)
    return file.getvalue()
