"""Calling a user's function from a stage: with repeatable random numbers, and so that an error names its record.

tensors/internals.py recognises such a call by this module's name on the call stack.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.random  # NumPy would otherwise import it on first use, perhaps in a thread
import torch

from torch_tfrecord.dtypes import Array
from torch_tfrecord.features import Features
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, Stage, call_repr
from torch_tfrecord.stages.chunk import Chunk, Chunks
from torch_tfrecord.tensors.sample import SampleColumns


@dataclass(frozen=True)
class Function:
    """A user's function, with the options `rng` and `seed_globals` of `Chain.map`."""

    function: Callable[..., Any]
    name: str  # how the user gave it, for errors: "map()" or "transform="
    rng: bool = False
    seed_globals: bool = False

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"{self.name} takes a function, not {self.function!r}.")
        for name in "rng", "seed_globals":
            if not isinstance(getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}.")

    @property
    def random(self) -> bool:
        return self.rng or self.seed_globals

    def call(self, context: Context, origin: Array, item: Any) -> Any:
        """Call the function on an item. `origin` is the item's row of the origins, which keys its random numbers."""
        if not (self.rng or self.seed_globals):
            return self.guarded(context, origin, self.function, item)
        key = origins.key_of(context.key, origin, context.dataset_shift)
        arguments = (item, np.random.Generator(np.random.PCG64(key))) if self.rng else (item,)
        if not self.seed_globals:
            return self.guarded(context, origin, self.function, *arguments)
        with _globals_seeded(key):
            return self.guarded(context, origin, self.function, *arguments)

    def guarded(self, context: Context, origin: Array, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call anything that runs the user's code, such as `next` on its generator. An error gets the record's name."""
        try:
            try:
                return function(*arguments)
            except StopIteration as error:
                cause = f"{self.name} raised StopIteration, which would pass for the end of the data."
                raise RuntimeError(cause) from error
        except Exception as error:
            what = "the batch that starts with" if origin[origins.SAMPLES] > 1 else "an item from"
            error.add_note(f"In {self.name}, on {what} {context.describe(origin)}.")
            raise


@dataclass(frozen=True, repr=False)
class FunctionStage(Stage):
    """A stage that calls a user's function on each item. The pipeline gives it `context.padding`."""

    function: Function

    def __repr__(self) -> str:
        function = self.function
        return call_repr(self.name, function.function, rng=function.rng, seed_globals=function.seed_globals)

    @property
    def random(self) -> bool:
        return self.function.random

    def features_after(self, features: Features) -> Features:
        return {}


def call_on_items(
    context: Context,
    chunks: Chunks,
    call: Callable[[Array, Any], Any],
    items_of: Callable[[Chunk], list[Any]] = Chunk.as_list,
) -> Iterator[tuple[Chunk, list[Any]]]:
    """Yield each chunk with the results of `call(origin, item)` for its items. With threads, each takes a chunk.

    If a call raises, the chunk is cut short before that item, and the error comes after it.
    """

    def up_to_error(chunk: Chunk) -> tuple[Chunk, list[Any], Exception | None]:
        results: list[Any] = []
        try:
            for origin, item in zip(chunk.origins, items_of(chunk), strict=True):
                context.threads.require_running()
                results.append(call(origin, item))
        except Exception as error:
            return chunk, results, error
        return chunk, results, None

    with closing(context.threads.map(up_to_error, chunks)) as done:
        for chunk, results, error in done:
            if results:
                yield chunk.cut(0, len(results)), results
            if error is not None:
                raise error


def items_to_look_at(chunk: Chunk) -> list[Any]:
    """Return samples that make each value only when it is read, for a function whose input goes on unchanged."""
    if isinstance(chunk.items, list):
        return chunk.items
    return SampleColumns(chunk.items.columns, chunk.items.padding, by_key=True).samples(chunk.size)


@contextmanager
def _globals_seeded(key: int) -> Iterator[None]:
    """Seed the global generators of torch, NumPy and `random` for a while, and then restore them."""
    torch_state, numpy_state, python_state = torch.get_rng_state(), np.random.get_state(), random.getstate()
    torch.default_generator.manual_seed(key)  # only the CPU's: `torch.manual_seed` would seed every GPU's too
    np.random.seed(divmod(key, 2**32))
    random.seed(key)
    try:
        yield
    finally:
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
