"""`Resume`, a callback for `lightning` and `pytorch_lightning`. Every private name of theirs that we use is here.

At each optimizer step the callback notes a `_Point`: the loader's state and Lightning's counters. A checkpoint stores
the latest one, whichever hook saves it, and loading writes Lightning's counters anew from it.
"""

from __future__ import annotations

from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from math import inf
from time import monotonic
from typing import Any, NamedTuple

import torch.distributed as dist

from torch_tfrecord.pytorch.chain import Chain
from torch_tfrecord.pytorch.iterations import one_rank_serves
from torch_tfrecord.pytorch.loader import DataLoader
from torch_tfrecord.pytorch.state import StreamState

__all__ = ["Resume"]

# Each of the two packages takes only subclasses of its own Callback.
_PACKAGES = [name for name in ("lightning", "pytorch_lightning") if find_spec(name)] or ["lightning"]


class _Point(NamedTuple):
    """A place to resume from, where no gradient is pending: an epoch's start, or just after an optimizer step.

    Checkpoints store the fields under these names.
    """

    epoch: int
    total_batches: int
    logged_steps: int
    batches: int = 0  # of this epoch
    states: tuple[Any, ...] = ()  # of the loader: every rank's, or one that serves all
    last: bool = False  # the epoch has no batch left
    validated: bool = True  # any validation that is due here has run
    seconds: float = 0  # since the last validation, where that goes by the clock


class Resume(*(import_module(name).Callback for name in _PACKAGES)):  # type: ignore[misc]
    """Makes every checkpoint resume with the first batch that its weights have not seen, and sets the epoch.

    The training loader must be a `tfr.DataLoader`, or a `StatefulDataLoader` of this package's dataset while the
    numbers of ranks and workers stay the same. Saving runs no collective, so a checkpoint that one rank takes on an
    exception is exact too.

    Examples:
        >>> import lightning
        >>> from torch_tfrecord.lightning import Resume
        >>> loader = tfr.DataLoader(tfr.TFRecordDataset("data/train-*", min_after_dequeue=50), batch_size=32)
        >>> trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", callbacks=[Resume()])
        >>> trainer.fit(model, loader, ckpt_path="last")  # doctest: +SKIP
    """

    def __init__(self) -> None:
        self._point: _Point | None = None  # the latest that was reached
        self._coming: tuple[int, _Point] | None = None  # the next, and the global step that must be passed to reach it

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._point = self._coming = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        loader, loop, fetcher = _prepare(trainer), trainer.fit_loop.epoch_loop, trainer.fit_loop._data_fetcher
        point = self._point = self._point or _start_of(trainer.current_epoch, loop)
        has_streams = isinstance(loader, DataLoader) and loader.global_batch_size is not None
        if has_streams and pl_module.automatic_optimization:
            loader._require_whole_steps(trainer.accumulate_grad_batches, "accumulate_grad_batches")
        with loader._keeping_seek() if has_streams else nullcontext():
            if point.states and not point.last:
                loader.load_state_dict(_state_to_load(trainer, loader, point.states))
        if has_streams and point.batches and not point.last:
            point = self._point = _recounted(trainer, loader, point)
        iter(fetcher)  # Lightning made its iterator before any hook could set the epoch
        if point.batches:
            _look_ahead(trainer, point.last)
        if _validates_by_time(trainer):
            trainer._last_val_time = monotonic() - point.seconds
        if loop.restarting and loop._should_check_val_fx(fetcher):
            loop._batches_that_stepped -= 1  # Lightning goes through the end of that step again

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        _prepare(trainer)
        self._point, self._coming = _start_of(trainer.current_epoch, trainer.fit_loop.epoch_loop), None

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._reached(trainer)
        loop, (loader,) = trainer.fit_loop.epoch_loop, trainer.fit_loop._combined_loader.flattened
        states = [loader.state_dict()]
        last = _look_ahead(trainer)
        if loop._should_accumulate():
            return
        if dist.is_available() and dist.is_initialized() and not _one_state_serves(loader):
            state, states = states[0], [None] * dist.get_world_size()
            dist.all_gather_object(states, state)  # at every step, since not every rank may be there when one saves
        counts = trainer.current_epoch, loop.total_batch_idx + 1, loop._batches_that_stepped + 1, loop.batch_idx + 1
        self._coming = trainer.global_step, _Point(*counts, tuple(states), last, validated=False)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and (point := self._reached(trainer)):
            self._point = point._replace(validated=True)
            trainer._last_val_time = monotonic()  # Lightning sets it only after the checkpoint that may come now

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if (point := self._reached(trainer)) and trainer.is_last_batch:  # max_steps also ends an epoch, midway
            self._point, self._coming = _start_of(point.epoch + 1, trainer.fit_loop.epoch_loop), None

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if point := self._reached(trainer):
            point = point._replace(seconds=monotonic() - trainer._last_val_time if _validates_by_time(trainer) else 0)
            checkpoint["callbacks"][self.state_key] = {"version": 1, "point": point._asdict()}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn != "fit":
            return
        saved, counters = checkpoint["callbacks"].get(self.state_key), checkpoint["loops"]["fit_loop"]
        if saved and saved["version"] != 1:
            raise ValueError(f"Resume's state has version {saved['version']}, newer than 1. Upgrade torch_tfrecord.")
        self._point = _Point(**saved["point"]) if saved else _read_counters(counters)
        _write_counters(counters, self._point)

    def _reached(self, trainer: Any) -> _Point | None:
        """Return the latest point, after moving on to the coming one if its optimizer step has been taken."""
        if self._coming and trainer.global_step > self._coming[0]:
            self._point, self._coming = self._coming[1], None
        return self._point


def _start_of(epoch: int, loop: Any) -> _Point:
    return _Point(epoch, loop.total_batch_idx + 1, loop._batches_that_stepped)


def _one_state_serves(loader: Any) -> bool:
    """With streams, any rank's state would do. But the other ranks would then replay the whole epoch so far."""
    if chain := isinstance(loader, DataLoader) and loader._streamed():
        return chain.in_streams.is_seekable
    return one_rank_serves(loader.dataset._tfr_pipeline) and getattr(loader, "in_order", True)


def _recounted(trainer: Any, loader: DataLoader, point: _Point) -> _Point:
    """Count the epoch's batches so far as this layout cuts them. Lightning tells by that count when to take a step."""
    chain, state = loader._streamed(), loader._state()
    assert chain and isinstance(state, StreamState)
    ranks, counts = loader.dataset._tfr_world_size(), trainer.fit_loop.epoch_loop.batch_progress.current
    batches = state.step * chain.batches_per_step(ranks) + state.on_layout(ranks, chain.batch_size).batches
    counts.ready = counts.started = counts.processed = counts.completed = batches
    return point._replace(batches=batches, states=(state.as_dict(),))


def _validates_by_time(trainer: Any) -> bool:
    return getattr(trainer, "_val_check_time_interval", None) is not None and hasattr(trainer, "_last_val_time")


def _prepare(trainer: Any) -> Any:
    """Set the loader's epoch, stop Lightning from fetching ahead and saving its state, and return the loader.

    This runs for each epoch, since Lightning may make a new loader for each.
    """
    combined, fetcher = trainer.fit_loop._combined_loader, trainer.fit_loop._data_fetcher
    loader, *others = combined.flattened
    if others or not hasattr(loader, "load_state_dict") or not isinstance(getattr(loader, "dataset", None), Chain):
        cause = "Resume needs one training loader: a tfr.DataLoader or a StatefulDataLoader, of this package's dataset."
        raise TypeError(f"{cause} Join several datasets with tfr.mix().")
    if not hasattr(fetcher, "prefetch_batches"):
        raise TypeError("Resume cannot follow a training_step that takes dataloader_iter. Let it take a batch.")
    loader.dataset.set_epoch(trainer.current_epoch)
    fetcher.prefetch_batches = 0
    combined._state_dicts = list  # what Lightning would save is a batch ahead
    if not _validates_by_time(trainer) and isinstance(interval := trainer.val_check_interval, float) and interval == 1:
        trainer.val_check_batch = inf  # after the last batch, whatever its number
    return loader


def _look_ahead(trainer: Any, last: bool = False) -> bool:
    """Fetch the next batch for Lightning, and return whether there was none. `last` says that already.

    By itself Lightning would end the epoch at the loader's length, which is wrong for an epoch that changed its layout
    or skipped records.
    """
    fit = trainer.fit_loop
    fetcher, progress, (length,) = fit._data_fetcher, fit.epoch_loop.batch_progress, fit._combined_loader.limits
    limit = trainer.limit_train_batches
    if isinstance(limit, float):
        limit = inf if limit == 1 else length
    ahead = None if last or progress.current.ready >= limit else next(fit._combined_loader, None)
    last = progress.is_last_batch = fetcher.done = ahead is None
    fetcher.iterator, fetcher.length = iter([ahead]), None
    fit.max_batches = length if last else max(length, progress.current.ready + 1)
    return last


def _state_to_load(trainer: Any, loader: Any, states: tuple[Any, ...]) -> Any:
    """Our loader takes all ranks' states. A `StatefulDataLoader` takes only that of its rank."""
    if isinstance(loader, DataLoader):
        return states
    if len(states) not in (1, trainer.world_size):
        cause = f"The checkpoint was taken on {len(states)} ranks, not {trainer.world_size}."
        raise ValueError(f"{cause} To resume on another layout, use tfr.DataLoader.")
    return states[trainer.global_rank % len(states)]


def _read_counters(counters: dict[str, Any]) -> _Point:
    """Work out the point of a checkpoint that was taken without this callback, from Lightning's counters."""
    epochs, batches = counters["epoch_progress"]["current"], counters["epoch_loop.batch_progress"]
    logged_steps = counters["epoch_loop.state_dict"]["_batches_that_stepped"]
    start = _Point(epochs["processed"], batches["total"]["processed"], logged_steps)
    states, last = tuple(counters["state_dict"].get("combined_loader", ())), batches["is_last_batch"]
    if epochs["started"] == epochs["processed"] or not (states or last):
        return start
    return start._replace(batches=batches["current"]["processed"], states=states, last=last, validated=False)


def _write_counters(counters: dict[str, Any], point: _Point) -> None:
    """Replace a checkpoint's counters with those of `point`.

    Lightning guesses from its counters which hook saved them. These are the few patterns that it gets right.
    """

    def count(begun: int, ended: int) -> dict[str, int]:
        return {"ready": begun, "started": begun, "processed": ended, "completed": ended}

    epochs = count(point.epoch + 1 if point.batches else point.epoch, point.epoch)
    counters["epoch_progress"] = {"total": epochs, "current": epochs}
    counters["epoch_loop.batch_progress"] = {
        "total": count(point.total_batches, point.total_batches),
        "current": count(point.batches, point.batches),
        "is_last_batch": point.last,
    }
    # A validation batch that was begun and not ended makes Lightning validate before it trains, if that is due.
    validation = {"total": count(0 if point.validated else 1, 0), "current": count(0, 0), "is_last_batch": False}
    counters["epoch_loop.val_loop.batch_progress"] = validation
    counters["epoch_loop.state_dict"]["_batches_that_stepped"] = point.logged_steps
    counters["state_dict"].pop("combined_loader", None)
