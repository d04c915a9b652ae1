"""`Resume`, a callback for the Hugging Face Trainer. Every private name of the Trainer's that we use is here.

The callback patches its Trainer (`_TrainerPatch`), so that batches come from `_Training` and `_Evaluation` instead of
the Trainer's loaders, and so that each checkpoint holds the loader's state.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial, wraps
from typing import Any

import torch
from accelerate.utils import recursively_apply  # type: ignore[import-untyped]
from transformers import Trainer, TrainerCallback, __version__

from torch_tfrecord.order.hashing import derive
from torch_tfrecord.pytorch.chain import Chain
from torch_tfrecord.pytorch.loader import DataLoader, State
from torch_tfrecord.tensors.sample import Sample

__all__ = ["Resume"]

_KEY = "Resume"  # in trainer_state.json, under "stateful_callbacks"
_VALID = "_valid"


class Resume(TrainerCallback):
    """Makes every checkpoint resume with the first batch that its weights have not seen, and sets the epoch.

    Each rank reads its part of the records. `train_dataset` and `eval_dataset` may be a `tfr.DataLoader`, whose batches
    reach the model as they are, or a dataset, which is batched as the Trainer's arguments and `data_collator` say.
    Pass the callback to the Trainer's constructor: it cannot be added later.

    Examples:
        >>> from transformers import Trainer, TrainingArguments
        >>> from torch_tfrecord.transformers import Resume
        >>> loader = tfr.DataLoader(tfr.TFRecordDataset("data/train-*", min_after_dequeue=50), batch_size=32)
        >>> arguments = TrainingArguments("out", max_steps=100, use_cpu=True)
        >>> trainer = Trainer(torch.nn.Linear(2, 3), arguments, train_dataset=loader, callbacks=[Resume()])
        >>> trainer.train(resume_from_checkpoint=True)  # doctest: +SKIP
    """

    # The callback has no attributes, since `restore_callback_states_from_checkpoint` replaces it with a new one.

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _TrainerPatch(_calling_trainer())

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not isinstance(batches := kwargs["train_dataloader"], _Training):
            cause = "Resume does not have the Trainer's loader: it was added later, or the loader was wrapped since"
            raise TypeError(f"{cause}, as for XLA's FSDP or Ulysses. Pass callbacks=[Resume()] to the constructor.")
        batches.begin()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        kwargs["train_dataloader"].note_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        kwargs["train_dataloader"].end_step()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        kwargs["train_dataloader"].end_epoch()


def _calling_trainer() -> Any:
    """Find the Trainer on the call stack. A callback is not told it, and has no other way to give it a loader."""
    frame = inspect.currentframe()
    while frame and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    if frame is None:
        raise TypeError("Resume works only in a transformers.Trainer. Pass callbacks=[Resume()] to its constructor.")
    return frame.f_locals["self"]


class _TrainerPatch:
    """Wraps the methods of one Trainer, of any subclass, that make its loaders and save its state.

    Each method here is named for the one that it wraps, and gets that as `original`.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._training: _Training | None = None
        self._may_restart = False  # the user's `ignore_data_skip`: an epoch without a saved state may start again
        for name in "train", "get_train_dataloader", "get_eval_dataloader", "get_test_dataloader", "_save_checkpoint":
            original = getattr(trainer, name)
            setattr(trainer, name, wraps(original)(partial(getattr(self, name), original)))

    def train(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        args, evaluated = self._trainer.args, self._trainer.eval_dataset
        if args.eval_strategy != "no":  # what is refused must not wait for the first evaluation
            for source in evaluated.values() if isinstance(evaluated, dict) else [evaluated]:
                self._evaluation(source)
        self._may_restart, args.ignore_data_skip = args.ignore_data_skip, True  # the loader skips by itself
        try:
            return original(*arguments, **options)
        finally:
            args.ignore_data_skip = self._may_restart
            if self._training:
                self._training.close()

    def get_train_dataloader(self, original: Callable[[], Any]) -> _Training:
        trainer, source = self._trainer, self._trainer.train_dataset
        if self._is_overridden("get_train_dataloader"):
            source = original()
        if isinstance(source, Chain):
            source = _loader(trainer, source, trainer._train_batch_size, _collator(trainer))
        if not isinstance(source, DataLoader):
            cause = "Resume needs a tfr.DataLoader, or one of this package's datasets, as train_dataset."
            raise TypeError(f"{cause} Join several datasets with tfr.mix().")
        _require_ranks_in_step(trainer, source.dataset, "train_dataset")
        source._require_whole_steps(trainer.args.gradient_accumulation_steps, "gradient_accumulation_steps")
        _require_last_step(trainer, source)
        if self._training:
            self._training.close()
        self._training = _Training(trainer, source, self._may_restart)
        return self._training

    def get_eval_dataloader(self, original: Callable[[Any], Any], eval_dataset: Any = None) -> Any:
        source = self._trainer.eval_dataset if eval_dataset is None else eval_dataset
        evaluation = self._evaluation(self._trainer.eval_dataset[source] if isinstance(source, str) else source)
        return original(eval_dataset) if evaluation is None else evaluation

    def get_test_dataloader(self, original: Callable[[Any], Any], test_dataset: Any) -> Any:
        if isinstance(test_dataset, DataLoader | Chain) and _ranks(self._trainer) > 1:
            cause = "On several ranks, an iterable dataset's predictions would not be one for each record, in order."
            raise ValueError(f"{cause} Give predict() dataset.indexed(), which the Trainer splits, or use one rank.")
        evaluation = self._evaluation(test_dataset, "get_test_dataloader")
        return original(test_dataset) if evaluation is None else evaluation

    def _evaluation(self, source: Any, method: str = "get_eval_dataloader") -> _Evaluation | None:
        """Return the batches to evaluate `source` with, or None to leave it to the Trainer's loader."""
        trainer, ranks = self._trainer, _ranks(self._trainer)
        if self._is_overridden(method):
            return None
        if isinstance(source, Chain) and source._tfr_world_size() == 1 < ranks:
            if trainer.args.accelerator_config.dispatch_batches is False:
                cause = "With dispatch_batches=False, the Trainer would repeat some of eval_dataset's records."
                raise ValueError(f'{cause} Leave out its rank= and world_size=, and pass remainder="mask" to it.')
        elif isinstance(source, Chain) and not (ranks == 1 and trainer.args.batch_eval_metrics):
            source = _loader(trainer, source, trainer.args.eval_batch_size, partial(_with_valid, _collator(trainer)))
        return _Evaluation(trainer, source) if isinstance(source, DataLoader) else None

    def _is_overridden(self, name: str) -> bool:
        return getattr(type(self._trainer), name) is not getattr(Trainer, name)

    def _save_checkpoint(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self._training and not self._training.stores_each_step:
            self._training.store()
        return original(*arguments, **options)


class _Training:
    """The Trainer's training loader: it gives our loader's batches, and notes its state at each optimizer step.

    The Trainer takes the epoch to be its step count divided by the loader's length. That is wrong where there is no
    length, records are skipped or the layout has changed, so the epoch is counted here.
    """

    def __init__(self, trainer: Any, loader: DataLoader, may_restart: bool) -> None:
        self._trainer, self._args, self._loader, self._may_restart = trainer, trainer.args, loader, may_restart
        self._length = len(loader) if loader._has_length else None
        self._by_epochs = self._args.max_steps <= 0
        self._steps = self._length and -(-self._length // self._args.gradient_accumulation_steps)  # of an epoch
        self._epoch, self._taken, self._stepped = 0, 0, 0  # the epoch's batches: fetched, and stepped on
        self._batches: Iterator[Any] = iter(())
        self._has_ended = self._is_resuming = False
        self._noted: tuple[int, State] | None = None  # the latest step's number, and the loader's state then
        self._generator = torch.Generator()
        self.dataset = _counted(loader)
        # On a signal, ranks save at different moments, so they cannot gather their states then.
        self.stores_each_step: bool = getattr(self._args, "enable_jit_checkpoint", False)

    def __len__(self) -> int:
        if self._length is None or not self._by_epochs:
            raise TypeError("With max_steps, an epoch ends when its records do, whatever the loader's length.")
        return self._length

    def __bool__(self) -> bool:
        return True

    def begin(self) -> None:
        """Load the checkpoint's state, if there is one, and set the loader's epoch."""
        handler = self._trainer.callback_handler  # the other callbacks are to see the epoch as it is counted here
        handler.callbacks = sorted(handler.callbacks, key=lambda callback: not isinstance(callback, Resume))
        with self._loader._keeping_seek():
            self._resume()
        self._note_state(self._trainer.state.global_step)

    def _resume(self) -> None:
        state, self._loader._iteration_log = self._trainer.state, None  # forget an earlier run
        saved = state.stateful_callbacks.get(_KEY) or _from_users_callback(state, self._steps)
        if saved and saved["version"] != 1:
            raise ValueError(f"Resume's state has version {saved['version']}, newer than 1. Upgrade torch_tfrecord.")
        if saved and saved["global_step"] == state.global_step:
            self._load(saved)
        elif state.global_step and not self._may_restart:
            cause = f"The checkpoint of step {state.global_step} was saved without Resume, so it does not say"
            fix = "Pass ignore_data_skip=True to start its epoch again, or resume it without Resume."
            raise ValueError(f"{cause} which records were seen. {fix}")
        elif self._length:
            self._epoch = int(state.epoch or 0)
        self._loader.set_epoch(self._epoch)

    def _load(self, saved: dict[str, Any]) -> None:
        if self._by_epochs and saved["steps_per_epoch"] != self._steps:
            cause = f"An epoch had {saved['steps_per_epoch']} steps when the checkpoint was saved and has {self._steps}"
            effect = "so num_train_epochs would cut the run short or repeat data"
            fix = "Keep the product of ranks, batch size and gradient_accumulation_steps, or pass max_steps."
            raise ValueError(f"{cause} now, {effect}. {fix}")
        self._loader.load_state_dict(saved["loader"])
        self._epoch, self._is_resuming = saved["loader"]["epoch"], True
        self._taken = self._stepped = round(saved["share"] * self._scale)

    @property
    def _scale(self) -> int:
        """How many batches an epoch has. With no length, the Trainer goes by those of the whole run."""
        return int(self._length or self._args.max_steps * self._args.gradient_accumulation_steps)

    def __iter__(self) -> _Training:
        state, self._has_ended = self._trainer.state, False
        is_over = state.global_step >= state.max_steps or (self._by_epochs and self._epoch >= state.num_train_epochs)
        if is_over and self._noted:  # before `begin`, the caller is not the training loop
            self._is_resuming = False  # the checkpoint is that of a finished run
            return self
        # Torch would take the workers' seeds from the global generator, and a resumed run's dropout would differ.
        self._generator.manual_seed(derive(self._args.seed, self._args.process_index, state.global_step))
        if self._loader.generator is None:
            self._loader.generator = self._generator
        self._batches = iter(self._loader)
        return self

    def __next__(self) -> Any:
        is_first, self._is_resuming = self._is_resuming, False
        for batch in self._batches:
            self._taken += 1
            return batch
        if is_first:  # the checkpoint was saved after its epoch's last batch
            self._start_next_epoch()
            return next(iter(self))
        self._has_ended = True
        self._stop_if_ended()
        raise StopIteration

    def _stop_if_ended(self) -> None:
        """End the Trainer's epoch after the last batch. It would go on asking for more, `max_steps` times."""
        if self._has_ended and self._stepped == self._taken:
            self._trainer.control.should_epoch_stop = True

    def note_step(self) -> None:
        """Note the loader's state. The Trainer fetches the batches of one step at a time, so it holds none now."""
        self._stepped = self._taken
        self._note_state(self._trainer.state.global_step + 1)

    def end_step(self) -> None:
        self._trainer.state.epoch = self._epoch + min(self._stepped / self._scale, 1)
        self._stop_if_ended()

    def end_epoch(self) -> None:
        state, control = self._trainer.state, self._trainer.control
        if control.should_training_stop:  # perhaps midway, where a longer run would go on
            return
        self._start_next_epoch()
        self._note_state(state.global_step)
        state.epoch = float(self._epoch)
        control.should_training_stop = self._by_epochs and self._epoch >= state.num_train_epochs

    def _start_next_epoch(self) -> None:
        self._epoch, self._taken, self._stepped, self._batches = self._epoch + 1, 0, 0, iter(())
        self._loader.set_epoch(self._epoch)

    def _note_state(self, global_step: int) -> None:
        self._noted = global_step, self._loader._state()
        if self.stores_each_step:
            self.store()

    def store(self) -> None:
        """Put all ranks' loader states in the Trainer's state. This is a collective."""
        if self._noted:
            self._trainer.state.stateful_callbacks[_KEY] = {
                "version": 1,
                "global_step": self._noted[0],
                "steps_per_epoch": self._steps,
                "share": 0 if self._noted[1].ended else self._stepped / self._scale,
                "loader": self._loader._gathered(self._noted[1]).as_dict(),
            }

    def close(self) -> None:
        """Let the workers go, and leave the loader ready for another run."""
        self._batches, self._loader._loaded = iter(()), None
        if self._loader.generator is self._generator:
            self._loader.generator = None


def _from_users_callback(state: Any, steps_per_epoch: int | None) -> dict[str, Any] | None:
    """Return what `store` would have saved, if a user's callback kept the loader's state under "loader"."""
    if loader := state.stateful_callbacks.pop("loader", None):
        counts = {"version": 1, "global_step": state.global_step, "steps_per_epoch": steps_per_epoch}
        return counts | {"share": state.epoch % 1, "loader": loader}
    return None


class _Evaluation:
    """One rank's batches for evaluation, with a way to gather results in which each sample counts once."""

    def __init__(self, trainer: Any, loader: DataLoader) -> None:
        pipeline, ranks = loader.dataset._tfr_pipeline, _ranks(trainer)
        _require_ranks_in_step(trainer, loader.dataset, "eval_dataset")
        self.dataset, skips = _counted(loader), any(read.skip_errors for read in pipeline.head.reads)
        if ranks > 1 and not pipeline.masks and (self.dataset is None or len(self.dataset) % ranks or skips):
            cause = f"eval_dataset may not divide among {ranks} ranks, and repeats would count in the metrics."
            raise ValueError(f'{cause} Pass remainder="mask" to it.')
        if (chain := loader._streamed()) and chain.has_repeats and not pipeline.masks:
            cause = "eval_dataset's last global batches would be filled with repeats, which would count in the metrics."
            raise ValueError(f'{cause} Leave out global_batch_size=, or pass remainder="mask".')
        if trainer.args.batch_eval_metrics:
            cause = "batch_eval_metrics works only with the Trainer's own loader."
            raise ValueError(f"{cause} Leave it out, or evaluate dataset.indexed().")
        self._trainer, self._loader = trainer, loader
        self._samples = 0  # how many of the current batch's samples are no repeats

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        trainer, args = self._trainer, self._trainer.args
        trainer.gather_function = partial(recursively_apply, self._gather)
        # A batch's loss must not be averaged across ranks, since the losses of repeats are left out.
        averages, args.average_tokens_across_devices = args.average_tokens_across_devices, False
        try:
            with torch.random.fork_rng(devices=()):  # see _Training.__iter__
                batches = iter(self._loader)
            for batch in batches:
                inputs = dict(batch)
                valid = inputs.pop(_VALID, None)
                self._samples = _count_rows(inputs) if valid is None else int(valid.sum())
                # A batch of nothing but repeats is run too, since the model may have collectives.
                yield _rows(inputs, valid) if valid is not None and 0 < self._samples < len(valid) else inputs
        finally:
            args.average_tokens_across_devices = averages

    def _gather(self, results: torch.Tensor) -> torch.Tensor:
        """Join all ranks' results for one batch. Ranks may have different numbers of rows, or none."""
        accelerator, results = self._trainer.accelerator, torch.atleast_1d(results)
        if not self._samples:
            results = results[:0]
        elif results.shape == (self._trainer.args.eval_batch_size,) != (self._samples,):
            results = results[:1].repeat(self._samples)  # the loss, which the Trainer repeats for a batch of that size
        counts = accelerator.gather(torch.tensor([len(results)], device=results.device)).tolist()
        padded = torch.cat([results, results.new_zeros(max(*counts, 1) - len(results), *results.shape[1:])])
        parts = accelerator.gather(padded).chunk(len(counts))
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def _count_rows(batch: Mapping[str, Any]) -> int:
    return next(len(value) for value in batch.values() if torch.is_tensor(value) and value.ndim)


def _rows(value: Any, valid: torch.Tensor) -> Any:
    if isinstance(value, Mapping):
        return {key: _rows(inner, valid) for key, inner in value.items()}
    if isinstance(value, list) and len(value) == len(valid):
        return [row for row, keep in zip(value, valid.tolist(), strict=True) if keep]
    return value[valid] if torch.is_tensor(value) and value.shape[:1] == valid.shape else value


def _ranks(trainer: Any) -> int:
    """Return the Trainer's number of data-parallel ranks."""
    one_rank = trainer._train_batch_size * trainer.args.gradient_accumulation_steps
    return int(trainer.get_total_train_batch_size(trainer.args) // one_rank)


def _require_ranks_in_step(trainer: Any, dataset: Chain, name: str) -> None:
    ranks, parts = _ranks(trainer), dataset._tfr_world_size()
    if parts != ranks:
        cause = f"{name} is split among {parts} ranks, but the Trainer has {ranks}, so records would repeat or be lost."
        raise ValueError(
            f"{cause} Leave out rank= and world_size=, or under tensor parallelism pass those of the data."
        )
    if ranks > 1 and any(read.rules.remainder == "keep" for read in dataset._tfr_pipeline.head.reads):
        raise ValueError(f'With remainder="keep" in {name}, ranks would wait for each other for ever. Leave that out.')


def _require_last_step(trainer: Any, loader: DataLoader) -> None:
    """Refuse an epoch that would not end on an optimizer step, under a Trainer before 5.27.

    That can carry the gradients of an epoch's last batches into the next, and no checkpoint has them.
    """
    pipeline, batches = loader.dataset._tfr_pipeline, trainer.args.gradient_accumulation_steps
    per_step = chain.batches_per_step(_ranks(trainer)) if (chain := loader._streamed()) else 1
    divides = batches == per_step or pipeline.head.endless or (loader._has_length and len(loader) % batches == 0)
    if not divides and tuple(map(int, __version__.split(".")[:2])) < (5, 27):
        cause = f"With transformers {__version__}, gradient_accumulation_steps must divide the batches of an epoch."
        raise ValueError(f"{cause} Upgrade to 5.27 or later, or pass num_epochs=None to the dataset, and max_steps.")


def _counted(loader: DataLoader) -> range | None:
    """Return a stand-in for the loader's `dataset`, whose length the Trainer takes as all ranks' samples."""
    pipeline = loader.dataset._tfr_pipeline
    return range(pipeline.samples) if pipeline.has_length and pipeline.samples is not None else None


def _collator(trainer: Any) -> Any:
    return partial(_collate, trainer._get_collator_with_removed_columns(list), trainer.data_collator)


def _collate(remove_columns: Callable[[list[Any]], list[Any]], collator: Any, samples: list[Any]) -> Any:
    """Remove unused columns, and collate. The Trainer removes them by making plain dicts, so put the pads back."""
    kept = remove_columns(samples)
    for row, (sample, rest) in enumerate(zip(samples, kept, strict=True)):
        if isinstance(sample, Sample) and type(rest) is dict:
            kept[row] = Sample(rest, {key: rule for key, rule in sample._padding.items() if key in rest})
    return collator(kept)


def _with_valid(collator: Callable[[list[Any]], Any], samples: list[Any]) -> Any:
    """Collate a batch for evaluation. A collator may drop "_valid" or join samples, so repeats are left out first."""
    valid = [sample for sample in samples if sample.pop(_VALID, True)]
    return {**collator(valid or samples), _VALID: torch.full((len(valid or samples),), bool(valid))}


def _loader(trainer: Any, dataset: Chain, batch_size: int, collator: Any) -> DataLoader:
    """Return our loader for a dataset, with the arguments that the Trainer would give torch's."""
    args, options = trainer.args, dict[str, Any](batch_size=None)
    if not dataset._tfr_pipeline.batched:
        drop_last = args.dataloader_drop_last and dataset is trainer.train_dataset
        options = {"batch_size": batch_size, "collate_fn": collator, "drop_last": drop_last}
    for name in "num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "multiprocessing_context":
        options[name] = getattr(args, f"dataloader_{name}", None)
    return DataLoader(dataset, **options)
