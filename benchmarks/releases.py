"""Earlier releases as peers. Each is built from this repository's history, into the data folder."""

from __future__ import annotations

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.workloads import DATA, REPOSITORY


def import_release(commit: str) -> None:
    """Make `torch_tfrecord` that release, in a process that has not imported it yet."""
    folder = DATA / f"release-{commit}"
    if not folder.exists():
        _install(commit, folder)
    sys.path.insert(0, str(folder))
    found = importlib.import_module("torch_tfrecord").__file__
    if not Path(found).is_relative_to(folder):
        raise ImportError(f"The release is in {folder}, but this process has imported {found}.")


def _install(commit: str, folder: Path) -> None:
    DATA.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA) as scratch:
        source, target = Path(scratch, "source.tar"), Path(scratch, "target")
        subprocess.run(["git", "archive", "--prefix=source/", "-o", source, commit], cwd=REPOSITORY, check=True)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"]
        subprocess.run([*pip, "--target", target, source], check=True, stdout=sys.stderr)
        target.rename(folder)
