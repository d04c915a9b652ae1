"""What the two ways in which `tfr.DataLoader` begins iterations have in common: its arguments, and its workers.

`RankIterations` divides the data among the ranks and workers that there are. With `global_batch_size`,
`StreamIterations` reads it as streams instead.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch.utils import data

from torch_tfrecord.pytorch.device import mover, stream_module
from torch_tfrecord.pytorch.placement import Placement
from torch_tfrecord.pytorch.receiver import IterationLog, Receiver
from torch_tfrecord.pytorch.shared_epoch import SharedEpoch
from torch_tfrecord.stages.functions import Function
from torch_tfrecord.stages.pipeline import Pipeline
from torch_tfrecord.tensors.transport import Message

State = TypeVar("State")

_NO_WORKERS: dict[str, Any] = {"num_workers": 0, "timeout": 0, "persistent_workers": False}
_NO_WORKERS |= {"multiprocessing_context": None, "prefetch_factor": None}


@dataclass(frozen=True)
class Setup:
    """The loader's dataset and arguments, as they are at one moment."""

    shared: SharedEpoch
    placement: Placement
    of_dataset: Pipeline
    pipeline: Pipeline  # the same, with the loader's batching
    finish: Function | None  # `collate_fn`, if it is still to be called on each item
    options: dict[str, Any]  # for the torch loader that runs the workers
    device: torch.device | None

    @property
    def workers(self) -> int:
        return int(self.options["num_workers"])

    @property
    def timed(self) -> bool:
        return bool(self.options["timeout"] > 0)

    @property
    def in_order(self) -> bool:
        return bool(self.options.get("in_order", True))

    @property
    def to_hand_over(self) -> Pipeline:
        """The pipeline for a reader whose batches go straight to the `Receiver`, which can make the tensors."""
        if self.finish:
            return self.pipeline
        lazy = not (self.workers or self.options["pin_memory"])
        return self.pipeline.with_last_batch(deferred=self.workers > 0, lazy=lazy)

    def mover(self) -> Callable[[Iterator[Any]], Iterator[Any]] | None:
        return mover(self.device) if self.device else None

    def pins(self) -> bool:
        """Return whether to pin the batches that are made in this process.

        Torch's loader is run on one empty message. It thus checks the options, draws its seed, and shows that.
        """
        empty: Any = [Message([], None)]
        options = self.options | _NO_WORKERS if self.workers else self.options
        return next(iter(data.DataLoader(empty, batch_size=None, collate_fn=_unchanged, **options))) is not empty[0]


class Iterations(ABC, Generic[State]):
    """Begins one loader's iterations, and knows its kind of state."""

    persistent: data.DataLoader[Any] | None = None  # torch's loader, if its workers are kept for the next iteration

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"persistent": None}

    @abstractmethod
    def start(self, setup: Setup, loaded: State | None, previous: IterationLog | None) -> tuple[Receiver, IterationLog]:
        """Begin an iteration: find where this rank starts, and start its workers there."""

    @abstractmethod
    def unread(self, setup: Setup) -> State:
        """Return the state at the start of the next epoch."""

    @abstractmethod
    def parse(self, stored: Any) -> State:
        """Read a stored state, or a list of several ranks' states."""

    @abstractmethod
    def require_fit(self, setup: Setup, state: State) -> None:
        """Raise a `ValueError` that says why, if the loader cannot go on from this state."""

    def in_workers(self, setup: Setup, sender: data.Dataset[Message], **overruled: Any) -> Iterator[Message]:
        """Run a sender in new workers, and return its messages."""
        # With a device, torch's thread pins, and the loop's need not.
        options = dict(setup.options)
        options["pin_memory"] = options["pin_memory"] or bool(setup.device and stream_module(setup.device))
        options |= {name: value for name, value in overruled.items() if name in options}
        loader = data.DataLoader(sender, batch_size=None, collate_fn=_unchanged, **options)
        self.persistent = loader if loader.persistent_workers else None
        return iter(loader)


def _unchanged(message: Any) -> Any:
    return message
