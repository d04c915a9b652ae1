"""Release 1.0.0, built from this repository's history and driven by `ours`, so that a run shows any slowdown."""

from __future__ import annotations

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.workloads import DATA, REPOSITORY, Workload

COMMIT = "50bc492"
FOLDER = DATA / f"release-{COMMIT}"
KINDS = ("raw", "table", "tokens", "fixed", "csv", "jpeg")  # that it can read


def _install() -> None:
    DATA.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA) as scratch:
        source, target = Path(scratch, "source.tar"), Path(scratch, "target")
        subprocess.run(["git", "archive", "--prefix=source/", "-o", source, COMMIT], cwd=REPOSITORY, check=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"]
        subprocess.run([*pip, "--target", target, source], check=True, stdout=sys.stderr)
        target.rename(FOLDER)


if not FOLDER.exists():
    _install()
sys.path.insert(0, str(FOLDER))
ours = importlib.import_module("benchmarks.contenders.ours")
if not Path(ours.tfr.__file__).is_relative_to(FOLDER):
    raise ImportError(f"The release is in {FOLDER}, but this process has imported {ours.tfr.__file__}.")
batches, size, arrays = ours.batches, ours.size, ours.arrays


def choices(workload: Workload) -> dict[str, list[Any]] | None:
    return ours.choices(workload) if workload.kind in KINDS else None
