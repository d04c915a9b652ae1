"""Finds out which reader this is: its rank, and its worker.

A dataset asks each time that it is iterated or measured, since it may have been made before its process had a rank.
"""

from __future__ import annotations

import os
import sys
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from torch_tfrecord.order.shares import ReaderId
from torch_tfrecord.tensors import internals

# Launchers that start several tasks and tell them nothing that torch.distributed would read. SLURM_NTASKS is not
# among them: a batch script has it too, though it runs only once unless it calls srun.
_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")
# What each spawned worker was told by its parent. It is keyed by process id, since a forked child inherits the dict.
_parents_ranks: dict[int, Ranks | None] = {}


class Ranks(NamedTuple):
    """A process's place in a training job."""

    rank: int
    world_size: int
    under_accelerate: bool = False  # Accelerate has wrapped the loader, and splits the batches itself


class ParentsRanks:
    """Travels with a dataset to a spawned worker, which has no process group, and tells it its parent's rank.

    A copy that is pickled for any other reason tells nothing: a launcher may pickle a dataset before it has a rank.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return (_note_parents_ranks, (_find_ranks(),)) if internals.is_spawning() else (ParentsRanks, ())


def _note_parents_ranks(ranks: Ranks | None) -> ParentsRanks:
    _parents_ranks[os.getpid()] = ranks
    return ParentsRanks()


def _find_ranks() -> Ranks | None:
    """Ask the process group, or torchrun's variables before there is one, or XLA, which needs neither."""
    if dist.is_available() and dist.is_initialized():
        rank, world_size = dist.get_rank(), dist.get_world_size()
    elif all(os.environ.get(name, "").isdecimal() for name in ("RANK", "WORLD_SIZE")):  # -1 means no ranks
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    elif "torch_xla" in sys.modules:
        rank, world_size = _xla_ranks()
    else:
        return None
    return Ranks(rank, world_size, world_size > 1 and internals.called_by_accelerate())


def _xla_ranks() -> tuple[int, int]:
    from torch_xla import runtime

    if runtime.is_spmd():  # one process reads for all of its host's devices
        return runtime.process_index(), runtime.process_count()
    return runtime.global_ordinal(), runtime.world_size()


def is_first_process() -> bool:
    """Return whether this is rank 0 itself, the only process of a job that should draw on its terminal."""
    ranks = _find_ranks()
    return not (ranks and ranks.rank) and not get_worker_info()


def _require_sole_task() -> None:
    """Refuse to read without a rank where srun or MPI has started several tasks."""
    for name in _TASK_COUNTS:
        if (count := os.environ.get(name, "")).isdecimal() and int(count) > 1:
            cause = f"{name} is {count}, but this process has no rank, so every task would read all the records."
            fix = "Call init_process_group() first, or pass rank= and world_size= (0 and 1 if that is meant)."
            raise ValueError(f"{cause} {fix}")


def _is_map_style(dataset: Any) -> bool:
    return dataset is not None and not isinstance(dataset, IterableDataset)


class Placement(NamedTuple):
    """A dataset's options about ranks and workers, from which it finds its `ReaderId`."""

    rank: int | None
    world_size: int | None
    split_workers: bool | None
    made_in_worker: bool  # the dataset was constructed inside a DataLoader worker

    def rank_id(self) -> ReaderId:
        """Return this rank's id, as if it had no workers. With no sign of ranks, that is rank 0 of 1."""
        found = _find_ranks()
        under_accelerate = bool(found and found.under_accelerate)
        if get_worker_info() and os.getpid() in _parents_ranks:
            found = _parents_ranks[os.getpid()] or found
            under_accelerate |= bool(found and found.under_accelerate)
        if self.world_size:
            found = Ranks(self.rank or 0, self.world_size)
        rank, world_size, _ = found or Ranks(0, 1)
        if rank >= world_size:
            raise ValueError(
                f"The environment has RANK={rank} and WORLD_SIZE={world_size}. Pass rank= and world_size=."
            )
        if under_accelerate and world_size > 1:
            raise ValueError(
                "Accelerate (which the Hugging Face Trainer uses) splits the batches among the ranks itself. With the "
                "dataset splitting too, most records would never be seen. Pass rank=0, world_size=1 to the dataset, "
                "or keep the loader out of accelerator.prepare()."
            )
        return ReaderId(rank, world_size)

    def reading_rank(self) -> ReaderId:
        """Return `rank_id()` for an iteration. By then, a process that is one of several must know its rank."""
        if not (self.world_size or _find_ranks() or _parents_ranks.get(os.getpid())):
            _require_sole_task()
        return self.rank_id()

    def reader_id(self) -> ReaderId:
        """Return this rank and worker, for a dataset that is being iterated directly or by torch's DataLoader."""
        reader_id, worker = self.reading_rank(), get_worker_info()
        if not worker or self.split_workers is False:
            return reader_id
        if self.split_workers is None and worker.num_workers > 1:
            # Workers divide the dataset that their loader iterates, but not one that is read to make a single item.
            if _is_map_style(getattr(worker, "dataset", None)) or internals.making_one_item():
                return reader_id
            if self.made_in_worker:
                cause = f"This dataset was made inside a worker, and would give it 1 in {worker.num_workers} records."
                fix = "Pass split_workers=False if each worker has files of its own, or True if all have the same."
                raise ValueError(f"{cause} {fix}")
        return reader_id._replace(worker=worker.id, workers=worker.num_workers)
