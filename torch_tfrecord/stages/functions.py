"""Calling a user's function: with repeatable random numbers, and so that an error names its record."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.random  # now, and not in a thread
import torch

from torch_tfrecord.dtypes import Array
from torch_tfrecord.stages import origins
from torch_tfrecord.stages.base import Context, Stage, spelled
from torch_tfrecord.stages.chunk import Chunk, Chunks

_Items: TypeAlias = Callable[[Chunk], list[Any]]


@dataclass(frozen=True)
class Function:
    function: Callable[..., Any]
    name: str  # as the user gave it: "map()" or "transform="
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

    def spelled(self, method: str) -> str:
        return spelled(method, self.function, rng=self.rng, seed_globals=self.seed_globals)

    def call(self, context: Context, origin: Array, item: Any) -> Any:
        if not self.random:
            return self.guarded(context, origin, self.function, item)
        key = origins.key_of(context.key, origin)
        arguments = (item, np.random.Generator(np.random.PCG64(key))) if self.rng else (item,)
        if not self.seed_globals:
            return self.guarded(context, origin, self.function, *arguments)
        with _globals_seeded(key):
            return self.guarded(context, origin, self.function, *arguments)

    def guarded(self, context: Context, origin: Array, function: Callable[..., Any], *arguments: Any) -> Any:
        """For anything that runs the user's code."""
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
    """A stage that calls a user's function on each item."""

    function: Function

    def __repr__(self) -> str:
        return self.function.spelled(self.name)

    @property
    def random(self) -> bool:
        return self.function.random


@contextmanager
def _globals_seeded(key: int) -> Iterator[None]:
    """Only the CPU's generator of torch: `torch.manual_seed` would seed every GPU's too."""
    before = torch.get_rng_state(), np.random.get_state(), random.getstate()
    torch.default_generator.manual_seed(key)
    np.random.seed(divmod(key, 2**32))
    random.seed(key)
    try:
        yield
    finally:
        torch.set_rng_state(before[0])
        np.random.set_state(before[1])
        random.setstate(before[2])


def results(
    context: Context, pieces: Chunks, call: Callable[[Array, Any], Any], items_of: _Items = Chunk.as_list
) -> Iterator[tuple[Chunk, list[Any]]]:
    """Each piece with what `call` gives for each origin and item, in threads if there are any.

    An error comes after the results before it.
    """

    def up_to_error(piece: Chunk) -> tuple[Chunk, list[Any], Exception | None]:
        made: list[Any] = []
        try:
            for origin, item in zip(piece.origins, items_of(piece), strict=True):
                context.background.require_running()
                made.append(call(origin, item))
        except Exception as error:
            return piece, made, error
        return piece, made, None

    with closing(context.background.map(up_to_error, pieces)) as done:
        for piece, made, error in done:
            if made:
                yield piece.cut(0, len(made)), made
            if error is not None:
                raise error
