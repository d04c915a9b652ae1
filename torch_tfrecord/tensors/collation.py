"""Samples into a batch. DataLoader's default collation comes here for our samples."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby, repeat
from typing import Any

import torch
from torch.utils.data import default_collate

from torch_tfrecord import columns
from torch_tfrecord.errors import BadRow, quote, quote_some
from torch_tfrecord.padding import Padding, PadRule, with_pads
from torch_tfrecord.tensors import internals
from torch_tfrecord.tensors.conversion import to_batch
from torch_tfrecord.tensors.padded import as_tensor, from_rows, in_batch, warn_of_unused_pads, warn_once
from torch_tfrecord.tensors.sample import Block, Sample, opened, padding_of
from torch_tfrecord.tensors.transport import for_parent

_WITH_ZEROS = PadRule(0, 1, "int64", None)  # for what no spec describes


def collate(samples: Sequence[Any], pad: Mapping[str, Any] | None = None) -> Any:
    """Stack samples or plain dicts as a DataLoader does by default, for use in a `collate_fn` of your own.

    Variable-length features are padded and gain `"<name>_length"`. So are the keys that `pad` names:
    `collate(samples, pad={"labels": -100})`.
    """
    return for_parent(stack_samples(samples, pad))


def stack_samples(samples: Sequence[Any], pad: Mapping[str, Any] | None = None) -> Any:
    if not samples:
        raise ValueError("There are no samples to collate.")
    if not isinstance(samples[0], Sample) and type(samples[0]) is not dict and not pad:
        return _by_torch(list(samples))
    if not isinstance(samples[0], Mapping):
        raise TypeError(f"pad= names the keys of a dict, but a sample is a {type(samples[0]).__name__}.")
    padding = with_pads(padding_of(samples), pad)
    with _naming_the_sample():
        if runs := _untouched_runs(samples):
            parts = [columns.cut_all(block.columns, start, stop) for block, start, stop in runs]
            joined = {name: columns.join([part[name] for part in parts]) for name in parts[0]}
            return to_batch(joined, padding)
        return _by_key([opened(sample) if isinstance(sample, dict) else dict(sample) for sample in samples], padding)


@contextmanager
def _naming_the_sample() -> Iterator[None]:
    """Samples no longer know their records."""
    try:
        yield
    except BadRow as bad:
        raise bad.kind(f"sample {bad.row} of a batch: {bad.cause}") from None


def _by_torch(values: list[Any]) -> Any:
    try:
        return default_collate(values)
    except RuntimeError as error:
        if "equal size" not in str(error) and "not resizable" not in str(error):
            raise
        raise RuntimeError(f"{error}. Only the values of a dict are padded: return a dict, not a tuple.") from None


def _untouched_runs(samples: Sequence[Any]) -> list[tuple[Block, int, int]] | None:
    """The samples as a few runs of neighbouring rows, if nobody has looked at any of them."""
    runs: list[tuple[Block, int, int]] = []
    try:
        block, start = samples[0]._block, samples[0]._row
        row = start
        for sample in samples:
            if sample._row != row or sample._block is not block:
                runs.append((block, start, row))
                block, start, row = sample._block, sample._row, sample._row
            row += 1
    except AttributeError:
        return None
    runs.append((block, start, row))
    alike = all(block and block.padding is runs[0][0].padding for block, _, _ in runs)
    return runs if alike and len(runs) <= 1 + len(samples) // 4 else None


def _by_key(rows: list[dict[str, Any]], padding: Padding) -> dict[str, Any]:
    first, batch = rows[0], dict[str, Any]()
    for row in rows:
        if row.keys() != first.keys():
            names = quote_some(sorted(map(str, row.keys() ^ first.keys())))
            raise ValueError(f"Samples in one batch must have the same keys, but only some have: {names}.")
    for name in first:
        values = list(map(dict.__getitem__, rows, repeat(name)))
        if not isinstance(values[0], torch.Tensor) or len(set(map(type, values))) > 1:
            values = list(map(as_tensor, values))
        shapes = {value.shape if isinstance(value, torch.Tensor) else None for value in values}
        if rule := _rule_for(name, values, shapes, padding):
            batch |= in_batch(name, from_rows(name, values, rule), rule, first)
        elif None not in shapes:
            batch[name] = torch.stack(values) if len(shapes) == 1 else values
        elif isinstance(values[0], torch.Tensor) or all(map(_holds_text, values)):
            batch[name] = values
        else:
            _mind_lists(name, values, padding)
            batch[name] = stack_samples(values) if type(values[0]) is dict else _by_torch(values)
    warn_of_unused_pads(padding, first)
    for name in {name for row in rows for name in getattr(row, "_shifted", ())}:
        if (rule := padding.get(name)) and not rule.named:
            cause = f"A transform put a 0 into {quote(name)}, which is also what a batch pads it with."
            warn_once(f"{cause} Choose its pad: pad={{{quote(name)}: -100}}.", padding)
    return batch


def _mind_lists(name: str, values: list[Any], padding: Padding) -> None:
    """Tokenisers give lists of numbers, which torch's collation takes for so many separate features."""
    if all(type(value) is list and all(isinstance(item, int | float) for item in value[:1]) for value in values):
        fix = f"Make them tensors, or name the key: pad={{{quote(str(name))}: 0}}."
        if len(set(map(len, values))) > 1:
            raise RuntimeError(f"{quote(str(name))} holds lists of different lengths. {fix}")
        warn_once(f"{quote(str(name))} holds lists, which come transposed, as torch collates them. {fix}", padding)


def _rule_for(name: str, values: list[Any], shapes: set[torch.Size | None], padding: Padding) -> PadRule | None:
    """Warns where the samples leave us to guess."""
    if name not in padding:
        if len(shapes) == 1 or not all(shapes) or len({shape and shape[1:] for shape in shapes}) > 1:
            return None
        cause = f'{quote(str(name))} varies in length, so it is padded with 0, and has a "_length" only where it does.'
        warn_once(f"{cause} Choose its pad, for every batch: pad={{{quote(str(name))}: -100}}.", padding)
        return _WITH_ZEROS
    rule = padding[name]
    if not rule or rule.named:
        return rule
    if not all(isinstance(value, list) or getattr(value, "ndim", 0) for value in values):
        return None  # a transform has reduced it
    # `audio[None]` looks just like `boxes.view(-1, 4)` with one box, unless the samples' lengths differ.
    shape = next(iter(shapes))
    gained = shape and rule.shape is not None and len(shape) > rule.axes + len(rule.shape)
    if gained and len(shapes) == 1 and len(values[0]) == 1:
        cause = f"{quote(name)} has gained an axis, and its lengths count the first, which is 1."
        warn_once(f"{cause} Say which holds the length: pad={{{quote(name)}: tfr.Pad(0, axis=-1)}}.", padding)
    return rule


def _holds_text(value: Any) -> bool:
    return isinstance(value, bytes | str) or (isinstance(value, list) and all(map(_holds_text, value)))


class Unseen:
    """Stands for each row of some columns in turn, where a DataLoader passes them straight to default collation.

    Nobody can look at such samples or keep them, so they need not be made.
    """

    __slots__ = ("columns", "padding", "size", "taken")

    def __init__(self, decoded: columns.Columns, padding: Padding, size: int) -> None:
        self.columns, self.padding, self.size, self.taken = decoded, padding, size, 0


def _collate_unseen(samples: Sequence[Unseen]) -> Any:
    parts = []
    for rows, run in groupby(samples):
        start, rows.taken = rows.taken, rows.taken + len(list(run))
        whole = rows.taken - start == rows.size
        parts.append(rows.columns if whole else columns.cut_all(rows.columns, start, rows.taken))
    with _naming_the_sample():
        return for_parent(to_batch(columns.join_all(parts), samples[0].padding))


# Without the hook, no Unseen may be handed out.
HOOKED = internals.register_collation({Sample: collate, Unseen: _collate_unseen})
