"""Release 1.0.0, built from this repository's history and driven by `ours`, so that a run shows any slowdown."""

from __future__ import annotations

import importlib
from typing import Any

from benchmarks.releases import import_release
from benchmarks.workloads import Workload

KINDS = ("raw", "table", "tokens", "fixed", "csv", "jpeg")  # the workloads that this release can read

import_release("50bc492")
ours = importlib.import_module("benchmarks.contenders.ours")
batches, size, arrays = ours.batches, ours.size, ours.arrays


def choices(workload: Workload) -> dict[str, list[Any]] | None:
    return ours.choices(workload) if workload.kind in KINDS else None
