"""How many cores one reader can fairly take. That decides the number of threads where `threads=` is not given."""

from __future__ import annotations

import functools
import math
import os
import re
from contextlib import suppress
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# How many tasks a launcher has started on this machine, and in all. It may have given each task cores of its own.
_TASKS = {
    "OMPI_COMM_WORLD_LOCAL_SIZE": "OMPI_COMM_WORLD_SIZE",
    "MPI_LOCALNRANKS": "PMI_SIZE",
    "MV2_COMM_WORLD_LOCAL_SIZE": "MV2_COMM_WORLD_SIZE",
    "SLURM_STEP_TASKS_PER_NODE": "SLURM_STEP_NUM_TASKS",
}
_LIKELY_RANKS = 8  # on one machine, where no launcher says


def fair_cores(world_size: int, workers: int) -> int:
    """Return the cores of one of a rank's `workers`, in a job of `world_size` processes. That is at least 1."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    world_size = max(world_size, _count("WORLD_SIZE"))
    launched = [(_count(here), _count(in_all)) for here, in_all in _TASKS.items() if _count(here) and _count(in_all)]
    if launched:
        tasks, ranks_in_task = launched[0][0], math.ceil(world_size / launched[0][1])
    else:
        tasks, ranks_in_task = 1, min(world_size, _LIKELY_RANKS)
    of_task = min(allowed, machine / tasks, _quota() / tasks)
    return max(int(of_task / (_count("LOCAL_WORLD_SIZE") or ranks_in_task) / workers), 1)


def _count(variable: str) -> int:
    """Return the number that a variable starts with, or 0. Slurm writes 8 tasks on each of 2 machines as "8(x2)"."""
    found = re.match(r"\d+", os.environ.get(variable, ""))
    return int(found[0]) if found else 0


@functools.cache
def _quota() -> float:
    """Return how many cores' time this process's cgroup may use, as a container's CPU limit sets it."""
    folders = [_CGROUPS, _CGROUPS / "cpu"]  # where a container sees its own, with version 2 and with version 1
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                own = Path(name.lstrip("/"))
                folders += [_CGROUPS / controllers / folder for folder in (own, *own.parents)]
    quotas = [math.inf]
    for folder in folders:
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with suppress(OSError, ValueError):  # "max" means no limit, and so does -1
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)
