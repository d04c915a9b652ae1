"""The arguments that say how CSV files are to be read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch_tfrecord.decoders.csv.dialect import WHITESPACE, Dialect
from torch_tfrecord.errors import require_int


class _Assumed(str):
    """A default that can be told from the same value, given."""


USUAL_QUOTE: str = _Assumed('"')


@dataclass
class CsvOptions:
    header: bool | None = None
    names: Sequence[str] | None = None
    delimiter: str | None = None
    decimal: str | None = None
    skip_rows: int = 0
    na_values: Any = ()
    encoding: str = "utf-8"
    quote: str | None = USUAL_QUOTE
    escape: str | None = None
    short_rows: bool = False
    skip_footer: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.header, bool | None):
            raise ValueError(f"header must be True, False or None, not {self.header!r}. To skip lines, use skip_rows=.")
        if not isinstance(self.short_rows, bool):
            raise ValueError(f"short_rows must be True or False, not {self.short_rows!r}.")
        self._check_marks()
        if self.decimal not in (None, ".", ","):
            raise ValueError(f'decimal must be "." or ",", not {self.decimal!r}.')
        if self.names is not None and (isinstance(self.names, str) or len(set(self.names)) < len(self.names)):
            raise ValueError(f"names must be a list of distinct names, not {self.names!r}.")
        require_int("skip_rows", self.skip_rows, 0)
        if self.skip_footer is not None:
            require_int("skip_footer", self.skip_footer, 0)
        if isinstance(self.na_values, Mapping):
            raise ValueError("na_values must be a list, which holds for every column, not a dict.")
        values = [self.na_values] if isinstance(self.na_values, str | int | float) else self.na_values or ()
        self.na_values = tuple(sorted(str(value).strip() for value in values))

    def _check_marks(self) -> None:
        if self.delimiter == r"\s+":
            self.delimiter = WHITESPACE
        if self.escape == self.quote:  # Spark's way to ask for doubled quotes, which are always read
            self.escape = None
        if self.delimiter not in (None, WHITESPACE) and not _is_mark(self.delimiter, self.quote or ""):
            rule = f'one ASCII character that is no quote or line end, or "{WHITESPACE}"'
            raise ValueError(f"delimiter must be {rule}, not {self.delimiter!r}.")
        delimiter = "" if self.delimiter == WHITESPACE else self.delimiter or ","
        for name, mark in ("quote", self.quote), ("escape", self.escape):
            if mark is not None and not _is_mark(mark, f" \t{delimiter}"):
                rule = "None, or one ASCII character that is no blank, delimiter or line end"
                raise ValueError(f"{name} must be {rule}, not {mark!r}.")

    @property
    def doubts_quotes(self) -> bool:
        """Whether the caller has left it open that the files' quotes are text."""
        return isinstance(self.quote, _Assumed)

    @property
    def dialect(self) -> Dialect:
        """As far as it is given."""
        return Dialect(self.delimiter or "", self.quote and str(self.quote), self.escape, self.short_rows)


def _is_mark(mark: object, taken: str) -> bool:
    return isinstance(mark, str) and len(mark) == 1 and mark.isascii() and mark not in f"\r\n\0{taken}"
