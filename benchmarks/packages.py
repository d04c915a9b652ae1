"""Which packages are installed, here or in the environment that tfx-bsl has to itself."""

from __future__ import annotations

import sys
from importlib import metadata
from pathlib import Path

TFX_ENVIRONMENT = Path(f"{sys.prefix}-tfx")


def version(package: str) -> str | None:
    """Return None if the package is not installed."""
    folders = map(str, TFX_ENVIRONMENT.glob("lib/*/site-packages")) if package == "tfx-bsl" else sys.path
    return next((found.version for found in metadata.distributions(name=package, path=list(folders))), None)
