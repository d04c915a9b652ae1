"""`Sample`, the dict that holds one decoded record, and how the result of a user's function inherits its pads.

A sample is filled lazily. Making a tensor for every value, only for collation to stack them again, would be wasted.
So a new sample is just a row number in columns that it shares with its neighbours, and its values are blanks (`...`).
The first look at a value fills it with tensors. If nobody looks, collation takes slices of the columns instead.
While the function of a `map` or `filter` runs, a sample is filled *by key*: a look at one key makes only that value.

A sample also carries its padding rules, since a DataLoader's collation has no other way to learn them. It
prints its large values in short.
"""

from __future__ import annotations

import functools
import itertools
import re
import sys
from collections import OrderedDict, UserDict, defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakTensorKeyDictionary

from torch_tfrecord.columns import Columns, cut_all
from torch_tfrecord.padding import Padding, PadRule, common_rule
from torch_tfrecord.tensors import internals
from torch_tfrecord.tensors.conversion import row_getter
from torch_tfrecord.tensors.transport import compact_for_pickle

_LABEL_NAMES = re.compile("label|target", re.IGNORECASE)

# For each variable-length tensor that `Sample.items` has given out, the rules of its sample.
_padding_by_tensor = WeakTensorKeyDictionary()

# So much is printed of a dict, of a list, of a tensor, and of anything else.
_KEYS, _ITEMS, _VALUES, _CHARACTERS = 50, 4, 8, 60
_DEEPEST = 3


def _fill_first(method: Callable[..., Any]) -> Any:
    def call(sample: Sample, /, *arguments: Any, **keywords: Any) -> Any:
        return method(ensure_filled(sample) if sample._shared else sample, *arguments, **keywords)

    return call


def _reading_one(method: Callable[..., Any]) -> Any:
    """Wrap a method of dict that reads one key, which is all that a sample that is filled by key then makes."""

    def call(sample: Sample, key: str, /, *default: Any) -> Any:
        if sample._shared:
            _fill_key(sample, key)
        return method(sample, key, *default)

    return call


def _writing(method: Callable[..., Any]) -> Any:
    """Wrap a method of dict that reads no value, so that a sample that is filled by key makes none."""

    def call(sample: Sample, /, *arguments: Any, **keywords: Any) -> Any:
        return method(ensure_filled(sample) if sample._made is None else sample, *arguments, **keywords)

    return call


class Sample(dict[str, Any]):
    """A decoded record: a dict of tensors, bytes and str that knows how its keys are padded in a batch.

    Datasets make samples, and you use them as any dict. Scalars are 0-d tensors, and variable-length features are
    unpadded. `sample | {...}` and `sample.copy()` keep the pads, while `dict(sample)` forgets them.

    Args:
        values: A mapping or pairs, as for `dict`, which may also be given as keywords.
        padding: The rules by which a dataset pads each key. Leave it out, and choose pads with `pad=`.

    Examples:
        >>> dataset = tfr.TFRecordDataset("data/train-*", {"id": "int64", "tokens": tfr.VarLen("int64", pad=-1)})
        >>> first, second, *rest = dataset
        >>> second
        {'id': tensor(1), 'tokens': tensor([1, 2])}
        >>> tfr.collate([first, second])["tokens"].tolist()
        [[1, -1], [1, 2]]
    """

    # An unfilled sample is row `_row` of `_shared`, and a filled one has None there. It has its keys from the start:
    # C code that bypasses the methods below then fails on a blank, where it would silently skip an empty dict.
    # One that is filled by key has the values that were made so far in `_made`. It shares those with its copies, so
    # that they hold the same tensors. While a map's function runs, `_copies` lists them.
    __slots__ = ("_copies", "_made", "_padding", "_row", "_shared")

    def __init__(self, values: Any = (), padding: Padding = {}, /, **more: Any) -> None:  # noqa: B006
        super().__init__(dict.items(ensure_filled(values)) if type(values) is Sample else values, **more)
        self._shared: SampleColumns | None = None
        self._made: dict[str, Any] | None = None
        self._copies: list[Sample] | None = None
        self._row, self._padding = 0, padding

    if not TYPE_CHECKING:
        __iter__, values = map(_fill_first, (dict.__iter__, dict.values))
        clear, popitem = map(_fill_first, (dict.clear, dict.popitem))
        get, pop, setdefault = map(_reading_one, (dict.get, dict.pop, dict.setdefault))
        __setitem__, __delitem__ = map(_writing, (dict.__setitem__, dict.__delitem__))
        __ior__, update = map(_writing, (dict.__ior__, dict.update))

    def __getitem__(self, key: str) -> Any:
        if self._shared:
            _fill_key(self, key)
        return dict.__getitem__(self, key)

    def items(self) -> Any:
        """Return the keys and values, as a dict does.

        A plain dict that is built from them, as the Hugging Face Trainer builds one, is still padded by `tfr.collate`.
        """
        for name, rule in self._padding.items():
            if rule and isinstance(value := self.get(name), torch.Tensor):
                _padding_by_tensor[value] = self._padding
        return dict.items(ensure_filled(self))

    def __repr__(self) -> str:
        return _short_repr(ensure_filled(self))

    def __eq__(self, other: object) -> bool:
        return dict.__eq__(ensure_filled(self), ensure_filled(other))

    def __ne__(self, other: object) -> bool:
        return dict.__ne__(ensure_filled(self), ensure_filled(other))

    def __or__(self, other: Mapping[str, Any]) -> Sample:  # type: ignore[override]
        merged = self.copy()
        dict.update(merged, {**other})
        return merged

    def __ror__(self, other: Mapping[str, Any]) -> Sample:  # type: ignore[override]
        return Sample({**other, **self}, self._padding)

    def copy(self) -> Sample:
        """Return a shallow copy with the same pads."""
        if self._copies is None:
            return Sample(self, self._padding)
        twin = Sample(dict.items(self), self._padding)
        twin._shared, twin._row, twin._made, twin._copies = self._shared, self._row, self._made, self._copies
        self._copies.append(twin)
        return twin

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return Sample, (compact_for_pickle(dict(self)), self._padding)


internals.register_mapping(Sample, lambda sample: sample._padding, Sample)


class SampleColumns:
    """Decoded columns with their padding rules, which many unfilled samples share.

    With `by_key`, `sample[key]` fills only that key, which suits a filter that looks at few of them. Such a sample
    still keeps all the columns alive, so it must not be kept.
    """

    def __init__(self, columns: Columns, padding: Padding, by_key: bool = False) -> None:
        self.columns, self.padding, self.by_key = columns, padding, by_key

    @functools.cached_property
    def getters(self) -> dict[str, Callable[[int], Any]]:
        """For each key, a function from a row's number to its value."""
        return {name: row_getter(column, self.padding.get(name)) for name, column in self.columns.items()}

    def cut(self, start: int, stop: int) -> SampleColumns:
        return SampleColumns(cut_all(self.columns, start, stop), self.padding)

    def samples(self, count: int) -> list[Sample]:
        """Return an unfilled sample for each of the first `count` rows. For speed, `__init__` is not called."""
        samples: list[Sample] = list(map(dict.__new__, repeat(Sample, count)))
        blanks = dict.fromkeys(self.columns, ...)
        padding, update = self.padding, dict.update
        for row, sample in enumerate(samples):
            update(sample, blanks)
            sample._shared, sample._row, sample._padding = self, row, padding
            sample._made, sample._copies = {} if self.by_key else None, None
        return samples


def ensure_filled(item: Any) -> Any:
    """Return `item`. If it is an unfilled sample, it first gets its values and lets go of the shared columns."""
    if isinstance(item, Sample) and (shared := item._shared):
        row, made, get, put = item._row, item._made, dict.get, dict.__setitem__
        for name, get_value in shared.getters.items():
            if made is None:
                put(item, name, get_value(row))
            elif get(item, name) is ...:
                put(item, name, made[name] if name in made else made.setdefault(name, get_value(row)))
        item._shared = item._made = item._copies = None
    return item


def _fill_key(sample: Any, key: str) -> None:
    """Make this key's value in an unfilled sample, and all the others unless it is filled by key."""
    made = sample._made
    if made is None:
        ensure_filled(sample)
    elif dict.get(sample, key) is ...:
        if key not in made:
            made[key] = sample._shared.getters[key](sample._row)
        dict.__setitem__(sample, key, made[key])


def is_dict(item: Any) -> bool:
    """Whether an item counts as a sample: a standard dict, or a `UserDict` such as a tokenizer's `BatchEncoding`.

    Other mappings are classes of the user's, and are left as they are.
    """
    return type(item) in (Sample, dict, OrderedDict, defaultdict) or isinstance(item, UserDict)


def padding_of(samples: Sequence[Any]) -> Padding:
    """Return the padding rules for samples that go into one batch. They may come from several datasets."""
    paddings = [getattr(sample, "_padding", {}) for sample in samples if isinstance(sample, Sample | UserDict)]
    if not paddings:
        return _padding_of_plain_dict(samples[0])
    if paddings.count(paddings[0]) == len(paddings):
        return paddings[0]
    names = dict.fromkeys(name for padding in paddings for name in padding)
    return {name: common_rule([padding.get(name) for padding in paddings]) for name in names}


def _padding_of_plain_dict(values: Mapping[str, Any]) -> Padding:
    """Recover the rules of those tensors that came from `Sample.items` and still have the same keys."""
    tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
    return {name: rule for name, value in tensors.items() if (rule := _padding_by_tensor.get(value, {}).get(name))}


# What a user's function makes of a sample inherits its "_valid" and its padding rules. Where a pad could pass for a
# real value, the rule gets a `doubt`, and collation then asks the user for `pad=`.


class Inheritance(NamedTuple):
    """What a sample passes on to a function's result. It is noted before the call, which may change the sample."""

    rules: Padding
    values: dict[str, Any]  # those of "_valid" and of the keys in `rules`
    without_zero: list[str]  # the keys that are padded with 0 by default, and whose ids hold no 0


_NOTHING_TO_PASS_ON = Inheritance({}, {}, [])


def inheritance_of(item: Any) -> Inheritance | None:
    """Note what a sample passes on. Returns None for any other item, such as a batch or a tuple."""
    if type(item) is not Sample and not (isinstance(item, Sample | UserDict) and hasattr(item, "_padding")):
        return None
    rules: Padding = (item if getattr(item, "_copies", None) is not None else ensure_filled(item))._padding
    if not rules and "_valid" not in item:  # as in a table of scalars
        return _NOTHING_TO_PASS_ON
    values = {key: item[key] for key in (*rules, "_valid") if key in item}
    without_zero = [key for key, value in values.items() if _ids_hold_zero(value, rules.get(key)) is False]
    return Inheritance(rules, values, without_zero)


def transformed(
    function: Callable[[Any], Any],
    item: Any,
    name: str = "transform=",
    pads: Padding | None = None,
    keep_blanks: bool = False,
) -> Any:
    """Return `function(item)`, as a sample with inherited pads if it is a dict.

    `name` is what errors call the function. `pads` are the chain's rules so far, which serve where `item` is no
    sample. They are None if the result is a batch, which needs none.

    An unfilled sample is filled by key while the function runs. Afterwards it gets its other values if it is the
    result or was kept, so that it lets go of the columns. `keep_blanks` spares a result that is about to be stacked.
    """
    if type(item) is not Sample or not item._shared:
        return _transformed(function, item, name, pads)
    copies: list[Sample] = []
    made = item._made or {}
    item._made, item._copies = made, copies
    references = sys.getrefcount(item)
    result = _transformed(function, item, name, pads)
    is_kept = sys.getrefcount(item) > references + (result is item)
    item._copies = None
    if is_kept:
        ensure_filled(item)
    while copies:
        twin, alone = copies.pop(), object()
        twin._copies = None
        if sys.getrefcount(twin) > sys.getrefcount(alone) + (result is twin):
            ensure_filled(twin)
    if type(result) is Sample and result._made is made:
        for key in made:  # one that was made for another copy may have been changed in place
            result.get(key)
        result._made = {}
    return result if keep_blanks else ensure_filled(result)


def _transformed(function: Callable[[Any], Any], item: Any, name: str, pads: Padding | None) -> Any:
    inheritance = inheritance_of(item)
    try:
        result = function(item)
    except StopIteration as error:
        raise RuntimeError(f"{name} raised StopIteration, which would pass for the end of the data.") from error
    if result is None:
        raise TypeError(f"{name} returned None. Return the sample or batch, and use filter to leave some out.")
    if not is_dict(result) or (result is item and inheritance is _NOTHING_TO_PASS_ON):
        return result
    if inheritance:
        is_own = result is item or (type(result) is Sample and result._copies is not None)
        return _pass_on(inheritance, result if is_own else _as_sample(result))
    return result if pads is None else _with_chosen_pads(result, pads)


def with_inheritance(item: Any, inheritance: Inheritance | None, pads: Padding) -> Any:
    """Give one of the items that `flat_map` made of an input its pads, as `transformed` does for a single result.

    A key that holds one step of the input's sequence has lost that axis, so it is not padded along it.
    """
    if not is_dict(item):
        return item
    if not inheritance:
        return _with_chosen_pads(item, pads)
    rules, before, _ = inheritance
    steps = [key for key, rule in rules.items() if rule and not rule.named and _is_step(item.get(key), before.get(key))]
    if steps:
        still_ragged = {key: rule._replace(axes=1) for key in steps if (rule := rules[key]) and rule.axes == 2}
        rules = {key: rule for key, rule in rules.items() if key not in steps} | still_ragged
    return _pass_on(inheritance._replace(rules=rules), _as_sample(item))


def _is_step(value: Any, sequence: Any) -> bool:
    """Whether `value` has the form of one element of `sequence`."""
    if isinstance(sequence, list):
        return value is not None and not isinstance(value, list)
    return isinstance(sequence, torch.Tensor) and getattr(value, "shape", None) == sequence.shape[1:]


def _as_sample(item: Any) -> Any:
    """Return the dict in a form that can hold `_padding`. A `UserDict` can as it is, and so keeps its class."""
    return item if isinstance(item, UserDict) else Sample(item)


def _pass_on(inheritance: Inheritance, sample: Any) -> Any:
    """Set the rules and the "_valid" of a function's result, and return it."""
    rules, before = inheritance.rules, inheritance.values
    # A rule follows its very tensor to a new key, unless `pad=` names that key.
    old_keys = {id(value): key for key, value in before.items() if key in rules}
    entries = dict.items(sample) if isinstance(sample, Sample) else sample.items()
    for key, value in entries if old_keys else ():
        if id(value) in old_keys and value is not before.get(key) and not getattr(rules.get(key), "named", False):
            aliases = tuple(name for name, other in entries if other is value and name != key)
            old_key = old_keys[id(value)]
            rules = {**rules, key: _rule_for_new_key(inheritance.rules[old_key], key, old_key in sample, aliases)}
    # After `ids - 1`, say, a 0 is a real id, and can no longer be told from the padding.
    for key in inheritance.without_zero:
        if (rule := rules.get(key)) and _ids_hold_zero(sample.get(key), rule):
            rules = {**rules, key: rule._replace(doubt="has gained a 0, and is padded with 0", namesakes=())}
    sample._padding = rules
    if "_valid" in before:
        sample.setdefault("_valid", before["_valid"])
    return sample


def _rule_for_new_key(rule: PadRule | None, key: str, keeps_old_key: bool, aliases: tuple[str, ...]) -> PadRule | None:
    """Return the rule for a feature's tensor under a new `key`. `aliases` are the other keys that hold it too.

    A feature that is only renamed keeps its rule. But in `sample | {"labels": sample["ids"]}` the labels must not be
    padded as the ids are, since 0 may be a real class. So a second key, or one that sounds like labels, gets a doubt.
    """
    if not rule or rule.offsets:
        return rule
    is_labels = not rule.value and not rule.named and _LABEL_NAMES.search(str(key))
    if keeps_old_key or is_labels:
        return rule._replace(doubt="is another key's tensor", namesakes=())
    return rule._replace(doubt="is another key's tensor", namesakes=aliases) if aliases else rule


def _ids_hold_zero(value: Any, rule: PadRule | None) -> bool | None:
    """Whether a row of integers that is padded with 0 by default holds a 0. Returns None for any other value."""
    if not rule or rule.value or rule.named or rule.offsets:
        return None
    if type(value) is list and value and type(value[0]) is int:
        return 0 in value
    if type(value) is torch.Tensor and value.ndim == 1 and value.is_cpu and not value.is_floating_point():
        value = value.numpy()
    if not isinstance(value, np.ndarray) or value.ndim != 1 or value.dtype.kind not in "iu":
        return None
    return int(np.count_nonzero(value)) < len(value)


def _with_chosen_pads(item: Any, pads: Padding) -> Any:
    """Give rules to a dict that was made of a batch or a tuple, and so has no sample to inherit from.

    Nothing is known of where its values came from. So it gets only the pads that the user chose, never a default 0.
    """
    if getattr(item, "_padding", None):
        return item
    sample = _as_sample(item)
    chosen = {key: rule for key, rule in pads.items() if rule and (rule.named or _spec_chose_pad(item.get(key), rule))}
    sample._padding = {key: rule._replace(declared=True) for key, rule in chosen.items()}
    return sample


def _spec_chose_pad(value: Any, rule: PadRule) -> bool:
    """Whether the spec asked for offsets or a pad other than 0, and `value` has as many axes as the spec gives."""
    has_spec_axes = rule.axes == 1 and rule.shape is not None and getattr(value, "ndim", None) == 1 + len(rule.shape)
    return has_spec_axes and bool(rule.value or rule.offsets)


# How a sample prints: as a dict does, but in a few lines however large its values are


def _short_repr(value: Any, depth: int = 0) -> str:
    """Return `repr(value)` for a small value, and for a large one its start and its size."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return _array_repr(value)
    if isinstance(value, str | bytes) and len(value) > _CHARACTERS:
        start = value[: _CHARACTERS if value[:_CHARACTERS].isascii() or isinstance(value, str) else _CHARACTERS // 4]
        return f"{start!r}... ({len(value):,} {'characters' if isinstance(value, str) else 'bytes'})"
    if isinstance(value, dict | UserDict):
        pairs = dict.items(value) if isinstance(value, dict) else value.items()
        shown = itertools.islice(pairs, 0 if depth >= _DEEPEST else _VALUES if depth else _KEYS)
        return f"{{{_listed([f'{key!r}: {_short_repr(item, depth + 1)}' for key, item in shown], len(value))}}}"
    if type(value) in (list, tuple):
        are_numbers = all(isinstance(item, int | float) for item in value[:_VALUES])
        items = value[: _VALUES if are_numbers else 0 if depth >= _DEEPEST else _ITEMS // max(depth, 1)]
        text = _listed([_short_repr(item, depth + 1) for item in items], len(value))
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
