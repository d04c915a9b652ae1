"""TORCH_TFRECORD_BENCH_TINY=1 shrinks every benchmark, to show that it runs. Its figures then mean nothing."""

from __future__ import annotations

import os
from typing import TypeVar

T = TypeVar("T")
TINY = os.environ.get("TORCH_TFRECORD_BENCH_TINY") == "1"


def sized(full: T, tiny: T) -> T:
    return tiny if TINY else full
