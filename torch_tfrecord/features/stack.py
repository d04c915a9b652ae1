"""Several stored features as one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_tfrecord import columns
from torch_tfrecord.dtypes import FLOATS, INTEGERS
from torch_tfrecord.errors import BadRow, quote
from torch_tfrecord.features.arguments import checked_default
from torch_tfrecord.features.base import Feature, Storage
from torch_tfrecord.features.fixed import Fixed
from torch_tfrecord.features.plain import as_item, checked_dtype
from torch_tfrecord.features.values import Parsed, blaming


@dataclass(frozen=True, repr=False)
class Stack(Feature):
    """Scalar features or CSV columns side by side: `Stack(["x", "y"], "float32")` gives `[B, 2]`.

    Inside a `VarLen` or `Ragged` it reads parallel lists as rows, such as boxes.
    """

    names: Any
    dtype: Any
    default: Any = None

    def __post_init__(self) -> None:
        names = () if isinstance(self.names, str) else tuple(self.names)
        if not names or not all(isinstance(name, str) for name in names):
            raise ValueError(f"Stack takes a list of feature or column names, not {self.names!r}.")
        self._set(names=names, dtype=checked_dtype(self.dtype, INTEGERS + FLOATS))
        self._set(default=checked_default(self.default, as_item(self.dtype), (len(names),)))
        # Checking each part's default takes longer than reading it, so the parts are made once.
        defaults = np.broadcast_to(np.array(self.default, object).reshape(-1), len(names))
        self._set(_scalars=[Fixed(self.dtype, (), default) for default in defaults])

    @property
    def storage(self) -> Storage:
        return Storage(as_item(self.dtype), (len(self.names),), self.default, self.names)

    def parts(self) -> list[tuple[str, Fixed]]:
        """Each name with the scalar spec that reads it."""
        return list(zip(self.names, vars(self)["_scalars"], strict=True))

    def read(self, name: str, parsed: Parsed) -> columns.Column:
        return np.stack([np.asarray(scalar.read(part, parsed)) for part, scalar in self.parts()], axis=1)

    def read_lists(self, parsed: Parsed, max_len: int | None) -> columns.Column:
        """Lists of one length as rows. A list that is missing takes its default in every row."""
        item, lists = as_item(self.dtype), [parsed.values(part) for part in self.names]
        longest = np.max([values.lengths for values in lists], axis=0)
        lengths = longest if max_len is None else np.minimum(longest, max_len)
        sides = []
        for (part, scalar), values in zip(self.parts(), lists, strict=True):
            wrong = (values.lengths != longest) & ((values.lengths != 0) | (scalar.default is None))
            with blaming(part):
                if wrong.any():
                    row = int(wrong.argmax())
                    other = next(other.name for other in lists if other.lengths[row] == longest[row])
                    cause = f"expected {longest[row]} values, as {quote(other)} has, found {values.lengths[row]}."
                    raise BadRow(row, f"{cause} Declare lists of different lengths apart.")
                side = found = np.asarray(item.items(values.heads(max_len)))
            if len(found) < lengths.sum():
                side = np.tile(item.defaults(scalar.default, ()), lengths.sum())
                side[np.repeat(values.lengths != 0, lengths)] = found
            sides.append(side)
        return columns.Ragged(np.stack(sides, axis=1), lengths)
