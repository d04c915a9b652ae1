"""Chains that cannot keep their promises are refused before their first item, with what to do instead."""

from __future__ import annotations

from torch_tfrecord.stages.pipeline import SIZE_IT, Pipeline, size_after
from torch_tfrecord.stages.read import Read

_LET_RANKS_AGREE = "Use tfr.DataLoader after init_process_group(), and the ranks end each epoch together."


def require_true_mask(pipeline: Pipeline) -> None:
    """`"_valid"` must be true once for each item."""
    head = pipeline.head
    if isinstance(head, Read):
        cycles = head.rules.may_repeat(head.source.records)
        what, fix = "this epoch size", "Leave out the size"
    else:
        cycles, what, fix = head.cycles, "a mix with weights or a size", "Leave out the weights and the size"
    if cycles and pipeline.masks:
        raise ValueError(
            f'remainder="mask" marks each item as valid once, but {what} may repeat items or leave some out. {fix}: '
            'under tfr.DataLoader, ranks need none to stay in step. Or, for training, leave out remainder="mask".'
        )


def require_equal_steps(pipeline: Pipeline, world_size: int, can_agree: bool = False) -> None:
    """Ranks that take different numbers of steps hang in their next collective."""
    head = pipeline.head
    if not isinstance(head, Read) and head.cycles and not head.endless and head.total is None:
        raise ValueError(f"{head.how_to_count} {SIZE_IT}, or pass num_epochs=None to its datasets.")
    if not pipeline.ranks_may_differ(world_size):
        require_chosen_remainder(pipeline, world_size)
        return
    drops = any(read.rules.remainder == "drop" for read in head.reads)
    if can_agree and not drops:
        return
    steps, fix = f"{world_size} ranks would take different numbers of steps.", _LET_RANKS_AGREE
    if drops:
        fix = f'Leave out remainder="drop", which cannot even that out. {fix}'
    keep = 'or pass remainder="keep" if ranks need not stay in step.'
    if name := pipeline.uneven_stage:
        raise ValueError(f"With {name}, {steps} {fix} Or: {size_after(name)}, {keep}")
    raise ValueError(f"{steps} {fix} Or: {head.how_to_count} Or: {SIZE_IT}, {keep}")


def require_chosen_remainder(pipeline: Pipeline, world_size: int) -> None:
    """Unshuffled records are read for evaluation, where a repeat that nobody knows of spoils the result."""
    head = pipeline.head
    if pipeline.shuffles or not pipeline.has_length:
        return
    if not isinstance(head, Read):
        for part in pipeline.whole_parts:
            require_chosen_remainder(part, world_size)
        return
    extra = (head.total or 0) % world_size
    if extra and not head.remainder_chosen and not head.rules.epoch_size:
        raise ValueError(
            f"{head.total} unshuffled records do not divide among {world_size} ranks. Say what to do, with remainder= "
            f'on the dataset: "mask" repeats {world_size - extra} and marks them false in "_valid", for exact metrics '
            'in equal steps; "keep" gives each record once, and some ranks may take a step more; "pad" repeats '
            f'{world_size - extra} unmarked; "drop" leaves out {extra}. For training, shuffle with min_after_dequeue=.'
        )
