"""The public class."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist
from torch.utils import data

from torch_tfrecord.order.assignment import MOST_PEEKS, Epoch
from torch_tfrecord.order.hashing import derive
from torch_tfrecord.pytorch import agreement, resuming
from torch_tfrecord.pytorch import agreement as ranks
from torch_tfrecord.pytorch import old_states as release_1
from torch_tfrecord.pytorch.chain import Chain
from torch_tfrecord.pytorch.iterator import BATCHED_TWICE, unfinished_epoch
from torch_tfrecord.pytorch.receiving import AgreeingReceiver, Receiver, Tally
from torch_tfrecord.pytorch.sending import Sender, Start, unchanged
from torch_tfrecord.pytorch.shared_epoch import MAX_WORKERS
from torch_tfrecord.pytorch.state import LoaderState, ReaderState, parse_states
from torch_tfrecord.stages.base import Context
from torch_tfrecord.stages.batch import Batch
from torch_tfrecord.stages.functions import Function
from torch_tfrecord.stages.pipeline import Pipeline, require_chosen_remainder, require_equal_steps
from torch_tfrecord.tensors import internals
from torch_tfrecord.tensors.collation import collate
from torch_tfrecord.tensors.transport import Bundle

# What torch's loader is given as it was given to ours. Older versions of torch lack the last.
_PASSED_ON = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "generator"),
    *("prefetch_factor", "persistent_workers", "pin_memory_device", "in_order"),
)
_NEEDS_RESUME = (
    "By itself, Lightning can lose a batch or skip a whole epoch when it resumes this loader. Pass "
    "callbacks=[torch_tfrecord.lightning.Resume()] to the Trainer, which can go on from this checkpoint too."
)
_UNMARKED_REPEATS = (
    "has run out of its own items, and repeats some until all ranks have. For exact metrics pass "
    'remainder="mask", which marks them false in "_valid". If repeats do no harm, pass remainder="pad".'
)


class DataLoader(data.DataLoader[Any]):
    """Torch's DataLoader, with the same arguments and batches, that resumes on any numbers of ranks and workers.

        loader = DataLoader(dataset, batch_size=32, num_workers=2)
        loader.load_state_dict(checkpoint["loader"])

    It takes this package's datasets, mixes and chains. Where nobody knows how many batches a rank will have, as after
    a filter, a rank that has run out goes on with repeats until all have. That needs a process group.
    """

    dataset: Chain

    def __init__(self, dataset: Chain, *args: Any, **kwargs: Any) -> None:
        if not isinstance(dataset, Chain):
            cause = f"tfr.DataLoader takes this package's datasets, mixes and chains, not a {type(dataset).__name__}."
            raise TypeError(f"{cause} Use torch's DataLoader, or do the wrapper's work in map() or flat_map().")
        dataset._require_own_items("tfr.DataLoader")
        if kwargs.get("shuffle"):
            raise ValueError("A stream has no shuffle=True. Pass min_after_dequeue= to the dataset.")
        super().__init__(dataset, *args, **kwargs)
        if self.num_workers > MAX_WORKERS:
            raise ValueError(f"A DataLoader may have up to {MAX_WORKERS} workers, not {self.num_workers}.")
        if dataset._tfr_placement.split_workers is False and self.num_workers > 1:
            raise ValueError("With split_workers=False, every worker would give every record. Leave that option out.")
        if self.batch_size and dataset._tfr_pipeline.batched and self.collate_fn in (data.default_collate, collate):
            raise ValueError(BATCHED_TWICE)
        require_chosen_remainder(dataset._tfr_pipeline, dataset._tfr_world_size())
        self._loaded: LoaderState | None = None  # until an iteration has gone on from it
        self._peeks = 0  # at the first batch after it
        self._receiver: weakref.ref[Receiver] | None = None  # the latest
        self._tally: Tally | None = None
        self._epoch_then: int | None = None  # that was set when that iteration began
        self._earlier_batches = 0  # of the iterations before it, since that epoch was set
        self._has_read = False  # in any of those
        self._is_under_ray = False  # whose prepare_data_loader() fetches a batch ahead
        self._order: ranks.Order | None = None  # of that iteration
        self._sure_iteration = 0  # that all ranks have come to, as long as every iteration runs to its end
        self._kept: tuple[Sender, data.DataLoader[Any]] | None = None  # with its persistent workers

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaded": self._pending(), "_tally": None, "_receiver": None, "_kept": None}

    def set_epoch(self, epoch: int) -> None:
        """As on the dataset."""
        self.dataset.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if earlier := self._receiver and self._receiver():
            earlier.close()
        shared, loaded = self.dataset._shared_epoch, self._pending()
        peeks = self._peeks + bool(loaded and self._tally and self._tally.asked)
        with shared.undone_on_error():
            if loaded and loaded.midway and (shared.epoch or 0) > loaded.next_epoch.iteration:
                self._require_ended(loaded)
                loaded = None
            receiver, tally = self._start(loaded)
            activity, self._is_under_ray = self._activity(), internals.called_by_ray()
            self._has_read, self._earlier_batches = activity.has_read, activity.batches
            self._epoch_then, self._receiver = shared.epoch, weakref.ref(receiver)
            self._loaded, self._tally, self._peeks = loaded, tally, peeks
        return receiver

    def _require_ended(self, loaded: LoaderState) -> None:
        """Only a state that was taken after an epoch's last batch leads on to a later epoch without a loss."""
        if self.dataset._tfr_pipeline.head.endless:  # every epoch of it is left unfinished
            return
        rest, _ = self._start(loaded)
        try:
            for _ in rest:
                raise unfinished_epoch(loaded.next_epoch.iteration, self.dataset._shared_epoch.epoch or 0)
        finally:
            rest.close()
            self._kept = None

    def _start(self, loaded: LoaderState | None) -> tuple[Receiver, Tally]:
        (pipeline, finish), shared = self._pipeline(), self.dataset._shared_epoch
        context, was_set = self._context(pipeline, shared.begin()), shared.epoch is not None
        world_size = context.reader_id.world_size
        require_equal_steps(pipeline, world_size, agreement.is_possible(world_size))
        if self._tally and self._tally.ended and self._tally.start.iteration == self._sure_iteration:
            self._sure_iteration += 1
        standing = resuming.at_start(pipeline, context)
        if loaded and (loaded.midway or not was_set):
            pipeline, earlier_layouts, standing = resuming.resume(loaded, pipeline, context)
            context = replace(
                context,
                epoch=Epoch(loaded.next_epoch.assignment, standing.iteration, standing.finished),
                earlier_layouts=earlier_layouts,
            )
            was_set = loaded.common.epoch_was_set
            shared.resume(context.epoch)
            self._sure_iteration = -1 if loaded.iterations_differ else standing.iteration
        common = resuming.describe(pipeline, context, was_set, self._in_order)
        if loaded and loaded.midway and context.earlier_layouts == loaded.common.earlier_layouts:
            common = loaded.common
        iteration_matters = not was_set and (pipeline.varies_by_epoch or pipeline.head.endless)
        self._order = ranks.Order(common, context.reader_id.rank, standing.iteration if iteration_matters else None)
        tally, agrees = Tally(common, context.reader_id.rank, standing), pipeline.ranks_may_differ(world_size)
        start = Start(
            context.reader_id,
            context.batch_size,
            context.epoch,
            context.earlier_layouts,
            standing.readers if loaded else None,
            agrees,
        )
        bundles = self._bundles(pipeline, finish, start)
        if not agrees:
            return Receiver(bundles, tally, self._in_order, shared.finish), tally
        name = derive(
            *(int(one, 16) for one in common.identities), world_size, common.assignment, was_set, bool(loaded)
        )
        join = partial(agreement.Agreement, f"{name:x}", context.reader_id.rank, world_size)
        readers = [ReaderState(context.reader_id.rank, [], stages=stages) for stages in standing.repeats]
        repeats = partial(
            self._bundles, pipeline, finish, start._replace(earlier_layouts=None, readers=readers, repeating=True)
        )
        return AgreeingReceiver(bundles, tally, self._in_order, shared.finish, join, repeats), tally

    @property
    def _in_order(self) -> bool:
        return bool(getattr(self, "in_order", True))

    def _pipeline(self) -> tuple[Pipeline, Function | None]:
        """The dataset's chain with this loader's batching, and what is left to call on each of its items."""
        pipeline, usual = self.dataset._tfr_pipeline, self.collate_fn in (data.default_collate, data.default_convert)
        finish: Function | None = Function(self.collate_fn, "collate_fn=")
        if self.batch_size:
            stacks = self.collate_fn in (data.default_collate, collate)
            listing = None if stacks else Function(list, "collate_fn=")
            pipeline, usual = pipeline.then(Batch(self.batch_size, self.drop_last, None, listing)), stacks
        if usual and pipeline.ends_with_stacking:
            return pipeline.deferring() if self.num_workers else pipeline, None
        return pipeline, finish

    def _context(self, pipeline: Pipeline, epoch: Epoch) -> Context:
        reader_id = self.dataset._tfr_placement.reading_rank()._replace(workers=self.num_workers or 1)
        own = self.dataset._tfr_pipeline
        return Context(reader_id, epoch, own.batch_size if own.batched else pipeline.batch_size)

    def _bundles(self, pipeline: Pipeline, finish: Function | None, start: Start) -> Iterator[Bundle]:
        if start.repeating and not pipeline.shuffles and not all(read.remainder_chosen for read in pipeline.head.reads):
            warnings.warn(f"Rank {start.reader_id.rank} {_UNMARKED_REPEATS}", stacklevel=4)
        if self._kept and not start.readers and self._kept[0].start.reader_id == start.reader_id:
            sender, loader = self._kept
            sender.go_again(start.epoch, start.repeating)
            return iter(loader)
        options = {name: getattr(self, name) for name in _PASSED_ON if hasattr(self, name)}
        sender = Sender(pipeline, finish, self.dataset._shared_epoch, start, timed=self.timeout > 0)
        loader = data.DataLoader(sender, batch_size=None, collate_fn=unchanged, **options)
        # Workers that finish an epoch of an earlier release cannot serve the next one.
        keeps = self.persistent_workers and not release_1.is_old(pipeline)
        self._kept = (sender, loader) if keeps else None
        return iter(loader)

    def _pending(self) -> LoaderState | None:
        """The loaded state, if the next iteration goes on from it.

        A trainer may make an iterator and never use it, and a user may look at a batch first. So the state holds
        until its epoch has ended or another is set. Without `set_epoch`, more than a peek counts as its end.
        """
        loaded, tally, epoch = self._loaded, self._tally, self.dataset._shared_epoch.epoch
        if not (loaded and tally and tally.asked):
            return loaded
        is_peek = tally.batches <= 1 and self._peeks < MOST_PEEKS
        return (
            loaded if not tally.ended and (is_peek if epoch is None else epoch == loaded.next_epoch.iteration) else None
        )

    def state_dict(self, all_ranks: bool = False, group: dist.ProcessGroup | None = None) -> dict[str, Any]:
        """Where this rank stands after the batches that were handed over, as plain data. Its "epoch" is the one to
        go on with.

        With `all_ranks` it is a collective of `group`, by default of all processes, and each gets the same state for
        the whole job. Where several processes share a data-parallel rank, any of them may be the one that reads.
        """
        if group is not None and not all_ranks:
            raise ValueError("group= says which processes gather their states. Pass all_ranks=True with it.")
        state = self._state()
        if all_ranks:
            return self._gathered(state, group).as_dict()
        return state._replace(own_order=state.own_order or self._has_own_order(state)).as_dict()

    def _gathered(self, state: LoaderState, group: dist.ProcessGroup | None = None) -> LoaderState:
        return ranks.gathered(state, self.dataset._tfr_placement.rank_id().rank, self._activity(), group)

    def _activity(self) -> ranks.Activity:
        epoch, batches = self.dataset._shared_epoch.epoch, self._tally.batches if self._tally else 0
        since = self._earlier_batches + batches if epoch == self._epoch_then else 0
        return ranks.Activity(self._has_read or batches > 0, bool(self._loaded), -1 if epoch is None else epoch, since)

    def _has_own_order(self, state: LoaderState) -> bool:
        """Whether other ranks may be reading in another order, so that this rank's state would not fit them."""
        tally, order = self._tally, self._order
        if not (tally and tally.asked and order and state.midway) or state.has_all_ranks:
            return False
        is_shared = order.is_shared()
        if is_shared or (is_shared is False and tally.batches > 1):  # before a step, others may not have begun
            return not is_shared
        return order.iteration not in (None, self._sure_iteration)

    def _state(self) -> LoaderState:
        shared = self.dataset._shared_epoch
        tally, loaded = self._tally if shared.epoch == self._epoch_then else None, self._pending()
        if loaded and (loaded.midway or shared.epoch is None) and not (tally and tally.asked):
            return loaded
        if tally:
            lightning_is_ahead = internals.called_by_lightning() and not self.dataset._tfr_pipeline.has_length
            return tally.state(without_last=self._is_under_ray or lightning_is_ahead)
        pipeline, _ = self._pipeline()
        context = self._context(pipeline, shared.upcoming())
        common = resuming.describe(pipeline, context, shared.epoch is not None, self._in_order)
        return LoaderState(common, {context.reader_id.rank: resuming.at_start(pipeline, context)})

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next iteration go on from one rank's state, the whole job's, or a list of every rank's.

        On another layout it gives the records that the epoch still owes. A state that does not fit is a `ValueError`.
        """
        loaded, (pipeline, _) = parse_states(state), self._pipeline()
        if loaded.midway and internals.called_by_lightning():
            raise ValueError(_NEEDS_RESUME)
        resuming.resume(loaded, pipeline, self._context(pipeline, loaded.next_epoch))
        self._loaded, self._tally, self._peeks = loaded, None, 0
        self._has_read, self._earlier_batches = False, 0

    def stats(self) -> dict[str, Any]:
        """Of this rank's latest iteration. `waiting` is the share of its `seconds` that the loop spent waiting for
        batches: near 0, the loader is not the bottleneck."""
        tally = self._tally
        seconds = tally.seconds if tally else 0.0
        return {
            "batches": tally.batches if tally else 0,
            "samples": tally.samples if tally else 0,
            "skipped": self.dataset.skipped,
            "seconds": seconds,
            "waiting": min(tally.waited / seconds, 1.0) if tally and seconds else 0.0,
        }
