"""Between arrays and tensors."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from torch_tfrecord import columns as memory
from torch_tfrecord.dtypes import BFLOAT16, Array


def to_tensor(array: Array) -> torch.Tensor:
    try:
        return torch.from_numpy(array)
    except TypeError:
        if array.dtype != BFLOAT16:
            raise
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)


def to_array(tensor: torch.Tensor) -> Array | None:
    """A view, unless the tensor is sparse, is on a GPU, has a gradient or has a dtype that NumPy lacks."""
    try:
        if tensor.dtype is torch.bfloat16 and not tensor.requires_grad:
            return tensor.view(torch.int16).numpy().view(BFLOAT16)
        return tensor.numpy()
    except (TypeError, RuntimeError):
        return None


def to_tensors(value: Any) -> Any:
    """An array, or nested lists of them, as tensors that each hold only their own memory. Text stays."""
    if isinstance(value, np.ndarray):
        return to_tensor(memory.owned(value))
    if isinstance(value, list) and value and not isinstance(value[0], bytes | str):
        return [to_tensors(item) for item in value]
    return value
