"""`causal_lm`, which turns a packed batch into the arguments of a transformers model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from torch_tfrecord.errors import quote, quote_some

_IGNORED = -100  # the label that torch's and transformers' losses leave out


def causal_lm(batch: Mapping[str, Any], key: str = "input_ids") -> dict[str, Any]:
    """Return a packed batch as the keyword arguments of a transformers model, with its documents kept apart.

    `model(**inputs)` then has the loss and the logits that the documents would have if each were a row of its own.
    transformers finds them where `position_ids` start again, but only with `use_cache=False` and no `attention_mask`,
    so add neither a cache nor a tokenizer's mask.

    The labels are a packed `"labels"` if the batch has one, and otherwise the tokens. The model shifts them itself.
    They are -100 in padding, at each document's first token, and in rows that `"_valid"` marks as repeats.

    Args:
        batch: A batch of rows from `pack`. Only `"_valid"` is passed on of its other keys.
        key: The key that holds the tokens.

    Examples:
        >>> rows = tfr.TFRecordDataset("data/train-*").subset(0, 0.03).pack(8, ["tokens"])
        >>> inputs = tfr.causal_lm(next(iter(rows.batch(1))), "tokens")
        >>> inputs["input_ids"].tolist(), inputs["position_ids"].tolist()
        ([[1, 1, 2, 1, 2, 3, 0, 0]], [[0, 0, 1, 0, 1, 2, 0, 1]])
        >>> inputs["labels"].tolist(), inputs["use_cache"]
        ([[-100, -100, 2, -100, 2, 3, -100, -100]], False)
    """
    if key not in batch:
        raise ValueError(f"causal_lm() looks for {quote(key)}, but the batch has: {quote_some(batch)}. Pass key=.")
    prefix = f"{key}_" if f"{key}_segment_ids" in batch else ""
    if f"{prefix}segment_ids" not in batch or f"{prefix}positions" not in batch:
        raise ValueError('causal_lm() needs the "segment_ids" and "positions" that pack() adds. Pack, and then batch.')
    tokens, segments, positions = batch[key].long(), batch[f"{prefix}segment_ids"], batch[f"{prefix}positions"]
    if tokens.ndim != 2:
        cause = f"causal_lm() takes a batch of rows, but {quote(key)} has the shape {list(tokens.shape)}."
        raise ValueError(f"{cause} Call it after batching: rows.batch(8).map(tfr.causal_lm).")
    labels = batch.get("labels", tokens).long()
    if labels.shape != tokens.shape or not torch.equal(batch.get("labels_segment_ids", segments), segments):
        raise ValueError(f'causal_lm() needs one of "labels" for each of {quote(key)}. Pack both with one length.')
    is_padding = segments == 0
    is_ignored = is_padding | (positions == 0)
    valid = {"_valid": batch["_valid"]} if "_valid" in batch else {}
    if valid:
        is_ignored |= ~batch["_valid"][:, None]
    return {
        "input_ids": tokens.masked_fill(is_padding & (tokens < 0), 0),  # a pad such as -1 has no embedding
        "position_ids": torch.where(is_padding, is_padding.cumsum(1) - 1, positions),
        "labels": labels.masked_fill(is_ignored, _IGNORED),
        "use_cache": False,
    } | valid
