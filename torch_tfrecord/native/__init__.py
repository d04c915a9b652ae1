"""The hot loops: `core` is the C extension, or its twin in Python."""

from __future__ import annotations

import importlib
import os
import warnings
from types import ModuleType
from typing import TYPE_CHECKING


def _load() -> ModuleType:
    choice = os.environ.get("TORCH_TFRECORD_BACKEND", "").lower()
    if choice not in ("", "native", "reference"):
        raise ValueError(f'TORCH_TFRECORD_BACKEND must be "native" or "reference", not {choice!r}.')
    if choice != "reference":
        try:
            return importlib.import_module(f"{__name__}._core")
        except ImportError as error:
            problem = "torch_tfrecord was installed without its C core"
            fix = "Install a C compiler and the Python headers, then reinstall it with pip's --no-cache-dir."
            if choice == "native":
                raise ImportError(f"{problem}, which TORCH_TFRECORD_BACKEND asks for. {fix}") from error
            warnings.warn(f"{problem}, so reading is correct but slow. {fix}", RuntimeWarning, stacklevel=2)
    return importlib.import_module(f"{__name__}.reference")


if TYPE_CHECKING:
    from torch_tfrecord.native import _core as core
else:
    core = _load()


def backend() -> str:
    """`"native"` for the C core, or `"reference"` for its slower twin. `TORCH_TFRECORD_BACKEND` chooses."""
    return "native" if core.__name__.endswith("_core") else "reference"


__all__ = ["backend", "core"]
