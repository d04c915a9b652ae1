"""Several datasets as one."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence

from torch_tfrecord.datasets.chain import Chain, is_plain
from torch_tfrecord.datasets.shared_epoch import SharedEpoch
from torch_tfrecord.errors import quote, require_int
from torch_tfrecord.formats.source import HOW_TO_COUNT
from torch_tfrecord.padding import PadRule
from torch_tfrecord.stages.even_mix import EvenMix
from torch_tfrecord.stages.flat_map import FlatMap
from torch_tfrecord.stages.map import Map
from torch_tfrecord.stages.mix import Mix
from torch_tfrecord.stages.pack import Pack
from torch_tfrecord.stages.pipeline import Pipeline
from torch_tfrecord.stages.read import Read
from torch_tfrecord.stages.stage import Stage


def mix(
    datasets: Sequence[Chain],
    weights: Sequence[float] | None = None,
    *,
    epoch_size: int | None = None,
    seed: int = 0,
    by_rank: bool | None = None,
) -> Chain:
    """Mix the items of some datasets, chains or mixes.

        everything = mix([web, books])
        weighted = mix([web, books], [3, 1], epoch_size=1_000_000)

    Without `weights`, an epoch has every item of every part once, evenly mixed. With them, each item is drawn from a
    part by its weight, and the parts cycle as needed. An epoch then has `epoch_size` samples over all ranks, rounded
    up to whole steps: by default as many as the datasets hold, or no end if one of them is endless.

    With `by_rank` each rank draws for itself, which is the default for samples. Without, all ranks draw from the
    same part at each step, which is the default for batches.
    """
    datasets = list(datasets)
    if not datasets or not all(isinstance(dataset, Chain) for dataset in datasets):
        raise TypeError("mix takes a list of this package's datasets, chains and mixes.")
    if weights is not None:
        weights = [float(weight) for weight in weights]
        if len(weights) != len(datasets) or min(weights) < 0 or not 0 < sum(weights) < math.inf:
            raise ValueError(f"weights must hold {len(datasets)} numbers from 0 up, not all 0, but is {weights}.")
    for dataset in datasets:
        if not is_plain(dataset):
            warnings.warn(
                f"mix passes over {type(dataset).__name__}'s own __iter__. Do its work in map().", stacklevel=2
            )
    pipelines, placement = tuple(dataset._tfr_pipeline for dataset in datasets), datasets[0]._tfr_placement
    if len({(one._tfr_pipeline.batched, one._tfr_pipeline.item_size, *one._tfr_placement[:3]) for one in datasets}) > 1:
        raise ValueError("Mixed datasets must have the same batch_size=, rank=, world_size= and split_workers=.")
    require_int("seed", seed, -(2**63))
    if not isinstance(by_rank, bool | None):
        raise TypeError(f"by_rank must be True or False, not {by_rank!r}.")
    if epoch_size is not None:
        require_int("epoch_size", epoch_size, 1)
        epoch_size = int(epoch_size)
    head: Mix
    if weights is None:
        _require_whole_epochs(pipelines)
        head = EvenMix(pipelines, (0.0,) * len(pipelines), epoch_size, False, int(seed), by_rank)
    else:
        endless = epoch_size is None and any(pipeline.head.endless for pipeline in pipelines)
        size = epoch_size or (None if endless else _own_size(pipelines))
        head = Mix(pipelines, tuple(weight / sum(weights) for weight in weights), size, endless, int(seed), by_rank)
    _warn_of_different_pads(pipelines)
    _warn_of_different_dtypes(pipelines)
    text = f"mix({datasets!r})" if weights is None else f"mix({datasets!r}, {weights!r})"
    return Chain(Pipeline(head), placement, text, SharedEpoch([dataset._shared_epoch for dataset in datasets]))


def _require_whole_epochs(pipelines: Sequence[Pipeline]) -> None:
    for head in (pipeline.head for pipeline in pipelines):
        if head.endless or (isinstance(head, Mix) and head.cycles and head.total is None):
            cause = "A mix without weights gives every item of every part once, but one part has no end."
            raise ValueError(f"{cause} Pass weights, or give that part an end.")
    unsized = {read.rules.remainder for one in pipelines if not one.head.epoch_size for read in one.head.reads}
    if len(unsized) > 1 or len({pipeline.masks for pipeline in pipelines}) > 1:
        raise ValueError("The datasets of a mix without weights must have the same remainder=.")


def _warn_of_different_pads(pipelines: Sequence[Pipeline]) -> None:
    paddings = [read.padding for pipeline in pipelines for read in _unbatched(pipeline, (Pack,))]
    for name in dict.fromkeys(name for padding in paddings for name in padding):
        rules = (padding.get(name) or PadRule(0, 1, "int64", None) for padding in paddings)
        if len({(repr(float(rule.value)), rule.offsets, rule.axis, rule.length) for rule in rules}) > 1:
            cause = f"The mixed datasets pad {quote(name)} differently, so it depends on which comes first in a batch."
            warnings.warn(f"{cause} Give them all the same spec and pad= for it.", stacklevel=3)


def _warn_of_different_dtypes(pipelines: Sequence[Pipeline]) -> None:
    reads = [read for pipeline in pipelines for read in _unbatched(pipeline, (Pack, Map, FlatMap))]
    features = [read.source.codec.features for read in reads]
    for name in dict.fromkeys(name for specs in features for name in specs):
        first, *others = dict.fromkeys(specs[name].storage.item.item_dtype for specs in features if name in specs)
        if others:
            cause = f"The mixed datasets give {quote(name)} as {first} and as {others[0]}"
            effect = "so its dtype depends on what a batch holds, and values may be rounded"
            warnings.warn(f"{cause}, {effect}. Declare one dtype, or convert it in map() before mixing.", stacklevel=3)


def _unbatched(pipeline: Pipeline, without: tuple[type[Stage], ...]) -> list[Read]:
    """The datasets whose samples leave the chain one by one, having passed no stage of those kinds."""
    if any(stage.makes_batches or isinstance(stage, without) for stage in pipeline.stages):
        return []
    head = pipeline.head
    return [head] if isinstance(head, Read) else [read for part in head.pipelines for read in _unbatched(part, without)]


def _own_size(pipelines: Sequence[Pipeline]) -> int | None:
    """None where it is still to be given, by `with_epoch_size`."""
    sizes = [pipeline.samples for pipeline in pipelines]
    if None not in sizes:
        return sum(size or 0 for size in sizes)
    if all(isinstance(one.head, Read) and one.least_inputs for one in pipelines):
        raise ValueError(f"Some records are not counted, so mix needs epoch_size=. {HOW_TO_COUNT}")
    return None
