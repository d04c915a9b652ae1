"""How a sample prints: as a dict does, but in a few lines however large its values are."""

from __future__ import annotations

import itertools
from collections import UserDict
from typing import Any

import numpy as np
import torch

# So much is shown of a dict, of a list, of a tensor, and of anything else.
_KEYS, _ITEMS, _VALUES, _CHARACTERS = 50, 4, 8, 60
_DEEPEST = 3


def short_repr(value: Any, depth: int = 0) -> str:
    """Return `repr(value)` for a small value, and for a large one its start and its size."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return _array_repr(value)
    if isinstance(value, str | bytes) and len(value) > _CHARACTERS:
        start = value[: _CHARACTERS if value[:_CHARACTERS].isascii() or isinstance(value, str) else _CHARACTERS // 4]
        return f"{start!r}... ({len(value):,} {'characters' if isinstance(value, str) else 'bytes'})"
    if isinstance(value, dict | UserDict):
        pairs = dict.items(value) if isinstance(value, dict) else value.items()
        shown = itertools.islice(pairs, 0 if depth >= _DEEPEST else _VALUES if depth else _KEYS)
        return f"{{{_listed([f'{key!r}: {short_repr(item, depth + 1)}' for key, item in shown], len(value))}}}"
    if type(value) in (list, tuple):
        are_numbers = all(isinstance(item, int | float) for item in value[:_VALUES])
        items = value[: _VALUES if are_numbers else 0 if depth >= _DEEPEST else _ITEMS // max(depth, 1)]
        text = _listed([short_repr(item, depth + 1) for item in items], len(value))
        return f"[{text}]" if type(value) is list else f"({text}{',' * (len(value) == 1)})"
    text = repr(value)
    return text if isinstance(value, str | bytes) or len(text) <= 2 * _CHARACTERS else f"{text[:_CHARACTERS]}..."


def _listed(shown: list[str], count: int) -> str:
    return ", ".join(shown + [f"... {count - len(shown):,} more"] * (count > len(shown)))


def _array_repr(array: Any) -> str:
    is_tensor = isinstance(array, torch.Tensor)
    if (array.numel() if is_tensor else array.size) <= _VALUES:
        return " ".join(repr(array).split())
    kind = f"{str(array.dtype).removeprefix('torch.')} {'tensor' if is_tensor else 'array'} {list(array.shape)}"
    if array.ndim > 1 or (array.is_sparse or array.is_meta if is_tensor else array.dtype.kind not in "biuf"):
        return f"<{kind}>"
    start = (f"{number:.4g}" if isinstance(number, float) else str(number) for number in array[:_ITEMS].tolist())
    return f"<{kind}: {', '.join(start)}, ...>"
