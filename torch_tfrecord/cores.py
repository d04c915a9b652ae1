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
# These launchers say how many ranks a machine has, and may give each rank cores of its own. Torchrun never does that.
_BOUND_RANKS = (
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
)
_LIKELY_RANKS = 8  # on one machine, where no launcher says


def fair_cores(world_size: int, workers: int) -> int:
    """Return the cores of one of a rank's `workers`, in a job of `world_size` processes. That is at least 1."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    ranks = _count("LOCAL_WORLD_SIZE")
    if not ranks and (ranks := max(map(_count, _BOUND_RANKS))):
        of_rank = min(allowed, machine / ranks)
    else:
        ranks = ranks or min(max(world_size, _count("WORLD_SIZE")), _LIKELY_RANKS)
        of_rank = allowed / ranks
    return max(int(min(of_rank, _quota() / ranks) / workers), 1)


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
