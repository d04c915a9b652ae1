"""The parts of a mix share batches, so they must agree in the dtype and the pad of each key."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torch_tfrecord.errors import quote
from torch_tfrecord.padding import ZEROS, with_pads
from torch_tfrecord.stages.chunk import Chunk
from torch_tfrecord.stages.job import Job
from torch_tfrecord.tensors.sample import padding_of

# Python's numbers have no width, so they agree with any of these.
_WIDTHS = {"int": ("int", "uint"), "float": ("float", "bfloat")}


def require_same_dtypes(parts: Iterable[Mapping[str, str]]) -> None:
    seen: dict[str, set[str]] = {}
    for dtypes in parts:
        for name, dtype in dtypes.items():
            for other in seen.setdefault(name, set()):
                if not _agree(dtype, other) and not _agree(other, dtype):
                    cause = f"The mixed datasets give {quote(name)} as {other} and as {dtype}, but a batch has one."
                    raise ValueError(f"{cause} Declare one dtype, or convert it in map() before mixing.")
            seen[name].add(dtype)


def _agree(dtype: str, other: str) -> bool:
    return dtype == other or other.startswith(_WIDTHS.get(dtype, ()))


def require_same_pads(parts: Iterable[Mapping[str, Any]]) -> None:
    """Each part has a rule, or None, for each of its keys."""
    seen: dict[str, Any] = {}
    for rules in parts:
        for name, rule in rules.items():
            if seen.setdefault(name, (rule or ZEROS).effect) != (rule or ZEROS).effect:
                cause = f"The mixed datasets pad {quote(str(name))} differently, and a batch can have only one pad."
                raise ValueError(f"{cause} Give them all the same spec and pad= for it.")


def require_alike_items(job: Job, firsts: Sequence[Chunk]) -> None:
    """`firsts` has one item of each part. They show what functions make, which nobody knows when the mix is made."""
    items = [item for chunk in firsts for item in chunk.as_list()]
    require_same_dtypes(dict(_dtypes(item, "")) for item in items)
    dicts = [item for item in items if isinstance(item, Mapping)]
    paddings = [with_pads(padding_of([item]), job.pad) for item in dicts]
    require_same_pads({name: rules.get(name) for name in item} for item, rules in zip(dicts, paddings, strict=True))
    if job.try_joining:
        job.try_joining(list(firsts))


def _dtypes(value: Any, name: str) -> Iterator[tuple[str, str]]:
    """The name and dtype of each tensor, number and text in an item. What is empty may have any dtype by chance."""
    if isinstance(value, Mapping | tuple):
        for key in value if isinstance(value, Mapping) else range(len(value)):
            yield from _dtypes(value[key], f"{name}/{key}" if name else str(key))
    elif isinstance(value, list):
        yield from _dtypes(value[0], name) if value else ()
    elif isinstance(value, bool | int | float | bytes | str) and not isinstance(value, np.number):
        yield name or "the item", type(value).__name__.rstrip("_")
    elif isinstance(value, torch.Tensor) and value.numel():
        yield name or "the item", str(value.dtype).removeprefix("torch.")
    elif isinstance(value, np.ndarray | np.generic) and value.size and value.dtype.kind in "biufc":
        yield name or "the item", value.dtype.name
