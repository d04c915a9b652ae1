"""Several datasets as one, by weight."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from torch_tfrecord.datasets.base import RecordDataset
from torch_tfrecord.datasets.clock import Clock
from torch_tfrecord.datasets.iterator import RecordIterator
from torch_tfrecord.datasets.surroundings import find_seat, loader_batch_size
from torch_tfrecord.errors import require_int
from torch_tfrecord.order.hashing import MIX, derive, hashes
from torch_tfrecord.order.shares import Seat, share_of
from torch_tfrecord.pipeline.assignment import Epoch, epoch_records
from torch_tfrecord.pipeline.source import HOW_TO_COUNT
from torch_tfrecord.pipeline.state import VERSION, check_state

_STEPS_AT_ONCE = 1024


def mix(
    datasets: Sequence[RecordDataset],
    weights: Sequence[float],
    *,
    epoch_size: int | None = None,
    seed: int = 0,
) -> Mixture:
    """Draw each sample, or each batch, from one of `datasets`, with chances in proportion to `weights`.

        dataset = mix([web, books], [3, 1], epoch_size=1_000_000)

    Each dataset cycles as needed. An epoch has `epoch_size` records over all ranks, rounded up to whole steps:
    by default as many as the datasets hold, or no end if one of them is endless. At each step all ranks draw
    from the same dataset.
    """
    return Mixture(list(datasets), [float(weight) for weight in weights], epoch_size, seed)


class Mixture(IterableDataset[Any]):
    def __init__(self, datasets: list[RecordDataset], weights: list[float], epoch_size: int | None, seed: int) -> None:
        if not datasets or not all(isinstance(dataset, RecordDataset) for dataset in datasets):
            raise TypeError("mix takes a list of this package's datasets.")
        if len(weights) != len(datasets) or min(weights) < 0 or not 0 < sum(weights) < math.inf:
            raise ValueError(f"weights must hold {len(datasets)} numbers from 0 up, not all 0, but is {weights}.")
        recipes = [dataset._recipe for dataset in datasets]
        if len({(r.options.batch_size, r.options.rank, r.options.world_size) for r in recipes}) > 1:
            raise ValueError("Datasets that are mixed must have the same batch_size=, rank= and world_size=.")
        require_int("seed", seed, -(2**63))
        if epoch_size is None and all(recipe.options.num_epochs for recipe in recipes):
            sizes = [epoch_records(recipe.source, recipe.options) for recipe in recipes]
            if None in sizes:
                raise ValueError(f"Some records are not counted, so mix needs epoch_size=. {HOW_TO_COUNT}")
            epoch_size = sum(size or 0 for size in sizes)
        elif epoch_size is not None:
            require_int("epoch_size", epoch_size, 1)
        self._datasets, self._weights = datasets, [weight / sum(weights) for weight in weights]
        self._epoch_size, self._seed, self._clock = epoch_size, int(seed), Clock()

    def _seat(self) -> Seat:
        return find_seat(self._datasets[0]._recipe.options)

    def _steps(self, seat: Seat, grain: int) -> int | None:
        """Samples or batches for one reader. Every rank has the same number."""
        if self._epoch_size is None:
            return None
        size = self._datasets[0]._recipe.options.batch_size or 1
        steps = -(-self._epoch_size // (size * seat.world_size))
        return share_of(steps, Seat(0, 1, seat.worker, seat.workers), "keep", grain).quota

    def __len__(self) -> int:
        steps = self._steps(Seat(0, self._seat().world_size), 1)
        if steps is None:
            raise TypeError("A mix with an endless dataset in it has no length. Pass epoch_size= to mix.")
        return steps

    def __iter__(self) -> MixtureIterator:
        return MixtureIterator(self)

    def set_epoch(self, epoch: int) -> None:
        """As `RecordDataset.set_epoch`, for all the datasets in the mix."""
        self._seat()
        self._clock.set_epoch(epoch)

    @property
    def skipped(self) -> int:
        return sum(dataset.skipped for dataset in self._datasets)


class MixtureIterator(Iterator[Any]):
    def __init__(self, mixture: Mixture) -> None:
        self._mixture, self._seat = mixture, mixture._seat()
        self._rewind(mixture._clock.begin(self._seat), 0, None)

    def _rewind(self, epoch: Epoch, step: int, grain: int | None) -> None:
        mixture = self._mixture
        self._epoch, self._step, self._grain = epoch, step, grain
        self._started, self._steps = False, mixture._steps(self._seat, grain or 1)
        self._choices: list[int] = []  # the coming ones, last first
        self._parts = []
        for number, (dataset, weight) in enumerate(zip(mixture._datasets, mixture._weights, strict=True)):
            seed = derive(MIX, mixture._seed, number, dataset._recipe.options.seed) >> 1
            endless = dataclasses.replace(dataset._recipe.options, num_epochs=None, epoch_size=None, seed=seed)
            # An unshuffled dataset goes on about where the last epoch left it, or its end would never be seen.
            moves_on = 0 if endless.shuffle_files else int((mixture._epoch_size or 0) * weight / self._seat.readers)
            self._parts.append(RecordIterator(dataset._recipe._replace(options=endless), epoch, moves_on))

    def __next__(self) -> Any:
        if not self._started:
            grain = loader_batch_size()
            if self._grain not in (None, grain) and self._seat.workers > 1:
                raise ValueError(f"The state was taken with batches of {self._grain}, not {grain}. Use that size.")
            self._started, self._grain, self._steps = True, grain, self._mixture._steps(self._seat, grain)
        if self._steps is not None and self._step >= self._steps:
            self.close()
            raise StopIteration
        if not self._choices:
            # Ranks may have counted different laps, but they agree on the deal.
            epoch = self._epoch.lap if self._seat.world_size == 1 else self._epoch.deal
            key = derive(MIX, self._mixture._seed, epoch, self._seat.worker)
            points = (hashes(key, np.arange(self._step, self._step + _STEPS_AT_ONCE)) >> np.uint64(11)) / 2**53
            edges = np.cumsum(self._mixture._weights)
            self._choices = np.searchsorted(edges / edges[-1], points, "right")[::-1].tolist()
        try:
            item = next(self._parts[self._choices[-1]])
        except BaseException:
            self.close()
            raise
        self._choices.pop()
        self._step += 1
        return item

    def close(self) -> None:
        for part in self._parts:
            part.close()

    def _setting(self) -> dict[str, Any]:
        mixture = self._mixture
        return {"seed": mixture._seed, "epoch_size": mixture._epoch_size, "weights": list(mixture._weights)}

    def state_dict(self) -> dict[str, Any]:
        place = {"version": VERSION, "step": self._step, "grain": self._grain, **self._epoch._asdict()}
        return place | self._setting() | {"parts": {str(i): part.state_dict() for i, part in enumerate(self._parts)}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        check_state(state, self._setting(), ("step", "grain", "parts", *Epoch._fields))
        self.close()
        self._rewind(Epoch(state["deal"], state["lap"]), state["step"], state["grain"])
        for number, part in enumerate(self._parts):
            part.load_state_dict(state["parts"][str(number)])
        self._mixture._clock.resume(self._seat, self._epoch)
