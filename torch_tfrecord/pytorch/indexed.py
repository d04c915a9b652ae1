"""A map-style view of a dataset."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from torch_tfrecord.dtypes import Array
from torch_tfrecord.formats.base import Request, decode_records
from torch_tfrecord.index.scan import Places
from torch_tfrecord.order.hashing import hashes
from torch_tfrecord.pytorch.options import Options
from torch_tfrecord.pytorch.shared_epoch import SharedEpoch
from torch_tfrecord.records import Records
from torch_tfrecord.stages.read import Read
from torch_tfrecord.tensors.sample import SampleColumns, transformed


class _DrawnAnew(Request):
    """Draws from torch's generator, and only if a random spec asks."""

    @cached_property
    def _drawn(self) -> int:
        return int(torch.randint(2**62, (), device="cpu"))

    def keys(self, records: Records) -> Array:
        return hashes(self._drawn, np.arange(records.size))


class IndexedView(Dataset[Any]):
    """Sample i is record i in the order of the files. A bad record is always an error here."""

    def __init__(self, read: Read, options: Options, shared: SharedEpoch, size: int) -> None:
        if options.filter is not None or options.batch_transform is not None:
            raise ValueError(
                "indexed() gives single records by number, so it cannot apply filter= or batch_transform=."
            )
        self._read, self._transform, self._shared = read, options.transform, shared
        self._places, self._size = Places(read.source), size

    def set_epoch(self, epoch: int) -> None:
        """From now on, random specs such as crops give a record the same result throughout this epoch.

        Until it is first called, they are drawn anew each time, from torch's generator.
        """
        self._shared.set_epoch(epoch)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        places = [operator.index(index) for index in indices]
        for place in places:
            if not -self._size <= place < self._size:
                raise IndexError(f"There is no record {place}: the dataset has {self._size}.")
        if not places:
            return []
        read, tray = self._read, self._places.fetch([place % self._size for place in places])
        epoch = self._shared.latest
        request = _DrawnAnew() if epoch is None else Request(read.decoder_key(epoch))
        decoded = decode_records(tray, read.source.format, False, read.with_keys, request)
        if decoded.bad:
            raise read.source.format.locate(tray, decoded.bad[0])
        samples = SampleColumns(decoded.columns, read.padding).samples(tray.size)
        return samples if self._transform is None else [transformed(self._transform, sample) for sample in samples]
