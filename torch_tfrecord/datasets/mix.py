"""Several datasets as one."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch_tfrecord.datasets.chain import Chain
from torch_tfrecord.datasets.shared_epoch import SharedEpoch
from torch_tfrecord.errors import require_int
from torch_tfrecord.formats.base import HOW_TO_COUNT
from torch_tfrecord.stages.even_mix import EvenMix
from torch_tfrecord.stages.flat_map import FlatMap
from torch_tfrecord.stages.map import Map
from torch_tfrecord.stages.mix import Mix, require_same_dtypes, require_same_pads
from torch_tfrecord.stages.pack import Pack
from torch_tfrecord.stages.pipeline import Pipeline
from torch_tfrecord.stages.read import Read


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
        dataset._require_own_items("A mix")
    pipelines = tuple(dataset._tfr_pipeline for dataset in datasets)
    in_worker = any(dataset._tfr_placement.made_in_worker for dataset in datasets)
    placement = datasets[0]._tfr_placement._replace(made_in_worker=in_worker)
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
    _require_alike_features(pipelines)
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


def _require_alike_features(pipelines: Sequence[Pipeline]) -> None:
    parts = [(read.source.codec.features, read.padding) for pipeline in pipelines for read in _as_stored(pipeline)]
    require_same_dtypes({name: spec.storage.item.item_dtype for name, spec in specs.items()} for specs, _ in parts)
    require_same_pads({name: padding.get(name) for name in specs} for specs, padding in parts)


def _as_stored(pipeline: Pipeline) -> list[Read]:
    """The datasets whose samples leave the chain one by one, as their specs describe them."""
    if any(stage.makes_batches or isinstance(stage, Pack | Map | FlatMap) for stage in pipeline.stages):
        return []
    head = pipeline.head
    return [head] if isinstance(head, Read) else [read for part in head.pipelines for read in _as_stored(part)]


def _own_size(pipelines: Sequence[Pipeline]) -> int | None:
    """None where it is still to be given, by `with_epoch_size`."""
    sizes = [pipeline.samples for pipeline in pipelines]
    if None not in sizes:
        return sum(size or 0 for size in sizes)
    if all(isinstance(one.head, Read) and one.least_inputs for one in pipelines):
        raise ValueError(f"Some records are not counted, so mix needs epoch_size=. {HOW_TO_COUNT}")
    return None
