"""The two ways to make one chain of several: `mix`, and `a + b`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch.utils.data import ChainDataset, Dataset

from torch_tfrecord.errors import require_int
from torch_tfrecord.formats.base import HOW_TO_COUNT
from torch_tfrecord.pytorch.chain import Chain, is_plain, require_plain
from torch_tfrecord.pytorch.reader import Placement
from torch_tfrecord.pytorch.shared_epoch import SharedEpoch
from torch_tfrecord.stages.even_mix import Concatenation, EvenMix
from torch_tfrecord.stages.mix import Mix, require_same_dtypes, require_same_pads
from torch_tfrecord.stages.pipeline import Pipeline


def mix(
    datasets: Sequence[Chain],
    weights: Sequence[float] | None = None,
    *,
    epoch_size: int | None = None,
    seed: int = 0,
    by_rank: bool | None = None,
) -> Chain:
    """Return one chain that mixes the items of several.

    Args:
        datasets: The parts: datasets, chains or mixes. Each keeps its options, but they must agree in batch size,
            `rank` and `world_size`.
        weights: Without them, an epoch has every item of every part once, evenly mixed. With them, each item comes from
            a random part, with a chance in proportion to its weight, and the parts cycle as needed.
        epoch_size: How many samples an epoch has over all ranks, rounded up to whole steps. By default it has as many
            as the datasets hold, or no end if one of them is endless.
        seed: Decides the order in which the parts take turns.
        by_rank: True lets each rank pick parts for itself, which is the default for samples. With False, all ranks take
            from the same part at each step, which is the default for batches.

    Examples:
        >>> dataset = tfr.TFRecordDataset("data/train-*")
        >>> web, books = dataset.subset(0, 0.9), dataset.subset(0.9, 1)
        >>> len(tfr.mix([web, books])), len(tfr.mix([web, books], [3, 1], epoch_size=1000))
        (100, 1000)
    """
    datasets = list(datasets)
    if not datasets or not all(isinstance(dataset, Chain) for dataset in datasets):
        raise TypeError("mix takes a list of this package's datasets, chains and mixes.")
    if weights is not None:
        weights = [float(weight) for weight in weights]
        if len(weights) != len(datasets) or min(weights) < 0 or not 0 < sum(weights) < math.inf:
            raise ValueError(f"weights must hold {len(datasets)} numbers from 0 up, not all 0, but is {weights}.")
    for dataset in datasets:
        require_plain(dataset, "A mix")
    pipelines = tuple(dataset._tfr_pipeline for dataset in datasets)
    placement = _common_placement(datasets)
    if placement is None or len({pipeline.item_size for pipeline in pipelines}) > 1:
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
        size = epoch_size or (None if endless else _default_size(pipelines))
        head = Mix(pipelines, tuple(weight / sum(weights) for weight in weights), size, endless, int(seed), by_rank)
    _require_alike_features(pipelines)
    text = f"mix({datasets!r})" if weights is None else f"mix({datasets!r}, {weights!r})"
    return Chain(Pipeline(head), placement, text, SharedEpoch([dataset._shared_epoch for dataset in datasets]))


def added(first: Chain, second: Dataset[Any]) -> Chain | ChainDataset:
    if not (is_plain(first) and is_plain(second)):
        return TorchSum([first, second])
    parts = (*(first._tfr_parts or [first]), *(second._tfr_parts or [second]))
    pipelines, placement = tuple(part._tfr_pipeline for part in parts), _common_placement(parts)
    pipeline = Pipeline(Concatenation.of(pipelines, pipelines[0].head.seed))
    differ = len({part.masks for part in pipelines}) > 1 or (pipeline.seeds_globals and pipeline.head.threads)
    if placement is None or differ or not all(map(_has_end, pipelines)):
        return TorchSum([first, second])
    shared = SharedEpoch([part._shared_epoch for part in parts], follows=True)
    for operand in first, second:
        operand._shared_epoch.lead(shared)
    chain = Chain(pipeline, placement, f"({' + '.join(map(repr, parts))})", shared)
    chain._tfr_parts = parts
    return chain


class TorchSum(ChainDataset):
    """`a + b` where that can be no chain. Only torch's DataLoader takes it."""

    def __add__(self, other: Dataset[Any]) -> Any:
        return TorchSum([*self.datasets, other])

    def set_epoch(self, epoch: int) -> None:
        for dataset in self.datasets:
            if hasattr(dataset, "set_epoch"):
                dataset.set_epoch(epoch)


def _common_placement(chains: Sequence[Chain]) -> Placement | None:
    """Return the placement of a chain that is made of these. None if they are not split and batched alike."""
    made_in_worker = any(chain._tfr_placement.made_in_worker for chain in chains)
    placements = {chain._tfr_placement._replace(made_in_worker=made_in_worker) for chain in chains}
    return placements.pop() if len(placements) == len({chain._tfr_pipeline.batched for chain in chains}) == 1 else None


def _has_end(pipeline: Pipeline) -> bool:
    return not (pipeline.head.endless or (pipeline.head.cycles and pipeline.head.total is None))


def _require_whole_epochs(pipelines: Sequence[Pipeline]) -> None:
    """Check the parts of a mix without weights, which gives one whole epoch of each."""
    if not all(map(_has_end, pipelines)):
        cause = "A mix without weights gives every item of every part once, but one part has no end."
        raise ValueError(f"{cause} Pass weights, or give that part an end.")
    remainders = {read.rules.remainder for part in pipelines if not part.head.epoch_size for read in part.head.reads}
    if len(remainders) > 1 or len({pipeline.masks for pipeline in pipelines}) > 1:
        raise ValueError("The datasets of a mix without weights must have the same remainder=.")


def _require_alike_features(pipelines: Sequence[Pipeline]) -> None:
    """Check that the parts' samples can be stacked together, as far as their specs tell."""
    parts = [(read.source.format.features, read.padding) for pipeline in pipelines for read in pipeline.unchanged_reads]
    require_same_dtypes(
        {name: spec.storage.element.element_dtype for name, spec in specs.items()} for specs, _ in parts
    )
    require_same_pads({name: padding.get(name) for name in specs} for specs, padding in parts)


def _default_size(pipelines: Sequence[Pipeline]) -> int | None:
    """Return how many samples the parts hold, or None if `with_epoch_size` must still give the mix a size."""
    sizes = [pipeline.samples for pipeline in pipelines]
    if None not in sizes:
        return sum(size or 0 for size in sizes)
    if all(part.head.gives_records and part.least_inputs for part in pipelines):
        raise ValueError(f"Some records are not counted, so mix needs epoch_size=. {HOW_TO_COUNT}")
    return None
