"""The loops that must be fast: checksums, framing, parsing, copying, and the pipeline that joins them.

`core` is the C extension that is built from `src/`, or else `reference/`, which does the same in Python. `_core.pyi`
documents the interface of both.

In `src/`, a file `x_binding.c` gives `x.c` to Python, and `module.c` binds the rest. By subject:

    pipeline, buffer, threads  the native pipeline: its work, its shuffle buffer and its threads
    reader, files, inflate     loading records from local files; `framing` and `crc32c` find and check them
    batch*, convert            building batches by a plan
    pool                       the memory of records and batches
    example, foreign, wire     parsing Examples; `encoding` writes them
    key_order, joined_runs     that parser's fast paths, which share `found` with it
    csv*, numbers              parsing CSV
    jpeg, libjpeg, resample    decoding, cropping and resizing JPEGs
    words, fingerprint         `Hashed` and `Lookup`
    copies, packing            padding, and the loops of `pack`
    cpu, avx2, avx512          faster versions of some loops, which are chosen at run time
"""

from __future__ import annotations

import importlib
import os
import warnings
from types import ModuleType
from typing import TYPE_CHECKING

CPU_PATHS = ("portable", "sse4", "avx2", "avx512")  # as in src/cpu.c, from the slowest to the fastest


def _load() -> ModuleType:
    choice = os.environ.get("TORCH_TFRECORD_BACKEND", "").lower()
    if choice not in ("", "native", "reference"):
        raise ValueError(f'TORCH_TFRECORD_BACKEND must be "native" or "reference", not {choice!r}.')
    ceiling = os.environ.get("TORCH_TFRECORD_CPU", "")
    if ceiling not in ("", *CPU_PATHS):
        raise ValueError(f"TORCH_TFRECORD_CPU must be unset or one of {', '.join(CPU_PATHS)}, not {ceiling!r}.")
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
    """Return which back end is in use: `"native"` for the C core, or `"reference"` for its slower version in Python.

    Both give the same results. The C core is used if it was built. To choose, set the environment variable
    `TORCH_TFRECORD_BACKEND` to either name before the import.

    Examples:
        >>> tfr.backend() in ("native", "reference")
        True
    """
    return "native" if core.__name__.endswith("_core") else "reference"


__all__ = ["backend", "core"]
