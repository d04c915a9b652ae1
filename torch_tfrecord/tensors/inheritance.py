"""What a function makes of a sample inherits its pads and its "_valid", as far as they still hold."""

from __future__ import annotations

import re
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_tfrecord.padding import Padding, PadRule
from torch_tfrecord.tensors.sample import Sample, opened

_LABELS = re.compile("label|target", re.IGNORECASE)


class Parent(NamedTuple):
    """What matters of a sample, noted before a function can change it."""

    rules: Padding
    values: dict[str, Any]  # of the keys that have a rule, and "_valid"
    from_one: list[str]  # keys whose ids leave 0 for the padding


def parent_of(item: Any) -> Parent | None:
    """None for what is no sample, such as a batch or a tuple."""
    if not isinstance(item, Sample | UserDict) or not hasattr(item, "_padding"):
        return None
    rules: Padding = opened(item)._padding
    values = {key: item[key] for key in (*rules, "_valid") if key in item}
    return Parent(rules, values, [key for key, value in values.items() if _has_zero(value, rules.get(key)) is False])


def is_dict(item: Any) -> bool:
    """A tokenizer's `BatchEncoding` is a `UserDict`. Other classes of the user's are left alone."""
    return type(item) in (Sample, dict, OrderedDict, defaultdict) or isinstance(item, UserDict)


def transformed(
    function: Callable[[Any], Any], item: Any, name: str = "transform=", pads: Padding | None = None
) -> Any:
    """Apply a user's function. `pads` are those of the chain so far, or None if its result is a batch."""
    parent = parent_of(item)
    try:
        result = function(item)
    except StopIteration as error:
        raise RuntimeError(f"{name} raised StopIteration, which would pass for the end of the data.") from error
    if result is None:
        raise TypeError(f"{name} returned None. Return the sample or batch, and use filter to leave some out.")
    if not is_dict(result):
        return result
    if parent:
        return _inherit(result if result is item else _as_sample(result), parent)
    return result if pads is None else _with_chains_pads(result, pads)


def adopt(item: Any, parent: Parent | None, pads: Padding) -> Any:
    """One of many items that were made from `parent`, as `transformed` would give it.

    A key that holds one step of the parent's sequence is not a sequence itself, and is not padded as one.
    """
    if not is_dict(item):
        return item
    if not parent:
        return _with_chains_pads(item, pads)
    rules, before, _ = parent
    steps = [key for key, rule in rules.items() if rule and not rule.named and _is_step(item.get(key), before.get(key))]
    if steps:
        inner = {key: rule._replace(axes=1) for key in steps if (rule := rules[key]) and rule.axes == 2}
        rules = {key: rule for key, rule in rules.items() if key not in steps} | inner
    return _inherit(_as_sample(item), parent._replace(rules=rules))


def _is_step(value: Any, sequence: Any) -> bool:
    if isinstance(sequence, list):
        return value is not None and not isinstance(value, list)
    return isinstance(sequence, torch.Tensor) and getattr(value, "shape", None) == sequence.shape[1:]


def _as_sample(item: Any) -> Any:
    """Something that can hold `_padding`. A `UserDict` can as it is, and so keeps its class."""
    return item if isinstance(item, UserDict) else Sample(item)


def _inherit(sample: Any, parent: Parent) -> Any:
    rules = parent.rules
    homes = {id(value): key for key, value in parent.values.items() if key in rules}
    entries = dict.items(sample) if isinstance(sample, Sample) else sample.items()
    for key, value in entries if homes else ():
        if id(value) in homes and value is not parent.values.get(key) and not getattr(rules.get(key), "named", False):
            others = tuple(name for name, one in entries if one is value and name != key)
            home = homes[id(value)]
            rules = {**rules, key: _under_new_name(parent.rules[home], key, home in sample, others)}
    for key in parent.from_one:
        if (rule := rules.get(key)) and _has_zero(sample.get(key), rule):
            rules = {**rules, key: rule._replace(doubt="has gained a 0, and is padded with 0", namesakes=())}
    sample._padding = rules
    if "_valid" in parent.values:
        sample.setdefault("_valid", parent.values["_valid"])
    return sample


def _under_new_name(rule: PadRule | None, name: str, keeps_old_name: bool, others: tuple[str, ...]) -> PadRule | None:
    """A feature that is only renamed keeps its rule. Labels that are the ids themselves must not be padded as ids."""
    if not rule or rule.offsets:
        return rule
    is_labels = not rule.value and not rule.named and _LABELS.search(str(name))
    if keeps_old_name or is_labels:
        return rule._replace(doubt="is another key's tensor", namesakes=())
    return rule._replace(doubt="is another key's tensor", namesakes=others) if others else rule


def _has_zero(value: Any, rule: PadRule | None) -> bool | None:
    """None unless these are ids that are padded with 0 by default."""
    if not rule or rule.value or rule.named or rule.offsets:
        return None
    if type(value) is list and value and type(value[0]) is int:
        return 0 in value
    if type(value) is torch.Tensor and value.ndim == 1 and value.is_cpu and not value.is_floating_point():
        value = value.numpy()
    if not isinstance(value, np.ndarray) or value.ndim != 1 or value.dtype.kind not in "iu":
        return None
    return int(np.count_nonzero(value)) < len(value)


def _with_chains_pads(item: Any, pads: Padding) -> Any:
    """For what is made of a batch or a tuple, whose history is not known. Only pads that were chosen hold for it."""
    if getattr(item, "_padding", None):
        return item
    sample = _as_sample(item)
    chosen = {key: rule for key, rule in pads.items() if rule and (rule.named or _fits_spec(item.get(key), rule))}
    sample._padding = {key: rule._replace(declared=True) for key, rule in chosen.items()}
    return sample


def _fits_spec(value: Any, rule: PadRule) -> bool:
    has_its_axes = rule.axes == 1 and rule.shape is not None and getattr(value, "ndim", None) == 1 + len(rule.shape)
    return has_its_axes and bool(rule.value or rule.offsets)
