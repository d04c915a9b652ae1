"""`tfr.DataLoader`: its public members, and the rules for which state it stands at and goes on from."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias, cast

import torch
import torch.distributed as dist
from torch.utils import data

from torch_tfrecord.errors import require_int
from torch_tfrecord.order.global_batches import GlobalBatch
from torch_tfrecord.order.shares import MOST_PEEKS
from torch_tfrecord.pytorch import agreement
from torch_tfrecord.pytorch.chain import Chain, require_plain
from torch_tfrecord.pytorch.device import usable_device
from torch_tfrecord.pytorch.iterations import Iterations, RankIterations, Setup, StreamIterations
from torch_tfrecord.pytorch.reader import BATCHED_TWICE, later_epoch_wins
from torch_tfrecord.pytorch.receiver import IterationLog, Receiver, StreamLog
from torch_tfrecord.pytorch.shared_epoch import is_peek, require_few_workers
from torch_tfrecord.pytorch.state import LoaderState, StreamState, places_before
from torch_tfrecord.stages.batch import Batch
from torch_tfrecord.stages.filter import HOW_TO_COMPARE, Filter
from torch_tfrecord.stages.functions import Function
from torch_tfrecord.stages.pipeline import require_chosen_remainder
from torch_tfrecord.stages.streams import StreamedChain
from torch_tfrecord.tensors import internals
from torch_tfrecord.tensors.collation import collate

# The arguments that go unchanged to the torch loader that runs the workers. Older versions of torch lack the last.
_PASSED_ON = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context", "generator"),
    *("prefetch_factor", "persistent_workers", "pin_memory_device", "in_order"),
)
_NEEDS_RESUME = (
    "By itself, Lightning can lose a batch or skip a whole epoch when it resumes this loader. Pass "
    "callbacks=[torch_tfrecord.lightning.Resume()] to the Trainer, which can go on from this checkpoint too."
)
_WHAT_ADDS_UP = (
    "a + b is a chain if both are, both have an end, both or neither make batches, and they agree in rank=, "
    'world_size= and remainder="mask". Otherwise, use torch\'s DataLoader.'
)
_MOST_STEPS = 2**32
_SOUGHT = "seek() was called during this iteration. It takes effect in the next: leave the loop, and begin another."

State: TypeAlias = LoaderState | StreamState  # the latter with `global_batch_size`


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
        global_batch_size: How many samples, or packed rows, all ranks take together in one optimizer step. The global
            batches are then the same whatever the ranks, the workers and `batch_size`, which times the number of ranks
            must divide it. `step`, `seek` and `records` need it.
        streams: How many fixed streams make up each global batch, in equal parts. They divide the shuffle buffer among
            them. By default it is the largest divisor of `global_batch_size` up to 64. `loader.streams` gives it.
        **kwargs: The same by keyword, such as `num_workers`. To shuffle, pass `min_after_dequeue=` to the dataset,
            not `shuffle=True` here. If the dataset makes batches, pass `batch_size=None`.

    Examples:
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
        self,
        dataset: Chain,
        *args: Any,
        device: str | torch.device | int | None = None,
        global_batch_size: int | None = None,
        streams: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(dataset, Chain):
            cause = f"tfr.DataLoader takes this package's datasets, mixes and chains, not a {type(dataset).__name__}."
            fix = "Use torch's DataLoader, or do the wrapper's work in map() or flat_map()."
            raise TypeError(f"{cause} {_WHAT_ADDS_UP if isinstance(dataset, data.ChainDataset) else fix}")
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
        global_batch = None if global_batch_size is None else GlobalBatch.of(global_batch_size, streams)
        self.global_batch_size = global_batch.size if global_batch else None
        self.streams = global_batch.streams if global_batch else None
        self._iterations: Iterations[Any] = StreamIterations(global_batch) if global_batch else RankIterations()
        if chain := self._streamed():
            chain.batches_per_step(dataset._tfr_world_size())
            chain.check_repeats()
            chain.warn_of_shared_shards()
        elif streams is not None:
            raise ValueError("streams= says how many streams make up a global batch. Pass global_batch_size= with it.")
        else:
            require_chosen_remainder(dataset._tfr_pipeline, dataset._tfr_world_size())

        self._loaded: State | None = None  # see `_pending_state` for how long it holds
        self._epoch_at_load: int | None = None  # what `set_epoch` had set when it was loaded
        self._peeks = 0  # how many earlier iterations have gone on from it
        # About the latest iteration.
        self._receiver: weakref.ref[Receiver] | None = None
        self._iteration_log: IterationLog | None = None
        self._epoch_at_iter: int | None = None  # what `set_epoch` had set when it began
        self._is_under_ray = False  # Ray's prepare_data_loader() fetches a batch ahead
        # About the iterations before it.
        self._has_read = False  # any of them gave a batch
        self._earlier_batches = 0  # how many they gave since that epoch was set

    def __getstate__(self) -> dict[str, Any]:
        not_copied = {"_iteration_log": None, "_receiver": None}
        return vars(self) | {"_loaded": self._pending_state(), "_iterations": copy.copy(self._iterations)} | not_copied

    def __len__(self) -> int:
        """Return how many batches this rank has in a whole epoch. If that is unknown, a `TypeError` says why."""
        chain = self._streamed()
        return chain.length(self.dataset._tfr_world_size()) if chain else super().__len__()

    def set_epoch(self, epoch: int) -> None:
        """Make iterations from now on exactly this epoch, as `Chain.set_epoch` does.

        Args:
            epoch: The epoch's number, from 0. Pass the same on every rank, before iterating.

        Examples:
            >>> loader = tfr.DataLoader(tfr.TFRecordDataset("data/train-*", min_after_dequeue=50), batch_size=32)
            >>> loader.set_epoch(3)
            >>> loader.state_dict()["epoch"]
            3
        """
        self.dataset.set_epoch(epoch)

    def state_dict(self, all_ranks: bool = False, group: dist.ProcessGroup | None = None) -> dict[str, Any]:
        """Return where this rank stands after the batches that it has handed over, as plain data.

        The state holds no samples, and takes about a kilobyte, or some hundred bytes for each stream. Its `"epoch"` is
        the epoch to go on with. With `global_batch_size` any rank's is enough, and all ranks' only spares a replay.

        Args:
            all_ranks: Gather all ranks' states, which is always enough to resume on any layout. This is a collective,
                and each process gets the same result. Where several processes share a data-parallel rank, any of
                them may be the one that reads.
            group: The processes that take part in that collective. By default, all of them.

        Examples:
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
        iterations = self._iterations
        if isinstance(iterations, RankIterations) and isinstance(state, LoaderState):
            may_differ = state.order_may_differ or iterations.order_may_differ(state, self._iteration_log)
            state = state._replace(order_may_differ=may_differ)
        return state.as_dict()

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next iteration go on from a saved state.

        On the same layout it gives the batches of an unbroken run. With other numbers of ranks or workers, or another
        batch size, it gives the epoch's remaining records or, with `global_batch_size`, the global batches of an
        unbroken run. A state that does not fit is a `ValueError` that says why.

        Args:
            state: What `state_dict()` returned, for one rank or for all, or a list of every rank's state.

        Examples:
            >>> loader = tfr.DataLoader(tfr.TFRecordDataset("data/train-*"), batch_size=4)
            >>> next(iter(loader))["id"]
            tensor([0, 1, 2, 3])
            >>> resumed = tfr.DataLoader(tfr.TFRecordDataset("data/train-*"), batch_size=4)
            >>> resumed.load_state_dict(loader.state_dict())
            >>> next(iter(resumed))["id"]
            tensor([4, 5, 6, 7])
        """
        loaded = self._iterations.parse(state)
        if loaded.midway and internals.called_by_lightning():
            raise ValueError(_NEEDS_RESUME)
        self._iterations.require_fit(self._setup(), loaded)
        self._go_on_from(loaded)

    @property
    def step(self) -> int:
        """How many global batches of this epoch have been handed over, counting any before a resume or a `seek`.

        It needs `global_batch_size`. Steps count from 0, so after a step's last batch, its number is `step - 1`.

        Examples:
            >>> loader = tfr.DataLoader(tfr.TFRecordDataset("data/train-*"), batch_size=25, global_batch_size=50)
            >>> [loader.step for batch in loader]
            [0, 1, 1, 2]
        """
        if not self.global_batch_size:
            raise AttributeError(_needs_streams("step"))
        current = self._current()
        if isinstance(current, StreamLog):
            return current.position(self._wrapper_is_ahead()).step
        return current.step if isinstance(current, StreamState) else 0

    def seek(self, step: int) -> None:
        """Make the next iteration start at this global batch of the epoch that is set. It needs `global_batch_size`.

        Where each record is one item, that takes no reading. Otherwise the streams are replayed, from a loaded state or
        the latest iteration if that is before the step, and else from the start of the epoch.

        Args:
            step: The number of the global batch, from 0. Pass the same on every rank. After `load_state_dict`, it is a
                step of the state's epoch, unless another has been set since.

        Examples:
            >>> dataset = tfr.TFRecordDataset("data/train-*")
            >>> loader = tfr.DataLoader(dataset, batch_size=4, global_batch_size=4, streams=2)
            >>> loader.seek(10)
            >>> next(iter(loader))["id"]
            tensor([20, 21, 70, 71])
        """
        chain, target = self._way_to(step, "seek()", self._state().next_epoch.iteration)
        if chain.steps is not None and step > chain.steps:
            raise ValueError(f"seek({step}) is past the end of an epoch, whose steps are 0 to {chain.steps - 1}.")
        if running := self._receiver and self._receiver():
            running.refuse(RuntimeError(_SOUGHT))
        self._go_on_from(target)

    def records(self, step: int) -> list[str]:
        """Return the `"_key"` of each record in a global batch, over all ranks. It needs `global_batch_size`.

        Any one process may call it, at any time. It reads as `seek` would, and does not move the loader. All records of
        a packed row are named, and `torch-tfrecord head KEY` shows one.

        Args:
            step: The number of the global batch, from 0. It is of the epoch that was last set, loaded or iterated.

        Examples:
            >>> loader = tfr.DataLoader(tfr.TextLineDataset("data/lines.txt"), batch_size=2, global_batch_size=2)
            >>> [key.rpartition("/")[2] for key in loader.records(1)]
            ['lines.txt:1', 'lines.txt:3']
        """
        latest = log.start if isinstance(log := self._current(), StreamLog) else self._state()
        chain, target = self._way_to(step, "records()", latest.next_epoch.iteration)
        if (keys := chain.keys(target.epoch, target.step, target.places)) is None:
            raise IndexError(f"Epoch {target.epoch} ends before step {step}. Steps count from 0 in each epoch.")
        return keys

    def stats(self) -> dict[str, Any]:
        """Return figures about this rank's latest iteration.

        They are its `batches`, `samples`, `skipped` records and `seconds`, and `waiting`: the share of that time that
        the loop spent waiting for batches. Near 0, the loader is not the bottleneck.

        Examples:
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
            receiver, log = self._iterations.start(self._setup(), loaded, self._iteration_log)
            receiver.warning_if_empty = "" if loaded else self._warning_if_empty()
            activity, self._is_under_ray = self._activity(), internals.called_by_ray()
            self._has_read, self._earlier_batches = activity.has_read, activity.batches
            self._epoch_at_iter, self._receiver = shared.epoch, weakref.ref(receiver)
            self._loaded, self._iteration_log, self._peeks = loaded, log, peeks
        return receiver

    def _warning_if_empty(self) -> str:
        """A filter that keeps nothing says so itself, but for several ranks or streams, of which it sees only one."""
        pipeline = self.dataset._tfr_pipeline
        filters = [stage.label for stage in pipeline.all_stages if isinstance(stage, Filter)]
        if filters and (self.global_batch_size or pipeline.ranks_may_differ(self.dataset._tfr_world_size())):
            cause = f"No rank has a batch, so {filters[0]} keeps nothing of the whole dataset, or too little."
            return f"{cause} {HOW_TO_COMPARE}"
        return ""

    def _has_batches_left(self, loaded: State) -> bool:
        """Find out, by reading, whether any batch of the state's epoch is left."""
        rest, _ = self._iterations.start(self._setup(), loaded, self._iteration_log)
        try:
            return any(True for _ in rest)
        finally:
            rest.close()
            self._iterations.persistent = None

    def _setup(self) -> Setup:
        dataset, pipeline = self.dataset, self.dataset._tfr_pipeline
        if self.batch_size:
            is_default = self.collate_fn in (data.default_collate, collate)
            make_list = None if is_default else Function(list, "collate_fn=")
            pipeline = pipeline.then(Batch(self.batch_size, self.drop_last, None, make_list))
        else:
            is_default = self.collate_fn in (data.default_collate, data.default_convert)
        finish = None if is_default and pipeline.ends_with_stacking else Function(self.collate_fn, "collate_fn=")
        options = {name: getattr(self, name) for name in _PASSED_ON if hasattr(self, name)}
        shared, placement = dataset._shared_epoch, dataset._tfr_placement
        return Setup(shared, placement, dataset._tfr_pipeline, pipeline, finish, options, self.device)

    def _streamed(self) -> StreamedChain | None:
        return self._iterations.chain(self._setup()) if isinstance(self._iterations, StreamIterations) else None

    def _way_to(self, step: int, method: str, epoch: int) -> tuple[StreamedChain, StreamState]:
        """Return the chain, and the state at a step, with the known places that lead there.

        Its epoch is that of a state that was just loaded, or else the one that is set, or else `epoch`.
        """
        if not (chain := self._streamed()):
            raise ValueError(_needs_streams(method))
        require_int("step", step, 0)
        if step >= _MOST_STEPS:
            raise ValueError(f"step must be below 2**32, not {step}.")
        set_epoch, log, loaded = self.dataset._shared_epoch.epoch, self._iteration_log, self._loaded
        known = [loaded] if isinstance(loaded, StreamState) else []
        is_loaded = bool(known) and not (known[0].any_epoch or (log and log.asked) or set_epoch != self._epoch_at_load)
        epoch = known[0].epoch if is_loaded else epoch if set_epoch is None else set_epoch
        known += [log.start, log.state()] if isinstance(log, StreamLog) else []
        places = places_before(known, epoch, int(step) * chain.global_batch.part)
        return chain, StreamState(chain.setting, epoch, int(step), places=places, sought=True, any_epoch=not is_loaded)

    def _go_on_from(self, state: State) -> None:
        self._loaded, self._iteration_log, self._peeks = state, None, 0
        self._epoch_at_load = self.dataset._shared_epoch.epoch
        self._has_read, self._earlier_batches = False, 0

    @contextmanager
    def _keeping_seek(self) -> Iterator[None]:
        """For a trainer that loads a state and sets the epoch. A `seek` from before it began holds after that too."""
        loaded, log = self._loaded, self._iteration_log
        is_used = log and (log.ended or not is_peek(log.batches))
        yield
        if isinstance(loaded, StreamState) and loaded.sought and not is_used:
            self.seek(loaded.step)

    def _require_whole_steps(self, accumulated: int, option: str) -> None:
        """Refuse a trainer that takes an optimizer step after so many batches, if that cuts a global batch in two."""
        chain = self._streamed()
        if chain and accumulated % (batches := chain.batches_per_step(self.dataset._tfr_world_size())):
            cause = f"On this layout, global_batch_size={self.global_batch_size} takes {batches} batches of each rank,"
            raise ValueError(f"{cause} but the optimizer would step after {accumulated}. Pass {option}={batches}.")

    def _pending_state(self) -> State | None:
        """Return the loaded state, if the next iteration is to go on from it.

        A trainer may make an iterator and never use it, and a user may peek first. So the state holds until its
        epoch has ended or another is set. Without `set_epoch`, any iteration that is more than a peek uses it up. That
        always goes for the state that `seek` makes.
        """
        loaded, log, epoch = self._loaded, self._iteration_log, self.dataset._shared_epoch.epoch
        sought = loaded if isinstance(loaded, StreamState) and loaded.sought else None
        if not (loaded and log and log.asked):
            return sought.in_epoch(epoch) if sought and sought.any_epoch and epoch is not None else loaded
        if log.ended or (sought and not is_peek(log.batches)):
            return None
        if epoch is None:
            return loaded if is_peek(log.batches) and self._peeks < MOST_PEEKS else None
        return loaded if epoch == loaded.next_epoch.iteration else None

    def _current(self) -> State | IterationLog | None:
        """Return the loaded state if it is unused, or else the latest log, unless another epoch was set since."""
        shared, loaded = self.dataset._shared_epoch, self._pending_state()
        log = self._iteration_log if shared.epoch == self._epoch_at_iter else None
        return loaded if loaded and (loaded.midway or shared.epoch is None) and not (log and log.asked) else log

    def _wrapper_is_ahead(self) -> bool:
        """Lightning fetches a batch ahead from a loader that has no length, and Ray from any."""
        return self._is_under_ray or (internals.called_by_lightning() and not self._has_length)

    @property
    def _has_length(self) -> bool:
        chain = self._streamed()
        return (chain.in_streams if chain else self.dataset._tfr_pipeline).has_length

    def _state(self) -> State:
        """Return where the loader stands. With neither a loaded state nor a log, that is the next epoch's start."""
        current = self._current()
        if isinstance(current, IterationLog):
            return cast(State, current.state(self._wrapper_is_ahead()))
        if current:
            return current
        return cast(State, self._iterations.unread(self._setup()))

    def _gathered(self, state: State, group: dist.ProcessGroup | None = None) -> State:
        """Return all ranks' states, given this rank's. This is a collective."""
        rank, activity = self.dataset._tfr_placement.rank_id().rank, self._activity()
        what = state.setting if isinstance(state, StreamState) else (state.common.identities, state.common.setting)
        stored = agreement.gather_states(state.as_dict(), what, rank, activity, group)
        state = cast(State, self._iterations.parse(stored))
        only_loaded = activity.has_loaded and not activity.has_read  # so the state is as complete as when it was saved
        if isinstance(state, LoaderState) and state.midway and not (state.has_all_ranks or only_loaded):
            cause = f"all_ranks=True needs a process group that holds all {state.common.world_size} ranks."
            raise ValueError(f"{cause} Without one, save each rank's state_dict(), and load a list of them.")
        return state

    def _activity(self) -> agreement.Activity:
        epoch = self.dataset._shared_epoch.epoch
        batches = self._iteration_log.batches if self._iteration_log else 0
        return agreement.Activity(
            has_read=self._has_read or batches > 0,
            has_loaded=bool(self._loaded),
            epoch=-1 if epoch is None else epoch,
            batches=self._earlier_batches + batches if epoch == self._epoch_at_iter else 0,
        )


def _needs_streams(member: str) -> str:
    return f"{member} needs global_batch_size= on the loader, which makes each step the same on every layout."
