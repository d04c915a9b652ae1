"""What a dataset can find out about where it runs: its rank, its worker, and who is asking."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from multiprocessing.context import get_spawning_popen
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils.fetch import _IterableDatasetFetcher

from torch_tfrecord.order.shares import Seat
from torch_tfrecord.pipeline.options import Options


class Job(NamedTuple):
    rank: int
    world_size: int
    under_accelerate: bool


_ACCELERATE = "accelerate.data_loader"
_parents_jobs: dict[int, Job] = {}  # by the id of the process that was told, since a fork inherits this


class Courier:
    """Travels with a dataset to a spawned worker, which has no process group, and tells it its parent's job.

    Any other copy tells nothing: a dataset may be pickled by a launcher, long before it has a rank.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return (_arrive, (_find_job(),)) if is_spawning() else (Courier, ())


def _arrive(job: Job) -> Courier:
    _parents_jobs[os.getpid()] = job
    return Courier()


def is_spawning() -> bool:
    """Whether what is being pickled goes to a child process that is starting."""
    return get_spawning_popen() is not None


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _find_job() -> Job:
    """From the process group, or from torchrun's variables before there is one."""
    if dist.is_available() and dist.is_initialized():
        rank, world_size = dist.get_rank(), dist.get_world_size()
    elif all(os.environ.get(name, "").isdecimal() for name in ("RANK", "WORLD_SIZE")):  # -1 means no job
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    else:
        return Job(0, 1, False)
    # Nothing but the call stack tells a dataset that Accelerate has wrapped its loader.
    modules = (frame.f_globals.get("__name__") for frame in _callers())
    return Job(rank, world_size, world_size > 1 and _ACCELERATE in modules)


def find_seat(options: Options) -> Seat:
    worker, job = get_worker_info(), _find_job()
    under_accelerate = job.under_accelerate
    if worker and (parents_job := _parents_jobs.get(os.getpid())):
        job, under_accelerate = parents_job, under_accelerate or parents_job.under_accelerate
    rank, world_size = (options.rank or 0, options.world_size) if options.world_size else job[:2]
    if rank >= world_size:
        raise ValueError(f"The environment has RANK={rank} and WORLD_SIZE={world_size}. Pass rank= and world_size=.")
    if under_accelerate and world_size > 1:
        raise ValueError(
            "Accelerate (which the Hugging Face Trainer uses) splits the batches among the ranks itself. With the "
            "dataset splitting too, most records would never be seen. Pass rank=0, world_size=1 to the dataset, or "
            "keep the loader out of accelerator.prepare()."
        )
    return Seat(rank, world_size, worker.id, worker.num_workers) if worker else Seat(rank, world_size)


def _is_fetch(frame: FrameType) -> bool:
    return frame.f_code.co_name == "fetch" and frame.f_globals.get("__name__", "").startswith("torch.utils.data")


def calling_fetcher() -> Any:
    """The part of a DataLoader that is drawing a batch, or None."""
    return next((frame.f_locals.get("self") for frame in _callers() if _is_fetch(frame)), None)


def goes_to_default_collate(iterator: Iterator[Any]) -> bool:
    """Whether a DataLoader is calling this very iterator, and will do nothing with its items but collate them."""
    fetcher = calling_fetcher()
    if type(fetcher) is not _IterableDatasetFetcher or fetcher.dataset_iter is not iterator:
        return False
    return bool(fetcher.auto_collation) and fetcher.collate_fn is default_collate


def loader_batch_size() -> int:
    """How many samples the DataLoader that is calling collates at once, or 1 if that cannot be seen.

    Workers that get whole batches make `len(loader)` exact. Otherwise each ends on a short batch, and
    Lightning, which stops at `len(loader)`, loses the last ones. Torch offers no way to ask.
    """
    for frame in _callers():
        module = frame.f_globals.get("__name__", "")
        # With dispatch_batches=False, Accelerate takes a batch for every rank at once, and pads each worker's last.
        if module == _ACCELERATE and "real_batch_size" in frame.f_locals:
            return int(frame.f_locals["real_batch_size"])
        if _is_fetch(frame):
            names = frame.f_locals
            batching = getattr(names.get("self"), "auto_collation", False)
            return len(names.get("possibly_batched_index") or [None]) if batching else 1
    return 1
