"""Release 1.1.0, built from this repository's history and driven by `ours`, so that a run shows any slowdown."""

from __future__ import annotations

import importlib
from typing import Any

from benchmarks.contenders import CORES
from benchmarks.releases import import_release
from benchmarks.workloads import Workload

import_release("b6e04a0")
ours = importlib.import_module("benchmarks.contenders.ours")
batches, size, arrays = ours.batches, ours.size, ours.arrays


def choices(workload: Workload) -> dict[str, list[Any]] | None:
    if ours.choices(workload) is None:
        return None
    return {"threads": list(dict.fromkeys([workload.threads, 1, CORES, 0]))}
