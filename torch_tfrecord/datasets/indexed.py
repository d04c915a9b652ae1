"""A map-style view of a dataset."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch.utils.data import Dataset

from torch_tfrecord.datasets.iterator import Recipe
from torch_tfrecord.datasets.sample import Block, transformed
from torch_tfrecord.pipeline.decoding import decode_tray
from torch_tfrecord.pipeline.lookup import Lookup


class IndexedView(Dataset[Any]):
    """Sample i is record i in the order of the files. A bad record is always an error here."""

    def __init__(self, recipe: Recipe, size: int) -> None:
        self._codec, self._options, self._padding = recipe.source.codec, recipe.options, recipe.padding
        if self._options.filter is not None or self._options.batch_transform is not None:
            raise ValueError(
                "indexed() gives single records by number, so it cannot apply filter= or batch_transform=."
            )
        self._lookup, self._size = Lookup(recipe.source), size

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
        tray = self._lookup.fetch([place % self._size for place in places])
        decoded = decode_tray(tray, self._codec, False, self._options.with_keys)
        if decoded.bad:
            raise self._codec.locate(tray, decoded.bad[0])
        samples, transform = Block(decoded.columns, self._padding).samples(tray.size), self._options.transform
        return samples if transform is None else [transformed(transform, sample) for sample in samples]
