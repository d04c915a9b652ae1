"""`tfr.DataLoader`: it decides where each iteration starts, starts the workers, and saves and loads states."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import data

from torch_tfrecord.order.hashing import derive
from torch_tfrecord.order.shares import MOST_PEEKS, Epoch
from torch_tfrecord.pytorch import agreement, old_states, resuming
from torch_tfrecord.pytorch.chain import Chain, require_plain
from torch_tfrecord.pytorch.device import mover, stream_module, usable_device
from torch_tfrecord.pytorch.messages import Sender
from torch_tfrecord.pytorch.reader import BATCHED_TWICE, Reader, later_epoch_wins
from torch_tfrecord.pytorch.receiver import AgreeingReceiver, IterationLog, Receiver
from torch_tfrecord.pytorch.shared_epoch import is_peek, require_few_workers
from torch_tfrecord.pytorch.state import LoaderState, ReaderState, parse_loader_states
from torch_tfrecord.stages.batch import Batch
from torch_tfrecord.stages.functions import Function
from torch_tfrecord.stages.pipeline import Pipeline, require_chosen_remainder, require_equal_steps
from torch_tfrecord.tensors import internals
from torch_tfrecord.tensors.collation import collate
from torch_tfrecord.tensors.transport import Message

# The arguments that go unchanged to the torch loader that runs the workers. Older versions of torch lack the last.
_PASSED_ON = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "generator"),
    *("prefetch_factor", "persistent_workers", "pin_memory_device", "in_order"),
)
_NEEDS_RESUME = (
    "By itself, Lightning can lose a batch or skip a whole epoch when it resumes this loader. Pass "
    "callbacks=[torch_tfrecord.lightning.Resume()] to the Trainer, which can go on from this checkpoint too."
)
_UNMARKED_REPEATS = (
    "has run out of its assigned items, and repeats some until all ranks have. For exact metrics pass "
    'remainder="mask", which marks them false in "_valid". If repeats do no harm, pass remainder="pad".'
)


class DataLoader(data.DataLoader[Any]):
    """A DataLoader with a `state_dict()`, from which it resumes on any numbers of ranks and workers.

    It takes the arguments of torch's DataLoader and gives the same batches, faster where there are workers. Where
    nobody knows how many batches a rank will have, as after a filter, a rank that has run out goes on with repeats
    until every rank has run out. That needs a process group.

    Args:
        dataset: One of this package's datasets, mixes or chains.
        *args: The other arguments of `torch.utils.data.DataLoader`, from `batch_size` on.
        device: Where batches arrive, such as "cuda": the current GPU when iteration begins. For an accelerator they
            are pinned, and copied a batch ahead on a stream of their own. That has not yet been run on a GPU. Tensors
            and objects with `.to()` move, also inside dicts, lists and tuples. Text stays.
        **kwargs: The same by keyword, such as `num_workers`. To shuffle, pass `min_after_dequeue=` to the dataset,
            not `shuffle=True` here. If the dataset makes batches, pass `batch_size=None`.

    Example:
        >>> dataset = tfr.TFRecordDataset("data/train-*", min_after_dequeue=50)
        >>> loader = tfr.DataLoader(dataset, batch_size=32)
        >>> for step, batch in enumerate(loader, 1):
        ...     if step == 2:
        ...         state = loader.state_dict()  # save it with the model
        >>> resumed = tfr.DataLoader(dataset, batch_size=32)
        >>> resumed.load_state_dict(state)
        >>> [len(batch["id"]) for batch in resumed]
        [32, 4]
    """

    dataset: Chain

    def __init__(
        self, dataset: Chain, *args: Any, device: str | torch.device | int | None = None, **kwargs: Any
    ) -> None:
        if not isinstance(dataset, Chain):
            cause = f"tfr.DataLoader takes this package's datasets, mixes and chains, not a {type(dataset).__name__}."
            raise TypeError(f"{cause} Use torch's DataLoader, or do the wrapper's work in map() or flat_map().")
        require_plain(dataset, "tfr.DataLoader")
        if kwargs.get("shuffle"):
            raise ValueError("An iterable dataset has no shuffle=True. Pass min_after_dequeue= to the dataset.")
        super().__init__(dataset, *args, **kwargs)
        self.device = None if device is None else usable_device(device)
        require_few_workers(self.num_workers)
        if dataset._tfr_placement.split_workers is False and self.num_workers > 1:
            raise ValueError("With split_workers=False, every worker would give every record. Leave that option out.")
        if self.batch_size and dataset._tfr_pipeline.batched and self.collate_fn in (data.default_collate, collate):
            raise ValueError(BATCHED_TWICE)
        require_chosen_remainder(dataset._tfr_pipeline, dataset._tfr_world_size())

        self._loaded: LoaderState | None = None  # see `_pending_state` for how long it holds
        self._peeks = 0  # how many earlier iterations have gone on from it
        self._persistent: tuple[Sender, data.DataLoader[Any]] | None = None  # torch's loader, with its workers
        self._sure_iteration = 0  # all ranks have come to this one, as long as every iteration runs to its end
        # About the latest iteration.
        self._receiver: weakref.ref[Receiver] | None = None
        self._iteration_log: IterationLog | None = None
        self._order_check: agreement.OrderCheck | None = None
        self._epoch_at_iter: int | None = None  # what `set_epoch` had set when it began
        self._is_under_ray = False  # Ray's prepare_data_loader() fetches a batch ahead
        # About the iterations before it.
        self._has_read = False  # any of them gave a batch
        self._earlier_batches = 0  # how many they gave since that epoch was set

    def __getstate__(self) -> dict[str, Any]:
        not_copied = {"_iteration_log": None, "_receiver": None, "_persistent": None}
        return vars(self) | {"_loaded": self._pending_state()} | not_copied

    def set_epoch(self, epoch: int) -> None:
        """Make iterations from now on exactly this epoch, as `Chain.set_epoch` does.

        Args:
            epoch: The epoch's number, from 0. Pass the same on every rank, before iterating.

        Example:
            >>> loader = tfr.DataLoader(tfr.TFRecordDataset("data/train-*", min_after_dequeue=50), batch_size=32)
            >>> loader.set_epoch(3)
            >>> loader.state_dict()["epoch"]
            3
        """
        self.dataset.set_epoch(epoch)

    def state_dict(self, all_ranks: bool = False, group: dist.ProcessGroup | None = None) -> dict[str, Any]:
        """Return where this rank stands after the batches that it has handed over, as plain data.

        The state holds no samples, and takes about a kilobyte. Its `"epoch"` is the epoch to go on with.

        Args:
            all_ranks: Gather all ranks' states, which is always enough to resume on any layout. This is a collective,
                and each process gets the same result. Where several processes share a data-parallel rank, any of
                them may be the one that reads.
            group: The processes that take part in that collective. By default, all of them.

        Example:
            >>> loader = tfr.DataLoader(tfr.TFRecordDataset("data/train-*"), batch_size=32)
            >>> for batch in loader:
            ...     state = loader.state_dict()  # save it beside the model
            >>> state["epoch"], loader.state_dict()["epoch"]
            (0, 1)
        """
        if group is not None and not all_ranks:
            raise ValueError("group= says which processes gather their states. Pass all_ranks=True with it.")
        state = self._state()
        if all_ranks:
            return self._gathered(state, group).as_dict()
        return state._replace(order_may_differ=state.order_may_differ or self._order_may_differ(state)).as_dict()

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next iteration go on from a saved state.

        On the same layout it gives the batches of an unbroken run. With other numbers of ranks or workers, or another
        batch size, it gives the epoch's remaining records. A state that does not fit is a `ValueError` that says why.

        Args:
            state: What `state_dict()` returned, for one rank or for all, or a list of every rank's state.

        Example:
            >>> loader = tfr.DataLoader(tfr.TFRecordDataset("data/train-*"), batch_size=4)
            >>> next(iter(loader))["id"]
            tensor([0, 1, 2, 3])
            >>> resumed = tfr.DataLoader(tfr.TFRecordDataset("data/train-*"), batch_size=4)
            >>> resumed.load_state_dict(loader.state_dict())
            >>> next(iter(resumed))["id"]
            tensor([4, 5, 6, 7])
        """
        loaded = parse_loader_states(state)
        pipeline, _ = self._pipeline()
        if loaded.midway and internals.called_by_lightning():
            raise ValueError(_NEEDS_RESUME)
        resuming.resume(loaded, self._rank_reader(pipeline, loaded.next_epoch))  # to refuse it now, if it does not fit
        self._loaded, self._iteration_log, self._peeks = loaded, None, 0
        self._has_read, self._earlier_batches = False, 0

    def stats(self) -> dict[str, Any]:
        """Return figures about this rank's latest iteration.

        They are its `batches`, `samples`, `skipped` records and `seconds`, and `waiting`: the share of that time that
        the loop spent waiting for batches. Near 0, the loader is not the bottleneck.

        Example:
            >>> loader = tfr.DataLoader(tfr.TFRecordDataset("data/train-*"), batch_size=32)
            >>> batches = list(loader)
            >>> loader.stats()
            {'batches': 4, 'samples': 100, 'skipped': 0, 'seconds': ..., 'waiting': ...}
        """
        log = self._iteration_log
        seconds = log.seconds if log else 0.0
        return {
            "batches": log.batches if log else 0,
            "samples": log.samples if log else 0,
            "skipped": self.dataset.skipped,
            "seconds": seconds,
            "waiting": min(log.waited / seconds, 1.0) if log and seconds else 0.0,
        }

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if earlier := self._receiver and self._receiver():
            earlier.close()
        shared, loaded = self.dataset._shared_epoch, self._pending_state()
        peeks = self._peeks + bool(loaded and self._iteration_log and self._iteration_log.asked)
        with shared.undone_on_error():
            if loaded and loaded.midway:
                pipeline, state_epoch = self.dataset._tfr_pipeline, loaded.next_epoch.iteration
                if later_epoch_wins(pipeline, state_epoch, shared.epoch, partial(self._has_batches_left, loaded)):
                    loaded = None
            receiver, log = self._start(loaded)
            activity, self._is_under_ray = self._activity(), internals.called_by_ray()
            self._has_read, self._earlier_batches = activity.has_read, activity.batches
            self._epoch_at_iter, self._receiver = shared.epoch, weakref.ref(receiver)
            self._loaded, self._iteration_log, self._peeks = loaded, log, peeks
        return receiver

    def _has_batches_left(self, loaded: LoaderState) -> bool:
        """Find out, by reading, whether any batch of the state's epoch is left."""
        rest, _ = self._start(loaded)
        try:
            return any(True for _ in rest)
        finally:
            rest.close()
            self._persistent = None

    def _start(self, loaded: LoaderState | None) -> tuple[Receiver, IterationLog]:
        """Begin an iteration: find where this rank starts, and start its workers there."""
        shared = self.dataset._shared_epoch
        pipeline, finish = self._pipeline()
        reader = self._rank_reader(pipeline, shared.begin())
        rank, world_size, was_set = reader.reader_id.rank, reader.reader_id.world_size, shared.epoch is not None
        require_equal_steps(pipeline, world_size, agreement.is_possible(world_size))
        previous = self._iteration_log
        if previous and previous.ended and previous.start.iteration == self._sure_iteration:
            self._sure_iteration += 1

        start = resuming.at_start(reader)
        if loaded and (loaded.midway or not was_set):  # between epochs, `set_epoch` wins over a state
            reader, start = resuming.resume(loaded, reader)
            pipeline, was_set = reader.pipeline, loaded.common.epoch_was_set
            shared.resume(reader.epoch)
            self._sure_iteration = -1 if loaded.iterations_differ else start.iteration
        common = resuming.common_state(reader, was_set, self._in_order)
        if loaded and loaded.midway and reader.earlier_layouts == loaded.common.earlier_layouts:
            common = loaded.common  # the layout has not changed
        iteration_matters = not was_set and (pipeline.varies_by_epoch or pipeline.head.endless)
        self._order_check = agreement.OrderCheck(common, rank, start.iteration if iteration_matters else None)
        log = IterationLog(common, rank, start)

        must_agree = pipeline.ranks_may_differ(world_size)
        reader = replace(reader, no_repeats=must_agree, timed=self.timeout > 0)
        messages = self._start_workers(reader, start.readers if loaded else [], finish)
        move = mover(self.device) if self.device else None
        if not must_agree:
            return Receiver(messages, log, self._in_order, shared.finish, move), log
        identities = (int(identity, 16) for identity in common.identities)
        name = derive(*identities, world_size, common.assignment, was_set, bool(loaded))
        join = partial(agreement.Agreement, f"{name:x}", rank, world_size)
        repeater = replace(reader, earlier_layouts=None, repeating=True)
        repeats_so_far = [ReaderState(rank, stages=stages) for stages in start.repeats]
        start_repeats = partial(self._start_workers, repeater, repeats_so_far, finish)
        return AgreeingReceiver(messages, log, self._in_order, shared.finish, move, join, start_repeats), log

    def _start_workers(self, reader: Reader, starts: list[ReaderState], finish: Function | None) -> Iterator[Message]:
        """Run a `Sender` with these arguments, in torch's workers if there are any, and return its messages."""
        pipeline = reader.pipeline
        if reader.repeating and not (pipeline.shuffles or all(read.remainder_chosen for read in pipeline.head.reads)):
            warnings.warn(f"Rank {reader.reader_id.rank} {_UNMARKED_REPEATS}", stacklevel=4)
        if self._persistent and not starts:  # states reach only new workers
            sender, loader = self._persistent
            if sender.reader.reader_id == reader.reader_id:
                sender.set_next(reader.epoch, reader.repeating)
                return iter(loader)
        options = {name: getattr(self, name) for name in _PASSED_ON if hasattr(self, name)}
        sender = Sender(reader, starts, finish, self.dataset._shared_epoch)
        if not self.num_workers:
            return _without_workers(sender, options)
        if self.device and stream_module(self.device):
            options["pin_memory"] = True  # torch's thread then pins, and the loop's need not
        loader = data.DataLoader(sender, batch_size=None, collate_fn=_unchanged, **options)
        # Workers that finish an epoch of an earlier release cannot serve the next one.
        persists = self.persistent_workers and not old_states.is_old(pipeline)
        self._persistent = (sender, loader) if persists else None
        return iter(loader)

    @property
    def _in_order(self) -> bool:
        return bool(getattr(self, "in_order", True))

    def _pipeline(self) -> tuple[Pipeline, Function | None]:
        """Return the dataset's stages with this loader's batching, and `collate_fn` if it is still to be called."""
        pipeline = self.dataset._tfr_pipeline
        finish = Function(self.collate_fn, "collate_fn=")
        if self.batch_size:
            is_default = self.collate_fn in (data.default_collate, collate)
            make_list = None if is_default else Function(list, "collate_fn=")
            pipeline = pipeline.then(Batch(self.batch_size, self.drop_last, None, make_list))
        else:
            is_default = self.collate_fn in (data.default_collate, data.default_convert)
        if is_default and pipeline.ends_with_stacking:
            lazy = not (self.num_workers or self.pin_memory)
            return pipeline.with_last_batch(deferred=self.num_workers > 0, lazy=lazy), None
        return pipeline, finish

    def _rank_reader(self, pipeline: Pipeline, epoch: Epoch) -> Reader:
        """Return the reader of this rank's worker 0."""
        reader_id = self.dataset._tfr_placement.reading_rank()._replace(workers=self.num_workers or 1)
        of_dataset = self.dataset._tfr_pipeline
        batch_size = of_dataset.batch_size if of_dataset.batched else pipeline.batch_size
        return Reader(pipeline, reader_id, epoch, batch_size=batch_size)

    def _pending_state(self) -> LoaderState | None:
        """Return the loaded state, if the next iteration is to go on from it.

        A trainer may make an iterator and never use it, and a user may peek first. So the state holds until its
        epoch has ended or another is set. Without `set_epoch`, any iteration that is more than a peek uses it up.
        """
        loaded, log, epoch = self._loaded, self._iteration_log, self.dataset._shared_epoch.epoch
        if not (loaded and log and log.asked):
            return loaded
        if log.ended:
            return None
        if epoch is None:
            return loaded if is_peek(log.batches) and self._peeks < MOST_PEEKS else None
        return loaded if epoch == loaded.next_epoch.iteration else None

    def _state(self) -> LoaderState:
        """Return the loaded state if it is unused, else the latest iteration's, else the next epoch's start."""
        shared, loaded = self.dataset._shared_epoch, self._pending_state()
        log = self._iteration_log if shared.epoch == self._epoch_at_iter else None
        if loaded and (loaded.midway or shared.epoch is None) and not (log and log.asked):
            return loaded
        if log:
            # Lightning fetches a batch ahead from a loader that has no length.
            lightning_is_ahead = internals.called_by_lightning() and not self.dataset._tfr_pipeline.has_length
            return log.state(without_last=self._is_under_ray or lightning_is_ahead)
        pipeline, _ = self._pipeline()
        reader = self._rank_reader(pipeline, shared.upcoming())
        common = resuming.common_state(reader, shared.epoch is not None, self._in_order)
        return LoaderState(common, {reader.reader_id.rank: resuming.at_start(reader)})

    def _gathered(self, state: LoaderState, group: dist.ProcessGroup | None = None) -> LoaderState:
        """Return all ranks' states, given this rank's. This is a collective."""
        return agreement.gather_states(state, self.dataset._tfr_placement.rank_id().rank, self._activity(), group)

    def _activity(self) -> agreement.Activity:
        epoch = self.dataset._shared_epoch.epoch
        batches = self._iteration_log.batches if self._iteration_log else 0
        return agreement.Activity(
            has_read=self._has_read or batches > 0,
            has_loaded=bool(self._loaded),
            epoch=-1 if epoch is None else epoch,
            batches=self._earlier_batches + batches if epoch == self._epoch_at_iter else 0,
        )

    def _order_may_differ(self, state: LoaderState) -> bool:
        """Return whether other ranks may be reading in another order, so that this rank's state would not fit them."""
        log, check = self._iteration_log, self._order_check
        if not (log and log.asked and check and state.midway) or state.has_all_ranks:
            return False
        all_alike = check.all_ranks_alike()
        if all_alike:
            return False
        if all_alike is False and not is_peek(log.batches):  # before a step, the others may not have begun
            return True
        return check.iteration not in (None, self._sure_iteration)


def _without_workers(sender: Sender, options: dict[str, Any]) -> Iterator[Message]:
    """Return the messages with no loader in between.

    Torch's loader is run on one empty message. It thus checks the options, draws its seed, and shows whether it pins.
    """
    empty: Any = [Message([], None)]
    pins = next(iter(data.DataLoader(empty, batch_size=None, collate_fn=_unchanged, **options))) is not empty[0]
    return map(Message.pin_memory, sender) if pins else iter(sender)


def _unchanged(message: Any) -> Any:
    return message
